"""The live plan: the threads that keep it up to date, and the route that shows it.

Problems are posed from the published state, and only the result goes to the control loop.
"""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from fastapi import APIRouter

from fairslice.clock import wall_clock
from fairslice.execution.engine import Engine
from fairslice.model.jobs import JobKind, JobState
from fairslice.model.people import Person
from fairslice.model.plan_views import PlanView, SlotView
from fairslice.model.planning import Service, hold_in, job_in, plan_owner, service_in
from fairslice.model.units import SECOND, rfc3339
from fairslice.planning.live.demand import replicas_by_step
from fairslice.planning.live.rolling import PlanningCycle, PlanningInputs, RollingPlanner
from fairslice.planning.problem import Plan, Problem
from fairslice.scheduler import Scheduler
from fairslice.server.background import PeriodicTask, WorkerPool
from fairslice.server.context import Server
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.options import ServeOptions
from fairslice.server.planning.prometheus import PrometheusReader
from fairslice.server.planning.replicas import ReplicaBackoff, exit_message, new_replica
from fairslice.server.planning.traffic import Samples, TrafficForecaster, record
from fairslice.store import jobs, services
from fairslice.store.database import Database

_MAX_SEARCH_SECONDS = 10.0
_SECONDS_WHEN_IDLE = 3600.0
_PAUSE_PER_SECOND_PLANNED = 2
"""So that a burst of arrivals cannot take the server's one core."""
router = APIRouter(tags=["planning"])


