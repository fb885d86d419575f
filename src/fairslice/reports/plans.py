"""Plans and services for a terminal, and the timetable of a plan that the pages draw too."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import groupby
from string import ascii_lowercase, ascii_uppercase, digits

from fairslice.model.errors import abridge
from fairslice.model.plan_views import PlanView, ServiceView, SlotView, VersionView
from fairslice.model.text import printable
from fairslice.model.units import counted
from fairslice.planning.problem import Plan, Problem
from fairslice.reports.terminal import labelled_lines, local_time, table

_MAX_TICKS = 8

_MAX_CHART_WIDTH = 96
_LETTERS = {"replica": ascii_lowercase, "block": ascii_uppercase + digits}
_ORDINARY, _FREE, _OTHER = "=", "·", "#"


@dataclass(frozen=True, slots=True)
class Bar:
    """Times are fractions of the horizon. `kind` is block, replica or job."""

    name: str
    kind: str
    first_row: int
    rows: int
    start: float
    end: float
    team: str = ""


@dataclass(frozen=True, slots=True)
class Timetable:
    rows: list[str]
    ticks: list[tuple[float, str]]
    steps: int
    bars: list[Bar]

    def room_after(self, bar: Bar) -> float:
        """Until the next labelled bar in its first row."""
        beside = (b for b in self.bars if b.first_row <= bar.first_row < b.first_row + b.rows)
        later = (b.start for b in beside if b.kind != "job" and b.start > bar.start)
        return min(later, default=1) - bar.end


def timetable_of_problem(problem: Problem, plan: Plan) -> Timetable:
    steps, bars = problem.steps, []
    for service, held in plan.services.items():
        for gpu in sorted(set().union(*held)):
            start = 0
            for has_it, run in groupby(gpu in gpus for gpus in held):
                end = start + len(list(run))
                if has_it:
                    bars.append(Bar(service, "replica", gpu, 1, start / steps, end / steps))
                start = end
    for block in problem.blocks:
        if at := plan.blocks.get(block.id):
            end = min(steps, at.start + block.length(at.gpus))
            bars.append(
                Bar(block.id, "block", at.first_gpu, at.gpus, at.start / steps, end / steps)
            )
    ticks = [(step / steps, str(step)) for step in range(0, steps, -(-steps // _MAX_TICKS))]
    return Timetable([f"GPU {gpu}" for gpu in range(problem.gpus)], ticks, steps, bars)


def timetable_of_pool(
    view: PlanView, zone: tzinfo | None = None, only_planned_nodes: bool = False
) -> Timetable:
    """The scheduler reserves counts of GPUs, so a row is any one of its node's GPUs."""
    begin, finish = datetime.fromisoformat(view.start), datetime.fromisoformat(view.end)

    def place(timestamp: str) -> float:
        return min(1, max(0, (datetime.fromisoformat(timestamp) - begin) / (finish - begin)))

    by_node: dict[str, list[SlotView]] = {node: [] for node in view.nodes}
    for slot in sorted(view.stays, key=lambda s: (place(s.start), s.kind != "replica", s.name)):
        for node in slot.nodes:
            by_node[node].append(slot)
    rows: list[str] = []
    bars: list[Bar] = []
    for node, gpus in view.nodes.items():
        if only_planned_nodes and all(slot.kind == "job" for slot in by_node[node]):
            continue
        free_at = [0.0] * gpus
        for slot in by_node[node]:
            start, end = place(slot.start), place(slot.end)
            lanes = sorted(range(gpus), key=lambda n: max(start, free_at[n]))[: slot.nodes[node]]
            name = slot.name if slot.kind == "replica" else f"{slot.name} (job {slot.job_id})"
            for first, count in _adjacent(sorted(lanes)) if start < end else ():
                free_at[first : first + count] = [end] * count
                row, team = len(rows) + first, slot.budget or ""
                bars.append(Bar(name, slot.kind, row, count, start, end, team))
        rows += [node] * gpus
    seconds = (finish - begin).total_seconds()
    return Timetable(
        rows, _clock_ticks(begin, seconds, zone), round(seconds / view.step_seconds), bars
    )


