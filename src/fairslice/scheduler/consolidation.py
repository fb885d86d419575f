"""Keeping small runs on few nodes while larger jobs wait: by a short wait, or by moving them."""

from dataclasses import replace

from fairslice.model.runs import Charge
from fairslice.model.units import MINUTE
from fairslice.scheduler.allocations import Allocation, Host
from fairslice.scheduler.long_protection import may_not_borrow
from fairslice.scheduler.oversized import exceeds_share
from fairslice.scheduler.placement import Claims, place_on_idle
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import is_movable
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import RankOrder
from fairslice.scheduler.restarts import place_restarts
from fairslice.scheduler.starts import Starter, start_conditions
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import Preemption

_RESTART_TIME = 2 * MINUTE
"""What a program is taken to need to load its checkpoint, for the bill."""
_MAX_SEARCHES = 4


def better_host_soon(state: State, pool: Pool, candidate: Candidate, claims: Claims) -> Host | None:
    """A node that is tied up for long anyway and should soon have room, if it is worth the wait.

    GPUs come free one at a time. Long jobs that each took the first would tie up a node apiece.
    """
    shape, now, length = candidate.shape, state.now, state.settings.slice
    widest = pool.hosts.widest
    if shape.gpus >= widest or not pool.hosts.by_idle_gpus or candidate.job.protection <= length:
        return None
    if candidate.forecast or shape.node_count > 1 or not shape.is_plain:
        return None
    if all(other.width < widest for other in pool.funded.shapes[pool.root]):
        return None
    if not (placement := place_on_idle(shape, pool.hosts, claims, now)):
        return None
    far_later = next(iter(placement)).clear_at(now) + length // 2
    if far_later > now + shape.span:
        return None

    def is_better(host: Host) -> bool:
        if len(host.allocations) < 2 or host.idle.gpus >= shape.gpus:
            return False
        leaving = sum(
            part.gpus
            for each, part in host.allocations.items()
            if now < each.protected_until <= each.since + length // 4
        )
        return (
            shape.gpus <= host.idle.gpus + leaving
            and host.clear_at(now) >= far_later
            and state.in_service(host)
            and not claims.is_reserved(host)
        )

    return next(filter(is_better, pool.hosts), None)


def consolidate(state: State, pool: Pool, claims: Claims) -> bool:
    """Serve the best-ranked job for which moves alone make room. Return whether there was one."""
    idle, order = pool.idle_gpus, RankOrder(pool.funded, state.ranking)
    order.viable = {shape for shape in order.viable if 1 < shape.gpus <= idle}
    if not order.viable:
        return False
    movable: set[Allocation] = set()
    room: dict[Host, int] = {}
    widest_hole = max(pool.hosts.by_idle_gpus)
    for host in (host for hosts in pool.hosts.by_idle_gpus.values() for host in hosts):
        small = [
            each
            for each in host.allocations
            if 0 < each.gpus <= widest_hole and is_movable(state, each)
        ]
        movable.update(small)
        room[host] = host.idle.gpus + sum(each.gpus for each in small)
    for candidate in order if movable else ():
        shape, job = candidate.shape, candidate.job
        hosts = [host for host, gpus in room.items() if gpus >= shape.width]
        if len(hosts) < shape.node_count:
            order.viable.discard(shape)
            continue
        starter = Starter(
            state, pool, claims.without(job.id) if job.id in pool.reserved else claims
        )
        if exceeds_share(state, pool, candidate) or may_not_borrow(state, pool, candidate, False):
            continue
        if moves := _find_moves(starter, candidate, hosts, set(movable)):
            _bill(state, candidate, moves)
            starter.preempt(candidate, moves, start_conditions(state, candidate))
            return True
        if job.id not in pool.reserved:
            order.viable.discard(shape)
    return False


def _find_moves(
    starter: Starter, candidate: Candidate, hosts: list[Host], movable: set[Allocation]
) -> Preemption | None:
    for _ in range(_MAX_SEARCHES):
        moves = starter.find_preemption(candidate, hosts, movable.__contains__)
        if moves is None or not moves.victims:
            return None
        restarts = place_restarts(
            starter.state, starter.claims, candidate, moves, lambda _, victim: [victim.gpus]
        )
        if len(restarts) == len(moves.victims):
            return replace(moves, restarts=restarts)
        movable -= {victim for victim in moves.victims if victim not in restarts}
    return None


def _bill(state: State, candidate: Candidate, moves: Preemption) -> None:
    job = candidate.job
    assert job.request.budget_id is not None
    lost = sum(victim.gpus * (victim.grace + _RESTART_TIME) for victim in moves.victims)
    state.charge(Charge(job.id, job.owner, job.request.budget_id, candidate.pool, state.now, lost))
