"""Budgets, their edits, grants, requests and usage, in words, tables and CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from fairslice.formats.values import escape_formula
from fairslice.model.errors import abridge
from fairslice.model.text import printable
from fairslice.model.units import HOUR, SECOND, format_gpu_time
from fairslice.model.views import (
    BudgetView,
    EditView,
    GrantPreview,
    GrantView,
    RequestView,
    UsageView,
)
from fairslice.reports.terminal import duration, local_time, table

FIGURES = {
    "Owed": "owed",
    "Received": "received",
    "Funded": "funded",
    "Unfunded": "unfunded",
    "Idle": "idle",
    "Lost": "lost_to_restarts",
}
"""The heading and the field of each figure of usage."""
WHAT_FIGURES_MEAN = (
    "Owed is the lesser of share and demand at each moment.",
    "Received is funded plus unfunded, and includes what sat idle or was lost to stops.",
)


def budgets_tree(budgets: Sequence[BudgetView]) -> str:
    most = max(budget.used_gpu_seconds for budget in budgets)
    unit, size = ("hours", 3600) if most >= 3600 else ("seconds", 1)
    digits = 1 if size > 1 else 0
    rows = (
        (
            branch,
            f"{budget.share:g}%",
            f"{budget.share_of_pool:.3g}%",
            f"{budget.gpus_held}" + ("" if budget.max_gpus is None else f"/{budget.max_gpus}"),
            budget.jobs_waiting,
            f"{budget.used_gpu_seconds / size:,.{digits}f}",
            f"{budget.balance_gpu_seconds / size:+z,.{digits}f}",
            f"{budget.unfunded_gpu_seconds / size:,.{digits}f}",
        )
        for budget, branch in zip(budgets, branches([b.path for b in budgets]), strict=True)
    )
    header = ("BUDGET", "SHARE", "OF POOL", "GPUS", "WAITING", "USED", "BALANCE", "UNFUNDED")
    notes = [
        f"Time is in GPU-{unit} over the window. A positive balance is use below the budget's part."
    ]
    for budget in budgets:
        if left := budget.granted_gpu_seconds * SECOND:
            notes.append(printable(f"{budget.path} has {format_gpu_time(left)} of grants left."))
    return "\n".join([table(header, rows, right=header[1:]), "", *notes, *job_rules(budgets)])


def job_rules(budgets: Sequence[BudgetView]) -> list[str]:
    """What a job gets by default, once for all the budgets that are alike."""
    parents, alike = {b.path.rpartition("/")[0] for b in budgets}, defaultdict(list)
    for budget in budgets:
        if budget.path not in parents and budget.max_runtime_seconds:
            alike[budget.default_resumable, budget.max_runtime_seconds].append(budget.path)
    lines = []
    for (resumable, longest), paths in alike.items():
        jobs = "Jobs" if len(alike) == 1 else f"In {abridge(paths, 5)}, jobs"
        way = (
            "take turns by default; with --no-resume they are"
            if resumable
            else "run to their end by default, and are"
        )
        lines.append(printable(f"{jobs} {way} protected for up to {duration(longest)}."))
    return lines


def branches(paths: Sequence[str]) -> list[str]:
    """Draw paths, each listed before its children, as a tree."""
    last_child = {path.rpartition("/")[0]: path for path in paths}
    stems, drawn = {"": ""}, []
    for path in paths:
        parent, _, name = path.rpartition("/")
        fork, stem = ("└─ ", "   ") if last_child[parent] == path else ("├─ ", "│  ")
        drawn.append(stems[parent] + fork + name if parent else name)
        stems[path] = stems[parent] + stem if parent else ""
    return drawn


def edit(plan: EditView) -> str:
    if not plan.differences:
        return "No difference."
    return "\n".join(
        map(printable, [*plan.differences, *([""] if plan.effects else []), *plan.effects])
    )


def _hours(gpu_hours: float) -> str:
    return format_gpu_time(gpu_hours * HOUR)


def grant(made: GrantView) -> str:
    if made.state != "active":
        return printable(
            f"Grant {made.id} to {made.budget} is {made.state}, "
            f"after {_hours(made.spent_gpu_hours)} of {_hours(made.gpu_hours)}."
        )
    text = (
        f"Grant {made.id}: {made.budget} may use {_hours(made.gpu_hours)} beyond its share in pool "
        f"{made.pool} before {local_time(made.expires)}. Its share of its parent rises by "
        f"{made.boost:.3g} points for now, at its siblings' cost."
    )
    if made.reachable_gpu_hours < made.gpu_hours * 0.999:
        text += f" They can spare only about {_hours(made.reachable_gpu_hours)} by then."
    return printable(text)


def grant_preview(preview: GrantPreview) -> str:
    asked, reachable = _hours(preview.gpu_hours), _hours(preview.reachable_gpu_hours)
    text = f"{preview.budget} could use {asked} beyond its share in pool {preview.pool}."
    if preview.reachable_gpu_hours < preview.gpu_hours * 0.999:
        text = f"Only about {reachable} of the {asked} can reach {preview.budget} "
        text += f"in pool {preview.pool} by then."
    largest_first = sorted(preview.losses.items(), key=lambda loss: -loss[1])
    losses = [f"{path} ({_hours(gpu_hours)})" for path, gpu_hours in largest_first]
    return printable(f"{text} The time is taken from {abridge(losses, 6)}.")


def grants_table(grants: Sequence[GrantView]) -> str:
    rows = (
        (
            g.id,
            g.budget,
            g.pool,
            f"{g.gpu_hours:,.6g}",
            f"{g.spent_gpu_hours:,.1f}",
            f"+{g.boost:.3g}" if g.boost else "-",
            local_time(g.expires),
            g.state,
            g.author,
            g.reason,
        )
        for g in grants
    )
    header = (
        "ID",
        "BUDGET",
        "POOL",
        "GPU-HOURS",
        "SPENT",
        "POINTS",
        "BEFORE",
        "STATE",
        "BY",
        "REASON",
    )
    return table(header, rows, right=("ID", *header[3:6])) if grants else "No grants."


def request(asked: RequestView) -> str:
    text = f"Request {asked.id}, for {_hours(asked.gpu_hours)} in {asked.budget} "
    text += f"before {local_time(asked.before)}, "
    if asked.state == "open":
        return printable(f"{text}is with {abridge(asked.deciders, 4) or 'the admins'}.")
    return printable(f"{text}is {asked.state}.")


def requests_table(requests: Sequence[RequestView]) -> str:
    rows = (
        (
            *(r.id, r.author, r.budget, f"{r.gpu_hours:,.6g}", local_time(r.before), r.state),
            r.decided_by or abridge(r.deciders, 2) or "admins",
            r.reason + (f" Answer: {r.answer}" if r.answer else ""),
        )
        for r in requests
    )
    header = ("ID", "FROM", "BUDGET", "GPU-HOURS", "BEFORE", "STATE", "DECIDER", "REASON")
    return table(header, rows, right=("ID", "GPU-HOURS")) if requests else "No requests."


def usage_csv(rows: Sequence[UsageView], groups: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    span = ("since", "until", "partial") if "period" in groups else ()
    writer.writerow([*groups, *(f"{figure}_gpu_hours" for figure in FIGURES.values()), *span])
    for row in rows:
        figures = (f"{getattr(row, figure):.6f}" for figure in FIGURES.values())
        covered = (row.since, row.until, str(row.partial).lower()) if span else ()
        writer.writerow(
            [*(escape_formula(getattr(row, group)) for group in groups), *figures, *covered]
        )
    return text.getvalue().removesuffix("\n")


def _label(row: UsageView, group: str) -> str:
    return f"{getattr(row, group) or '-'}{' (partial)' * (row.partial and group == 'period')}"


def usage_table(
    rows: Sequence[UsageView], groups: Sequence[str], since: datetime, until: datetime
) -> str:
    span = f"from {local_time(since.isoformat())} to {local_time(until.isoformat())}"
    if not rows:
        return f"No GPU time was used or asked for {span}."
    totals = [sum(getattr(row, figure) for row in rows) for figure in FIGURES.values()]
    digits = 1 if max(totals) >= 10 else 3
    lines = [
        (
            *(_label(row, group) for group in groups),
            *(f"{getattr(row, f):,.{digits}f}" for f in FIGURES.values()),
        )
        for row in rows
    ]
    if len(rows) > 1:
        lines.append(
            ("total", *[""] * (len(groups) - 1), *(f"{each:,.{digits}f}" for each in totals))
        )
    header = [each.upper() for each in (*groups, *FIGURES)]
    figures = table(header, lines, right=header[len(groups) :])
    return f"{figures}\n\nGPU-hours {span}. " + "\n".join(WHAT_FIGURES_MEAN)
