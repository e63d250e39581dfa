"""What surrounds a job: a launcher's start, the signals that it gets, a scheduler's limits and a shell's reports."""

from __future__ import annotations

import re

from hangdoctor.model.log_events import KnownMessage, MessageKind
from hangdoctor.sources.names import SIGNALS_IN_WORDS, signal_name
from hangdoctor.sources.text import clocks
from hangdoctor.sources.text.events import MESSAGE_CHARS, EventCollector
from hangdoctor.sources.text.lines import Line
from hangdoctor.sources.text.message import LogMessage, OnMatch, pattern

CUES = ("Killed     ", "Terminated ", "Segmentation fault", "(core dumped)")
BARE_WORDS = (b"Killed", b"Terminated")  # too short to be cues
# Alone on its line or after a progress bar, or as in `job.sh: line 9: 4211 Killed   python train.py`.
_SHELLS_REPORT = re.compile(
    rf"(?:^|(?:it/s|s/it)[^\]]{{0,300}}\] ?)(?P<bare>{'|'.join(SIGNALS_IN_WORDS)})(?: \(core dumped\))?$"
    rf"|: line \d{{1,6}}: +\d{{1,9}} (?P<words>{'|'.join(SIGNALS_IN_WORDS)}) +(?:\(core dumped\) +)?(?P<command>.*)"
)
_ANY_WORD = re.compile("|".join(SIGNALS_IN_WORDS))


def heeds(body: str) -> bool:
    return bool(_SHELLS_REPORT.search(body))


def read_shells_report(line: Line, events: EventCollector) -> None:
    if _ANY_WORD.search(line.body) and (found := _SHELLS_REPORT.search(line.body)):
        values = (
            signal_name(SIGNALS_IN_WORDS[found["bare"] or found["words"]]),
            (found["command"] or "")[:MESSAGE_CHARS],
        )
        events.add(KnownMessage, line, message_kind=MessageKind.SHELL_SAW_SIGNAL, values=values, rank=None)


def _slurm(message: LogMessage, match: re.Match[str]) -> None:
    clock_s, values = clocks.stamp(match[2])[0], ("Slurm", match[3] or "", match[1])
    message.add(KnownMessage, match, message_kind=MessageKind.CANCELLED, values=values, clock_s=clock_s, stack=None)


def _known(kind: MessageKind, *values: str) -> OnMatch:
    return lambda message, match: message.add(KnownMessage, match, message_kind=kind, values=values, stack=None)


def _interrupted(message: LogMessage, match: re.Match[str]) -> None:
    signal = match[1] if match[1].startswith("SIG") else signal_name(int(match[1]))
    message.add(KnownMessage, match, message_kind=MessageKind.INTERRUPTED, values=(signal,), stack=None)


PATTERNS = (
    pattern(
        " CANCELLED AT ", r"(?:JOB|STEP) (#)\S{0,200}? CANCELLED AT ([\dT:.-]{0,30}) (?:DUE TO ([A-Z]{1,40}))?", _slurm
    ),
    pattern("PBS: job killed: walltime", None, _known(MessageKind.CANCELLED, "PBS", "TIMELIMIT", "")),
    pattern("TERM_RUNLIMIT", None, _known(MessageKind.CANCELLED, "LSF", "TIMELIMIT", "")),
    pattern("TERM_OWNER: job", None, _known(MessageKind.CANCELLED, "LSF", "", "")),
    pattern("TERM_MEMLIMIT", None, _known(MessageKind.HOST_OUT_OF_MEMORY)),
    pattern("PBS: job killed: mem", None, _known(MessageKind.HOST_OUT_OF_MEMORY)),
    pattern("death signal, shutting", r"Received (?:Signals\.)?(SIG[A-Z\d]{3,5}|\d{1,2}) death signal", _interrupted),
    pattern("SignalException: Process", r"SignalException: Process # got signal: (\d{1,2})", _interrupted),
    pattern("Main process received", r"Main process received (SIG[A-Z]{3,4}), exiting", _interrupted),
    pattern("Setting OMP_NUM_THREADS environment", None, _known(MessageKind.LAUNCHED, "2")),
    pattern("WORLD INFO DICT", None, _known(MessageKind.LAUNCHED, "1")),
)
