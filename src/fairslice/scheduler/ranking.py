"""Fair Tree: who goes first, for starting and for stopping alike."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import compress
from operator import itemgetter

from fairslice.accounting.ledger import Ledger, Meter
from fairslice.model.budgets import BudgetTree
from fairslice.model.resources import MILLI
from fairslice.model.settings import Settings
from fairslice.model.shares import Share
from fairslice.model.units import Millis
from fairslice.scheduler.allocations import Cap, ShareNode
from fairslice.scheduler.queues import Candidate, Queue
from fairslice.scheduler.shapes import Shape
from fairslice.scheduler.sibling_index import Bound, SiblingIndex


class ShareTree:
    """One pool's tree."""

    def __init__(self, tree: BudgetTree, caps: dict[int, Cap], weight: float) -> None:
        self._tree = tree
        self.root = ShareNode("")
        self.root.weight = weight
        self.budgets: dict[int, ShareNode] = {}
        for budget in tree.with_closed():
            parent = self.root if budget.parent_id is None else self.budgets[budget.parent_id]
            name = f"{budget.name}/{budget.id}" if budget.closed else budget.name
            share_node = self.budgets[budget.id] = ShareNode(name, parent, cap=caps.get(budget.id))
            share_node.shared_priority = budget.shared_priority and not budget.closed
        self._payers = dict(self.budgets)
        for budget_id, share_node in self.budgets.items():
            if share_node.children:
                self._payers[budget_id] = self._undivided(budget_id, share_node)

    def _undivided(self, budget_id: int, divided: ShareNode) -> ShareNode:
        """Jobs from before a budget was divided rank like one more part of average share."""
        undivided = ShareNode("/", divided, 1 / max(1, len(self._tree.children(budget_id))))
        undivided.shared_priority, divided.shared_priority = divided.shared_priority, False
        return undivided

    def person(self, budget_id: int, name: str) -> ShareNode:
        return self._payers[budget_id].person(name)

    def set_shares(self, shares: dict[int, Share]) -> None:
        for budget_id, share_node in self.budgets.items():
            share_node.share = shares[budget_id].of_parent
        self.root.spread_shares()


def rank_together(group: list[ShareNode]) -> None:
    """Make peers of these nodes, one from each pool, and of all those below them."""
    for share_node in group:
        share_node.peers = ()
    for name in {name for share_node in group for name in share_node.children}:
        # Only people can be missing from a pool.
        rank_together([share_node.person(name) for share_node in group])
    for share_node in group:
        share_node.set_peers(group)


# Puts a zero share behind every other, and still orders zero shares by their usage.
_LAST = 1e30

_ROUNDING = 10.0
"""GPU-milliseconds by which two ways to work out a usage may differ."""
_FEW_SIBLINGS = 24
"""So few that scoring them all costs less than an index."""

Rank = tuple[float, float, str, ShareNode]
_child = itemgetter(-1)


def _score(load: float, share: float) -> float:
    return load / share if share else max(1, load + 1) * _LAST


