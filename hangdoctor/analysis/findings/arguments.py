"""Words the findings in which ranks make the same call with arguments that disagree."""

from __future__ import annotations

from collections.abc import Sequence

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import agreement, purposes
from hangdoctor.analysis.knowledge.purposes import Purpose
from hangdoctor.analysis.matching import completion, signatures
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ops import numel
from hangdoctor.model.ranks import doing

HELP = {
    "root": "pass the same root on every rank: it names the one rank that sends or receives, not the caller",
    "dtype": "cast to one dtype on every rank before the call",
    "size": "pad to a size that all ranks agree on, or exchange the sizes first",
    "reduce op": "reduce the same values in the same order on every rank, with the same op",
    "splits": "exchange the split sizes first, so that each rank expects what the other sends",
}
SHARDED_HELP = (
    "give every parameter a gradient on every rank: run unused modules on an empty input, or shard them apart"
)


def collective(context: CheckContext, calls: Sequence[Call], where: str, culprits: Sequence[int]) -> Finding:
    term = signatures.differing_term(calls) or "size"
    if term == "splits":
        wrong = signatures.wrong_splits(calls)
        details = [
            f"rank {a.rank} sends {sent} elements to rank {b.rank}, which expects {n}" for a, b, sent, n in wrong
        ]
        culprits = _in_every_pair([(a.rank, b.rank) for a, b, _, _ in wrong])
    else:
        sides = sorted(group_by(calls, lambda call: _value(call, term)).items(), key=lambda side: len(side[1]))
        details = [", ".join(f"{doing((call.rank for call in same), 'passes')} {value}" for value, same in sides[:4])]
    passed = all(map(completion.is_done, calls))
    sharded = term == "size" and purposes.of(calls[0].site) is Purpose.FSDP_GRADIENTS
    return context.finding(
        Kind.ARGUMENT_MISMATCH,
        Certainty.PROVEN,
        calls[0].group.world,
        f"ranks disagree on the {term} of {describe.title(calls[0])} at {where}",
        SHARDED_HELP if sharded else HELP[term],
        culprits=culprits,
        calls=[labels.of_call(call) for call in calls],
        details=[*details[:3], "the call returned, so the job goes on with wrong values" if passed else None],
        hangs=not passed,
    )


def message(context: CheckContext, pairs: Sequence[tuple[Call, Call]]) -> Finding:
    """Sends and receives of the same two places, between any ranks."""
    send, receive = pairs[0]
    passed = all(completion.is_done(call) for pair in pairs for call in pair)
    wrong_dtype = send.signature.dtype != receive.signature.dtype
    advice = "allocate the buffer with the sender's shape: send the shape first if it varies"
    return context.finding(
        Kind.ARGUMENT_MISMATCH,
        Certainty.PROVEN,
        send.group.world,
        f"rank {send.rank} sends {describe.tensors(send)} "
        f"into a {describe.tensors(receive)} buffer of rank {receive.rank}",
        "allocate the buffer with the sender's dtype, or cast before the send" if wrong_dtype else advice,
        calls=[labels.of_call(call) for pair in pairs[:1] for call in pair],
        details=[
            f"the same happens between {describe.counted(len(pairs) - 1, 'more pair')} of ranks" if pairs[1:] else None,
            "the message arrived, so the job goes on with wrong values; NCCL may hang here" if passed else None,
        ],
        hangs=not passed,
    )


def _value(call: Call, term: str) -> str:
    signature = call.signature
    if term == "root":
        return f"root {call.group.global_rank(signature.root)}"
    if term == "size":
        size = signatures.terms_of(call)[agreement.TERMS.index("size")]
        return f"{numel(signature.inputs) if size is None else size} elements"
    return str(signature.dtype) if term == "dtype" else str(signature.reduce_op).upper()


def _in_every_pair(pairs: list[tuple[int, int]]) -> list[int]:
    """One wrong pair does not say which end is wrong. A rank that disagrees with two others does."""
    common = set.intersection(*(set(pair) for pair in pairs)) if pairs else set()
    return list(common) if len(common) == 1 else []
