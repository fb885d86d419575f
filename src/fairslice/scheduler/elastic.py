"""The size of an elastic job: at its start, when others need GPUs, and when GPUs are idle.

It starts as large as its rank allows, and then takes what no waiting job can use.
"""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from fairslice.model.decisions import Action, Command
from fairslice.model.runs import ORDINARY, Cause
from fairslice.model.units import NEVER
from fairslice.scheduler import lifecycle
from fairslice.scheduler.allocations import Allocation, Host, Placement, ShareNode, run_of
from fairslice.scheduler.placement import Claims, idle_rooms, place_in_rooms
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import (
    is_shrinkable,
    may_grow_at,
    outranked_branches,
    preemptible_at,
)
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import diverging_branches
from fairslice.scheduler.reservations import current_claims
from fairslice.scheduler.restarts import (
    freed_under,
    place_restart,
    place_restarts,
    restart,
    shrunk_sizes,
    sizes_of,
)
from fairslice.scheduler.starts import Starter, start_conditions
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import Feasibility, Preemption

_LEAST_GROWTH = 0.25
"""A part of its size. Less is not worth a restart."""


def start_large(starter: Starter, candidate: Candidate) -> bool:
    """Start an elastic job, or nominate it, at more than its least size if its rank allows."""
    state, pool, job = starter.state, starter.pool, candidate.job
    if not job.request.max_gpus:
        return False
    most = _gpus_by_rank(state, pool, candidate.person)
    shapes = (pool.shape_at(job, size) for size in sizes_of(job, pool)[1:] if size <= most)
    larger = [replace(candidate, shape=shape) for shape in shapes if shape]
    if not larger:
        return False
    outranked = outranked_branches(state, candidate.person, preemptible_only=True)
    feasibility = Feasibility(pool, [each.preemptible for each in outranked])

    def room_for(sized: Candidate) -> Preemption | None:
        hosts = feasibility.unclaimed_hosts_for(sized.shape, starter.claims, state.now)
        return starter.find_preemption(sized, hosts, partial(_yields_to_extra, state, sized))

    if not (count := bisect_left(larger, True, key=lambda sized: room_for(sized) is None)):
        return False
    sized = larger[count - 1]
    if starter.start_on_idle(sized, ORDINARY):
        return True
    if preemption := room_for(sized):
        starter.preempt(sized, preemption, ORDINARY)
    return preemption is not None


def _gpus_by_rank(state: State, pool: Pool, person: ShareNode) -> float:
    """How many more GPUs the person can take before another who wants more would come first."""
    ranking, most = state.ranking, float(NEVER)
    growing = (each for each in pool.elastic if _is_new(state, each))
    new = {share_node for each in growing for share_node in each.person.path}
    for share_node in person.path:
        assert share_node.parent is not None
        for rival in share_node.parent.children.values():
            if rival is not share_node and (pool.funded.shapes.get(rival) or rival in new):
                lead = ranking.score(rival) - ranking.score(share_node)
                most = min(most, lead / (ranking.score_per_gpu(share_node) or 1))
    return most


def _yields_to_extra(state: State, sized: Candidate, allocation: Allocation) -> bool:
    """Funded work does so only if it would not then outrank the job, and take the GPUs back."""
    if not allocation.funded or allocation.idle_too_long:
        return True
    if not allocation.resumable or allocation.person is sized.person:
        return False
    mine, theirs = diverging_branches(sized.person, allocation.person)
    ranking = state.ranking
    shift = (ranking.score_per_gpu(mine) + ranking.score_per_gpu(theirs)) * sized.gpus
    is_behind = ranking.score(theirs) - ranking.score(mine) > shift
    return is_behind and preemptible_at(state, sized, allocation) <= state.now


def shrinkable_by(state: State, pool: Pool, person: ShareNode) -> list[Allocation]:
    """All that `is_shrinkable` could allow one of the person's jobs, and cannot be stopped."""
    outranked = set(outranked_branches(state, person))
    return [
        each
        for each in pool.elastic
        if each.gpus > each.job.request.gpus
        and not each.preemptible
        and not outranked.isdisjoint(each.person.path)
    ]


def shrink_for(starter: Starter, candidate: Candidate, hosts: Collection[Host]) -> bool:
    """Make room by taking GPUs from elastic runs that cannot be stopped."""
    state = starter.state
    shrinkable = {each for each in starter.pool.elastic if is_shrinkable(state, candidate, each)}

    def is_preemptible(allocation: Allocation) -> bool:
        return preemptible_at(state, candidate, allocation) <= state.now

    def may_stop(allocation: Allocation) -> bool:
        return allocation in shrinkable or is_preemptible(allocation)

    while shrinkable and (hosts := _hosts_with_enough(starter, candidate, hosts, shrinkable)):
        preemption = starter.find_preemption(candidate, hosts, may_stop)
        if preemption is None:
            return False
        restarts = place_restarts(state, starter.claims, candidate, preemption, shrunk_sizes)
        stranded = {v for v in preemption.victims if v not in restarts and not is_preemptible(v)}
        if not stranded:
            preemption = replace(preemption, restarts=restarts)
            starter.preempt(candidate, preemption, start_conditions(state, candidate, preemption))
            return True
        shrinkable -= stranded
    return False


