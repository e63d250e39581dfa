"""`--redact`: leaves out source text, hosts, addresses and the folders of paths, even inside sentences."""

from __future__ import annotations

import ipaddress
import re
import socket
from dataclasses import replace
from functools import cache
from typing import TypeVar

from hangdoctor.model.diagnosis import Diagnosis, Excerpt, SourceLine
from hangdoctor.report import host_names
from hangdoctor.report.texts import rewritten, texts_of

T = TypeVar("T")
LEFT_OUT = "(source left out)"
_IDENTIFIERS = ("op", "state", "package", "function", "accident")  # fields that stay, even if a host has that name
_OUR_WORDS = ("node", "host", "rank", "job", "worker", "store")  # these stay in sentences, likewise

_IN_PATH = r"""[^\s"'`()\[\]{}<>,;:=|]"""
# One pass, so that no alias is taken for a name.
_PART = re.compile(
    rf"""(?P<url>\b[a-z][a-z0-9+]{{0,15}}://(?:\[[\w:.%]{{1,60}}\])?[^\s"'`()\[\]<>,;]*(?<![.:]))
    | (?P<quoted>(?<=['"])~?/[^'"\n:]{{1,400}}(?=['"]))
    | (?P<ipv6>(?<![\w:])(?!c10d:)(?:[0-9a-fA-F]{{0,4}}:){{2,7}}
        (?:\d{{1,3}}(?:\.\d{{1,3}}){{3}}|[0-9a-fA-F]{{0,4}})(?!\w))
    | (?P<word>{_IN_PATH}+)""",
    re.VERBOSE,
)
_IPV4 = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_USER_AT = re.compile(r"[\w.+-]{1,64}@(?=[A-Za-z][\w-]*\.[A-Za-z])")
_URL = re.compile(r"(?P<scheme>\w[\w+]*://)(?:[^/]*@)?(?P<host>\[[^\]]*\]|[^/:?#]*)(?P<port>:\d+)?(?P<path>/[^?#]*)?")
_NAME_PIECE = re.compile(r"[A-Za-z0-9]+")
_LIBRARY = re.compile(r"(?:/(?:site|dist)-packages/|/lib(?:64)?/python\d\.\d+t?/(?!(?:site|dist)-packages/))")
_TORCH = re.compile(r"(?<![^/])torch/(?:csrc|distributed|nn|autograd|cuda|utils|optim|testing|multiprocessing|_\w+)/")
# Not any name with a dot: `john.doe` is a folder.
_FILE_NAME = re.compile(
    r".*\.(?:py[cx]?|ipynb|sh|c|cc|cpp|cu|cuh|h|hpp|so[.\d]*|log|out|err|txt|jsonl?|ya?ml|toml|xml|html|csv|pth?|ckpt"
    r"|bin|safetensors|pkl|np[yz]|parquet|arrow|idx|lock|tar|t?gz|xz|zst|zip|jpe?g|png|wav|mp4)"
    r"|(?:run|attach)-\d{8}-.*|python[\d.]*|\w*(?:rank|trace|dump)_?\d+"
)
_ABOVE_A_RUN = re.compile(r"(?<= in )/[^\n;]{1,400}?(?=/(?:run|attach)-\d{8}-)")
_TWO_WORDS = re.compile(r"\??[A-Za-z]+/[A-Za-z]+|[\d.]+[A-Za-z]{0,5}/(?:[\d.]+|s|it)|[\d./]+|/+")  # `NET/IB`, `7/8`
# The same for everybody: the system's, torch's, and those in our own advice.
_PUBLIC_PATH = re.compile(
    r"/dev/\w+|/(?:proc|sys)/[\w/.]*|/default_pg/[\d/]*(?:(?:cuda|cpu)[\d/]*)?|/shared/dir/rank_"
    r"|/tmp/nccl_trace_rank_\*?|~/\.cache/torch/comm_lib_trace_rank_\*?"
)
_PUBLIC_URL = re.compile(r"https://(?:(?:docs\.)?pytorch\.org|docs\.nvidia\.com|github\.com/pytorch)/[\w/.#-]*")
_ASSERTION = re.compile(r" at `assert\b[^`]*`")


