"""The row of `hangdoctor runs` for a folder of `attach`. That holds no report, so its stacks are judged again."""

from __future__ import annotations

import os
from dataclasses import replace

from hangdoctor import rundir
from hangdoctor.model.listed_runs import ListedRun, ListedState
from hangdoctor.model.log_events import StacksDumped
from hangdoctor.sources.limits import Refused


def listed(row: ListedRun) -> ListedRun | None:
    """None if its folder holds no stacks that can be read. Raises OSError."""
    from hangdoctor.analysis.diagnose.logs import analyze_logs  # slow to import, and most lists need none of it
    from hangdoctor.sources.json_documents import read_documents

    folder = row.folders[0]
    names, files = os.listdir(folder), rundir.attached_stacks(folder)
    try:
        events = [event for file in files for event in read_documents(file.name, file.read_bytes())]
    except Refused:
        return None
    ranks = [event for event in events if isinstance(event, StacksDumped)]
    if not ranks:
        return None
    scripts = (
        thread.stack.user[-1].file for rank in ranks for thread in rank.threads if thread.main and thread.stack.user
    )
    has_dumps = any(name.startswith("dump_rank_") for name in names)  # they may say otherwise, and are slow to read
    judged = None if has_dumps else analyze_logs(events)
    findings = [*judged.stated, *judged.inferred] if judged else []
    return replace(
        row,
        state=ListedState.ATTACHED,
        started=ranks[0].sampled or rundir.time_in_name(folder),
        script=next(scripts, None),
        ranks=max(len(ranks), *(rank.world_size or 0 for rank in ranks)),
        kind=findings[0].kind if findings else None,
    )
