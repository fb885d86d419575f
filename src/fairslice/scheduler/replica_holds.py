"""GPUs that stay a service's when its replica stops, and that are found again when they are lost.

Each replica runs in a hold: a plan's reservation that takes effect the moment the replica is gone.
A replica that its service cannot do without has a reservation with no end. While it has no GPUs,
that reservation moves to whichever node will have them first.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fairslice.model.jobs import Job
from fairslice.model.planning import Hold, hold_in, job_in, lead_before_drain
from fairslice.model.reservations import Purpose, Reservation
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, Host
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import leaves_for_drain_or_plan_at
from fairslice.scheduler.state import State


def occupant(state: State, reservation: Reservation) -> Allocation | None:
    """The replica that runs in the hold, unless it has had notice."""
    hold = hold_in(reservation.owner) if reservation.purpose is Purpose.PLAN else None
    allocation = state.running.get(hold.job_id) if hold and hold.job_id else None
    return allocation if allocation and not allocation.stopping else None


def unoccupied_plans(state: State, pool: Pool) -> list[Reservation]:
    """In the order in which they get GPUs."""
    plans = (each for each in pool.drains_and_plans.values() if each.purpose is Purpose.PLAN)
    return sorted((each for each in plans if not occupant(state, each)), key=precedence)


def precedence(plan: Reservation) -> tuple[bool, Millis, str]:
    return plan.end is not None, plan.start, plan.owner


def staying_past(state: State, pool: Pool, at: Millis) -> set[Allocation]:
    """The replicas whose holds last beyond that time."""
    lasting = (each for each in pool.drains_and_plans.values() if (each.end or NEVER) > at)
    return set(filter(None, (occupant(state, each) for each in lasting)))


def vacant_holds(state: State, pool: Pool) -> Iterator[tuple[Reservation, Hold]]:
    for plan in unoccupied_plans(state, pool):
        if hold := hold_in(plan.owner):
            yield plan, hold


def hold_for(state: State, job: Job, plan: Reservation) -> None:
    """The reservation in which a replica has just started becomes its hold."""
    if job.service_id is not None and job.request.budget_id is not None:
        hold = Hold(job.service_id, job.request.budget_id, job.id)
        _save(state, replace(plan, owner=hold.owner))


def _save(state: State, plan: Reservation) -> None:
    state.pools[plan.pool].drains_and_plans[plan.key] = plan
    state.decisions.reservations[plan.key] = plan


def find_gpus(state: State, pool: Pool) -> None:
    """Move each endless reservation that lacks GPUs to the node that will have them first."""
    due = [each for each in unoccupied_plans(state, pool) if each.start <= state.now]
    movable = [each for each in due if each.end is None and _is_for_a_replica(state, each)]
    if not movable:
        return
    taken: dict[str, Resources] = defaultdict(Resources)
    for plan in due:
        for name, part in plan.parts.items() if plan not in movable else ():
            taken[name] += part
    staying = staying_past(state, pool, state.now)
    for plan in movable:
        options = []
        for host in _hosts_to_try(state, pool, plan, taken):
            need = taken[host.name] + host.node.capacity.portion(plan.gpus)
            if (at := _ready_at(state, plan, host, need, staying)) != NEVER:
                options.append((_cost(state, plan, host, need, at), host))
        if options:
            _, host = min(options)
            if host.name not in plan.parts:
                plan = replace(plan, parts={host.name: host.node.capacity.portion(plan.gpus)})
                _save(state, plan)
        for name, part in plan.parts.items():
            taken[name] += part


def _hosts_to_try(
    state: State, pool: Pool, plan: Reservation, taken: dict[str, Resources]
) -> list[Host]:
    """No other node can beat its own if that has the GPUs idle."""
    for host in map(state.hosts.__getitem__, plan.parts):
        need = taken[host.name] + host.node.capacity.portion(plan.gpus)
        if host.idle.covers(need) and _suits(state, plan, host):
            return [host]
    return [host for host in pool.hosts if _suits(state, plan, host)]


def needs_no_notices(state: State, plan: Reservation) -> bool:
    """Its replica runs, or it is kept on a node that is out of service until any node is back."""
    if plan.purpose is Purpose.PLAN and plan.end is None and hold_in(plan.owner):
        hosts = (state.hosts[name] for name in plan.parts)
        if not all(_suits(state, plan, host) for host in hosts):
            return True
    return occupant(state, plan) is not None


def _is_for_a_replica(state: State, plan: Reservation) -> bool:
    job = state.planned.get(job_in(plan.owner) or -1)
    return job.is_replica if job else hold_in(plan.owner) is not None


def _suits(state: State, plan: Reservation, host: Host) -> bool:
    job, drain = state.planned.get(job_in(plan.owner) or -1), state.drain_of(host)
    return (
        state.in_service(host)
        and host.node.capacity.gpus >= plan.gpus
        and host.node.is_open_to(job.request.nodes if job else None)
        and not (drain and drain.start <= state.now + lead_before_drain(state.settings))
    )


def _ready_at(
    state: State, plan: Reservation, host: Host, need: Resources, staying: set[Allocation]
) -> Millis:
    if host.idle.covers(need):
        return state.now
    room, at = host.soon, state.now
    releases = [
        (leaves_for_drain_or_plan_at(state, plan, each) + each.grace if each.run else at, part)
        for each, part in host.allocations.items()
        if not each.stopping and each not in staying and part is not NOTHING
    ]
    for end, part in sorted(releases, key=lambda release: release[0]):
        if room.covers(need):
            break
        room, at = room + part, end
    return max(at, state.now + 1) if room.covers(need) else NEVER


def _cost(
    state: State, plan: Reservation, host: Host, need: Resources, at: Millis
) -> tuple[object, ...]:
    """Ends that are far off are guesses. Then the node that lacks the fewest GPUs is the best."""
    far, moves = state.now + state.settings.max_min_runtime, host.name not in plan.parts
    # The planner has chosen the node on which stopping runs costs least.
    overrules = moves and at <= state.now + state.settings.longest_grace
    return min(at, far), overrules, need.gpus - host.soon.gpus, at, moves, host.name
