"""The job's own lines: its last progress and its last output before each error, and whether it says that it is done."""

from __future__ import annotations

import re
from collections import deque
from enum import Enum, auto
from itertools import pairwise

from hangdoctor.model.output_events import CheckpointSaved, Completed, JobOutput, LastOutput, ProgressLogged
from hangdoctor.sources.text import clocks
from hangdoctor.sources.text.events import EventCollector, quoted
from hangdoctor.sources.text.lines import EXCEPTION, Line

CUES = (
    "raining complete",
    "raining Complete",
    "raining finished",
    "inished training",
    "inished Training",
    "'train_runtime'",
    "`Trainer.fit` stopped",
    "after training is done",
    "exits successfully",
    "aving model checkpoint",
    "aving checkpoint",
    "aving the checkpoint",
    "aved checkpoint",
    "heckpoint saved",
)
# Each line of progress holds one of these.
PROGRESS_WORDS = (b"loss", b"it/s", b"s/it", b"s/s", b"atch", b"tep", b"poch", b"Loss", b"iter", b"Iter")
PROGRESS_LINES = 16  # from which the pace is taken

_COUNTER = re.compile(
    r"(?<![\w/.-])(?:global_|train/)?(?:[Ss]tep|[Ii]ter(?:ation)?|[Ee]poch)\W{0,12}\d[\d.\][/ ]{0,30}"
)
_MEASURE = re.compile(r"[Ll]oss|\blr\b|\d ?/ *\d|\bacc|[Tt]ime\b")
_FRACTION = re.compile(r"(?<![\w/.])\d{1,12} ?/ {0,9}\d{1,12}(?![\w/])")
_LOSS = re.compile(r"[Ll]oss\W{1,4}\d+\.\d")
_BAR = re.compile(
    r"\b(?P<count>\d{1,12})/\d{1,12} \[(?P<elapsed>(?:\d{1,4}:)?\d\d:\d\d)<[^\]]{0,40}"
    r"(?:(?:it|batch|step|examples)/s|s/(?:it|batch|step))"
)
_OF_TRAINING = re.compile(r"(?i)train(?!ing split| split)|epoch|step|iter|loss")
_BAR_ITSELF = re.compile(r"(?<=%)\|[^|]{0,1000}\| ")
_COMPLETED = re.compile(
    r"[Tt]raining (?:is |has )?(?:[Cc]ompleted?|[Ff]inished)\b(?! ?(?:with|for|in epoch))|[Ff]inished [Tt]raining"
    r"|'train_runtime'|`Trainer.fit` stopped|after training is done|Process \d+ exits successfully|Training time \d+:\d"
)
_SAVING = re.compile(r"\b(?:[Ff]inished )?[Ss]av(?:ing|ed) (?:model |the )?checkpoint\b|\b[Cc]heckpoint saved\b")
_NOT_SAVING = re.compile(r"""(?i)\b(?:no|not|skip\w*|error|fail\w*|load\w*|resum\w*)\b|\(f?["']|#""")  # or it is code
_LONG_PATH = re.compile(r"(?<!\S)\S{20,}?(/\S{80,100})(?!\S)")
# An error begins, or another run.
_BREAK = re.compile(
    r"Traceback \(most|\[E[\d ]|slurmstepd|srun: |terminate called|.{0,80}distributed[./]elastic[./]"
    r"|.{0,200}(?:Setting OMP_|WORLD INFO DICT|sigkill_handler|Killing subprocess"
    r"|PBS: job killed| CANCELLED AT |\b(?:Killed|Terminated)\b)"
)
_NOT_OUTPUT = re.compile(
    rf"\s(?!.{{0,200}}%\|)|\W*$|{EXCEPTION}\b|\[[IW][\d ]|frame #|Exception raised|wandb:"
    r"|\s*\d+%\||During handling of|The above exception"
    r"|Process \S+:$|\[\d+\]:$|Search for `|CUDA kernel errors|For debugging consider|Compile with `"
    r"|.*?(?:Warning|WARN|distributed/run\.py:|NCCL (?:INFO|TRACE))"
)
_DATED = re.compile(r"\d[ T_]\d\d:\d\d:\d\d")
_LAUNCHES = ("Setting OMP_NUM_THREADS", "WORLD INFO DICT")
_LONGEST = 2000
_ADVANCING = 3  # different counts


def is_progress(text: str) -> bool:
    return bool(_count(text))


def is_launch(text: str) -> bool:
    return any(words in text for words in _LAUNCHES)


def _count(text: str) -> str:
    """The numbers by which a line of progress counts. Empty for any other line."""
    text = text[-_LONGEST:]
    if "<" in text and (bar := _BAR.search(text)):
        return bar["count"]
    if not _MEASURE.search(text):
        return ""
    return " ".join(_COUNTER.findall(text) or (_FRACTION.findall(text) if _LOSS.search(text) else ()))


class Bearing(Enum):
    """What a line is to the job's output, if it says nothing of progress, a checkpoint, a launch or the end."""

    NONE = auto()
    OUTPUT = auto()
    BREAK = auto()


