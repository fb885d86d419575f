"""Keeping part of a pool free of long protection, so that other budgets' short work can start.

A budget may always hold its share, or one job, under long protection. Beyond that it borrows.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fairslice.model.resources import Resources
from fairslice.scheduler.allocations import Host, ShareNode
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.shapes import Shape
from fairslice.scheduler.state import State

_MAX_HEADROOM = 0.25
_ROUNDING = 1e-6


class Headroom(NamedTuple):
    """What a borrower must leave, and what there is."""

    wanted: int
    """GPUs on one node."""
    gpus: int
    """Free of long protection, on all the nodes in service."""
    hosts: dict[Host, int]
    """Those that have as many as are wanted."""

    def allows(self, placement: Mapping[Host, Resources]) -> bool:
        """If no node has the room, no node is made worse, and the sum alone decides."""
        left = (
            gpus - (placement[host].gpus if host in placement else 0)
            for host, gpus in self.hosts.items()
        )
        enough = self.has_enough_for(sum(part.gpus for part in placement.values()))
        return enough and max(left, default=self.wanted) >= self.wanted

    def has_enough_for(self, gpus: int) -> bool:
        return self.gpus - gpus >= self.wanted

    def restricted(self, shape: Shape) -> Shape:
        """The shape, kept off one node if it could otherwise take the last that has the room."""
        node_count = sum(role.replicas for role in shape.roles) or shape.node_count
        if len(self.hosts) > node_count or not self.hosts:
            return shape
        widest = shape.gpus if shape.roles else shape.parts[0]
        if any(gpus - widest >= self.wanted for gpus in self.hosts.values()):
            return shape
        # Of those with the room, the busiest: idle GPUs should stay open to the job.
        kept = min(self.hosts, key=lambda host: (host.idle.gpus, host.name))
        return shape._replace(barred=kept.name)


def may_not_borrow(state: State, pool: Pool, candidate: Candidate, follows_one: bool) -> bool:
    """Whether it may have only GPUs that no other job takes.

    Borrowed time cannot be taken back, and old use fades before it is repaid. So against work that
    takes turns, a budget must first be behind by as much as it is about to borrow. Its later long
    jobs wait too, or they would keep it from ever getting there.
    """
    if not _is_long(state, candidate):
        return False
    budget = candidate.person.parent
    assert budget is not None
    borrowed = min(candidate.gpus, _excess(pool, budget, candidate.gpus))
    if follows_one or not borrowed:
        return follows_one
    score = state.ranking.score
    for share_node in budget.path:
        assert share_node.parent is not None
        if share_node.share:
            mine, lead = score(share_node), borrowed * candidate.likely_length / share_node.share
            for rival in share_node.parent.children.values():
                is_rival = rival is not share_node and (
                    rival.resumable or pool.funded.resumable[rival]
                )
                if is_rival and mine <= score(rival) < mine + lead:
                    return True
    return False


def with_headroom(state: State, pool: Pool, candidate: Candidate) -> Candidate | None:
    """What the job must reserve, so that it may start when the time comes. None is nothing."""
    shape, room = candidate.shape, headroom_for(state, pool, candidate)
    if room and shape.roles:
        has_enough = room.has_enough_for(shape.gpus)
        return replace(candidate, shape=room.restricted(shape)) if has_enough else None
    if room is None or len(room.hosts) > shape.node_count:
        return candidate
    if shape.gpus == 1 and not room.has_enough_for(1):
        return None  # No smaller job can pass it.
    widest, count = pool.hosts.widest, shape.node_count
    if count >= len(pool.hosts):
        width = min(widest, shape.parts[0] + room.wanted)
    elif shape.width == widest:
        width, count = widest, count + 1
    else:
        return replace(candidate, shape=room.restricted(shape))
    padded = shape._replace(gpus=width * count, node_count=count, width=width)
    return replace(candidate, shape=padded)


def _is_long(state: State, candidate: Candidate) -> bool:
    return candidate.job.protection > state.settings.max_min_runtime


def _excess(pool: Pool, budget: ShareNode, gpus: int) -> float:
    """How far this many more GPUs would take it beyond what it may always hold."""
    excess = budget.long_gpus + gpus - budget.pool_share * pool.hosts.gpus
    return excess if budget.long_gpus and excess > _ROUNDING else 0


def headroom_for(state: State, pool: Pool, candidate: Candidate) -> Headroom | None:
    if not _is_long(state, candidate):
        return None
    return headroom(state, pool, candidate.person, candidate.gpus)


def headroom(state: State, pool: Pool, person: ShareNode, gpus: int) -> Headroom | None:
    """For this many more GPUs under long protection. None if the budget would not be borrowing."""
    budget = person.parent
    assert budget is not None
    if not _excess(pool, budget, gpus):
        return None
    others = pool.hosts.gpus * min(1 - budget.pool_share, _MAX_HEADROOM)
    if (wanted := min(math.ceil(others - _ROUNDING), pool.hosts.widest)) <= 0:
        return None
    room = pool.hosts.without_long
    if pool.drains_and_plans or pool.hosts.closed:
        room = {host: gpus for host, gpus in room.items() if state.in_service(host)}
    return Headroom(wanted, sum(room.values()), {h: n for h, n in room.items() if n >= wanted})
