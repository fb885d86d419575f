"""The budgets that charts and comparisons show side by side."""

from fairslice.model.budgets import Budget, BudgetTree

MAX_TEAMS = 12


def teams_of(tree: BudgetTree, top_id: int | None = None) -> list[Budget]:
    """The deepest level that has few enough budgets. A leaf is its own only team."""
    level = tree.children(None) if top_id is None else [tree[top_id]]
    while True:
        below = [child for each in level for child in tree.children(each.id) or [each]]
        if below == level or (len(below) > MAX_TEAMS and len(level) > 1):
            return level
        level = below
