"""Usage reports: the GPU time that was owed, received, idle and lost, by period and group.

All sums are integers, so a period has the same figures however it is cut into pieces.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fairslice.accounting.usage import ChargedRun, rate_periods
from fairslice.model.budgets import BudgetTree
from fairslice.model.resources import MILLI
from fairslice.model.runs import Cause, Charge
from fairslice.model.units import HOUR, NEVER, Millis, rfc3339
from fairslice.model.views import UsageView

GPU = 10**9
"""The unit of the rates here. A share is a fraction of a GPU, and people divide it further."""
OWED, FUNDED, UNFUNDED, IDLE, LOST, DEMAND = _COLUMNS = range(6)
_STOPPED_BY_US = (Cause.PREEMPTED, Cause.DRAINED, Cause.MOVED, Cause.RESIZED)

Entitlement = dict[int, float]
"""The GPUs of one pool that each leaf budget's share comes to."""
Spender = tuple[str, int | None, str]
"""A pool, a budget and a person."""
Totals = dict[Spender, list[int]]
"""For each column, the rate times the milliseconds."""
Span = tuple[Spender, int, int, Millis, Millis]
"""Whose it is, the column, the rate, the start and the end."""


class Demand(NamedTuple):
    """A funded job's wish for GPUs, whether it waited or ran."""

    pool: str
    budget_id: int
    owner: str
    gpus: int
    start: Millis
    end: Millis

    @property
    def span(self) -> Span:
        spender = (self.pool, self.budget_id, self.owner)
        return spender, DEMAND, self.gpus * GPU, self.start, self.end


class ReportedRun(ChargedRun, Protocol):
    """The fields of a run that a report depends on. A database row will do."""

    number: int
    pool: str
    budget_id: int | None
    owner: str
    funded: bool
    cause: Cause | None
    notice_at: Millis | None
    idle_since: Millis | None
    idle_spells: tuple[tuple[Millis, Millis], ...]


@dataclass(frozen=True, slots=True)
class UsageQuery:
    since: Millis
    until: Millis
    periods: dict[Millis, str] | None
    by: Collection[str]
    budget_ids: Collection[int] | None = None
    person: str | None = None
    pool: str | None = None
    cuts: Collection[Millis] = ()
    """Those of `since` and `until` that fall inside a period."""

    @property
    def edges(self) -> list[Millis]:
        return [*(self.periods or [self.since]), self.until]


