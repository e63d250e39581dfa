"""From the spool through the copier to the reader: nothing finished is lost unsaid, and nothing is made up."""

import itertools
import os
import random
import signal
import threading
import time

import pytest

from hangdoctor import rundir
from hangdoctor.probe import copier, spool, wire, writer
from hangdoctor.sources.recording import reader


class Pipe:
    """Call number n has the index n and a signature of n // 10 elements, so a reader can check each."""

    def __init__(self, folder, slots=1024, first_slot=1):
        self.run = rundir.create(folder)
        self.spool = spool.Spool(str(folder), str(self.run.logs / "log"), slots)
        self.spool.counter = itertools.count(first_slot)
        spool.WORD.pack_into(self.spool.map, spool.CURSOR_AT, first_slot)
        self.copier, self.count, self.signature = self.new_copier(), 0, None

    def new_copier(self):
        return copier.Copier(self.spool.path, self.spool.fd, self.spool.map)

    def write(self, calls):
        for _ in range(calls):
            self.count += 1
            if self.signature is None or self.count % 10 == 0:
                definition = wire.encode({"op": "all_reduce", "group": 0, "inputs": [[self.count // 10]]})
                self.signature = self.spool.blob(spool.DEFINITION, 0, definition) & wire.LOW_BITS
            call = self.spool.event(wire.CALL, 0, 0, self.signature, 0, self.count)
            self.spool.event(wire.RETURNED, 0, 0, call & wire.LOW_BITS)

    def read(self):
        """The runs of indices between losses, and whether the first run follows one."""
        runs = [[]]
        for track in (track for evidence in reader.read(self.run) for track in evidence.tracks):
            runs += [[]] * track.after_loss
            for call in track.calls:
                assert track.sites[call["site"]].signature.inputs == ((call["index"] // 10,),)
                runs[-1].append(int(call["index"]))
            returned = track.marks["call"][track.marks["call"] >= min(track.calls["id"], default=2**62)]
            assert set(returned) <= set(track.calls["id"])
        return runs


@pytest.mark.parametrize("first_slot", [1, 2**32 - 700])
@pytest.mark.parametrize("seed", range(5))
def test_all_arrives_through_laps_segments_and_a_change_of_copier(tmp_path, monkeypatch, seed, first_slot):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 40_000)
    rng, pipe = random.Random(seed), Pipe(tmp_path, first_slot=first_slot)
    for turn in range(40):
        pipe.write(rng.randrange(200))
        pipe.copier.copy()
        if turn == 20:
            pipe.copier = pipe.new_copier()

    assert pipe.read() == [list(range(1, pipe.count + 1))]


@pytest.mark.parametrize("seed", range(10))
def test_an_overrun_is_a_loss_and_never_a_silent_hole(tmp_path, seed):
    rng, pipe = random.Random(seed), Pipe(tmp_path)
    for calls in [100, 3000, *(rng.choice([30, 600, 2000]) for _ in range(8)), 50]:
        pipe.write(calls)
        pipe.copier.copy()
    runs = [run for run in pipe.read() if run]

    assert len(runs) > 1 and runs[-1][-1] == pipe.count
    assert all(run == list(range(run[0], run[-1] + 1)) for run in runs)


def test_old_segments_go_and_each_of_the_rest_decodes_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 2000)
    pipe = Pipe(tmp_path)
    for _ in range(300):
        pipe.write(7)
        pipe.copier.copy()
    segments = sorted(pipe.run.logs.glob("log/*.seg"))

    assert len(segments) == writer.SEGMENTS_KEPT
    for segment in segments:
        nothing, calls = pipe.read()
        assert (nothing, calls) == ([], list(range(calls[0], pipe.count + 1)))
        segment.unlink()


def test_threads_may_write_in_the_middle_of_each_other(tmp_path):
    pipe = Pipe(tmp_path, slots=1 << 16)

    def write(number):
        for count in range(50):
            name = wire.encode({"type": "thread", "name": f"{number}-{count}-" + "x" * (count * 7)})
            pipe.spool.blob(spool.FACT, number, name)

    threads = [threading.Thread(target=write, args=(number,)) for number in range(64)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        pipe.copier.copy()
    pipe.copier.copy()
    names = [fact.name for evidence in reader.read(pipe.run) for fact in evidence.facts if hasattr(fact, "name")]

    assert sorted(names) == sorted(f"{n}-{count}-" + "x" * (count * 7) for n in range(64) for count in range(50))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_200_sigkills_at_random_moments_lose_no_finished_record(tmp_path):
    rng = random.Random(0)
    for number in range(200):
        pipe = Pipe(tmp_path / str(number), slots=1 << 14)
        finished_at = spool.PATH_AT + 4096  # a spare word of the header, which both processes map
        if (pid := os.fork()) == 0:
            for _ in range(5000):
                pipe.write(1)
                spool.WORD.pack_into(pipe.spool.map, finished_at, pipe.count)
            time.sleep(1000)
        target = rng.randrange(1, 1000)
        while pipe.spool.word(finished_at) < target:
            os.sched_yield()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        pipe.copier.copy(writer_gone=True)
        (calls,) = pipe.read()

        assert calls == list(range(1, len(calls) + 1)) and len(calls) >= pipe.spool.word(finished_at)
        pipe.copier.release(remove=True)
