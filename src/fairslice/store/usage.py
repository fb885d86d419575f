"""Reads the budgets' recent GPU time from the database.

It also keeps what cannot be derived later: each budget's past entitlement, and a job's demand
before it was changed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    Text,
    and_,
    bindparam,
    cast,
    delete,
    func,
    insert,
    not_,
    or_,
    select,
    true,
)

from fairslice.accounting.usage import charged_gpu_ms
from fairslice.accounting.usage_report import Entitlement
from fairslice.model.jobs import Job, JobState
from fairslice.model.resources import MILLI
from fairslice.model.runs import Run
from fairslice.model.units import Millis
from fairslice.store import usage_totals
from fairslice.store.codec import load, stream
from fairslice.store.schema import charges, entitlements, jobs, lease, past_demand, runs
from fairslice.store.usage_spans import ASKS_SINCE, JOB_SIZE

_BATCH_SIZE = 500
_STORED_DEMAND = select(
    *jobs.c["id", "pool", "budget_id"],
    JOB_SIZE.label("gpus"),
    and_(jobs.c.budget_id.is_not(None), jobs.c.min_runtime > 0, ~jobs.c.blocked).label("asks"),
    ASKS_SINCE.label("since"),
    select(lease.c.clock).scalar_subquery().label("now"),
).where(jobs.c.id.in_(bindparam("ids", expanding=True)), ~jobs.c.gated)


@dataclass(slots=True)
class Usage:
    funded_gpu_ms: float = 0
    unfunded_gpu_ms: float = 0
    gpus_held: int = 0
    jobs_waiting: int = 0

    def add(self, other: "Usage") -> None:
        self.funded_gpu_ms += other.funded_gpu_ms
        self.unfunded_gpu_ms += other.unfunded_gpu_ms
        self.gpus_held += other.gpus_held
        self.jobs_waiting += other.jobs_waiting


def usage_by_budget(
    connection: Connection, since: Millis, now: Millis, pool: str | None = None
) -> dict[int, Usage]:
    usage: dict[int, Usage] = defaultdict(Usage)

    def in_pool(table: Table) -> ColumnElement[bool]:
        return true() if pool is None else table.c.pool == pool

    def add(budget_id: int, funded: bool, gpu_ms: float) -> None:
        usage[budget_id].add(Usage(gpu_ms, 0) if funded else Usage(0, gpu_ms))

    # Nearly all runs lie wholly inside the interval and have one rate. The database adds those up.
    overlaps = and_(_overlaps(since, now), in_pool(runs))
    is_plain = and_(
        runs.c.assigned_at >= since,
        func.coalesce(runs.c.ended_at, now + 1) <= now,
        cast(runs.c.earlier_rates, Text) == "[]",
    )
    group = runs.c["budget_id", "funded"]
    total = func.sum(runs.c.rate * (runs.c.ended_at - runs.c.assigned_at))
    plain = select(*group, total.label("total")).where(overlaps, is_plain).group_by(*group)
    for row in connection.execute(plain):
        add(row.budget_id, row.funded, int(row.total) / MILLI)
    others = select(*group, *runs.c["rate", "earlier_rates", "assigned_at", "ended_at"])
    run: Any
    for run in connection.execute(others.where(overlaps, not_(is_plain))):
        add(run.budget_id, run.funded, charged_gpu_ms(run, since, now))

    billed = select(charges.c.budget_id, charges.c.gpu_ms).where(
        charges.c.at > since, charges.c.at <= now
    )
    for budget_id, gpu_ms in connection.execute(billed.where(in_pool(charges))):
        usage[budget_id].funded_gpu_ms += gpu_ms

    live = (
        select(jobs.c.budget_id, jobs.c.state, func.count(), func.sum(JOB_SIZE))
        .where(jobs.c.ended_at.is_(None), in_pool(jobs))
        .group_by(jobs.c.budget_id, jobs.c.state)
    )
    for budget_id, state, count, gpus in connection.execute(live):
        if state == JobState.WAITING:
            usage[budget_id].jobs_waiting += count
        else:
            usage[budget_id].gpus_held += gpus
    return usage


def charged_by_budget(
    connection: Connection, pool: str, since: Millis, until: Millis
) -> dict[int, float]:
    usage = usage_by_budget(connection, since, until, pool)
    return {budget_id: each.funded_gpu_ms for budget_id, each in usage.items()}


def record_entitlement(connection: Connection, pool: str, gpus: Entitlement, now: Millis) -> None:
    of_pool, value = entitlements.c.pool == pool, {str(key): each for key, each in gpus.items()}
    latest = select(entitlements.c.gpus).where(of_pool).order_by(entitlements.c.at.desc())
    if connection.execute(latest.limit(1)).scalar() != value:
        connection.execute(delete(entitlements).where(of_pool, entitlements.c.at == now))
        if not connection.execute(latest.limit(1)).first():
            usage_totals.outdate(connection, 0)  # A pool's first also stands for the time before.
        connection.execute(insert(entitlements).values(pool=pool, at=now, gpus=value))


def _overlaps(since: Millis, until: Millis) -> ColumnElement[bool]:
    return or_(runs.c.ended_at.is_(None), runs.c.ended_at > since) & (runs.c.assigned_at < until)


def runs_between(connection: Connection, since: Millis, until: Millis) -> Iterator[Run]:
    return stream(connection, Run, select(runs).where(_overlaps(since, until)))


def jobs_since(connection: Connection, since: Millis, limit: int) -> list[Job]:
    """The latest of those that had not ended by then, oldest first."""
    query = select(jobs).where(or_(jobs.c.ended_at.is_(None), jobs.c.ended_at > since))
    return load(connection, Job, query.order_by((jobs.c.id + 0).desc()).limit(limit))[::-1]


def keep_past_demand(connection: Connection, changed: Mapping[int, Job]) -> None:
    """Call it before the jobs are stored: a change must not rewrite what was asked for so far."""
    ids = [job.id for job in changed.values() if job.ended_at is None]
    for first in range(0, len(ids), _BATCH_SIZE):
        periods = []
        for row in connection.execute(_STORED_DEMAND, {"ids": ids[first : first + _BATCH_SIZE]}):
            job, gpus = changed[row.id], row.gpus * bool(row.asks)
            asked = (job.pool, job.request.budget_id, job.size * (job.funded and not job.blocked))
            if asked != (row.pool, row.budget_id, gpus) and row.since < row.now:
                before = {"pool": row.pool, "budget_id": row.budget_id, "gpus": gpus}
                periods.append({"job_id": row.id, "since": row.since, "until": row.now, **before})
        if periods:
            connection.execute(insert(past_demand), periods)


def keep_demand_of_ended(connection: Connection, job_id: int, now: Millis) -> None:
    """Call it before the job is requeued. It asked for nothing between its end and now."""
    life = select(*jobs.c["submitted_at", "ended_at"]).where(jobs.c.id == job_id)
    submitted_at, ended_at = connection.execute(life).one()
    usage_totals.outdate(connection, submitted_at)  # It may become resumable, or unfunded.
    for row in connection.execute(_STORED_DEMAND, {"ids": [job_id]}).all():
        job = {"job_id": job_id, "pool": row.pool, "budget_id": row.budget_id}
        pause = max(row.since, ended_at)
        for since, until, gpus in ((row.since, pause, row.gpus * bool(row.asks)), (pause, now, 0)):
            if since < until:
                period = {"since": since, "until": until, "gpus": gpus}
                connection.execute(insert(past_demand), job | period)