def run_spans(run: ReportedRun, restart_cost: Millis, saves_nothing: bool) -> Iterator[Span]:
    """With `saves_nothing`, a stop loses all of its work."""
    start, end = run.assigned_at, NEVER if run.ended_at is None else run.ended_at
    parts = [(FUNDED if run.funded else UNFUNDED, start, end)]
    parts += [(IDLE, since, until) for since, until in run.idle_spells]
    if run.idle_since is not None:
        parts.append((IDLE, run.idle_since, end))
    worked_until = end
    if run.cause in _STOPPED_BY_US and run.notice_at is not None:
        worked_until = start if saves_nothing else run.notice_at
        parts.append((LOST, worked_until, end))
    if run.number > 1:
        parts.append((LOST, start, min(worked_until, start + restart_cost)))
    spender = (run.pool, run.budget_id, run.owner)
    for rate, begins, ends in rate_periods(run):
        for column, since, until in parts:
            yield spender, column, rate * (GPU // MILLI), max(begins, since), min(ends, until)


def charge_span(charge: Charge) -> Span:
    spender = (charge.pool, charge.budget_id, charge.owner)
    return spender, FUNDED, charge.gpu_ms * GPU, charge.at - 1, charge.at


def owed_spans(
    demands: Iterable[Demand], entitlements: Mapping[str, Sequence[tuple[Millis, Entitlement]]]
) -> Iterator[Span]:
    """At each moment a budget is owed the lesser of its share and its demand."""
    steps: dict[tuple[str, int], list[tuple[Millis, str, int]]] = defaultdict(list)
    for pool, budget_id, person, gpus, start, end in demands:
        if start < end:
            steps[pool, budget_id] += [(start, person, gpus * GPU), (end, person, -gpus * GPU)]
    for (pool, budget_id), changes in steps.items():
        shares = entitlements.get(pool) or [(0, {})]
        times = [at for at, _ in shares]
        wanted, since = Counter[str](), 0
        for at, person, gpus in sorted([*changes, *((at, "", 0) for at in times)]):
            if wanted and at > since:
                due = shares[max(0, bisect_right(times, since) - 1)][1].get(budget_id, 0)
                for each, part in _divide_evenly(round(due * GPU), wanted):
                    yield (pool, budget_id, each), OWED, part, since, at
            since = at
            wanted[person] += gpus
            if not wanted[person]:
                del wanted[person]


def _divide_evenly(gpus: int, wanted: Counter[str]) -> Iterator[tuple[str, int]]:
    """People share alike, and what one does not want goes to the others."""
    for served, (demand, person) in enumerate(sorted(zip(wanted.values(), wanted, strict=True))):
        part = min(demand, gpus // (len(wanted) - served))
        gpus -= part
        yield person, part


def totals_between(edges: Sequence[Millis], spans: Iterable[Span]) -> list[Totals]:
    """One for each of the periods that lie between the edges."""
    periods: list[Totals] = [defaultdict(lambda: [0] * len(_COLUMNS)) for _ in edges[1:]]
    first, last = edges[0], edges[-1]
    for spender, column, rate, start, end in spans:
        start, end = max(start, first), min(end, last)
        while start < end and rate:
            period = bisect_right(edges, start)
            cut = min(end, edges[period])
            periods[period - 1][spender][column] += rate * (cut - start)
            start = cut
    return [dict(totals) for totals in periods]


def net_totals(plus: Iterable[Totals], minus: Iterable[Totals] = ()) -> Totals:
    terms: dict[Spender, list[list[int]]] = defaultdict(list)
    for totals in plus:
        for spender, figures in totals.items():
            terms[spender].append(figures)
    for totals in minus:
        for spender, figures in totals.items():
            terms[spender].append([-figure for figure in figures])
    sums = ((spender, list(map(sum, zip(*own, strict=True)))) for spender, own in terms.items())
    return {spender: figures for spender, figures in sums if any(figures)}


def first_difference(before: Iterable[Span], after: Iterable[Span]) -> Millis:
    """Up to this time the two add up to the same."""
    steps = Counter[tuple[Millis, Spender, int]]()
    for sign, spans in ((-1, before), (1, after)):
        for spender, column, rate, start, end in spans:
            if start < end:
                steps[start, spender, column] += sign * rate
                steps[end, spender, column] -= sign * rate
    return min((step[0] for step, change in steps.items() if change), default=NEVER)


def usage_rows(
    query: UsageQuery, budgets: BudgetTree, periods: Sequence[Totals]
) -> Iterator[UsageView]:
    """One for each period and group that had any use or demand."""
    spenders = {spender for totals in periods for spender in totals}
    groups = {spender: _group(query, budgets, spender) for spender in spenders}
    names, edges = list(query.periods.values()) if query.periods else [None], query.edges
    for name, since, until, totals in zip(names, edges[:-1], edges[1:], periods, strict=True):
        span = (rfc3339(since), rfc3339(until), since in query.cuts or until in query.cuts)
        terms = defaultdict(list)
        for spender, figures in totals.items():
            if group := groups[spender]:
                terms[group].append(figures)
        for (pool, path, person), own in sorted(terms.items()):
            owed, funded, unfunded, idle, lost, _ = (
                round(sum(column) / (GPU * HOUR), 6) for column in zip(*own, strict=True)
            )
            hours = (owed, round(funded + unfunded, 6), funded, unfunded, idle, lost)
            yield UsageView(name, pool, path, person, *hours, *span)


def _group(
    query: UsageQuery, budgets: BudgetTree, spender: Spender
) -> tuple[str | None, ...] | None:
    """Its pool, budget's path and person, each None unless the report is grouped by it.

    None if the query leaves it out.
    """
    pool, budget_id, person = spender
    is_wanted = (
        query.pool in (None, pool)
        and query.person in (None, person)
        and (query.budget_ids is None or budget_id in query.budget_ids)
    )
    path = "" if budget_id is None else budgets.path(budget_id)
    labels = {"pool": pool, "budget": path, "person": person}
    group = tuple(label if name in query.by else None for name, label in labels.items())
    return group if is_wanted else None
