"""`hangdoctor runs`: what has been recorded, and how each run ended."""

from __future__ import annotations

import shutil
import sys

from hangdoctor.cli import json_output, options


def runs(
    dir: options.DirToRead = None,
    json: json_output.Json = None,
) -> None:
    """List the runs, newest first, each with its start, script, ranks, length and outcome."""
    from hangdoctor import config
    from hangdoctor.report import runs as report
    from hangdoctor.report.escape import one_line
    from hangdoctor.report.masking import masked
    from hangdoctor.watch.run_folders import places
    from hangdoctor.watch.runs import list_runs

    folder = config.load("run", dir=dir).settings.dir
    found = masked(list_runs(folder))
    json_output.save(json, report.as_json(found))
    if json == "-":
        json_output.show(report.as_json(found))
    elif found:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 80
        json_output.show("".join(f"{line}\n" for line in report.table(found, width)))
    else:
        json_output.show(
            one_line(f"no runs in {' or '.join(map(str, places(folder))) or 'the default folders'}") + "\n"
        )