def _hosts_with_enough(
    starter: Starter, candidate: Candidate, hosts: Collection[Host], shrinkable: set[Allocation]
) -> list[Host]:
    """A shrunk run keeps its least size, which spares most searches."""
    state, pool = starter.state, starter.pool
    room = {host: pool.hosts.open_gpus.get(host, 0) for host in hosts}
    widest_hole = max(pool.hosts.by_idle_gpus, default=0)
    total = sum(pool.hosts.open_gpus.values())
    for each in {each for host in hosts for each in host.allocations if not each.stopping}:
        if each.preemptible and preemptible_at(state, candidate, each) <= state.now:
            kept = 0
        elif each in shrinkable:
            kept = each.job.request.gpus
        else:
            continue
        total += each.gpus - kept
        may_leave = kept <= widest_hole or len(each.placement) > 1
        for host in room.keys() & each.placement:
            room[host] += each.placement[host].gpus - (0 if may_leave else kept)
    enough = [host for host, gpus in room.items() if gpus >= candidate.shape.width]
    return enough if total >= candidate.gpus else []


class Growth(Enum):
    """Whose turn it is in a cycle."""

    BY_RANK = auto()
    """Funded runs, as far as they rank ahead of the jobs that wait."""
    FUNDED = auto()
    UNFUNDED = auto()


def grow(state: State, pool: Pool, growth: Growth) -> bool:
    """Give idle GPUs to the best-ranked elastic run that can use them. Return whether one did."""
    idle, is_funded = pool.idle_gpus, growth is not Growth.UNFUNDED
    runs = [
        each
        for each in (pool.elastic if idle else ())
        if each.funded == is_funded
        and _least_growth(state, each) <= idle
        and each.job.funded == is_funded
        and each.job.is_eligible
    ]
    claims = None
    for each in sorted(runs, key=lambda each: (state.ranking.standing(each.person), each.job.id)):
        least, most = _least_growth(state, each), min(idle, _room_under_caps(state, pool, each))
        if growth is Growth.BY_RANK:
            most = int(min(most, _gpus_by_rank(state, pool, each.person)))
        sizes = [size for size in sizes_of(each.job, pool) if least <= size - each.gpus <= most]
        if sizes:
            claims = claims or current_claims(state, pool)
            if (_widen if _is_new(state, each) else _restart_larger)(state, claims, each, sizes):
                return True
    return False


def _least_growth(state: State, allocation: Allocation) -> float:
    """In GPUs. NEVER if it cannot grow now."""
    room = (allocation.job.request.max_gpus or 0) - allocation.gpus
    if room <= 0:
        return NEVER
    if _is_new(state, allocation):
        return 1
    is_settled = may_grow_at(state, allocation) <= state.now
    return min(room, allocation.gpus * _LEAST_GROWTH) if is_settled else NEVER


def _room_under_caps(state: State, pool: Pool, allocation: Allocation) -> int:
    """For more GPUs. A run that came through the express lane leaves it when it grows."""
    rooms = (
        cap.limit - max(cap.held, cap.committed) + freed_under(state, cap, allocation)
        for cap in pool.caps_on(allocation.person, allocation.funded, express=False)
    )
    return min(rooms, default=NEVER) - allocation.gpus


def _is_new(state: State, allocation: Allocation) -> bool:
    """It was assigned in this pass, so it can grow for nothing. One that was shrunk must not."""
    run = run_of(allocation)
    is_unsent = (
        run.assigned_at == state.now and Command(Action.START, run.key) in state.decisions.commands
    )
    return is_unsent and not run.conditions.restarted


def _widen(state: State, claims: Claims, allocation: Allocation, sizes: list[int]) -> bool:
    """By one step, so that jobs that start together share what is idle."""
    pool = state.pools[allocation.job.pool]
    for size in sizes:
        shape = pool.shape_at(allocation.job, size)
        if shape and (
            placement := place_in_rooms(shape, _rooms(pool, allocation), claims, state.now)
        ):
            before, _ = claims.admit(placement, (), state.now, shape)
            conditions = allocation.conditions._replace(backfilled_before=before, express=False)
            lifecycle.reassign(state, allocation, placement, conditions)
            return True
    return False


def _restart_larger(state: State, claims: Claims, allocation: Allocation, sizes: list[int]) -> bool:
    job, start = allocation.job, state.now + allocation.grace
    pool = state.pools[job.pool]
    for size in reversed(sizes):
        shape = pool.shape_at(job, size)
        if not shape:
            continue
        if placement := place_restart(state, claims, shape, start, _rooms(pool, allocation), {}):
            job.grown_at = state.now
            if allocation.funded:
                restart(state, claims, allocation, placement, start)
            else:
                # Nothing is held for unfunded work. It takes what is idle when it starts again.
                lifecycle.give_notice(state, allocation, Cause.RESIZED)
            return True
    return False


def _rooms(pool: Pool, allocation: Allocation) -> Placement:
    rooms = idle_rooms(pool.hosts)
    for host, part in allocation.placement.items():
        rooms[host] = host.idle + part
    return rooms
