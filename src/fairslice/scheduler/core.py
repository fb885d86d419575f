"""The scheduler's interface: the events that it takes, its pass, and the questions it answers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from fairslice.execution.run_states import Ending
from fairslice.model.budgets import BudgetTree
from fairslice.model.decisions import Decisions, Snapshot
from fairslice.model.errors import InvalidInput, NotFound, suggest
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job, JobState
from fairslice.model.nodes import Node, NodeStatus
from fairslice.model.reservations import Purpose, Reservation
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause, Run, RunKey, RunState
from fairslice.model.settings import Settings
from fairslice.model.shares import Share, Steering
from fairslice.model.units import MINUTE, NEVER, Millis
from fairslice.scheduler import (
    backoff,
    drains_and_plans,
    job_changes,
    job_table,
    lifecycle,
    node_changes,
    nominations,
)
from fairslice.scheduler.admission import admit
from fairslice.scheduler.allocations import Allocation, Host, run_of
from fairslice.scheduler.cycle import schedule_pools
from fairslice.scheduler.explain import Reason, Reasons, Standing, line_up, standings
from fairslice.scheduler.state import State

_RANK_CHECK_BOUNDS = (250, 5 * MINUTE)


class Scheduler:
    """Call `advance` with the time, report what has happened, then call `decide`.

    Reports about runs may come late, twice or out of order. An event that raises has changed
    nothing. The scheduler owns the Job and Run records that it is given and changes them in place.
    """

    def __init__(self, snapshot: Snapshot, is_shadow: bool = False) -> None:
        self.is_shadow = is_shadow
        """It meters what it is told, and starts and stops nothing."""
        self.paused: str | None = None
        """While this is set no pass runs, and it is the reason why every job waits."""
        self._state = restore(snapshot)
        self._reasons = Reasons(self._state)

    @property
    def now(self) -> Millis:
        return self._state.now

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def budgets(self) -> BudgetTree:
        return self._state.budgets

    def advance(self, now: Millis) -> None:
        """Time never goes back: an earlier `now` is ignored."""
        self._state.advance(now)

    def decide(self, max_commands: int = NEVER) -> Decisions:
        """With about `max_commands` the pass ends early, and asks to be woken at once."""
        state = self._state
        state.max_commands = max_commands
        wake_at = NEVER if self.is_shadow or self.paused else self._pass()
        decisions, state.decisions = state.decisions, Decisions()
        if decisions.changed_anything:
            self._reasons.forget()
        decisions.wake_at = None if wake_at == NEVER else wake_at
        return decisions

    def _pass(self) -> Millis:
        state = self._state
        lifecycle.enforce_deadlines(state)
        wake_at = schedule_pools(state)
        return min(wake_at, lifecycle.next_deadline(state), self._next_rank_check())

    def _next_rank_check(self) -> Millis:
        """Ranks cross without any event. Look again soon after a start, and less often later."""
        state = self._state
        if not state.running or not any(pool.funded for pool in state.pools.values()):
            return NEVER
        quiet_for = state.now - state.last_assigned_at
        shortest, longest = _RANK_CHECK_BOUNDS
        wait = min(longest, max(shortest, state.settings.short_wait, quiet_for // 2))
        reserved = (each for pool in state.pools.values() for each in pool.reserved.values())
        notices = (each.start - state.settings.grace for each in reserved)
        return min([state.now + wait, *(at for at in notices if at > state.now)])

    # Jobs

    def submit(self, job: Job) -> None:
        """Raises for a job that could never run. The caller stores the job as this leaves it."""
        state = self._state
        job.pool = admit(state, job)
        job_table.check_dependencies(state, job)
        job.gated = state.dependencies.must_wait(job)
        job_table.add_job(state, job)
        state.enqueue(job)

    def requeue(self, job: Job) -> None:
        """Like `submit`, for a job that had ended and is stored already."""
        self.submit(job)
        self._state.decisions.jobs[job.id] = job

    def adopt(self, job: Job, parts: Mapping[str, Resources], since: Millis) -> None:
        """Take over a job, new or waiting, that was found running, and charge it from `since`."""
        placement = {self._host(name): part for name, part in parts.items()}
        job_changes.adopt(self._state, job, placement, since)

    def cancel(self, job_id: int, by: str | None = None) -> None:
        """Also for a job that has vanished from where it came. A job that has ended is left so."""
        job_changes.cancel(self._state, job_id, by)

    def amend(self, job_id: int, **changes: Unpack[job_changes.Changes]) -> None:
        """Change the request of a job that waits. It keeps its place in time."""
        job_changes.amend(self._state, job_id, changes)

    def limit_protection(self, job_id: int, longest: Millis) -> None:
        """For the job's future runs. Zero makes them unfunded."""
        job_changes.limit_protection(self._state, self._state.jobs[job_id], longest)

    def extend(self, job_id: int, length: Millis) -> None:
        job_changes.extend(self._state, job_id, length)

    def set_protection(self, job_id: int, length: Millis) -> None:
        """The cluster's own time limit has changed. `length` counts from the run's start."""
        allocation = self._state.running.get(job_id)
        if allocation and allocation.funded and not allocation.stopping:
            lifecycle.set_protection(self._state, allocation, length)

    def renew(self, job_id: int, until: Millis) -> None:
        drains_and_plans.renew(self._state, job_id, until)

    def reweigh(self, job_id: int, weight: int) -> None:
        job_changes.reweigh(self._state, self._state.jobs[job_id], weight)

    def set_blocked(self, job_id: int, blocked: bool) -> None:
        """A blocked job waits for something that the scheduler cannot see."""
        if job := self._state.jobs.get(job_id):
            job_changes.set_blocked(self._state, job, blocked, job.obstacle)

    def set_held(self, job_id: int, held: bool, blocked_anyway: bool = False) -> None:
        """A held job does not start."""
        job_changes.set_held(self._state, self._state.jobs[job_id], held, blocked_anyway)

    def set_obstacle(self, job_id: int, obstacle: str) -> None:
        """Why the job's cluster would not start it now, in words for its owner, or "" for none."""
        if job := self._state.jobs.get(job_id):
            job_changes.set_blocked(self._state, job, job.blocked, obstacle)

    def constrain(self, job_id: int, **changes: Any) -> None:
        """The cluster has changed fields of the job's request, such as its nodes or roles.

        A waiting job may move to another pool. While it runs, only `only_nodes` is taken.
        """
        if job := self._state.jobs.get(job_id):
            job_changes.constrain(self._state, job, replace(job.request, **changes))

    # Reports from the engine

    def run_started(self, key: RunKey, at: Millis, warnings: tuple[str, ...] = ()) -> None:
        if allocation := self._allocation(key):
            lifecycle.confirm_start(self._state, allocation, at, warnings)

    def charge_from(self, key: RunKey, at: Millis) -> None:
        """Before `run_started`, where the cluster's own accounting says when the run began."""
        if allocation := self._allocation(key):
            lifecycle.charge_from(self._state, allocation, at)

    def run_idle(self, key: RunKey, since: Millis | None) -> None:
        """`since` is None once its GPUs are in use again."""
        if allocation := self._allocation(key):
            lifecycle.note_idleness(self._state, allocation, since)

    def run_delayed(self, key: RunKey, reason: str) -> None:
        """Its start or stop is slow for a known reason, so its deadline counts again from now."""
        if (allocation := self._allocation(key)) and (run := allocation.run) and run.deadline:
            run.detail = reason
            lifecycle.restart_deadline(self._state, allocation)

    def run_shrank(self, key: RunKey, parts: Mapping[str, Resources], at: Millis) -> None:
        """It now holds only these parts of what it held."""
        if allocation := self._allocation(key):
            lifecycle.shrink(self._state, allocation, dict(parts), at)

    def run_guarded(self, key: RunKey, guarded: bool) -> None:
        """Whether a disruption budget covers it."""
        if (allocation := self._allocation(key)) and (run := allocation.run):
            run.guarded, self._state.decisions.runs[key] = guarded, run

    def run_failing(self, key: RunKey, cause: Cause) -> None:
        """One member is lost, so the others must stop."""
        if (allocation := self._allocation(key)) and not allocation.stopping:
            lifecycle.give_notice(self._state, allocation, cause)

    def run_ended(self, key: RunKey, ending: Ending) -> None:
        if allocation := self._allocation(key):
            lifecycle.confirm_end(self._state, allocation, ending)
        elif run := self._state.lost_runs.get(key):
            lifecycle.clear_lost_run(self._state, run, run.unconfirmed_nodes)

    def run_left_node(self, key: RunKey, node: str) -> None:
        """One member of a lost run is gone, so its node can be used again."""
        if run := self._state.lost_runs.get(key):
            lifecycle.clear_lost_run(self._state, run, (node,))

    def engine_was_away(self) -> None:
        """Commands may not have reached the engine, so every deadline counts again from now."""
        lifecycle.extend_deadlines(self._state)

    def _allocation(self, key: RunKey) -> Allocation | None:
        allocation = self._state.running.get(key.job_id)
        return allocation if allocation and allocation.job.run_count == key.number else None

    # Grants, nodes, drains and plans

    def put_grant(self, grant: Grant) -> None:
        """A grant that is new or has changed. One that has ended must come only once."""
        self._state.put_grant(grant)

    def steer(self, steering: Steering) -> None:
        """Replace all that the controller has said before."""
        self._state.steer(steering)
        self._reasons.forget()

    def update_node(self, node: Node) -> None:
        node_changes.update_node(self._state, node)

    def remove_node(self, name: str) -> bool:
        """Return False, and keep the node, while runs may still be on it."""
        return node_changes.remove_node(self._state, self._host(name))

    def node_vanished(self, name: str) -> None:
        """It counts as silent while runs may still be on it."""
        if (host := self._state.hosts.get(name)) and not self.remove_node(name):
            self.update_node(replace(host.node, silent_since=self.now))

    def drain(
        self,
        name: str,
        at: Millis | None = None,
        force: bool = False,
        note: str = "",
        faulty: bool = False,
    ) -> None:
        """Unless the node is faulty, short work fills it while a job that cannot resume ends."""
        node = self._host(name).node
        start = self.now if at is None else max(at, self.now)
        drain = Reservation(Purpose.DRAIN, name, node.pool, {name: node.capacity}, start, self.now)
        fills = not (force or faulty)
        node_changes.reserve(self._state, replace(drain, force=force, note=note, fills=fills))

    def resume(self, name: str) -> None:
        self._release(Purpose.DRAIN, self._host(name).name)
        backoff.clear_refusals(self._state, name)

    def has_own_drain(self, name: str) -> bool:
        """One that `drain` made, as against a cordon's."""
        return (Purpose.DRAIN, name) in self._state.pools[
            self._host(name).node.pool
        ].drains_and_plans

    def plan(
        self, owner: str, parts: Mapping[str, Resources], start: Millis, end: Millis | None = None
    ) -> None:
        """Keep these resources for the planned job that `owner` names, or else free."""
        pools = {self._host(name).node.pool for name in parts}
        if len(pools) != 1:
            raise InvalidInput("A plan's nodes must all be in one pool.")
        self._release(Purpose.PLAN, owner)
        node_changes.reserve(
            self._state,
            Reservation(Purpose.PLAN, owner, pools.pop(), dict(parts), start, self.now, end),
        )

    def cancel_plan(self, owner: str) -> None:
        self._release(Purpose.PLAN, owner)

    def explain_unplanned(self, pool: str, reasons: Mapping[int, str]) -> None:
        self._state.unplanned[pool] = reasons

    def _release(self, purpose: Purpose, owner: str) -> None:
        for pool in self._state.pools.values():
            if pool.drains_and_plans.pop((purpose, owner), None):
                self._state.decisions.reservations[purpose, owner] = None

    def _host(self, name: str) -> Host:
        if name not in self._state.hosts:
            raise NotFound(f"There is no node '{name}'. {suggest(name, self._state.hosts)}")
        return self._state.hosts[name]

    # Questions

    def reason(self, job_id: int) -> Reason | None:
        """Why the job waits, as of the last pass; None if it does not."""
        return self.reasons([job_id]).get(job_id)

    def reasons(self, job_ids: Iterable[int]) -> dict[int, Reason]:
        jobs = filter(None, map(self._state.jobs.get, job_ids))
        paused = Reason("paused", self.paused) if self.paused else None
        waiting = (job for job in jobs if job.state is JobState.WAITING)
        return {job.id: paused or self._reasons.of(job) for job in waiting}

    def reservation_of(self, job_id: int) -> Reservation | None:
        """Where and when a waiting job is to start, if GPUs are reserved or being freed for it."""
        if (job := self._state.jobs.get(job_id)) is None:
            return None
        pool = self._state.pools[job.pool]
        if nomination := pool.nominations.get(job_id):
            return nominations.as_reservation(job, nomination.placement, nomination.since, self.now)
        return pool.reserved.get(job_id)

    @property
    def changed_jobs(self) -> list[Job]:
        """Those that have changed since the last `decide`."""
        return list(self._state.decisions.jobs.values())

    def line_up(self) -> dict[int, int | None]:
        return line_up(self._state)

    def standings(self, job_id: int) -> list[Standing]:
        return standings(self._state, self._state.jobs[job_id])

    @property
    def jobs(self) -> Mapping[int, Job]:
        """Those that have not ended."""
        return self._state.jobs

    @property
    def planned_jobs(self) -> Mapping[int, Job]:
        return self._state.planned

    def plans(self, pool: str) -> dict[str, Reservation]:
        """By owner."""
        held = self._state.pool(pool).drains_and_plans.items()
        return {owner: each for (purpose, owner), each in held if purpose is Purpose.PLAN}

    def pool_for(self, job: Job) -> str:
        """Raises as `submit` would."""
        return admit(self._state, job)

    @property
    def outside_jobs(self) -> Mapping[str, Job]:
        """By origin."""
        return self._state.jobs_by_origin

    def node(self, name: str) -> Node | None:
        return host.node if (host := self._state.hosts.get(name)) else None

    def count_jobs_of(self, owner: str) -> int:
        return self._state.jobs_by_owner[owner]

    @property
    def grants(self) -> list[Grant]:
        """Those that are active."""
        return [grant for _, grant in sorted(self._state.grants.items())]

    @property
    def pool_sizes(self) -> dict[str, int]:
        return {
            name: pool.hosts.gpus for name, pool in self._state.pools.items() if pool.hosts.gpus
        }

    @property
    def steering(self) -> Steering:
        return self._state.steering

    def shares(self, pool: str) -> dict[int, Share]:
        return self._state.shares(pool)

    def current_run(self, job_id: int) -> Run | None:
        allocation = self._state.running.get(job_id)
        return allocation.run if allocation else None

    def live_runs(self) -> list[RunKey]:
        """Every run whose end the engine has not confirmed."""
        running = (run_of(allocation).key for allocation in self._state.running.values())
        return sorted([*running, *self._state.lost_runs])

    def nodes(self) -> list[NodeStatus]:
        statuses = []
        for _, host in sorted(self._state.hosts.items()):
            drain = self._state.drain_of(host)
            runs = {
                allocation.job.id: part.gpus
                for allocation, part in host.allocations.items()
                if allocation.run
            }
            statuses.append(
                NodeStatus(
                    host.node,
                    self._state.node_state(host),
                    self._state.in_service(host),
                    sum(runs.values()),
                    sorted(runs),
                    drain,
                    drains_and_plans.drained_at(self._state, drain) if drain else None,
                )
            )
        return statuses

    def faded_usage(self, pool: str, budget_id: int) -> float:
        """The GPU-milliseconds that count toward the budget's rank."""
        return self._state.ledger.usage(self._state.pools[pool].tree.budgets[budget_id].meter)