class Ranking:
    def __init__(self, ledger: Ledger, settings: Settings, now: Millis) -> None:
        self._ledger = ledger
        self._lookahead = settings.lookahead / MILLI
        self._slice = settings.slice
        self._index_life = max(1, settings.short_wait)
        self._indexes: dict[ShareNode, SiblingIndex] = {}
        self._indexed_meters: dict[Meter, ShareNode] = {}
        self._indexes_expire_at = now + self._index_life
        self.now = now

    def advance(self, now: Millis, changed: Iterable[Meter]) -> None:
        self.now = now
        if now > self._indexes_expire_at:
            self._indexes, self._indexes_expire_at = {}, now + self._index_life
        for meter in changed if self._indexes else ():
            if share_node := self._indexed_meters.get(meter):
                share_node.forget_score()

    def score(self, share_node: ShareNode) -> float:
        """Lower goes first. Only the scores of siblings can be compared."""
        if share_node.scored_at != self.now:
            load = self._ledger.usage(share_node.meter) + self._lookahead * share_node.held
            for peer in share_node.peers:
                elsewhere = self._ledger.usage(peer.meter) + self._lookahead * peer.held
                load += elsewhere * peer.weight / share_node.weight
            share_node.score = _score(load, share_node.share)
            share_node.scored_at = self.now
        return share_node.score

    def _score_range(self, share_node: ShareNode) -> tuple[float, float]:
        """Until the indexes expire."""
        lowest, highest = -_ROUNDING, _ROUNDING
        for each in (share_node, *share_node.peers):
            self._indexed_meters[each.meter] = each
            now = self._ledger.usage(each.meter)
            then = self._ledger.usage_at(each.meter, self._indexes_expire_at)
            weight, held = each.weight / share_node.weight, self._lookahead * each.held
            lowest += (min(now, then) + held) * weight
            highest += (max(now, then) + held) * weight
        return _score(lowest, share_node.share), _score(highest, share_node.share)

    def index(self, parent: ShareNode) -> SiblingIndex:
        if parent not in self._indexes:
            self._indexes[parent] = SiblingIndex(parent, self._score_range)
        return self._indexes[parent]

    def worst_first(self, parent: ShareNode, wanted: Container[ShareNode]) -> Iterator[ShareNode]:
        """The people below it, leaving out each branch that is not wanted."""
        if parent.is_person:
            yield parent
            return
        if len(parent.children) > _FEW_SIBLINGS:
            bounds = self.index(parent).worst_first()
        else:
            bounds = [(-math.inf, *child) for child in parent.children.items()]
        scored: list[Bound] = []
        for bound, name, child in compress(bounds, map(wanted.__contains__, map(_child, bounds))):
            while scored and scored[0][0] < bound:
                yield from self.worst_first(heappop(scored)[-1], wanted)
            heappush(scored, (-self.score(child), name, child))
        while scored:
            yield from self.worst_first(heappop(scored)[-1], wanted)

    def usage(self, share_node: ShareNode) -> float:
        """Over the pools that are ranked together, in GPU-milliseconds of its own."""
        used = self._ledger.usage(share_node.meter)
        for peer in share_node.peers:
            used += self._ledger.usage(peer.meter) * peer.weight / share_node.weight
        return used

    def score_per_gpu(self, share_node: ShareNode) -> float:
        """How much one more GPU held adds to its score."""
        return self._lookahead * MILLI / (share_node.share or 1)

    def rank(self, share_node: ShareNode) -> Rank:
        """The score, with ties broken so that the order is total."""
        return (self.score(share_node), -share_node.share, share_node.name, share_node)

    def ranks(self, share_nodes: Iterable[ShareNode]) -> list[Rank]:
        """`rank` for many siblings. Nearly every pass does this, so it is kept to few calls."""
        now, score = self.now, self.score
        return [
            (each.score if each.scored_at == now else score(each), -each.share, each.name, each)
            for each in share_nodes
        ]

    def standing(self, person: ShareNode) -> list[float]:
        """Compares people anywhere in the tree; lower goes first."""
        return [self.score(share_node) for share_node in person.path]

    def oversize_handicap(self, budget: ShareNode, gpus: int, pool_gpus: int) -> float:
        """The lead that a job larger than its budget's part needs before it takes another turn.

        Such a budget holds nothing most of the time, so the lookahead flatters it, and each turn
        overshoots by up to a slice. This is the average of both, as a difference in score.
        """
        part = budget.pool_share * pool_gpus
        if budget.is_person or not 0 < part < gpus or not self._lookahead:
            return 0
        unseen = self._lookahead * MILLI * part * (1 - part / gpus)
        return (unseen + self._slice / 2 * (gpus - part)) / budget.share

    def are_level(self, one: ShareNode, other: ShareNode, contested_gpus: int) -> bool:
        if bool(one.share) != bool(other.share):
            return False
        gap = self.usage(one) / (one.share or 1) - self.usage(other) / (other.share or 1)
        return abs(gap) < self._slice * contested_gpus