class Redactor:
    """Aliases are numbered in the order in which they are first needed."""

    def __init__(self) -> None:
        self._hosts: dict[str, str] = {}  # each spelling, in lower case, and the name that it stands for
        self._files: set[str] = set()  # without their folders
        self._packages: set[str] = set()
        self._odd_folders: set[str] = set()  # those that would not pass for one word of a sentence, or for a path
        self._aliases: dict[str, dict[str, str]] = {"host": {}, "address": {}, "path": {}}
        self._add_host(socket.gethostname())

    def redacted(self, tree: T) -> T:
        self.learn_names(tree)
        return rewritten(tree, cache(self._field), _without_source)

    def line(self, line: str) -> str:
        for host in host_names.find(line):
            self._add_host(host)
        return self._sentence(line)

    def learn_names(self, tree: object) -> None:
        for name, text in texts_of(tree):
            if name in ("host", "hosts"):
                self._add_host(text)
            elif name == "package":
                self._packages.add(text)
            elif name in ("file", "root"):
                folder, _, file = f"{text}{'/' * (name == 'root')}".rpartition("/")
                self._files.add(file)
                if not re.fullmatch(f"{_IN_PATH}*", folder) or (_TWO_WORDS.fullmatch(folder) and folder.strip("./")):
                    self._odd_folders.add(folder)
            if name not in ("lines", "sources"):
                for host in host_names.find(text):
                    self._add_host(host)

    def _add_host(self, host: str) -> None:
        """`gpu7` and `gpu7.example.com` are one host. A domain such as `example.com` is not known by its first part."""
        name = host.lower()
        if name and name != "localhost" and not _is_address(name):
            short = name.partition(".")[0]
            is_machine = any(map(str.isdigit, short)) or "-" in short or name == socket.gethostname().lower()
            self._hosts[name] = short if is_machine else name
            if is_machine:
                self._hosts[short] = self._hosts[short.replace("-", "_")] = short

    def _field(self, name: str, text: str) -> str | None:
        if name == "root":
            return None
        if name in _IDENTIFIERS or text == LEFT_OUT:
            return text
        if name in ("host", "hosts"):
            return self._host(text)
        if name in ("file", "folder", "folders"):
            return self._path(text, is_file=name == "file")
        return self._sentence(text)

    def _sentence(self, text: str) -> str:
        for folder in sorted(self._odd_folders, key=len, reverse=True):
            if folder in text:
                text = re.sub(rf"(?<![\w./-]){re.escape(folder)}(?![\w-])", "/folder", text)
        return _PART.sub(self._part, _ABOVE_A_RUN.sub("/folder", _ASSERTION.sub("", text)))

    def _part(self, found: re.Match[str]) -> str:
        text = found[0]
        if found.lastgroup == "url":
            return self._url(text)
        if found.lastgroup == "ipv6":
            return self._address(text) if _is_address(text) else self._names(text)
        word = text.rstrip(".")
        in_quotes = found.string[found.start() - 1 : found.start()] in ("'", '"')
        is_path = "/" in word and (in_quotes or not _TWO_WORDS.fullmatch(word))
        return (self._path(word) if is_path else self._names(word)) + text[len(word) :]

    def _url(self, url: str) -> str:
        parts = _URL.match(url)
        if parts is None or _PUBLIC_URL.fullmatch(url):
            return url
        host, path = parts["host"].strip("[]"), parts["path"] or ""
        shown = f"/{self._path(path)}" if path.strip("/") else path
        return f"{parts['scheme']}{host and self._host(host)}{parts['port'] or ''}{shown}"

    def _path(self, path: str, *, is_file: bool = False) -> str:
        """A file's own name, or a library's file from its package on. What may be a folder gets an alias."""
        if _PUBLIC_PATH.fullmatch(path):
            return path
        name = path.replace("\\", "/").rpartition("/")[2]
        if is_file or _FILE_NAME.fullmatch(name) or (name and name in self._files):
            if _LIBRARY.search(path):
                return _LIBRARY.split(path)[-1]
            if "/" in path and path.partition("/")[0] in self._packages:
                return path
            in_torch = _TORCH.search(path)
            return path[in_torch.start() :] if in_torch else self._names(name)
        return self._alias("path", path.rstrip("/"))

    def _names(self, word: str) -> str:
        """Hosts and addresses may be parts of a word, as in `dmesg-gpu7.txt`."""
        word = _USER_AT.sub("", word) if "@" in word else word
        pieces, shown, done = list(_NAME_PIECE.finditer(word)), [], 0
        for number, first in enumerate(pieces):
            ends = [piece.end() for piece in pieces[number : number + 16]] if first.start() >= done else []
            for end in reversed(ends):
                name = word[first.start() : end]
                if self._is_host(name, word) or _IPV4.match(word, first.start()) and _is_address(name):
                    shown += [word[done : first.start()], self._host(name)]
                    done = end
                    break
        return "".join([*shown, word[done:]])

    def _is_host(self, name: str, word: str) -> bool:
        """A host that is called `train` is not meant by `train.py` or `train_step`."""
        return name.lower() in self._hosts and (name == word or not name.isalpha()) and name not in _OUR_WORDS

    def _host(self, host: str) -> str:
        if _is_address(host):
            return self._address(host)
        self._add_host(host)
        return self._alias("host", self._hosts[host.lower()]) if host.lower() in self._hosts else host

    def _address(self, text: str) -> str:
        """A loopback address stays: it gives nothing away, and is often the fault."""
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        return text if address.is_loopback or address.is_unspecified else self._alias("address", str(address))

    def _alias(self, kind: str, name: str) -> str:
        known = self._aliases[kind]
        return known.setdefault(name, f"{kind}-{len(known) + 1}")


def _without_source(node: object) -> object:
    if isinstance(node, Diagnosis):
        return replace(node, sources=())
    if isinstance(node, Excerpt):
        return replace(node, lines=((node.line, LEFT_OUT),))
    return replace(node, text=LEFT_OUT) if isinstance(node, SourceLine) else node


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
