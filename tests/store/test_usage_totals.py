"""Reports from the stored totals are exact, whatever is reported late."""

import pytest
from sqlalchemy import event

from fairslice.accounting.usage_report import FUNDED, GPU
from fairslice.model.units import DAY, HOUR
from fairslice.store import schema, usage_totals
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import START
from tests.support.history import History, check_totals_against_runs


@pytest.fixture
def database(tmp_path):
    return Database(sqlite_url(tmp_path / "db"))


@pytest.mark.parametrize("seed", range(2))
def test_any_range_equals_the_plain_sum_over_runs(database, seed):
    check_totals_against_runs(database, seed)


def test_whole_hours_are_read_without_their_runs_and_an_end_on_time_keeps_them(database):
    history = History(database, {"A": 100})
    job = history.submit("A", "ada", 2)
    history.now += 5 * DAY
    history.sum_totals()
    history.end(job)
    since = START - START % HOUR + 2 * HOUR
    with database.writing() as connection:
        connection.execute(schema.runs.delete())
        (totals,) = usage_totals.read(connection, [since, since + 4 * DAY + 3 * HOUR])
    assert totals["main", 1, "ada"][FUNDED] == 2 * GPU * (4 * DAY + 3 * HOUR)


def test_no_query_of_a_past_hour_scans_a_table(database):
    history = History(database, {"A": 100})
    history.submit("A", "ada", 2)
    with database.reading() as connection:
        queries = []
        event.listen(connection, "before_cursor_execute", lambda *call: queries.append(call[2:4]))
        usage_totals.read(connection, [START, START + HOUR])
        plans = [
            step[-1]
            for text, values in queries[:]
            for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {text}", values)
        ]
    assert [step for step in plans if step.startswith("SCAN") and "CONSTANT" not in step] == []
    assert sum("_long" in step for step in plans) == 3
