"""New databases, databases of the first release, and those that cannot be opened."""

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fairslice.accounting.statements import statement_view
from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Action
from fairslice.model.errors import InvalidInput
from fairslice.model.runs import RunKey
from fairslice.model.units import DAY, HOUR
from fairslice.scheduler import Scheduler
from fairslice.store import lease, schema, state, statements, usage
from fairslice.store.database import Database, sqlite_url
from tests.support import released


@pytest.fixture
def old_url(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with closing(sqlite3.connect(folder / "fairslice.db")) as connection:
        connection.executescript(released.read("sqlite.sql", folder))
    return f"sqlite:///{folder}/fairslice.db"


def test_an_upgraded_database_has_the_schema_of_a_new_one(old_url):
    with Database(old_url).reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.VERSION


def test_a_database_of_the_first_release_opens_whole_and_its_queue_goes_on(
    serve, old_url, tmp_path
):
    released.check_opens_whole(serve, tmp_path / "data", old_url)


def test_jobs_of_the_first_release_keep_their_protection_and_their_reservation(old_url):
    with Database(old_url).reading() as connection:
        snapshot = state.load_snapshot(connection, 0)
    asked = {job.id: (job.request.resumable, job.request.min_runtime) for job in snapshot.jobs}
    assert (asked[11], asked[12], asked[13]) == ((False, 30 * DAY), (True, 30 * DAY), (True, HOUR))
    assert snapshot.settings.max_runtime == 30 * DAY
    assert {job.request.pools for job in snapshot.jobs} == {("virtual",)}
    scheduler = Scheduler(snapshot)
    assert scheduler.decide().commands == []
    assert scheduler.reason(13).code == "reserved"
    scheduler.run_ended(RunKey(12, 1), Ending(scheduler.now, 0))
    assert scheduler.decide().commands == [(Action.START, RunKey(13, 1))]


def test_a_month_of_the_first_release_gets_a_statement_without_costs(old_url):
    with (database := Database(old_url)).reading() as connection:
        now = lease.last_time(connection) + 40 * DAY
        first = statements.open_months(connection, now)[0]
        by_budget = usage.usage_by_budget(connection, first.since, first.until)
    view = statement_view(statements.open_statement(database, first.month, now), now)
    assert (view.month, view.time_zone, view.total.cost) == ("2026-12", "UTC", None)
    funded = sum(each.funded_gpu_ms for each in by_budget.values()) / HOUR
    assert view.total.funded == pytest.approx(funded, abs=1e-5) != 0


@pytest.mark.parametrize(
    ("version", "message"),
    [("9999", "newer fairslice"), ("0005", "oldest released schema is 0006")],
)
def test_a_database_of_an_unknown_version_is_refused_untouched(tmp_path, version, message):
    Database(sqlite_url(tmp_path / "db")).close()
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = ?", [version])
        with pytest.raises(InvalidInput, match=message):
            Database(sqlite_url(tmp_path / "db"))
        assert connection.execute("SELECT * FROM alembic_version").fetchall() == [(version,)]


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (tmp_path / "db").write_text("notes " * 100)
    with pytest.raises(InvalidInput, match="not a database"):
        Database(sqlite_url(tmp_path / "db"))
    assert (tmp_path / "db").read_text() == "notes " * 100


def test_the_stored_time_never_goes_back(tmp_path):
    with Database(sqlite_url(tmp_path / "db")).writing() as connection:
        epoch = lease.take(connection, lease.current(connection), "me", 0)
        lease.renew(connection, epoch, 2000)
        lease.renew(connection, epoch, 1000)
        assert lease.last_time(connection) == 2000
