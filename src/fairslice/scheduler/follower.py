"""A copy of the scheduler that decides nothing, so that it can be asked while the other is busy.

It is kept up to date with the records that each commit changes, at a cost in proportion to them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

from fairslice.accounting.usage import rate_periods
from fairslice.model.decisions import Decisions, Snapshot
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job, JobState
from fairslice.model.nodes import Node
from fairslice.model.reservations import Purpose, Reservation, ReservationKey
from fairslice.model.runs import Run, RunState
from fairslice.model.shares import Steering
from fairslice.model.units import Millis
from fairslice.scheduler import express, job_table, lifecycle, nominations
from fairslice.scheduler.allocations import run_of
from fairslice.scheduler.core import Scheduler

Record = TypeVar("Record", Job, Run)
_FIELDS = {kind: [each.name for each in fields(kind)] for kind in (Job, Run)}


@dataclass(frozen=True, slots=True)
class Update:
    """What one commit changed. It shares no record that the scheduler may change later."""

    now: Millis
    new_jobs: Sequence[Job]
    changed: Decisions
    grants: Sequence[Grant]
    steering: Steering
    unplanned: Mapping[str, Mapping[int, str]]
    paused: str | None

    @classmethod
    def of(
        cls,
        scheduler: Scheduler,
        new_jobs: Iterable[Job] = (),
        cycles: Iterable[Decisions] = (),
        grants: Iterable[Grant] = (),
    ) -> Self:
        changed = Decisions()
        for each in cycles:
            changed.jobs |= {job_id: replace(job) for job_id, job in each.jobs.items()}
            changed.runs |= {key: replace(run) for key, run in each.runs.items()}
            changed.nodes |= each.nodes
            changed.reservations |= each.reservations
            changed.charges += each.charges
        return cls(
            scheduler.now,
            [replace(job) for job in new_jobs if job.id not in changed.jobs],
            changed,
            list(grants),
            scheduler.steering,
            dict(scheduler._state.unplanned),
            scheduler.paused,
        )


class Follower(Scheduler):
    """Call only `follow`, `advance` and the questions."""

    def __init__(self, snapshot: Snapshot, is_shadow: bool = False) -> None:
        super().__init__(snapshot, is_shadow)
        self._reservations = {each.key: each for each in snapshot.reservations}

    def advance(self, now: Millis) -> None:
        """Protections run out without any commit."""
        super().advance(now)
        for allocation in list(iter(self._state.pop_due_review, None)):
            lifecycle.update_timers(self._state, allocation)

    def follow(self, update: Update) -> None:
        state, changed = self._state, update.changed
        self.advance(update.now)
        self.paused, state.unplanned = update.paused, dict(update.unplanned)
        if update.steering != state.steering:
            self.steer(update.steering)
        for grant in update.grants:
            state.put_grant(grant)
        for charge in changed.charges:
            state.meter_charge(charge)

        # What has changed leaves its hosts and queues, is overwritten, and then comes back.
        jobs = [*update.new_jobs, *changed.jobs.values()]
        nominated = (int(o) for purpose, o in changed.reservations if purpose is Purpose.NOMINATION)
        touched = {*nominated, *(job.id for job in jobs)}
        for job in filter(None, map(state.jobs.get, touched)):
            self._take_out(job)
        runs = sorted(changed.runs.values(), key=lambda run: run.assigned_at)
        runs = [self._take_run(run) for run in runs]
        for key, reservation in changed.reservations.items():
            self._put_reservation(key, reservation)
        if self._put_nodes(changed.nodes):
            for job in (job for job in state.jobs.values() if job.id not in touched):
                self._take_out(job)
            touched |= state.jobs.keys()
        for job in sorted(jobs, key=lambda job: job.id):
            self._put_job(job)
        for run in runs:
            self._put_run(run)
        for job in filter(None, map(state.jobs.get, sorted(touched))):
            if nomination := self._reservations.get((Purpose.NOMINATION, str(job.id))):
                nominations.register(state, job, nomination)
            elif job.state is JobState.WAITING:
                state.enqueue(job)
        for pool in state.pools.values():
            express.update_reserve_cap(state, pool)
        if changed.changed_anything:
            self._reasons.forget()

    def _take_out(self, job: Job) -> None:
        self._state.dequeue(job)
        if nomination := self._state.pool(job.pool).nominations.get(job.id):
            self._state.remove_allocation(nomination)

    def _put_job(self, new: Job) -> None:
        state = self._state
        job = state.jobs.get(new.id)
        if job and (new.ended_at is not None or _awaited(job) != _awaited(new)):
            del state.jobs[job.id]
            state.jobs_by_owner[job.owner] -= 1
            state.jobs_by_origin.pop(job.origin or "", None)
            state.dependencies.remove(job)
            job = None
        if new.ended_at is not None or not new.request.planned:
            state.planned.pop(new.id, None)
        if job:
            _overwrite(job, new)
        elif new.ended_at is None:
            job_table.add_job(state, new)

    def _take_run(self, new: Run) -> Run:
        """Meter the run. Return the record that stands for it here, with its new fields."""
        state, allocation = self._state, self._allocation(new.key)
        run = run_of(allocation) if allocation else state.lost_runs.pop(new.key, None)
        if run is None:
            state.meter_run(run := new)
        elif allocation is None:
            for name in run.unconfirmed_nodes:
                state.hosts[name].lost_runs.discard(run.key)
                state.pools[run.pool].hosts.refresh(state.hosts[name])
            return _overwrite(run, new)
        else:
            is_recharged = _charged_for(run) != _charged_for(new)
            if is_recharged or new.ended_at is not None:
                state.remove_allocation(allocation)
            if is_recharged:
                self._meter(run, -1)
                self._meter(new, +1)
            _overwrite(run, new)
        if run.ended_at is not None:
            state.meter_end(run)
            state.learn_from(run)
        return run

    def _meter(self, run: Run, sign: int) -> None:
        before = 0
        for rate, start, _ in rate_periods(run):
            self._state.change_rate(run, start, sign * (rate - before))
            before = rate

    def _put_run(self, run: Run) -> None:
        state = self._state
        if run.state is RunState.LOST:
            lifecycle.set_hosts_aside(state, run)
        if run.ended_at is not None:
            return
        if (allocation := state.running.get(run.job_id)) is None:
            lifecycle.register(state, state.jobs[run.job_id], run)
            return
        if run.state is RunState.STOPPING and not allocation.stopping:
            state.mark_stopping(allocation)
        lifecycle.update_timers(state, allocation)

    def _put_reservation(self, key: ReservationKey, new: Reservation | None) -> None:
        """A nomination goes on its hosts later, with its job."""
        purpose, owner = key
        if old := self._reservations.pop(key, None):
            self._state.pools[old.pool].drains_and_plans.pop(key, None)
            if purpose is Purpose.JOB:
                del self._state.pools[old.pool].reserved[int(owner)]
        if new is None:
            return
        self._reservations[key] = new
        if purpose is Purpose.JOB:
            self._state.pool(new.pool).reserved[int(owner)] = new
        elif purpose is not Purpose.NOMINATION:
            self._state.pool(new.pool).drains_and_plans[key] = new

    def _put_nodes(self, nodes: Mapping[str, Node | None]) -> bool:
        """Return whether jobs may now spread in other ways, or fit in other pools."""
        state, is_reshaped = self._state, False
        for name, node in nodes.items():
            host = state.hosts.get(name)
            is_reshaped |= _outline(host.node if host else None) != _outline(node)
            if host and (node is None or node.pool != host.node.pool):
                state.pools[host.node.pool].hosts.remove(host)
                state.silent_hosts.discard(host)
                state.hosts_set_aside.pop(host, None)
                del state.hosts[name]
            if node:
                state.put_node(node)
        if is_reshaped:
            state.group_pools()
            for pool in state.pools.values():
                pool.forget_shapes()
        return is_reshaped


def _overwrite(old: Record, new: Record) -> Record:
    """In place, because the indexes refer to it."""
    for name in _FIELDS[type(old)]:
        setattr(old, name, getattr(new, name))
    return old


def _awaited(job: Job) -> object:
    return job.request.after, job.request.after_any


def _charged_for(run: Run) -> object:
    return run.assigned_at, run.parts, run.rate, run.earlier_rates


def _outline(node: Node | None) -> object:
    return node and (node.pool, node.full_capacity)
