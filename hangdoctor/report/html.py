"""One offline page of under 5 MB. Text from the job reaches it only as JSON, and its script only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from pathlib import Path
from string import Template

from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.report import terminal
from hangdoctor.report.json import inert
from hangdoctor.report.view import View
from hangdoctor.report.wording import headline

MOST_DATA_BYTES = 4_500_000
_SIZES = (64, 32, 16, 8, 4)  # the first whose data fits is used
_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("dom.js", "inspector.js", "timeline.js", "graph.js", "plot.js", "page.js")


def text(diagnosis: Diagnosis) -> str:
    for room in _SIZES:
        data = inert(json.dumps(View(diagnosis, room).data(), separators=(",", ":"))).replace("<", r"\u003c")
        if len(data) <= MOST_DATA_BYTES:
            break
    style, script = _asset("page.css"), "".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        title=headline(diagnosis)[0],
        style=style,
        screen=html.escape(terminal.text(diagnosis)).encode("ascii", "xmlcharrefreplace").decode(),
        data=data,
        script=script,
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="ascii")


def _digest(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
