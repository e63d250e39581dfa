"""The leader and the follower, over a shared folder. Rank 1 waits in an `all_reduce` that rank 0 never calls."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from hangdoctor.model.cluster import Action, Decision, Member, NodeExcerpt, Phase
from hangdoctor.model.diagnosis import Diagnosis, Ending, Job, Verdict
from hangdoctor.sources.cluster import codec
from hangdoctor.supervisor.kv_store import FolderKVStore
from hangdoctor.watch.cluster import leader as leader_module
from hangdoctor.watch.cluster import peers as peers_module
from hangdoctor.watch.cluster.leader import FIRST_ROUND
from hangdoctor.watch.cluster.peers import Peers
from tests.support.jobs import DEADLINE_S, until
from tests.support.recorded_nodes import RUN_ID, repeating, supervisor

ROUND = FIRST_ROUND + 1
FIRST = Member("0000000-aaaaaaaa", "node-first", (0,), "run-first")


@pytest.fixture
def stack(monkeypatch):
    """With quick heartbeats, and deadlines that a busy machine does not miss."""
    monkeypatch.setattr(peers_module, "BEAT_S", 0.1)
    for module, name in ((peers_module, "SEEK_S"), (leader_module, "HANDLE_S"), (leader_module, "ANSWER_S")):
        monkeypatch.setattr(module, name, DEADLINE_S)
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, tmp_path):
    return lambda rank, **settings: stack.enter_context(supervisor(tmp_path, rank, **settings))


class ScriptedLeader:
    """Says only what a test makes it say."""

    def __init__(self, peers, follower):
        self.peers, self.follower = peers, follower
        peers.size = 2
        until(lambda: follower.node.peers.leader and peers.present)

    @property
    def heard(self):
        return self.peers.present[0].status

    def request(self, **changes):
        """Returns once the follower has the request, on which it has not acted yet."""
        request = replace(self.peers.status.request, **changes)
        self.peers.update(request=request)
        until(lambda: self.follower.node.peers.leader.request == request)

    def decide(self, action, ended, round):
        diagnosis = Diagnosis(verdict=Verdict.FAULT, job=Job(ended))
        decision = Decision(number=1, action=action, round=round, diagnosis=diagnosis)
        self.peers.update(values={"ruling": codec.pack(decision)})
        self.request(decision=1)
        return diagnosis


@pytest.fixture
def led(stack, start, tmp_path):
    """Makes a scripted leader, and a follower that has answered `ROUND`."""

    def make(**settings):
        follower, rank = start(1, **settings)
        leader = ScriptedLeader(stack.enter_context(contextlib.closing(Peers(FIRST, tmp_path, RUN_ID))), follower)
        leader.request(round=ROUND, sample=True, excerpt=True)
        assert follower.tick() is None
        return leader, follower, rank

    return make


def meet(*watchers):
    until(lambda: all(watcher.node.peers.present for watcher in watchers))


def lose(watcher, survivor):
    """Its heartbeat stops with no goodbye, as when its host dies."""
    watcher.node.peers._closing = True
    survivor.node.peers.lost_after_s = 0.5
    until(lambda: not survivor.node.peers.present)


def tick_until(watcher, condition):
    """The watcher must not ask for a stop on the way."""

    def step():
        assert watcher.tick() is None
        return condition()

    until(step)


def stop(watcher):
    """What a supervisor does with its watcher on each tick."""
    if ended := watcher.tick():
        diagnosis = watcher.final_diagnosis(ended)
        watcher.prepare_to_signal()
        return diagnosis


def test_the_node_with_the_lowest_rank_leads_though_it_comes_last(start):
    (second, _), (first, _) = start(1), start(0)
    meet(first, second)

    assert first.node.peers.leader is None
    assert second.node.peers.leader.member.ranks == (0,)


def test_the_leader_proves_a_deadlock_from_rounds_on_both_nodes_and_both_stop(start):
    (leader, rank0), (follower, rank1) = start(0), start(1)
    meet(leader, follower)
    with repeating(lambda: stop(follower)) as followed:
        diagnosis = until(lambda: stop(leader))
        until(lambda: followed)

    assert (diagnosis.job.ended, diagnosis.findings[0].culprits, diagnosis.calls_seen) == (Ending.DEADLOCK, (1,), 22)
    assert followed[0].findings == diagnosis.findings
    assert rank0.rounds[-3:] == rank1.rounds[-3:] and len(rank1.rounds) >= 3
    assert (leader.node.reporter, follower.node.reporter.ranks) == (None, (0,))


@pytest.fixture
def as_many_nodes(stack, monkeypatch):
    """Two nodes then do what thousands would."""
    monkeypatch.setattr(leader_module, "MANY_NODES", 0)
    monkeypatch.setattr(peers_module, "MOST_MEMBERS_IN_STATUS", 1)


def test_many_nodes_prove_a_deadlock_from_one_exchange_of_excerpts(start, as_many_nodes):
    (leader, _), (follower, _) = start(0), start(1)
    meet(leader, follower)
    with repeating(lambda: stop(follower)) as followed:
        diagnosis = until(lambda: stop(leader))
        until(lambda: followed)

    assert (diagnosis.job.ended, diagnosis.findings[0].culprits) == (Ending.DEADLOCK, (1,))
    assert follower.node.peers.status.excerpt_serial == 1
    assert follower.node.peers.leader.members_serial
    assert [member.ranks for member in follower.node.peers.leader.request.members] == [(0,), (1,)]


@pytest.mark.parametrize("moves", [False, True])
def test_a_round_for_dumps_keeps_the_view_of_many_nodes_unless_a_rank_has_moved(start, as_many_nodes, moves):
    (leader, _), (follower, rank) = start(0), start(1)
    meet(leader, follower)
    with repeating(follower.tick):
        leader.role.sample(3, False)
        view = leader.role.view
        if moves:
            rank.exit()
            until(lambda: follower.node.phase is Phase.FINISHED)
        leader.role.sample(1, True)

    assert (leader.role.view is view) != moves
    assert any(process.gone for process in leader.role.view.processes.values()) == moves


def test_only_the_leader_reports_a_deadlock_and_both_say_when_it_will_be_stopped(start):
    (leader, _), (follower, _) = start(0, confirm_s=3600), start(1, confirm_s=3600)
    meet(leader, follower)
    notice = "the job will be stopped in 3600 s if the deadlock still stands"
    with repeating(follower.tick) as ended:
        tick_until(leader, lambda: notice in follower.listener.lines)

    assert [len(each.listener.reports) for each in (leader, follower)] == [1, 0] and not ended
    assert leader.listener.lines.count(notice) == follower.listener.lines.count(notice) == 1


def test_both_nodes_get_the_leaders_verdict_on_ranks_that_have_ended(start):
    (leader, rank0), (follower, rank1) = start(0), start(1)
    meet(leader, follower)
    rank0.exit()
    rank1.exit()
    with repeating(lambda: follower.tick() or follower.node.reporter):
        tick_until(leader, lambda: follower.node.reporter)
    first, second = (each.conclude(Job(Ending.EXITED, 0)) for each in (leader, follower))

    assert first.findings == second.findings and first.findings[0].culprits == (1,)
    assert first.ranks_seen == second.ranks_seen == 2


def test_a_follower_answers_a_round_once_with_stacks_and_an_excerpt(led, tmp_path):
    leader, follower, rank = led()
    follower.tick()
    until(lambda: leader.heard.answered == ROUND)

    (packed,) = FolderKVStore(tmp_path, leader.peers.key).get([f"{leader.heard.member.name}.excerpt"])
    excerpt = codec.unpack(NodeExcerpt, packed)
    assert (rank.rounds, excerpt.round, excerpt.serial, len(excerpt.logs)) == ([ROUND], ROUND, 1, 1)


def test_a_follower_takes_a_decision_once_and_keeps_its_ranks_until_the_go_ahead(led):
    leader, follower, _ = led()
    diagnosis = leader.decide(Action.STOP, Ending.DEADLOCK, ROUND)

    assert follower.tick() is Ending.DEADLOCK
    assert follower.final_diagnosis(Ending.DEADLOCK) == diagnosis
    assert (follower.tick(), follower.node.reporter, follower.restarts) == (None, FIRST, False)
    beat = until(lambda: leader.heard.handled == 1 and leader.heard.heartbeat)
    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(follower.prepare_to_signal)
        until(lambda: leader.heard.heartbeat > beat + 3)
        assert not leaving.done()
        leader.request(go_ahead=1)
        leaving.result(DEADLINE_S)


def test_after_a_restart_a_follower_does_not_take_the_same_decision_again(led):
    leader, follower, _ = led()
    leader.decide(Action.RESTART, Ending.DEADLOCK, ROUND)
    follower.final_diagnosis(follower.tick())
    assert follower.restarts
    follower.begin_attempt()

    assert (follower.tick(), follower.node.reporter) == (None, None)


@pytest.mark.parametrize(
    ("ended", "round", "settings"),
    [
        (Ending.DEADLOCK, ROUND + 1, {}),
        (Ending.DEADLOCK, ROUND - 1, {}),
        (Ending.DEADLOCK, ROUND, {"kill_on_deadlock": False}),
        (Ending.TIMEOUT, ROUND, {}),
        (Ending.SIGNAL, ROUND, {}),
    ],
)
def test_a_follower_refuses_a_stop_that_rests_on_another_round_or_that_its_user_has_not_allowed(
    led, ended, round, settings
):
    leader, follower, _ = led(**settings)
    leader.decide(Action.STOP, ended, round)

    assert (follower.tick(), follower.node.reporter) == (None, None)
    until(lambda: leader.heard.handled == 1)


def test_a_follower_leaves_its_own_timeout_to_the_leader(led):
    leader, follower, _ = led(timeout_s=0.01)
    tick_until(follower, lambda: follower.stalled_s > 0.5)
    leader.decide(Action.STOP, Ending.TIMEOUT, ROUND)

    assert follower.tick() is Ending.TIMEOUT


def test_a_decision_counts_though_its_leader_has_left_since(led):
    leader, follower, _ = led()
    leader.decide(Action.STOP, Ending.DEADLOCK, ROUND)
    leader.peers.close()
    until(lambda: follower.node.peers.leader is None)

    assert follower.tick() is Ending.DEADLOCK


@pytest.mark.parametrize("victim", [0, 1], ids=["the leader", "the follower"])
def test_the_survivor_leads_names_the_lost_node_once_and_blames_nobody(start, victim):
    (lost, _), (survivor, _) = start(victim), start(1 - victim, warn_after_s=1)
    meet(lost, survivor)
    lose(lost, survivor)
    tick_until(survivor, lambda: survivor.listener.reports)

    gap = lost.node.peers.status.member.lost
    assert survivor.node.peers.leader is None and survivor.listener.lines.count(gap.message) == 1
    assert survivor.listener.reports[0].findings == () and gap in survivor.listener.reports[0].gaps


def test_a_node_that_missed_the_last_round_proves_nothing(start):
    """Its heartbeat goes on, and its answers to the earlier rounds were enough for a proof."""
    (leader, _), (follower, _) = start(0, confirm_s=3600), start(1, confirm_s=3600)
    meet(leader, follower)
    with repeating(follower.tick):
        tick_until(leader, lambda: leader.confirmation)
    leader.role.patience_s, leader.confirmation.due_s = 0.1, 0

    assert (leader.tick(), leader.confirmation.failed_rechecks) == (None, 1)
    assert len(leader.role.view.processes) == 1
