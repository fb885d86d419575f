"""Reads what usage is summed from: runs, charges, demand and each budget's past entitlement."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    CompoundSelect,
    Connection,
    Integer,
    Select,
    and_,
    bindparam,
    exists,
    func,
    or_,
    select,
    union_all,
)

from fairslice.accounting.usage_report import (
    Demand,
    Entitlement,
    Span,
    Totals,
    charge_span,
    owed_spans,
    run_spans,
    totals_between,
)
from fairslice.model.runs import Charge
from fairslice.model.units import NEVER, Millis
from fairslice.store import lab
from fairslice.store.codec import load
from fairslice.store.schema import LONG, charges, entitlements, jobs, past_demand, runs

_BATCH_SIZE = 500
_SINCE, _UNTIL = bindparam("start", type_=BigInteger), bindparam("end", type_=BigInteger)
_IDS = bindparam("ids", type_=Integer, expanding=True)
_Query = Select[*tuple[Any, ...]]

_CHANGED_AT = (
    select(func.max(past_demand.c.until)).where(past_demand.c.job_id == jobs.c.id).scalar_subquery()
)
JOB_SIZE = func.coalesce(jobs.c.last_run_gpus, jobs.c.gpus)
ASKS_SINCE = func.coalesce(_CHANGED_AT, jobs.c.released_at, jobs.c.submitted_at)
"""When a job began to ask for what it now asks."""

_RUNS = select(
    *runs.c["number", "pool", "budget_id", "owner", "funded", "rate", "earlier_rates"],
    *runs.c["assigned_at", "notice_at", "ended_at", "cause", "idle_since", "idle_spells"],
    # A service's replica has done its work as it went.
    and_(~jobs.c.resumable, jobs.c.planned["service_id"].as_integer().is_(None)).label("unsaved"),
).join_from(runs, jobs)
# Where no change of its request was recorded, a funded run shows that there was demand.
_RAN_FUNDED = exists().where(runs.c.job_id == jobs.c.id, runs.c.funded) & _CHANGED_AT.is_(None)
_PRESENT_DEMAND = select(
    *jobs.c["pool", "budget_id", "owner"], JOB_SIZE, ASKS_SINCE, jobs.c.ended_at
).where(
    jobs.c.budget_id.is_not(None),
    and_(~jobs.c.gated, ~jobs.c.blocked, or_(jobs.c.min_runtime > 0, _RAN_FUNDED)),
)
_PAST_DEMAND = (
    select(*past_demand.c["pool", "budget_id"], jobs.c.owner)
    .add_columns(*past_demand.c["gpus", "since", "until"])
    .join_from(past_demand, jobs)
    .where(past_demand.c.gpus > 0)
)


def _overlapping(query: _Query, start: Column[int], end: Column[int]) -> CompoundSelect[Any]:
    """Each part has an index, so that an hour of last year does not cost all that came after."""
    query, is_long = query.where(start < _UNTIL), end - start > LONG
    return union_all(
        *([query.where(end.is_(None))] if end.nullable else []),
        query.where(end > _SINCE, end <= _UNTIL + LONG),
        query.where(end > _UNTIL + LONG, is_long),
    )


_RUNS_BETWEEN = _overlapping(_RUNS, runs.c.assigned_at, runs.c.ended_at)
_DEMAND_BETWEEN = (
    _overlapping(_PRESENT_DEMAND, jobs.c.submitted_at, jobs.c.ended_at),
    _overlapping(_PAST_DEMAND, past_demand.c.since, past_demand.c.until),
)
_CHARGES_BETWEEN = select(charges).where(charges.c.at > _SINCE, charges.c.at <= _UNTIL)
_RUNS_OF_JOBS = _RUNS.where(runs.c.job_id.in_(_IDS))
_DEMAND_OF_JOBS = union_all(
    _PRESENT_DEMAND.where(jobs.c.id.in_(_IDS)), _PAST_DEMAND.where(past_demand.c.job_id.in_(_IDS))
)

_OF_POOL = entitlements.c.pool == bindparam("pool")
_IN_FORCE_SINCE = func.coalesce(
    select(func.max(entitlements.c.at))
    .where(_OF_POOL, entitlements.c.at <= _SINCE)
    .scalar_subquery(),
    # A pool's first entitlement also stands for the time before it.
    select(func.min(entitlements.c.at)).where(_OF_POOL).scalar_subquery(),
)
_ENTITLEMENTS = (
    select(*entitlements.c["at", "gpus"])
    .where(_OF_POOL, entitlements.c.at >= _IN_FORCE_SINCE)
    .where(or_(entitlements.c.at < _UNTIL, entitlements.c.at == _IN_FORCE_SINCE))
    .order_by(entitlements.c.at)
)


def sum_spans(connection: Connection, edges: Sequence[Millis]) -> list[Totals]:
    """For each period between the edges. It reads every run and job of that time."""
    since, until = edges[0], edges[-1]
    if since == until:
        return [{} for _ in edges[1:]]
    span = {"start": since, "end": until}
    demands = list(demand_between(connection, since, until))
    shares = {pool: _entitlements(connection, pool, span) for pool in {d.pool for d in demands}}
    billed = load(connection, Charge, _CHARGES_BETWEEN, **span)
    spans = chain(
        _spans_of_runs(connection.execute(_RUNS_BETWEEN, span), lab.load_restart_cost(connection)),
        map(charge_span, billed),
        (demand.span for demand in demands),
        owed_spans(demands, shares),
    )
    return totals_between(edges, spans)


def sum_unsaved_runs(connection: Connection, since: Millis, until: Millis) -> Totals:
    """Of the jobs that cannot resume."""
    rows = connection.execute(_RUNS_BETWEEN, {"start": since, "end": until})
    unsaved = _spans_of_runs((row for row in rows if row.unsaved), restart_cost=0)
    return totals_between([since, until], unsaved)[0]


def spans_of_jobs(connection: Connection, job_ids: Collection[int]) -> list[Span]:
    """Their runs and their demand. What is owed follows from the demand of all jobs."""
    ids, restart_cost = list(job_ids), lab.load_restart_cost(connection)
    spans: list[Span] = []
    for first in range(0, len(ids), _BATCH_SIZE):
        batch = {"ids": ids[first : first + _BATCH_SIZE]}
        spans += _spans_of_runs(connection.execute(_RUNS_OF_JOBS, batch), restart_cost)
        spans += (each.span for each in _demands(connection.execute(_DEMAND_OF_JOBS, batch)))
    return spans


def demand_between(connection: Connection, since: Millis, until: Millis) -> Iterator[Demand]:
    """A funded job asks for its GPUs from when nothing else holds it back until it ends."""
    for query in _DEMAND_BETWEEN:
        yield from _demands(connection.execute(query, {"start": since, "end": until}), since, until)


def first_use(connection: Connection) -> Millis | None:
    """A job that came from outside may have run before it was submitted to us."""
    columns = (jobs.c.submitted_at, runs.c.assigned_at)
    times = (connection.scalar(select(func.min(column))) for column in columns)
    return min((at for at in times if at is not None), default=None)


def _demands(rows: Iterable[Any], since: Millis = 0, until: Millis = NEVER) -> Iterator[Demand]:
    for pool, budget_id, owner, gpus, start, end in rows:
        yield Demand(pool, budget_id, owner, gpus, max(start, since), min(end or until, until))


def _spans_of_runs(rows: Iterable[Any], restart_cost: Millis) -> Iterator[Span]:
    return (span for row in rows for span in run_spans(row, restart_cost, row.unsaved))


def _entitlements(
    connection: Connection, pool: str, span: dict[str, Millis]
) -> list[tuple[Millis, Entitlement]]:
    rows = connection.execute(_ENTITLEMENTS, {"pool": pool, **span})
    return [(at, {int(key): each for key, each in gpus.items()}) for at, gpus in rows]