def restore(snapshot: Snapshot) -> State:
    state = State(snapshot.settings, snapshot.budgets, snapshot.now)
    state.steer(snapshot.steering)
    for node in snapshot.nodes:
        state.put_node(node)
    for job in sorted(snapshot.jobs, key=lambda job: job.id):
        job_table.add_job(state, job)
    for run in sorted(snapshot.runs, key=lambda run: run.assigned_at):
        state.meter_run(run)
        if run.ended_at is None:
            lifecycle.register(state, state.jobs[run.job_id], run)
        else:
            state.meter_end(run)
            state.learn_from(run)
        if run.state is RunState.LOST:
            lifecycle.set_hosts_aside(state, run)
    for job in state.jobs.values():
        if job.state is JobState.WAITING:
            state.enqueue(job)
    for charge in snapshot.charges:
        state.meter_charge(charge)
    for grant in snapshot.grants:
        state.put_grant(grant)
    for reservation in snapshot.reservations:
        pool = state.pool(reservation.pool)
        if reservation.purpose is Purpose.NOMINATION:
            nominations.register(state, state.jobs[int(reservation.owner)], reservation)
        elif reservation.purpose is Purpose.JOB:
            pool.reserved[int(reservation.owner)] = reservation
        else:
            pool.drains_and_plans[reservation.key] = reservation
    return state
