"""A job that preempts is nominated for its victims' GPUs, from their notice until it starts."""

from dataclasses import replace

from fairslice.model.jobs import Job, JobState
from fairslice.model.reservations import Purpose, Reservation
from fairslice.model.runs import StartConditions
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler import lifecycle
from fairslice.scheduler.allocations import Allocation, Placement
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import Preemption


def ready_at(state: State, preemption: Preemption) -> Millis:
    """When the victims, and the runs already stopping on those hosts, will have had their grace."""
    ends = [state.now + victim.grace for victim in preemption.victims]
    for host in preemption.placement:
        for allocation in host.allocations:
            if allocation.run and allocation.run.notice_at is not None:
                ends.append(allocation.run.notice_at + allocation.run.grace)
    return max([state.now, *ends])


def as_reservation(job: Job, placement: Placement, start: Millis, now: Millis) -> Reservation:
    parts = {host.name: part for host, part in placement.items()}
    return Reservation(Purpose.NOMINATION, str(job.id), job.pool, parts, start, now)


def begin(
    state: State, job: Job, placement: Placement, start: Millis, conditions: StartConditions
) -> None:
    """The job may still have a run, which is stopping to be moved or resized."""
    if job.pool != (pool := next(iter(placement)).node.pool):
        job.pool, state.decisions.jobs[job.id] = pool, job
    reservation = replace(as_reservation(job, placement, start, state.now), conditions=conditions)
    state.decisions.reservations[reservation.key] = reservation
    register(state, job, reservation)


def register(state: State, job: Job, reservation: Reservation) -> None:
    """Put a nomination, new or restored, on its hosts."""
    state.dequeue(job)
    forecast = reservation.conditions.forecast
    placement = {state.hosts[name]: part for name, part in reservation.parts.items()}
    state.add_allocation(
        Allocation(
            job=job,
            person=state.pools[job.pool].person_of(job.owner, job.request.budget_id, funded=True),
            placement=placement,
            rate=lifecycle.rate_of(placement),
            funded=True,
            conditions=reservation.conditions,
            run=None,
            since=reservation.start,
            expected_end=reservation.start + forecast.typical if forecast else NEVER,
        )
    )


def withdraw(state: State, nomination: Allocation) -> None:
    state.drop_nomination(nomination.job)
    if nomination.job.state is JobState.WAITING:
        state.enqueue(nomination.job)


def complete_ready(state: State, pool: Pool) -> None:
    """Start the jobs whose GPUs have come free, and release those whose room has vanished."""
    failed, freed = [], []
    for nomination in list(pool.hosts.nominations_to_check):
        has_gpus = True
        for host, part in nomination.placement.items():
            is_open = host.usable and host.node.is_open_to(nomination.job.request.nodes)
            if not is_open or host.soon.gpus < 0:
                failed.append(nomination)
                break
            has_gpus = has_gpus and host.free.gpus >= part.gpus
        else:
            if any(cap.committed > cap.limit for cap in nomination.caps):
                failed.append(nomination)
            elif has_gpus and nomination.job.state is JobState.WAITING:
                freed.append(nomination)
            elif not (has_gpus or nomination.caps):
                del pool.hosts.nominations_to_check[nomination]
    for nomination in failed:
        withdraw(state, nomination)
    for nomination in sorted(freed, key=lambda allocation: (allocation.since, allocation.job.id)):
        if _is_ready(nomination):
            state.drop_nomination(nomination.job)
            lifecycle.start(state, nomination.job, nomination.placement, nomination.conditions)


def _is_ready(nomination: Allocation) -> bool:
    order = (nomination.since, nomination.job.id)
    return all(cap.held + nomination.gpus <= cap.limit for cap in nomination.caps) and all(
        host.free.covers(part + host.kept_for_nominations(before=order))
        for host, part in nomination.placement.items()
    )
