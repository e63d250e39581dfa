"""Compares jobs that are alive side by side and take short turns, so that the machine's drift hits them all alike."""

import contextlib
import json
import subprocess
import time

import psutil

from tests.support import jobs


class Peer:
    """A job of `ranks.py`. It does one round for each byte that each rank reads, and rank 0 answers with a line."""

    def __init__(self, command, size, folder, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, cwd=folder, env=jobs.environment(**variables), bufsize=0, **pipes)
        self.size, self.top = size, psutil.Process(self.process.pid)
        self.supervised = command[: len(jobs.HANGDOCTOR)] == jobs.HANGDOCTOR

    def round(self):
        self.process.stdin.write(b"." * self.size)
        return json.loads(self.process.stdout.readline())

    def turn(self, rounds):
        """A supervisor runs during its own job's turns only, so that it costs its peers nothing."""
        if self.supervised:
            self.top.resume()
        before, started = self._top_cpu_s(), time.perf_counter()
        results = [self.round() for _ in range(rounds)]
        share = (self._top_cpu_s() - before) / (time.perf_counter() - started) if self.supervised else 0
        if self.supervised:
            self.top.suspend()
        return {**{key: sum(each[key] for each in results) / rounds for key in results[0]}, "supervisor": share}

    def close(self):
        self.top.resume()
        self.process.communicate()

    def _top_cpu_s(self):
        stats = [f"/proc/{self.top.pid}/task/{thread.id}/schedstat" for thread in self.top.threads()]
        return sum(int(_text(path).split()[0]) for path in stats) / 1e9


def _text(path):
    with open(path) as file:
        return file.read()


def compare(folder, commands, *, size, turns, rounds=1, variables=None):
    """Each peer's result of each turn. The order of the peers rotates."""
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(contextlib.closing(Peer(command, size, folder, variables or {})))
            for name, command in commands.items()
        }
        for peer in peers.values():
            peer.turn(3)
        names, results = list(peers), {name: [] for name in peers}
        for number in range(turns):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                results[name].append(peers[name].turn(rounds))
    return results