def bearing_of(body: str) -> Bearing | None:
    """None for a line that needs `feed`."""
    if is_launch(body) or _SAVING.search(body):
        return None
    if not body.startswith("    ") and (_count(body) or _COMPLETED.search(body)):
        return None
    return Bearing.BREAK if _BREAK.match(body) else Bearing.NONE if _NOT_OUTPUT.match(body) else Bearing.OUTPUT


def may_be_dated(text: str) -> bool:
    return bool(_DATED.search(text))


class JobOutputReader:
    def __init__(self, events: EventCollector) -> None:
        self._events = events
        self._progress: deque[tuple[Line, str]] = deque(maxlen=PROGRESS_LINES)  # with the text before prefixes came off
        self._counts: set[str] = set()  # a few of the steps that were logged since the last event
        self._last: tuple[Line, str] | None = None
        self._number = 0
        self._began_s: int | None = None

    def feed(self, line: Line, raw: str) -> None:
        self._move_to(line.number)
        body = line.body
        raw = _up_to(raw, body)
        is_break = _BREAK.match(body)
        if is_break and is_launch(body):
            self._began_s, self._last = None, None
        if self._began_s is None:
            self._began_s = clocks.stamp(raw)[0]
        if "heckpoint" in body and (saving := _saving(body)):
            self._add(CheckpointSaved, line._replace(body=saving), raw)
        if (count := _count(body)) and not body.startswith("    "):
            self._progress.append((line, raw))
            self._last = None
            if len(self._counts) < _ADVANCING:
                self._counts.add("" if _is_errand(body) else count)
        elif _COMPLETED.search(body, 0, _LONGEST) and not body.startswith("    "):
            self._add(Completed, line, raw)
        elif not is_break and not _NOT_OUTPUT.match(body, 0, _LONGEST):
            self._last = line, raw
        if is_break:
            self.flush()

    def feed_plain(self, line: Line, raw: str, bearing: Bearing, dated: bool) -> None:
        """Does what `feed` does, for a line whose bearing is known."""
        self._move_to(line.number)
        if dated and self._began_s is None:
            self._began_s = clocks.stamp(_up_to(raw, line.body))[0]
        if bearing is Bearing.OUTPUT:
            self._last = line, _up_to(raw, line.body)
        elif bearing is Bearing.BREAK:
            self.flush()

    def feed_traceback(self, first: int, last: int) -> None:
        """Does what `feed` does, for the lines between those numbers: a header, and then none that has a bearing."""
        self._move_to(first)
        self._number = last
        self.flush()

    @property
    def has_begun(self) -> bool:
        """Whether the time of the run's first dated line is known."""
        return self._began_s is not None

    def flush(self) -> None:
        if self._counts:
            line, raw = self._progress[-1]
            times = {"pace_s": self._pace_s(), "began_s": self._began_s, "elapsed_s": _elapsed_s(line.body)}
            self._add(
                ProgressLogged, line, raw, advances=len(self._counts) == _ADVANCING, full="100%" in line.body, **times
            )
            self._counts = set()
        if self._last:
            self._add(LastOutput, *self._last)
            self._last = None

    def _move_to(self, number: int) -> None:
        if number > self._number + 3:  # lines were skipped, and any of them may be output
            self._last = None
        self._number = number

    def _add(self, kind: type[JobOutput], line: Line, raw: str, **fields: int | None) -> None:
        clock_s, time_of_day_s = clocks.stamp(raw)
        text = quoted(" ".join(_BAR_ITSELF.sub(" ", line.body[:_LONGEST]).lstrip("-| ").split()))
        nobody = {"rank": None, "task": None, "local_rank": None, "host": None, "process": ""}
        self._events.add(kind, line, text=text, clock_s=clock_s, time_of_day_s=time_of_day_s, **nobody, **fields)

    def _pace_s(self) -> int | None:
        stamps = [clocks.stamp(raw)[1] for _, raw in self._progress]
        times = stamps if any(stamps) else [_elapsed_s(line.body) for line, _ in self._progress]
        known = [time for time in times if time is not None]
        return max((later - earlier for earlier, later in pairwise(known) if later > earlier), default=None)


def _up_to(raw: str, body: str) -> str:
    """A time stamp after a bar is the next writer's."""
    return raw[: raw.find(body) + len(body)]


def _saving(body: str) -> str | None:
    """The line from its words about a checkpoint on. Of a long path the end stays, which holds the step."""
    found = _SAVING.search(body, 0, _LONGEST)
    if found is None or _NOT_SAVING.search(body, 0, found.start()):
        return None
    return _LONG_PATH.sub(r"...\1", body[found.start() : _LONGEST])


def _is_errand(body: str) -> bool:
    """A bar of loading or mapping, which goes on in one rank though another has died."""
    title = body.partition("%|")[0].rpartition(": ")[0] if "%|" in body else ""
    return bool(title) and not _OF_TRAINING.search(body)


def _elapsed_s(body: str) -> int | None:
    bar = _BAR.search(body[-_LONGEST:])
    return sum(int(part) * 60**power for power, part in enumerate(bar["elapsed"].split(":")[::-1])) if bar else None