class RankOrder:
    """Yields the waiting jobs that could start, in rank order.

    The caller removes from `viable` the shapes that it finds hopeless, and whole subtrees with
    no other shape are then skipped. A job that leaves the queue has its path ranked again.
    """

    def __init__(self, queue: Queue, ranking: Ranking) -> None:
        self._queue = queue
        self._ranking = ranking
        self._heaps: dict[ShareNode, list[Rank]] = {}
        self._unscored: dict[ShareNode, tuple[list[Bound], int]] = {}
        """For a share node with many children: its index, and how far the heap has got in it."""
        self._passed: set[Candidate] = set()
        self._skipped: set[ShareNode] = set()
        self.viable: set[Shape] = set(queue.shapes.get(queue.root, ()))

    def __iter__(self) -> Iterator[Candidate]:
        while self.viable and (candidate := self._first_below(self._queue.root)):
            yield candidate
            if candidate.job.id in self._queue.candidates:
                self._passed.add(candidate)
            else:
                self._rank_again(candidate.person)

    def skip(self, share_node: ShareNode) -> None:
        self._skipped.add(share_node)

    def _first_below(self, share_node: ShareNode) -> Candidate | None:
        if share_node in self._skipped or self.viable.isdisjoint(self._queue.shapes[share_node]):
            return None
        if share_node in self._queue.subqueues:
            return self._first_of_person(share_node)
        if share_node.shared_priority:
            return self._first_by_priority(share_node)
        heap = self._heaps.get(share_node)
        if heap is None:
            heap = self._heaps[share_node] = []
            if len(branches := self._queue.branches[share_node]) > _FEW_SIBLINGS:
                self._unscored[share_node] = self._ranking.index(share_node).best_first(), 0
            else:
                heap += self._ranking.ranks(branches)
                heapify(heap)
        while True:
            if share_node in self._unscored:
                self._score_contenders(share_node, heap)
            if not heap:
                return None
            if first := self._first_below(heap[0][-1]):
                return first
            heappop(heap)

    def _score_contenders(self, share_node: ShareNode, heap: list[Rank]) -> None:
        """Add to the heap every child that could come before its first."""
        (bounds, start), shapes = self._unscored.pop(share_node), self._queue.shapes
        for position in range(start, len(bounds)):
            lowest, _, child = bounds[position]
            if heap and heap[0][0] < lowest:
                self._unscored[share_node] = bounds, position
                return
            if not self.viable.isdisjoint(shapes.get(child, ())):
                heappush(heap, self._ranking.rank(child))

    def _first_of_person(self, person: ShareNode) -> Candidate | None:
        first = None
        for shape, subqueue in self._queue.subqueues[person].items():
            head = subqueue[0]
            if (
                (first is None or head.order < first.order)
                and head not in self._passed
                and shape in self.viable
            ):
                first = head
        return first

    def _first_by_priority(self, budget: ShareNode) -> Candidate | None:
        firsts = filter(None, map(self._first_below, self._queue.branches[budget]))
        return min(
            firsts,
            key=lambda first: (-first.job.request.priority, self._ranking.rank(first.person)),
            default=None,
        )

    def _rank_again(self, person: ShareNode) -> None:
        for share_node in person.path:
            if share_node.parent and (heap := self._heaps.get(share_node.parent)):
                heapreplace(heap, self._ranking.rank(share_node))


def diverging_branches(one: ShareNode, other: ShareNode) -> tuple[ShareNode, ShareNode]:
    """The siblings at which the paths to two different people part."""
    mine, theirs, depth = one.path, other.path, 0
    while mine[depth] is theirs[depth]:
        depth += 1
    return mine[depth], theirs[depth]
