"""Finding a time and place that protections allow a waiting job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from heapq import heapify, heappop, heappush
from operator import itemgetter

from fairslice.model.jobs import Job
from fairslice.model.reservations import Purpose, Reservation
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.runs import Charge
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, Cap, Host, Placement
from fairslice.scheduler.drains_and_plans import drain_and_plan_claims
from fairslice.scheduler.placement import Backfill, Claims, by_rack, place_roles
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import leaves_at
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.state import State

_DELAY_WEIGHT = 0.6
"""What a delay to one GPU of a job that lasts a slice costs, beside one GPU that is idle."""
_by_time = itemgetter(0)


class Slot:
    __slots__ = ("is_estimate", "placement", "start")

    def __init__(self, placement: Placement, start: Millis) -> None:
        self.placement, self.start = placement, start
        self.is_estimate = any(each.runs_to_end for host in placement for each in host.allocations)
        """It waits for runs that cannot resume, which end when they end."""


def best_slot(
    state: State, candidate: Candidate, hosts: Iterable[Host], claims: Claims
) -> Slot | None:
    """The earliest, or in a large pool a little later if that keeps far fewer GPUs idle.

    The shorter the job, the more a delay counts. It never gets a later slot than it has.
    """
    slots, pool = _slots(state, candidate, hosts, claims), state.pools[candidate.pool]
    best = next(slots, None)
    has_choice = pool.is_large and candidate.shape.node_count > 1
    if not (best and has_choice) or best.is_estimate or pool.funded.gpus <= candidate.gpus:
        return best
    old = pool.reserved.get(candidate.job.id)
    urgency = candidate.gpus * _DELAY_WEIGHT * state.settings.slice / candidate.likely_length

    def cost(slot: Slot) -> float:
        idle = sum(max(0, host.soon.gpus) for host in slot.placement)
        return (slot.start - state.now) * (urgency + idle)

    for slot in slots:
        if (old and slot.start > old.start) or (slot.start - state.now) * urgency >= cost(best):
            break
        best = min(best, slot, key=cost)
    return best


def _slots(
    state: State, candidate: Candidate, hosts: Iterable[Host], claims: Claims
) -> Iterator[Slot]:
    """Earliest first. Hosts are examined as far as needed, by the soonest they could be ready."""
    shape, soonest = candidate.shape, _express_reserve_clear_at(state, candidate)
    if soonest == NEVER:
        return
    if shape.roles:
        if slot := _earliest_for_roles(state, candidate, hosts, claims, max(soonest, state.now)):
            yield slot
        return
    ready: dict[int, dict[Host, Millis]] = {gpus: {} for gpus in shape.parts}
    unseen = [(host.clear_at_best(shape.width), host.name, host) for host in hosts if host.usable]
    heapify(unseen)
    starts: list[Millis] = []
    passed = 0
    while unseen or starts:
        if unseen and (not starts or unseen[0][0] <= starts[0]):
            host = heappop(unseen)[-1]
            for gpus, times in ready.items() if shape.allows(host.node) else ():
                need = shape.need(host.node, gpus)
                at = _host_ready_at(state, candidate, host, need, claims, soonest)
                if at != NEVER:
                    times[host] = at
                    heappush(starts, at)
            continue
        start, passed = heappop(starts), passed + 1
        is_last_of_its_time = not starts or starts[0] > start
        if (
            passed >= shape.node_count
            and is_last_of_its_time
            and (placement := _placement_at(candidate, ready, claims, start))
        ):
            yield Slot(placement, start)


def _earliest_for_roles(
    state: State, candidate: Candidate, hosts: Iterable[Host], claims: Claims, soonest: Millis
) -> Slot | None:
    rooms = {host: host.soon for host in hosts if host.usable}
    freed: dict[Millis, list[tuple[Host, Resources]]] = defaultdict(list, {soonest: []})
    for host in rooms:
        ends = ((claim.end, NOTHING) for claim in claims.by_place.get(host, ()))
        for at, part in (*_releases(state, candidate, host), *ends):
            freed[max(at, soonest)].append((host, part))
    for at in sorted(freed.keys() - {NEVER}):
        for host, part in freed[at]:
            rooms[host] += part
        if placement := place_roles(candidate.shape, rooms, claims, at):
            return Slot(placement, at)
    return None


def _placement_at(
    candidate: Candidate, ready: dict[int, dict[Host, Millis]], claims: Claims, start: Millis
) -> Placement | None:
    shape = candidate.shape

    def fill(hosts: list[Host]) -> Placement | None:
        placement: Placement = {}
        for gpus in shape.parts:
            for host in hosts:
                if host not in placement and ready[gpus].get(host, NEVER) <= start:
                    need = shape.need(host.node, gpus)
                    if not claims.obstacle(host, need, start, shape):
                        placement[host] = need
                        break
            else:
                return None
        return placement

    # Of the hosts that are ready in time, the busiest keep the fewest GPUs idle meanwhile.
    times = ready[shape.width]
    in_time = [host for host, at in times.items() if at <= start]
    in_time.sort(key=lambda host: (host.soon.gpus, -times[host], host.name))
    racks = by_rack(in_time) if shape.node_count > 1 else []
    return next(filter(None, map(fill, [*racks, in_time])), None)


def slot_as_reserved(
    state: State, candidate: Candidate, reservation: Reservation, claims: Claims
) -> Slot | None:
    """The same hosts at today's ranks and protections, if they can still be had."""
    placement = {state.hosts[name]: need for name, need in reservation.parts.items()}
    if not all(host.usable for host in placement):
        return None
    soonest = _express_reserve_clear_at(state, candidate)
    start = max(
        _host_ready_at(state, candidate, *part, claims, soonest) for part in placement.items()
    )
    shape = candidate.shape
    claimed = (part for part in placement.items() if part[0] in claims.by_place)
    if start == NEVER or any(claims.obstacle(*part, start, shape) for part in claimed):
        return None
    return Slot(placement, start)