class Planning:
    """Plans again at each step and when something has changed."""

    def __init__(
        self,
        database: Database,
        engine: Engine,
        loop: ControlLoop,
        workers: WorkerPool,
        options: ServeOptions,
    ) -> None:
        self._database, self._engine, self._loop, self._workers = database, engine, loop, workers
        self.forecaster, self.backoff = TrafficForecaster(database), ReplicaBackoff()
        self._prometheus = PrometheusReader(
            options.prometheus,
            options.prometheus_auth_file,
            database,
            self.record_traffic,
            lambda: loop.settings.plan_step,
        )
        self._planning = PeriodicTask("planner", self._plan_if_due)
        self._searching = PeriodicTask("full planner", self._search)
        self._reading = PeriodicTask("prometheus", self._prometheus.step)
        self._tasks = [self._planning, self._searching]
        self._tasks += [self._reading] if options.prometheus else []
        self._ready: dict[int, Collection[int]] = {}
        """For each service whose replicas have been probed, the jobs that may take requests."""
        with database.reading() as connection:
            self._planner = RollingPlanner(services.load_debts(connection))
        self._lock = threading.Lock()
        self._last: PlanningCycle | None = None
        self._is_stale = True
        self._is_search_due = False
        self._paused_until = 0.0

    def start(self) -> None:
        self._loop.observers.append(self._observe)
        for task in self._tasks:
            task.start()

    def stop(self) -> None:
        for task in self._tasks:
            task.stop()
        self._prometheus.stop()

    def _observe(self, transaction: Transaction, _seconds: float) -> None:
        for job in transaction.changed_jobs:
            if job.service_id and job.state in (JobState.FAILED, JobState.SUCCEEDED):
                self.backoff.failed(job.service_id, transaction.now, exit_message(job.id))
        if (
            transaction.plan_is_stale
            or (transaction.shares_changed and not self._planner.is_idle)
            or self._planner.is_outdated_by(transaction.new_jobs.accepted, transaction.cycles)
        ):
            self._plan_soon()

    def catch_up(self) -> None:
        """For a caller who is about to show the outcome of a change."""
        with self._lock:
            if self._is_stale and time.monotonic() + 0.1 >= self._paused_until:
                self._plan()

    def inputs(self) -> PlanningInputs:
        with self._database.reading() as connection:
            active = list(map(self._as_allowed, services.active(connection)))
        now, horizon = wall_clock(), self._loop.settings.plan_horizon
        traffic = {service.id: self.forecaster.of(service, now, horizon) for service in active}
        return PlanningInputs(self._planner, active, traffic)

    def inputs_if_needed(self, is_block: bool = False) -> PlanningInputs | None:
        """For an estimate, of a new block or of any job. Most servers have nothing to plan."""
        return self.inputs() if is_block or not self._planner.is_idle else None

    def wanted_replicas(self, service: Service) -> int:
        now, settings = wall_clock(), self._loop.settings
        forecast = self.forecaster.of(service, now, settings.plan_horizon)
        return replicas_by_step(service, forecast, now, settings)[0]

    def note_ready(self, service_id: int, jobs: Collection[int]) -> None:
        self._ready[service_id] = jobs

    def read_traffic_now(self, service_id: int) -> None:
        self._reading.wake()
        self._prometheus.read_now(service_id)

    def record_traffic(self, name: str, samples: Samples, person: Person | None = None) -> None:
        service_id = self._loop.change(record, name, samples, person)
        if service_id is not None:
            self.forecaster.forget(service_id)
            self._plan_soon()

    def problem_of(self, service_id: int) -> str | None:
        failure = self.backoff.last_failure(service_id)
        return failure.text if failure else self._prometheus.problems.get(service_id)

    def _as_allowed(self, service: Service) -> Service:
        is_disabled = self._loop.directory.person(service.owner).disabled
        return replace(service, min_replicas=0, max_replicas=0) if is_disabled else service

    def _plan_soon(self) -> None:
        self._is_stale = True
        self._planning.wake()

    def _plan_if_due(self) -> float:
        if (pause := self._paused_until - time.monotonic()) > 0:
            return pause
        with self._lock:
            if self._is_stale or self._seconds_left() <= 0:
                self._plan()
            return self._seconds_left()

    def _seconds_left(self) -> float:
        if self._last is None or not self._last.pools:
            return _SECONDS_WHEN_IDLE
        next_step = self._planner.next_step_at(self._loop.settings)
        return (min(next_step, self.backoff.next_end(self._last.at)) - wall_clock()) / SECOND

    def _plan(self) -> None:
        began, self._is_stale = time.monotonic(), False
        try:
            cycle = self._prepare()
            self._apply(cycle, cycle.plan_fast())
        except BaseException:
            self._is_stale = True
            raise
        ended = time.monotonic()
        self._paused_until = ended + _PAUSE_PER_SECOND_PLANNED * (ended - began)
        self._is_search_due |= cycle.begins_step
        self._searching.wake()

    def _search(self) -> float:
        """Once a step, CP-SAT looks for a better order of the blocks that wait."""
        if not self._is_search_due or self._is_stale or not find_spec("ortools"):
            return _SECONDS_WHEN_IDLE
        self._is_search_due, last = False, self._last
        if last is None or all(len(pool.snapshot.blocks) < 2 for pool in last.pools):
            return _SECONDS_WHEN_IDLE
        with self._lock:
            cycle = self._prepare()
        seconds = min(_MAX_SEARCH_SECONDS, self._loop.settings.plan_step / SECOND / 10)
        plans = self._workers.run(_plan_fully, [pool.problem for pool in cycle.pools], seconds)
        with self._lock:
            if self._last is last and not self._is_stale:
                self._apply(replace(cycle, begins_step=False), plans)
        return _SECONDS_WHEN_IDLE

    def _prepare(self) -> PlanningCycle:
        planner, active, traffic = self.inputs()
        return self._loop.read(lambda s: planner.prepare(s, active, traffic, self._unready(s)))

    def _unready(self, scheduler: Scheduler) -> set[int]:
        jobs = scheduler.planned_jobs.values()
        return {j.id for j in jobs if j.id not in self._ready.get(j.service_id or 0, [j.id])}

    def _apply(self, cycle: PlanningCycle, plans: Sequence[Plan | None]) -> None:
        def apply(transaction: Transaction) -> None:
            ready = transaction.scheduler.planned_jobs.keys() - self._unready(transaction.scheduler)
            submit_replica = partial(new_replica, transaction, self._engine, self.backoff, ready)
            self._planner.apply(transaction.scheduler, cycle, plans, submit_replica)
            services.save_debts(transaction.connection, self._planner.debts)

        self._last = cycle
        if cycle.pools or self._planner.debts:
            self._loop.change(apply)


