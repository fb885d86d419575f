"""Bringing a scheduler that was rebuilt from the database in line with what really exists."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection

from fairslice.clock import wall_clock
from fairslice.execution.engine import Engine, ExpectedState, JobConstraints, ObservedState
from fairslice.execution.outside import TrackedJob
from fairslice.execution.run_states import Ending
from fairslice.model.jobs import Job, JobState
from fairslice.model.runs import Cause, RunKey
from fairslice.model.units import MINUTE, Millis
from fairslice.scheduler import Scheduler
from fairslice.server.control.dispatch import assignment_of
from fairslice.server.control.transaction import Transaction
from fairslice.store import jobs, lease, records, state

_LATEST_EVENT = 15 * MINUTE
"""An engine may report a run's end this long after it has reported a later one."""
log = logging.getLogger(__name__)


class Rebuilt(NamedTuple):
    transaction: Transaction
    unknown_runs: set[RunKey]
    """They are to be killed once the transaction is committed."""


def rebuild(connection: Connection, engine: Engine, now: Millis, drop_bad_events: bool) -> Rebuilt:
    """With `drop_bad_events`, events that cannot be applied are found and left out."""

    def from_database() -> Transaction:
        scheduler = Scheduler(state.load_snapshot(connection, now), engine.is_shadow)
        transaction = Transaction(connection, scheduler)
        transaction.people_changed = transaction.shares_changed = True
        return transaction

    transaction = from_database()
    observed = engine.observe(_expected(transaction))
    # Asking takes time, and a start or an end that came meanwhile must not be moved to before it.
    lease.advance(connection, now := wall_clock())
    transaction.scheduler.advance(now)
    if drop_bad_events:
        observed = _without_bad_events(observed, from_database, connection)
    unknown_runs = _reconcile(transaction, observed)
    apply_constraints(transaction, engine, transaction.scheduler.jobs.values())
    return Rebuilt(transaction, unknown_runs)


def apply_constraints(transaction: Transaction, engine: Engine, among: Iterable[Job]) -> None:
    """So that nobody is preempted for a job that the cluster would then refuse."""
    if isinstance(engine, JobConstraints):
        budgets = transaction.scheduler.budgets
        waiting = [job for job in among if job.state is JobState.WAITING and not job.origin]
        for job in waiting:
            path = None if job.request.budget_id is None else budgets.path(job.request.budget_id)
            transaction.apply([engine.constraints(job, path)])


def _without_bad_events(
    observed: ObservedState, new_transaction: Callable[[], Transaction], connection: Connection
) -> ObservedState:
    """Each trial is rolled back. A fault that needs no event is left to the real transaction."""
    events = [*observed.events, *observed.nodes, *observed.outside]

    def with_first(count: int) -> ObservedState:
        kept = set(map(id, events[:count]))
        return replace(
            observed,
            events=[each for each in observed.events if id(each) in kept],
            nodes=[each for each in observed.nodes if id(each) in kept],
            outside=[each for each in observed.outside if id(each) in kept],
        )

    def fails(count: int) -> bool:
        with closing(connection.begin_nested()):
            try:
                _reconcile(transaction := new_transaction(), with_first(count))
                transaction.run_cycle()
            except Exception:
                return True
        return False

    while fails(len(events)) and (count := bisect_left(range(len(events)), True, key=fails)):
        log.error("An event of the engine cannot be applied: %.500a", events.pop(count - 1))
    return with_first(len(events))


def _reconcile(transaction: Transaction, observed: ObservedState) -> set[RunKey]:
    scheduler = transaction.scheduler
    expected = set(scheduler.live_runs())
    pending = {command.run for command in state.read_outbox(transaction.connection).values()}
    transaction.apply(observed.events)
    for key in expected - observed.runs - pending:
        detail = "The engine has no record of the run."
        scheduler.run_ended(key, Ending(scheduler.now, cause=Cause.NODE_FAILED, detail=detail))
    unknown = observed.runs - expected - transaction.ended_runs

    transaction.apply(observed.nodes)
    present = {node.name for node in observed.nodes}
    for node in (status.node for status in scheduler.nodes()):
        if node.name not in present:
            scheduler.node_vanished(node.name)
    transaction.apply(observed.outside)
    scheduler.engine_was_away()
    _renew_replicas(scheduler)
    return unknown


def _expected(transaction: Transaction) -> ExpectedState:
    scheduler, keys = transaction.scheduler, transaction.scheduler.live_runs()
    found = jobs.get_jobs(transaction.connection, sorted({key.job_id for key in keys}))
    runs = [
        assignment_of(
            transaction.connection, found[job_id], found[job_id].runs[n - 1], scheduler.budgets
        )
        for job_id, n in keys
    ]
    known_until = max(
        records.read_value(transaction.connection, records.ENGINE_SINCE) or 0,
        state.last_ending(transaction.connection) - _LATEST_EVENT,
    )
    return ExpectedState(
        runs, list(map(TrackedJob.of, scheduler.outside_jobs.values())), known_until
    )


def _renew_replicas(scheduler: Scheduler) -> None:
    """Nobody renewed their protection meanwhile, and the first cycle precedes the first plan."""
    for job in scheduler.planned_jobs.values():
        if job.is_replica and not scheduler.budgets[job.request.budget_id or 0].closed:
            scheduler.renew(job.id, scheduler.now + 2 * scheduler.settings.plan_step)
