"""Monthly statements: their routes, and the closing of each month."""

import re
from datetime import date, timedelta

from fastapi import APIRouter

from fairslice.accounting.statements import Statement, statement_view
from fairslice.clock import wall_clock
from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import InvalidInput, NotFound, suggest
from fairslice.model.units import HOUR
from fairslice.model.views import MonthView, StatementView
from fairslice.server.context import Filter, LeaderServices, Server
from fairslice.server.validation import Label
from fairslice.store import statements

router = APIRouter(tags=["budgets"])

CLOSING_DELAY = HOUR
"""Idle runs are flagged half an hour late, and a cluster's accounting can be slow."""


@router.get("/statements")
def list_months(server: Server) -> list[MonthView]:
    """Every month since the server first started, newest first."""
    with server.database.reading() as connection:
        closed = statements.closed_months(connection)
        others = [each.month for each in statements.open_months(connection, wall_clock())]
    return [MonthView(month, month in closed) for month in reversed(closed + others)]


@router.get("/statements/{month}")
def get_statement(
    month: Label, server: Server, budget: Filter = None, person: Filter = None, pool: Filter = None
) -> StatementView:
    """The month is written 2027-03, `this` or `last`. Once it is closed, this never changes."""
    chosen, now = _choose(month, list_months(server)), wall_clock()
    if chosen.closed:
        with server.database.reading() as connection:
            statement = statements.closed_statement(connection, chosen.month)
    else:
        statement = server.workers.reports.run(statements.open_statement, chosen.month, now)
    path = _path_then(budget.strip("/"), statement, server.loop.budgets) if budget else None
    return statement_view(statement, now, path, person, pool)


def close_due_month(server: LeaderServices) -> bool:
    """Return whether there was one."""
    with server.database.reading() as connection:
        oldest = statements.open_months(connection, now := wall_clock())[:1]
    if not oldest or now < oldest[0].until + CLOSING_DELAY:
        return False
    server.loop.change(lambda each: statements.fix_ended_months(each.connection, each.now))
    statement = server.workers.reports.run(statements.open_statement, oldest[0].month, now)
    server.loop.change(lambda each: statements.close(each.connection, statement))
    return True


def _choose(text: str, months: list[MonthView]) -> MonthView:
    name, present = text.strip().lower(), months[0].month
    if name in ("this", "last"):
        day = date.fromisoformat(f"{present}-01") - timedelta(name == "last")
        name = f"{day:%Y-%m}"
    if not (match := re.fullmatch(r"([0-9]{4})-(0?[1-9]|1[0-2])", name)):
        raise InvalidInput(f"month: '{text}' is not a month. Write {present}, 'this' or 'last'.")
    name = f"{match[1]}-{match[2]:0>2}"
    if not (found := next((each for each in months if each.month == name), None)):
        first = months[-1].month
        known = f"They go from {first} to {present}" if months[1:] else f"The first is for {first}"
        raise NotFound(f"There is no statement for {name}. {known}.")
    return found


def _path_then(path: str, statement: Statement, present: BudgetTree) -> str:
    """A budget is found by the path that it had in that month, or else by its present one."""
    paths = {each.id: each.path for each in statement.paths}
    if path in paths.values():
        return path
    if (budget := present.find(path)) and budget.id in paths:
        return paths[budget.id]
    raise NotFound(
        f"There was no budget '{path}' in {statement.month}. {suggest(path, paths.values())}"
    )