def _plan_fully(_: Database, problems: list[Problem | None], seconds: float) -> list[Plan | None]:
    from fairslice.planning.solvers.cp_sat import plan_full

    seconds /= len(problems)
    return [plan_full(each, seconds, time.monotonic) if each else None for each in problems]


@router.get("/plan")
def get_plan(server: Server) -> list[PlanView]:
    """One for each pool."""
    with server.database.reading() as connection:
        known = {service.id: service for service in services.active(connection)}
    views = server.loop.read(lambda s: [_plan_of(s, pool, known) for pool in s.pool_sizes])
    with server.database.reading() as connection:
        names = jobs.names_by_id(connection, [s.job_id for v in views for s in v.stays if s.job_id])
    return [
        replace(view, stays=[replace(s, name=names.get(s.job_id or 0, s.name)) for s in view.stays])
        for view in views
    ]


def _plan_of(scheduler: Scheduler, pool: str, known: dict[int, Service]) -> PlanView:
    now, settings, plans = scheduler.now, scheduler.settings, scheduler.plans(pool)
    blocks = (
        j for j in scheduler.planned_jobs.values() if j.pool == pool and j.kind is JobKind.BLOCK
    )
    unplaced = scheduler.reasons(job.id for job in blocks if plan_owner(job.id) not in plans)
    return PlanView(
        pool,
        rfc3339(now),
        rfc3339(now + settings.plan_steps * settings.plan_step),
        settings.plan_step / SECOND,
        {s.node.name: s.node.capacity.gpus for s in scheduler.nodes() if s.node.pool == pool},
        sorted(_slots(scheduler, pool, known), key=lambda slot: (slot.start, slot.job_id or 0)),
        {str(job_id): reason.text for job_id, reason in unplaced.items()},
    )


def _slots(scheduler: Scheduler, pool: str, known: dict[int, Service]) -> Iterator[SlotView]:
    plans, path = scheduler.plans(pool), scheduler.budgets.path
    horizon = scheduler.now + scheduler.settings.plan_steps * scheduler.settings.plan_step
    holds = {hold.job_id: owner for owner in plans if (hold := hold_in(owner))}
    for key in scheduler.live_runs():
        run = scheduler.current_run(key.job_id)
        if run and run.key == key and run.pool == pool and run.notice_at is None:
            job, rest = scheduler.jobs[key.job_id], plans.pop(holds.get(key.job_id, ""), None)
            end = max(run.protected_until, (rest.end or horizon) if rest else 0)
            if end > scheduler.now and run.budget_id is not None:
                nodes = {name: part.gpus for name, part in run.parts.items()}
                times = rfc3339(run.assigned_at), rfc3339(end)
                yield SlotView(job.kind.value, "", job.id, path(run.budget_id), nodes, *times, True)
    for owner, reservation in plans.items():
        nodes, end = (
            {name: part.gpus for name, part in reservation.parts.items()},
            reservation.end or horizon,
        )
        start = rfc3339(max(reservation.start, scheduler.now))
        waiting = scheduler.planned_jobs.get(job_in(owner) or -1)
        if waiting and waiting.state is JobState.WAITING and waiting.request.budget_id is not None:
            budget, until = path(waiting.request.budget_id), rfc3339(end - waiting.request.grace)
            yield SlotView(waiting.kind.value, "", waiting.id, budget, nodes, start, until, False)
        elif service := known.get(service_in(owner) or -1):
            budget = path(service.budget_id)
            yield SlotView("replica", service.name, None, budget, nodes, start, rfc3339(end), False)
