"""The lab's months, and their statements.

A month gets its row when it has ended, which fixes its bounds, its prices and its budgets' paths.
Its entries follow when it is closed. A closed row is never written again.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta

from sqlalchemy import Connection, insert, select, update

from fairslice.accounting.statements import BudgetName, Statement, corrections, entries_of
from fairslice.formats.dates import parse_zone
from fairslice.model.units import SECOND, Millis, millis_of
from fairslice.store import lab, usage_totals
from fairslice.store.codec import load, to_row
from fairslice.store.database import Database
from fairslice.store.schema import lease, statements

_MONTHS_CORRECTED = 12
_LATEST_FIRST = select(statements).order_by(statements.c.month.desc())


def closed_months(connection: Connection) -> list[str]:
    query = select(statements.c.month).where(statements.c.closed).order_by(statements.c.month)
    return list(connection.scalars(query))


def closed_statement(connection: Connection, month: str) -> Statement:
    return load(connection, Statement, select(statements).where(statements.c.month == month))[0]


def open_months(connection: Connection, now: Millis) -> list[Statement]:
    """Without entries, oldest first. The last is the present month."""
    ended = load(connection, Statement, _LATEST_FIRST.where(~statements.c.closed))
    return [*reversed(ended), *_months_without_rows(connection, now)]


def fix_ended_months(connection: Connection, now: Millis) -> None:
    """Call it before budgets or settings change."""
    for statement in list(_months_without_rows(connection, now)):
        if statement.until <= now:
            connection.execute(insert(statements), to_row(statement))


def open_statement(database: Database, month: str, now: Millis) -> Statement:
    """As it stands. The oldest open month also corrects the closed ones."""
    with database.reading() as connection:
        months = open_months(connection, now)
        if not (statement := next((each for each in months if each.month == month), None)):
            return closed_statement(connection, month)
        latest = _LATEST_FIRST.where(statements.c.closed).limit(_MONTHS_CORRECTED)
        closed = load(connection, Statement, latest)[::-1] if statement is months[0] else []
        until = min(max(now, statement.since), statement.until)
        edges = [*(each.since for each in closed), statement.since, until]
        *earlier, own = usage_totals.read(connection, edges)
        # A job that is found late may be charged to a budget that is younger than the month.
        known = {each.id for each in statement.paths}
        younger = [b._replace(closed=True) for b in _paths(connection) if b.id not in known]
    entries = [*entries_of(statement, own), *corrections(closed, earlier, statement.currency)]
    return replace(statement, entries=entries, paths=statement.paths + younger)


def close(connection: Connection, statement: Statement) -> None:
    row = update(statements).where(statements.c.month == statement.month, ~statements.c.closed)
    connection.execute(row.values(to_row(replace(statement, closed=True))))


def _months_without_rows(connection: Connection, now: Millis) -> Iterator[Statement]:
    """Each begins where the one before it ended, even if the time zone has changed since."""
    settings, paths = lab.load_settings(connection), _paths(connection)
    zone = parse_zone(settings.time_zone)
    latest = _LATEST_FIRST.with_only_columns(statements.c.month, statements.c.until).limit(1)
    if last := connection.execute(latest).first():
        first_day, since = _next_month(date.fromisoformat(f"{last.month}-01")), last.until
    else:
        seeded_at = min(now, connection.scalar(select(lease.c.seeded_at)) or now)
        first_day = datetime.fromtimestamp(seeded_at / SECOND, zone).date().replace(day=1)
        since = millis_of(datetime.combine(first_day, time(), zone))
    while since <= now:
        until = millis_of(datetime.combine(_next_month(first_day), time(), zone))
        month = f"{first_day:%Y-%m}"
        yield Statement(month, since, until, zone.key, settings.currency, settings.prices, paths)
        first_day, since = _next_month(first_day), until


def _next_month(first_day: date) -> date:
    return (first_day + timedelta(31)).replace(day=1)


def _paths(connection: Connection) -> list[BudgetName]:
    tree = lab.load_budgets(connection)
    return [BudgetName(each.id, tree.path(each.id), each.closed) for each in tree.with_closed()]
