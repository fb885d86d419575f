"""How the budgets are used: each budget with its share and balance, and usage reports."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from fairslice.accounting.usage_report import UsageQuery
from fairslice.clock import wall_clock
from fairslice.formats.dates import Period, periods, start_of
from fairslice.model.errors import InvalidInput
from fairslice.model.requests import ProtectionRules
from fairslice.model.units import SECOND, millis_of
from fairslice.model.views import BudgetView, UsageView
from fairslice.server.context import Filter, Server
from fairslice.server.shares import ShareSnapshot
from fairslice.server.validation import Label, Moment
from fairslice.store.usage import Usage, usage_by_budget
from fairslice.store.usage_totals import usage_report

router = APIRouter(tags=["budgets"])


@router.get("/budgets")
def list_budgets(server: Server, pool: Filter = None) -> list[BudgetView]:
    """Each budget comes before its children, and its figures include theirs."""
    snapshot = server.loop.read(ShareSnapshot.of)
    if pool is not None:
        snapshot.require_pool(pool)
    with server.database.reading() as connection:
        usage = usage_by_budget(
            connection, snapshot.now - snapshot.settings.window, snapshot.now, pool
        )
    return list(budget_views(snapshot, usage, pool))


@router.get("/usage")
def get_usage(
    server: Server,
    since: Annotated[
        Moment | None, Query(description="By default a window ago, or its period's start.")
    ] = None,
    until: Moment | None = None,
    by: Annotated[list[Literal["budget", "person", "pool"]] | None, Query()] = None,
    period: Period | None = None,
    time_zone: Annotated[Label, Query(description="Where the periods begin at midnight.")] = "UTC",
    budget: Filter = None,
    person: Filter = None,
    pool: Filter = None,
) -> list[UsageView]:
    """One row for each period and group that had any use or demand."""
    end = min(wall_clock(), millis_of(until)) if until else wall_clock()
    start = millis_of(since) if since else end - server.loop.settings.window
    if period and not since:
        start = start_of(start, period, time_zone)
    if start >= end:
        raise InvalidInput("since: it must be in the past, and before 'until'.")
    query = UsageQuery(
        start,
        end,
        periods(start, end, period, time_zone) if period else None,
        by or ["budget"],
        None if budget is None else set(server.loop.budgets.ids_below(budget)),
        person,
        pool,
        [edge for edge in (start, end) if period and start_of(edge, period, time_zone) != edge],
    )
    return server.workers.reports.run(usage_report, query)


def budget_views(
    snapshot: ShareSnapshot, own_usage: dict[int, Usage], pool: str | None = None
) -> Iterator[BudgetView]:
    """The balance is the budget's part of all funded time in the window, less what it used."""
    budgets, parts = snapshot.budgets, snapshot.parts(pool)
    totals = {budget.id: Usage() for budget in budgets.with_closed()}
    for budget_id in totals.keys() & own_usage.keys():
        for budget in budgets.lineage(budget_id):
            totals[budget.id].add(own_usage[budget_id])
    all_funded = sum(usage.funded_gpu_ms for usage in own_usage.values())
    granted: Counter[int] = Counter()
    for grant in snapshot.grants:
        if pool in (None, grant.pool):
            granted[grant.budget_id] += grant.gpu_ms - grant.spent_gpu_ms
    for budget in budgets:
        usage, part = totals[budget.id], parts[budget.id]
        rules = ProtectionRules.of(snapshot.settings, budgets, budget.id)
        yield BudgetView(
            path=budgets.path(budget.id),
            share=budget.share_in(pool or ""),
            share_of_pool=round(100 * part, 6),
            max_gpus=budget.max_gpus,
            managers=list(budget.managers),
            members=list(budget.members),
            shared_priority=budget.shared_priority,
            gpus_held=usage.gpus_held,
            jobs_waiting=usage.jobs_waiting,
            used_gpu_seconds=round(usage.funded_gpu_ms / SECOND, 6),
            unfunded_gpu_seconds=round(usage.unfunded_gpu_ms / SECOND, 6),
            balance_gpu_seconds=round((part * all_funded - usage.funded_gpu_ms) / SECOND, 3),
            pool_shares=budget.pool_shares,
            max_min_runtime_seconds=rules.max_min_runtime / SECOND,
            granted_gpu_seconds=granted[budget.id] / SECOND,
            max_runtime_seconds=rules.max_runtime / SECOND,
            default_resumable=rules.default_resumable,
        )