def _express_reserve_clear_at(state: State, candidate: Candidate) -> Millis:
    """When the job could start and still leave the pool its express reserve."""
    cap = state.pools[candidate.pool].ordinary_cap
    return cap_ready_at(state, candidate, cap) if cap else 0


def _host_ready_at(
    state: State, candidate: Candidate, host: Host, need: Resources, claims: Claims, soonest: Millis
) -> Millis:
    at = max(soonest, _vacated_at(state, candidate, host, need))
    while (
        at != NEVER
        and host in claims.by_place
        and (obstacle := claims.obstacle(host, need, at, candidate.shape))
    ):
        at = obstacle.end
    return at


def _vacated_at(
    state: State, candidate: Candidate, host: Host, need: Resources, unpassed: bool = False
) -> Millis:
    """`unpassed` leaves out the runs that have passed the job on a forecast."""
    room = host.soon
    if room.covers(need):
        return state.now
    releases = _releases(state, candidate, host, unpassed)
    releases.sort(key=_by_time)
    for at, part in releases:
        room += part
        if room.covers(need):
            return at
    return NEVER


def _releases(
    state: State, candidate: Candidate, host: Host, unpassed: bool = False
) -> list[tuple[Millis, Resources]]:
    """When the job can expect each part of the host that is now taken to come free."""
    releases = []
    for allocation, part in host.allocations.items():
        if allocation.stopping:
            continue
        if unpassed and _passed(allocation, candidate):
            releases.append((state.now, part))
        elif (notice := leaves_at(state, candidate, allocation)) != NEVER:
            releases.append((notice + allocation.grace, part))
    if (until := host.node.foreign_until) is not None:
        releases.append((max(until, state.now), host.node.foreign))
    return releases


def cap_ready_at(state: State, candidate: Candidate, cap: Cap) -> Millis:
    excess, at = cap.committed + candidate.gpus - cap.limit, state.now
    if excess <= 0:
        return at
    leaving = [
        (notice + allocation.grace, allocation.gpus)
        for allocation in cap.allocations
        if allocation.job.pool == candidate.pool
        and (notice := leaves_at(state, candidate, allocation)) != NEVER
    ]
    for at, gpus in sorted(leaving):
        excess -= gpus
        if excess <= 0:
            return at
    return NEVER


def claim_slot(state: State, candidate: Candidate, slot: Slot, claims: Claims) -> None:
    """Keep the slot, and room under the job's caps, from everything ranked below it."""
    period = (slot.start, slot.start + candidate.shape.span)
    leaves, job_id = partial(leaves_at, state, candidate), candidate.job.id
    backfill = _backfill(state, candidate, slot)
    for host, need in slot.placement.items():
        claims.claim_host(host, need, period, leaves, job_id, backfill)
    for cap in candidate.caps:
        claims.claim_cap(cap, candidate.gpus, slot.start, leaves, job_id)


def _backfill(state: State, candidate: Candidate, slot: Slot) -> Backfill:
    trusts = trusts_forecasts(state, candidate)
    if not slot.is_estimate:
        return Backfill(slot.start if trusts else 0)
    parts, settings = slot.placement.items(), state.settings
    until = slot.start if trusts else 0
    if trusts and any(
        _passed(each, candidate) for host in slot.placement for each in host.allocations
    ):
        # No forecast may build on the delay that another has caused.
        until = min(
            until, max(_vacated_at(state, candidate, *part, unpassed=True) for part in parts)
        )
    short_span = settings.express_max_min_runtime + settings.grace
    return Backfill(until, short_span, max(assured_at(host, need.gpus) for host, need in parts))


