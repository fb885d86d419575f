"""A whole commit of new rows as one PostgreSQL statement, which takes one round trip."""

from functools import cache

import msgspec
from sqlalchemy import Connection

from fairslice.model.units import Millis
from fairslice.store.jobs import Rows
from fairslice.store.lease import LeaseLost


def insert_as_leader(connection: Connection, rows: Rows, epoch: int, now: Millis) -> None:
    """It renews the lease too. The rows travel as JSON, so their text must be free of NUL."""
    tables = {table.name: own for table, own in rows.items() if own}
    statement = _statement(tuple((name, tuple(own[0])) for name, own in tables.items()))
    documents = (msgspec.json.encode(own).decode() for own in tables.values())
    if not connection.exec_driver_sql(statement, (now, epoch, *documents)).scalar():
        raise LeaseLost


@cache
def _statement(tables: tuple[tuple[str, tuple[str, ...]], ...]) -> str:
    steps = ["mine AS (UPDATE lease SET clock = greatest(clock, %s) WHERE epoch = %s RETURNING 1)"]
    for table, names in tables:
        columns = ", ".join(f'"{name}"' for name in names)
        steps.append(
            f"new_{table} AS (INSERT INTO {table} ({columns}) SELECT {columns} "
            f"FROM mine, json_populate_recordset(NULL::{table}, %s))"
        )
    return f"WITH {', '.join(steps)} SELECT count(*) FROM mine"
