"""Picks the names of hosts out of sentences: ours, and those of torch, NCCL, launchers and the kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator

_NAME = r"[A-Za-z][\w-]{0,62}(?:\.[\w-]{1,63}){0,8}"
_ALONE = rf"(?<![\w./-]){_NAME}"
_LIST = rf"`?{_NAME}`?(?:(?:, | and )`?{_NAME}`?){{0,16}}"

# Here any word is a host.
_SURE = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"({_ALONE}):\d{{1,9}}:\d{{1,9}} \[\d",
        rf"({_ALONE})<\d{{1,5}}>",
        rf"\bpid \d{{1,9}}\)? on (?:node )?({_NAME})",
        rf"\b(?:(?:GPU|NVSwitch) \d[\w:.]{{0,16}}|adapter \w{{1,30}}\d|killer) on ({_NAME})",
        rf" on ({_NAME})(?:, that of rank| reports S?Xid)",
        rf"\bonly ({_NAME})(?: \(task [^)]{{1,200}}\))? shows this error",
        rf"\b(?:drain|reset or) ({_NAME}) (?:and restart|rebooted)",
        rf"\brestart without ({_NAME})\Z",
        rf"\bnode ({_NAME}) (?:\(rank|prints the report|has printed|is damaged)",
        rf"\bhosts: (`{_NAME}`(?:, `{_NAME}`){{0,16}})",
        rf"\bthe name ({_NAME}) of the store",
        rf"\btraffic of ({_LIST}) with",
        rf"\bwith ({_LIST}) fails: ",
        rf"(?:\bstore at |\bto host |\btcp:|\b(?:addr|remote)=\[?)({_NAME})\]?:\d",
        rf"(?:address(?:es)? of|connect to|server socket on) \(({_NAME}), \d",
        rf"\b(?:MASTER_ADDR|master[_-]addr|rdzv[_-]endpoint|[Hh]ost(?:name)?)['\"]?(?:=| {{1,9}}: |': )['\"]?({_NAME})",
        rf"\bsrun: error: ({_NAME}): task",
        rf"\bslurmstepd-({_NAME})",
        rf"\bON ({_NAME}) (?:CANCELLED|FAILED)",
        rf"\bon node ({_NAME}) exited",
        rf"\bnode '({_NAME})_\d{{1,9}}_\d",
        rf"\d:\d\d(?:[.,]\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d| [A-Z]{{3,5}})? ({_NAME}) kernel: ",
        rf"\b(?:stacks|dmesg)-({_NAME})\.(?:json|txt|log)\b",
    )
]
# Here a word is a host if it has a host's form.
_LIKELY = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"\b(?i:on|nodes?|hosts?|peer|server|drain|reboot|exclude|between|ssh|reach|resolve|connect to)[ =]({_LIST})",
        rf"({_ALONE}):\d{{4,5}}\b",
        r"(?<![A-Za-z0-9])((?:node|dgx|ip)-?\d{1,9}(?:-\d{1,9}){0,3})(?![A-Za-z0-9])",
    )
]
_DOMAIN = re.compile(
    r"(?<![\w.-])(?:[\w-]{1,63}\.){1,8}(?:com|net|org|edu|gov|io|ai|co|de|uk|fr|cn|ch|jp|ca|eu|cloud|internal"
    r"|local|localdomain|lan|corp|cluster|svc)\b(?![.-]?\w|\()",
    re.ASCII,
)
_HAS_A_HOSTS_FORM = re.compile(r".*\d.*|(?:.*-)?(?:node|worker|master|host|gpu|head)(?:-.*)?-[a-z]")
_SOMETHING_ELSE = re.compile(
    r"(?i)(?:(?:b?float|u?int|fp|bf|complex|rank|cuda|mlx|eth|ib|ipv|c10d|p2p|python|fsdp|sha|utf-)[\d_.]*|sm_\d+)"
    r"|localhost|none|that|this|the|an?|its|.*\.(?:py|pyx|cpp|cc|cu|h|hpp|c|log|out|err|txt|json|so)|torch\..*"
)


def find(text: str) -> Iterator[str]:
    names = [name for pattern in _SURE for name in _names(pattern, text)]
    names += [name for pattern in _LIKELY for name in _names(pattern, text) if _HAS_A_HOSTS_FORM.fullmatch(name)]
    return (name for name in (*names, *_DOMAIN.findall(text)) if not _SOMETHING_ELSE.fullmatch(name))


def _names(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    return (name.strip("`") for listed in pattern.findall(text) for name in re.split(", | and ", listed))