def _passed(allocation: Allocation, candidate: Candidate) -> bool:
    return (
        allocation.conditions.guessed
        and candidate.job.id in allocation.conditions.backfilled_before
    )


def trusts_forecasts(state: State, candidate: Candidate) -> bool:
    """Not once the job is late, or while wrong forecasts have passed it on each of its nodes."""
    job, pool = candidate.job, state.pools[candidate.pool]
    reservation = pool.reserved.get(job.id)
    if reservation and state.now >= (reservation.promised or NEVER):
        return False
    wrong = sum(_passed(allocation, candidate) for allocation in pool.overruns)
    return wrong < candidate.shape.node_count


def assured_at(host: Host, gpus: int) -> Millis:
    """When it has this many GPUs to give if every run there uses its whole protection."""
    room, at = host.soon.gpus, 0
    staying = ((each, part) for each, part in host.allocations.items() if not each.stopping)
    ends = ((each.since + each.protection + each.grace, p.gpus) for each, p in staying)
    for end, freed in sorted(ends):
        if room >= gpus:
            break
        room, at = room + freed, end
    return at


def is_due(state: State, slot: Slot) -> bool:
    """Whether its start is no further off than the longest grace on its hosts."""
    graces = (allocation.grace for host in slot.placement for allocation in host.allocations)
    return slot.start <= state.now + max(graces, default=0)


def current_claims(state: State, pool: Pool) -> Claims:
    """The claims of every reservation as the last cycle left them."""
    claims = drain_and_plan_claims(state, pool)
    for job_id, reservation in sorted(pool.reserved.items()):
        candidate = pool.funded.candidates[job_id]
        if slot := slot_as_reserved(state, candidate, reservation, claims):
            claim_slot(state, candidate, slot, claims)
    return claims


def record(
    state: State, pool: Pool, job_id: int, slot: Slot, is_new_plan: bool, kept: bool
) -> None:
    parts = {host.name: need for host, need in slot.placement.items()}
    old, job = pool.reserved.get(job_id), state.jobs[job_id]
    if job.pool != pool.name:
        release(state, job)
        job.pool, state.decisions.jobs[job_id] = pool.name, job
    made_at = state.now if is_new_plan or old is None else old.made_at
    if old and (parts, slot.start, made_at, kept) == (old.parts, old.start, old.made_at, old.kept):
        return
    assured = (assured_at(host, need.gpus) for host, need in slot.placement.items())
    promised = min(max(slot.start, *assured), (old and old.promised) or NEVER)
    base = old or Reservation(Purpose.JOB, str(job_id), pool.name, parts, slot.start, made_at)
    new = replace(
        base, parts=parts, start=slot.start, made_at=made_at, kept=kept, promised=promised
    )
    pool.reserved[job_id] = state.decisions.reservations[new.key] = new


def measure_withheld(state: State, pool: Pool) -> None:
    """Note, at the end of a pass, how many GPUs each reservation withholds from now on."""
    for job_id, reservation in pool.reserved.items():
        gpus = _withheld_gpus(state, pool, state.jobs[job_id], reservation)
        if gpus != reservation.withholding:
            _accrue(state, state.jobs[job_id], reservation)
            updated = replace(reservation, withholding=gpus, withholding_since=state.now)
            pool.reserved[job_id] = state.decisions.reservations[updated.key] = updated


def release(state: State, job: Job) -> None:
    """End the job's reservation, if it has one."""
    if reservation := state.pools[job.pool].reserved.pop(job.id, None):
        _accrue(state, job, reservation)
        state.decisions.reservations[reservation.key] = None


def bill_withheld(state: State, job: Job) -> None:
    if job.withheld_gpu_ms and job.request.budget_id is not None:
        charge = Charge(
            job.id, job.owner, job.request.budget_id, job.pool, state.now, job.withheld_gpu_ms
        )
        state.charge(charge)


def _accrue(state: State, job: Job, reservation: Reservation) -> None:
    if reservation.withholding:
        job.withheld_gpu_ms += reservation.withholding * (state.now - reservation.withholding_since)
        state.decisions.jobs[job.id] = job


def _withheld_gpus(state: State, pool: Pool, job: Job, reservation: Reservation) -> int:
    """Reserved GPUs that are idle or run unfunded work, as far as funded jobs wait for them."""
    wanted = pool.funded.gpus - job.request.gpus
    unused = [
        min(need.gpus, gpus)
        for name, need in reservation.parts.items()
        if (gpus := pool.hosts.open_gpus.get(state.hosts[name]))
    ]
    if not wanted or not unused:
        return 0
    narrowest = min(shape.width for shape in pool.funded.shapes[pool.root])
    return min(wanted, sum(gpus for gpus in unused if gpus >= narrowest))
