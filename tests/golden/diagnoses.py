"""Diagnoses of the shapes that a reporter must cope with."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

from hangdoctor.model.diagnosis import (
    Certainty,
    Citation,
    Coverage,
    Diagnosis,
    Edge,
    Ending,
    Excerpt,
    Finding,
    Gap,
    GroupRef,
    Job,
    Kind,
    Label,
    Lane,
    LaneCall,
    Note,
    Place,
    Premise,
    SourceLine,
    StallTime,
    StepWork,
    Straggler,
    ThreadStack,
    Unsupported,
    Verdict,
    WorldId,
)
from hangdoctor.model.stacks import Frame, Stack, package_of

ROOT = "/home/ada/project"
TRAIN = f"{ROOT}/train.py"
PACKAGES = "/opt/env/lib/python3.11/site-packages"
DEADLOCK = Job(Ending.DEADLOCK)
HOSTILE = (
    '<img src=x onerror="window.ran=1"></script><script>window.ran=1</script> ]]><a b="&amp;"/> '
    "\x1b[31mred\x1b]0;title\x07\x00\udc80 [bold red]rich[/] [/nothing]"
    "\n::error::forged\r\n##[error]forged ``` @someone"
)


def stack(*frames):
    inner = (f"{PACKAGES}/torch/distributed/distributed_c10d.py", 3000, "all_reduce")
    return Stack(tuple(Frame(file, line, name, package_of(file)) for file, line, name in (inner, *frames)))


def at(line, function="<module>"):
    return stack((TRAIN, line, function))


def fault(*findings, ranks=3, **rest):
    return Diagnosis(
        verdict=Verdict.FAULT, ranks_seen=ranks, ranks_expected=ranks, findings=findings, root=ROOT, **rest
    )


def finding(kind, message, help, certainty=Certainty.PROVEN, **rest):
    return Finding(kind=kind, certainty=certainty, message=message, help=help, **rest)


def rank0_only(ranks=3):
    world, others = GroupRef("0", tuple(range(ranks))), tuple(range(1, ranks))
    before = ((25, "all_reduce float32[9]"),)
    logging = stack((TRAIN, 15, "log"), (TRAIN, 28, "<module>"))
    lines = ((27, "    if rank == 0:"), (28, '        log("epoch_seconds", time.monotonic() - started)'))
    source = {
        15: "    dist.all_reduce(value)",
        22: "    dist.all_reduce(grads)",
        29: "    dist.barrier()",
        **dict(lines),
    }
    steps = tuple(LaneCall("all_reduce float32[9]", "all_reduce", "0", n, at(22), "done") for n in range(1, 26))
    return fault(
        finding(
            Kind.MISSING_CALL,
            "only rank 0 calls `all_reduce` at call 26 of the default group",
            "make the call on every rank, or drop it",
            culprits=(0,),
            waiting=others,
            places=(Place(0, "node-a", 4211),),
            calls=(
                Label((0,), "all_reduce float32[]", "all_reduce", world, 26, logging, before=before),
                Label(others, "barrier", "barrier", world, 26, at(29), before=before),
            ),
            excerpts=(Excerpt(TRAIN, lines, 28),),
            edges=(Edge((0,), others, "all_reduce float32[]", logging), Edge(others, (0,), "barrier", at(29))),
        ),
        ranks=ranks,
        job=DEADLOCK,
        stacks=(ThreadStack((0,), "MainThread", None, logging), ThreadStack(others, "MainThread", None, at(29))),
        lanes=(
            Lane((0,), (*steps, LaneCall("all_reduce float32[]", "all_reduce", "0", 26, logging, "pending", True))),
            Lane(others, (*steps, LaneCall("barrier", "barrier", "0", 26, at(29), "pending", True))),
        ),
        sources=((TRAIN, "\n".join(source.get(number, "") for number in range(1, 31))),),
    )


def ring(ranks=4):
    waits = [((rank,), (rank - 1) % ranks) for rank in range(ranks)]
    texts = [f"recv float32[8] from rank {peer}" for _, peer in waits]
    return fault(
        finding(
            Kind.WAIT_CYCLE,
            f"{ranks} ranks wait for each other in a circle",
            "let one rank send first, or use `batch_isend_irecv`",
            waiting=tuple(range(ranks)),
            calls=tuple(Label((rank,), text, "recv", stack=at(12)) for rank, text in enumerate(texts[:8])),
            edges=tuple(Edge(who, (peer,), text, at(12)) for (who, peer), text in zip(waits, texts, strict=True)),
        ),
        ranks=ranks,
        job=DEADLOCK,
        lanes=tuple(
            Lane((rank,), (LaneCall(text, "recv", "0", 1, at(12), "pending", True),)) for rank, text in enumerate(texts)
        ),
    )


def through_a_framework():
    logged = stack(
        (f"{PACKAGES}/lightning/fabric/utilities/distributed.py", 222, "_sync_ddp"),
        (f"{PACKAGES}/lightning/pytorch/core/module.py", 520, "log"),
        (f"{PACKAGES}/lightning/pytorch/utilities/rank_zero.py", 41, "wrapped_fn"),
        (f"{ROOT}/model.py", 44, "training_step"),
        (f"{PACKAGES}/lightning/pytorch/trainer/trainer.py", 560, "fit"),
        (TRAIN, 80, "<module>"),
    )
    reduced = stack((f"{PACKAGES}/lightning/pytorch/trainer/trainer.py", 560, "fit"), (TRAIN, 80, "<module>"))
    lines = ((40, "        if self.global_rank == 1:"), (44, '            self.log("loss", loss, sync_dist=True)'))
    return fault(
        finding(
            Kind.GROUP_MISMATCH,
            "rank 1 calls `all_reduce` on another group than ranks 0, 2-3 do, at step 412",
            "pass the same `group` on every rank",
            Certainty.LIKELY,
            world=WorldId(attempt=1),
            culprits=(1,),
            places=(Place(1, "node-b", 977, "1"),),
            calls=(
                Label((1,), "all_reduce float32[]", "all_reduce", GroupRef("3", (0, 1), "mesh_tp"), 7, logged),
                Label((0, 2, 3), "gradient bucket 0", "all_reduce", GroupRef("0", (0, 1, 2, 3)), 830, reduced),
            ),
            excerpts=(Excerpt(f"{ROOT}/model.py", lines, 44),),
        ),
        finding(Kind.UNWAITED_WORK, "rank 3 drops an `isend`", "wait for it", calls=(Label((3,), "", stack=at(61)),)),
        ranks=4,
        notes=(Note("rank 2 creates a group that holds only itself"),),
        stacks=(ThreadStack((2,), "saver", "on a lock", at(70, "save")),),
    )


def crashed(message="No such file or directory: 'shard-2.bin'"):
    return fault(
        finding(
            Kind.RANK_CRASHED,
            f"rank 2 died of `FileNotFoundError: {message}`",
            "fix that error; the other ranks only waited for rank 2",
            culprits=(2,),
            waiting=(0, 1),
            places=(Place(2, "node-a", 4213),),
            calls=(
                Label((2,), f"raised FileNotFoundError: {message}", stack=at(9, "load")),
                Label((0, 1), "all_reduce float32[4]", "all_reduce", GroupRef("0", (0, 1, 2)), 3, at(20)),
            ),
            details=("ranks 0-1 then lost their connection to it",),
            edges=(Edge((0, 1), (2,), "all_reduce float32[4]", at(20)),),
            citations=(Citation(f"{ROOT}/slurm-1234.out", 212, f"[rank2]: FileNotFoundError: {message}"),),
        ),
        job=Job(Ending.EXITED, 1),
    )


def hostile():
    """`HOSTILE` in every place that can hold text from the job."""
    file = f"{ROOT}/{HOSTILE}.py"
    frames, group = stack((file, 1, HOSTILE)), GroupRef(HOSTILE, (0, 1), HOSTILE)
    label = Label((0,), HOSTILE, HOSTILE, group, 1, frames, HOSTILE, ((0, "::error::forged"),))
    cause = finding(
        Kind.RANK_CRASHED,
        HOSTILE,
        HOSTILE,
        culprits=(0,),
        places=(Place(0, HOSTILE, 1, HOSTILE),),
        calls=(label, label),
        details=(HOSTILE,),
        excerpts=(Excerpt(file, ((1, HOSTILE),), 1),),
        edges=(Edge((1,), (0,), HOSTILE, frames, HOSTILE, True),),
        citations=(Citation(HOSTILE, 1, HOSTILE),),
    )
    return fault(
        cause,
        notes=(Note(HOSTILE),),
        gaps=(Gap(HOSTILE, HOSTILE),),
        stacks=(ThreadStack((1,), HOSTILE, HOSTILE, frames),),
        lanes=(Lane((0,), (LaneCall(HOSTILE, HOSTILE, HOSTILE, 1, frames, "failed", True),)),),
        sources=((file, HOSTILE),),
    )


def crowded(ranks=4096):
    """Too much of everything, with no two neighbouring ranks alike."""
    culprits = tuple(range(0, ranks, 3))
    frames = stack(*((f"{ROOT}/models/blocks/layer_{depth}.py", depth, "forward") for depth in range(1, 40)))
    before = tuple((number, "all_gather bfloat16[4096, 4096]") for number in range(5))
    sides = tuple(
        Label(tuple(range(side, ranks, 8)), f"all_reduce float32[{side}]", "all_reduce", None, 5, frames, None, before)
        for side in range(8)
    )
    cause = finding(
        Kind.ARGUMENT_MISMATCH,
        "ranks disagree on the size of `all_reduce`",
        "pad to one size",
        culprits=culprits,
        places=tuple(Place(rank, f"node-{rank // 8}", 100 + rank, str(rank % 8)) for rank in culprits),
        calls=sides,
        details=tuple(f"rank {rank} passes {rank % 8} elements" for rank in range(ranks)),
        excerpts=(Excerpt(TRAIN, ((3, "x = batch()"), (4, "dist.all_reduce(x)")), 4),) * 4,
        edges=tuple(Edge((rank,), ((rank + 1) % ranks,), "all_reduce", frames) for rank in range(ranks)),
    )
    steps = [LaneCall(f"all_reduce float32[{n}]", "all_reduce", "0", n, frames, "done", n == 150) for n in range(200)]
    return fault(
        *[cause] * 30,
        ranks=ranks,
        notes=tuple(Note(f"rank {rank} has a group of its own") for rank in range(ranks)),
        gaps=tuple(Gap(f"rank {rank} lost calls", "give the spool more room") for rank in range(ranks)),
        stacks=tuple(ThreadStack((rank,), "MainThread", "asleep", at(rank)) for rank in range(ranks)),
        lanes=tuple(Lane((rank,), tuple(steps[rank % 7 :])) for rank in range(ranks)),
        sources=tuple((frame.file, "x = x + 1  # and on it goes\n" * 20_000) for frame in frames.user),
    )


def clean():
    return Diagnosis(verdict=Verdict.CLEAN, ranks_seen=3, ranks_expected=3, calls_seen=78, job=Job(Ending.EXITED, 0))


def inconclusive():
    return Diagnosis(
        verdict=Verdict.INCONCLUSIVE,
        ranks_seen=3,
        ranks_expected=4,
        calls_seen=1200,
        job=Job(Ending.TIMEOUT),
        root=ROOT,
        gaps=(Gap("rank 3 left no recording", "start every node's launcher under `hangdoctor run`"),),
        stacks=(ThreadStack((0, 1), "MainThread", None, at(20)), ThreadStack((2,), "MainThread", "asleep", at(9))),
    )


def provoked():
    diagnosis = rank0_only()
    premises = (Premise("oom", 1, 2), Premise("clock", 0))
    return replace(diagnosis, findings=tuple(replace(diagnosis.findings[0], premise=each) for each in premises))


def slow(host="node-b"):
    """Rank 0 takes long over a checkpoint, and rank 2 has been late in each step."""
    began = datetime(2030, 3, 4, 3, 15, tzinfo=timezone(timedelta(hours=-8)))
    sides = Label((0,), "writing a file", stack=at(31)), Label((1, 2), "barrier", "barrier", stack=at(32))
    message = "rank 0 is writing a file, while ranks 1-2 wait in `barrier`"
    stuck = finding(Kind.RANK_STUCK, message, "let it finish", Certainty.LIKELY, culprits=(0,), calls=sides)
    straggler = Straggler(
        ranks=(2,),
        hosts=(host,),
        delay_s=0.5,
        share=0.2,
        since=began - timedelta(seconds=100),
        between=(Label((), "`all_reduce`", "all_reduce", stack=at(24)), Label((), "`recv`", "recv", stack=at(18))),
        between_share=0.9,
        plot=tuple(StepWork(2.5 * step, 2.5 if step >= 0 else 2.0, 2.0) for step in range(-10, 40)),
    )
    return replace(fault(stuck), job=Job(), stall=StallTime(began, 61.0), stragglers=(straggler,))


def rehearsed(text="dist.barrier()"):
    never_ran = tuple(SourceLine(TRAIN, line, text) for line in range(40, 47))
    return replace(clean(), root=ROOT, coverage=Coverage(steps=20, lines=9, never_ran=never_ran))


def unsupported():
    message = "rehearse cannot stand in for CUDA graphs (at train.py:12 on ranks 0-2)"
    gap = Gap(message, "switch the capture off", Unsupported("CUDA graphs", TRAIN, 12))
    job = Job(Ending.EXITED, 1)
    return replace(clean(), verdict=Verdict.INCONCLUSIVE, job=job, root=ROOT, gaps=(gap,), coverage=Coverage())


EXAMPLES = {
    make.__name__: make
    for make in (
        rank0_only,
        ring,
        through_a_framework,
        crashed,
        clean,
        inconclusive,
        provoked,
        slow,
        rehearsed,
        unsupported,
    )
}
