"""Siblings kept nearly in order of score, so that a wide tree need not score them all."""

from bisect import bisect_left, insort
from collections.abc import Callable

from fairslice.scheduler.allocations import ShareNode

Bound = tuple[float, str, ShareNode]


class SiblingIndex:
    """Sorted by bounds that their scores keep to for a while, unless something changes them."""

    def __init__(
        self, parent: ShareNode, score_range: Callable[[ShareNode], tuple[float, float]]
    ) -> None:
        self._parent = parent
        self._score_range = score_range
        self._bounds = {child: self._bounds_of(child) for child in parent.children.values()}
        self._by_lowest = sorted(lowest for lowest, _ in self._bounds.values())
        self._by_highest = sorted(highest for _, highest in self._bounds.values())
        parent.changed_children.clear()

    def best_first(self) -> list[Bound]:
        """Each with a score that it does not go below."""
        self._update()
        return self._by_lowest

    def worst_first(self) -> list[Bound]:
        """Each with a score that it does not go above, negated."""
        self._update()
        return self._by_highest

    def _bounds_of(self, child: ShareNode) -> tuple[Bound, Bound]:
        lowest, highest = self._score_range(child)
        return (lowest, child.name, child), (-highest, child.name, child)

    def _update(self) -> None:
        if not self._parent.changed_children:
            return
        # Copies, because a caller may be part of the way through a list.
        lists = self._by_lowest, self._by_highest = self._by_lowest[:], self._by_highest[:]
        for child in self._parent.changed_children:
            for bounds, old in zip(lists, self._bounds.get(child, ()), strict=False):
                del bounds[bisect_left(bounds, old)]
            self._bounds[child] = self._bounds_of(child)
            for bounds, new in zip(lists, self._bounds[child], strict=True):
                insort(bounds, new)
        self._parent.changed_children.clear()