def _adjacent(lanes: list[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(lanes), key=lambda pair: pair[1] - pair[0]):
        together = [lane for _, lane in run]
        yield together[0], len(together)


def _clock_ticks(begin: datetime, seconds: float, zone: tzinfo | None) -> list[tuple[float, str]]:
    gaps = (10, 30, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86_400)
    gap = next((gap for gap in gaps if seconds / gap <= _MAX_TICKS), round(seconds / _MAX_TICKS))
    local = begin.astimezone(zone)
    since_midnight = (local - local.replace(hour=0, minute=0, second=0, microsecond=0)).seconds
    pattern = "%H:%M:%S" if gap < 60 else "%H:%M" if gap < 86_400 else "%d %b"
    first = begin.timestamp() // 1
    return [
        (offset / seconds, datetime.fromtimestamp(first + offset, zone).strftime(pattern))
        for offset in range(-since_midnight % gap, int(seconds), gap)
    ]


def summary_of(problem: Problem, plan: Plan) -> str:
    text = f"Value {plan.value:,.1f}"
    if plan.bound is not None:
        text += f" (no plan can exceed {plan.bound:,.1f})"
    text += f", utilization {plan.utilization:.1%}"
    if problem.services:
        text += f", {counted(plan.shortfall_gpu_steps, 'GPU-step')} of demand unmet"
    return text + "."


def chart(timetable: Timetable, width: int | None) -> str:
    """Rows that look the same are drawn once."""
    margin = max(len(printable(row)) for row in timetable.rows) + 7
    room = max(24, min(_MAX_CHART_WIDTH, (width or 100) - margin))
    columns = room // timetable.steps * timetable.steps or room
    grid, symbols = [[_FREE] * columns for _ in timetable.rows], _symbols(timetable)
    for bar in timetable.bars:
        first = min(columns - 1, round(bar.start * columns))
        length = max(1, round(bar.end * columns) - first)
        for row in grid[bar.first_row : bar.first_row + bar.rows]:
            row[first : first + length] = symbols.get((bar.kind, bar.name), _ORDINARY) * length
    axis = ""
    for at, label in timetable.ticks:
        if round(at * columns) >= len(axis) and round(at * columns) + len(label) < columns + 4:
            axis = f"{axis.ljust(round(at * columns))}|{label} "
    lines = [" " * margin + axis.rstrip()]
    is_numbered = len(set(timetable.rows)) == len(timetable.rows)
    pairs = zip(timetable.rows, map("".join, grid), strict=True)
    for (_, cells), same in groupby(pairs, lambda pair: ("" if is_numbered else pair[0], pair[1])):
        labels = [label for label, _ in same]
        more = f"-{labels[-1].split()[-1]}" if is_numbered else f" x{len(labels)}"
        lines.append(printable(labels[0] + more * (len(labels) > 1)).ljust(margin) + cells)
    legend = [f"{s} {printable(name)}" for (_, name), s in symbols.items() if s != _OTHER]
    legend += [f"{_OTHER} others"] if _OTHER in symbols.values() else []
    legend += (
        [f"{_ORDINARY} protected jobs"] if any(b.kind == "job" for b in timetable.bars) else []
    )
    return "\n".join([*lines, "", *_flowed([*legend, f"{_FREE} free"], margin + columns)])


def _symbols(timetable: Timetable) -> dict[tuple[str, str], str]:
    symbols = {}
    for kind, letters in _LETTERS.items():
        names = dict.fromkeys(bar.name for bar in timetable.bars if bar.kind == kind)
        for number, name in enumerate(names):
            symbols[kind, name] = letters[number : number + 1] or _OTHER
    return symbols


def _flowed(entries: list[str], width: int) -> list[str]:
    lines = [entries[0]]
    for entry in entries[1:]:
        if len(lines[-1]) + 3 + len(entry) > width:
            lines.append(entry)
        else:
            lines[-1] += f"   {entry}"
    return lines


def left_out(problem: Problem, plan: Plan) -> list[str]:
    names = [block.id for block in problem.blocks if block.id not in plan.blocks]
    return [f"Left out: {abridge(names)}."] if names else []


def solved(problem: Problem, plan: Plan, width: int | None) -> str:
    notes = map(printable, [summary_of(problem, plan), *left_out(problem, plan)])
    return "\n".join([chart(timetable_of_problem(problem, plan), width), "", *notes])


def unplaced(view: PlanView) -> list[str]:
    return [f"Job {job_id}: {why}" for job_id, why in view.left_out.items()]


def live(views: Sequence[PlanView], width: int | None) -> str:
    if not any(view.left_out or any(s.kind != "job" for s in view.stays) for view in views):
        return "Nothing is planned. See 'fairslice submit --block' and 'fairslice service create'."
    return "\n\n".join(
        "\n".join(
            [
                printable(f"Pool {view.pool}"),
                chart(timetable_of_pool(view), width),
                *map(printable, unplaced(view)),
            ]
        )
        for view in views
    )


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{round(rate, 2):g}/s"


def _ready(service: ServiceView) -> int:
    return sum(replica.ready for replica in service.replicas)


def services_table(services: Sequence[ServiceView], width: int | None) -> str:
    if not services:
        return "There are no services. 'fairslice service create' makes one."
    rows = (
        (
            *(s.name, s.budget, s.gpus, _ready(s), s.wanted_replicas, _rate(s.rate), s.url or "-"),
            s.problem or next(iter(s.warnings), ""),
        )
        for s in services
    )
    header = ("NAME", "BUDGET", "GPUS", "READY", "WANTED", "RATE", "URL", "PROBLEM")
    return table(header, rows, right=header[2:6], width=width)


def service_details(service: ServiceView) -> str:
    swap = f", changing by at most {service.max_swap} a step" if service.max_swap else ""
    known = {
        "Service": f"{service.name}, of {service.owner}, with weight {service.weight}",
        "URL": f"{service.url}{', which needs its token' * service.requires_token}"
        if service.url
        else "",
        "Token": f"{service.token} (shown only now)" if service.token else "",
        "Pays": f"Budget {service.budget}, for as long as each replica holds its GPUs",
        "Replicas": f"{_ready(service)} ready and {service.wanted_replicas} wanted; "
        f"from {service.min_replicas} to {service.max_replicas}{swap}",
        "Each": f"{counted(service.gpus, 'GPU')} in pool {service.pool}, "
        f"for {_rate(service.capacity)}",
        "Traffic": f"{_rate(service.rate)} at {local_time(service.rate_at)}"
        if service.rate_at
        else "None yet",
        "Query": service.query or "",
        "Expected": [
            f"{_rate(surge.rate)} from {local_time(surge.start)} to {local_time(surge.end)}"
            for surge in service.surges
        ],
        "Problem": service.problem or "",
        "Warning": service.warnings,
        "Versions": [_version_line(each) for each in service.versions[::-1]],
        "Image": service.image or "",
        "Command": shlex.join(service.command) or "hidden",
    }
    rows = [
        (r.job_id, r.state, "yes" if r.ready else "no", r.node or "-", r.address or "-", r.version)
        for r in service.replicas
    ]
    header = ("JOB", "STATE", "READY", "NODE", "ADDRESS", "VERSION")
    listing = table(header, rows, right=("JOB", "VERSION"))
    return labelled_lines(known) + (f"\n\n{listing}" if rows else "")


def _version_line(version: VersionView) -> str:
    code = f"snapshot {version.snapshot[:12]}" if version.snapshot else "no snapshot"
    return f"{version.number}: {version.state}, made at {local_time(version.created)}, with {code}"
