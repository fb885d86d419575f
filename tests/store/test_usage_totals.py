"""Reports from the stored totals are exact, whatever is reported late."""

import pytest
from sqlalchemy import event

from fairslice.accounting.usage_report import FUNDED, GPU, LOST, OWED
from fairslice.model.units import DAY, HOUR
from fairslice.store import schema, usage_totals
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import START
from tests.support.history import History, check_totals_against_runs, requeue_as_resumable


@pytest.fixture
def database(tmp_path):
    return Database(sqlite_url(tmp_path / "db"))


@pytest.mark.parametrize("seed", [0, 4])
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


def test_a_job_that_is_found_late_or_requeued_as_resumable_changes_the_totals(database):
    history = History(database, {"A": 100})
    job = history.submit("A", "ada", 8, resumable=False)
    history.now += DAY
    history.sum_totals()

    def totals():
        with database.reading() as connection:
            return usage_totals.read(connection, [START, START + DAY])[0]

    history.submit("A", "bo", 2, ago=5 * HOUR)
    assert totals()["main", 1, "bo"][OWED] == 2 * GPU * 5 * HOUR
    history.stop(job)
    history.sum_totals()
    assert totals()["main", 1, "ada"][LOST] == 8 * GPU * DAY
    with history.at(history.now) as transaction:
        requeue_as_resumable(transaction, job)
    assert totals()["main", 1, "ada"][LOST] == 0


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
