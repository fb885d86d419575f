"""The budgets that charts show as teams, their colours, and which are the viewer's."""

from collections.abc import Iterable

from fairslice.model.budgets import BudgetTree
from fairslice.model.teams import MAX_TEAMS, teams_of

_COLOURS = MAX_TEAMS


class Teams:
    def __init__(self, tree: BudgetTree, viewer: str = "") -> None:
        self._tree, self._viewer = tree, viewer
        self.paths = [tree.path(budget.id) for budget in teams_of(tree)]
        self._colours: dict[str, str] = {}
        self._colours = self.distinct_colours(self.paths)

    def distinct_colours(self, paths: Iterable[str]) -> dict[str, str]:
        """Class names for budgets that are drawn side by side. A team among them keeps its own."""
        ids = {path: budget.id for path in paths if (budget := self._tree.find(path))}
        colours = {path: self._colours[path] for path in ids.keys() & self._colours}
        # By id, so that a budget keeps its colour when others come and go.
        for path in sorted(ids.keys() - colours, key=ids.__getitem__):
            choices = [f"t{(ids[path] + n) % _COLOURS}" for n in range(_COLOURS)]
            colours[path] = next((c for c in choices if c not in colours.values()), choices[0])
        return colours

    def of(self, path: str | None) -> str | None:
        while path and path not in self._colours:
            path = path.rpartition("/")[0]
        return path or None

    def colour(self, path: str | None) -> str:
        """A class name. A part of a team has that team's."""
        if team := self.of(path):
            return self._colours[team]
        budget = self._tree.find(path) if path else None
        return f"t{budget.id % _COLOURS}" if budget else "nobody"

    def is_viewers(self, path: str | None) -> bool:
        """A role holds in every budget below it. A team also stands for its parts."""
        if not (budget := self._tree.find(path) if path else None):
            return False
        inside = self._tree.subtree(budget.id) if path in self._colours else ()
        related = (*self._tree.lineage(budget.id), *(self._tree[each] for each in inside))
        return any(self._viewer in (*b.members, *b.managers) for b in related if not b.closed)
