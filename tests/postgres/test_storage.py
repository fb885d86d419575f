"""Everything that is stored works on PostgreSQL as on SQLite."""

import subprocess
import sys
from contextlib import closing
from datetime import datetime, timedelta

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from fairslice.client import BudgetSpec
from fairslice.model.jobs import Job
from fairslice.model.launch import Launch
from fairslice.model.requests import JobRequest
from fairslice.store import jobs, lease
from fairslice.store.database import Database
from fairslice.store.one_statement import insert_as_leader
from fairslice.store.schema import metadata
from tests.support import released
from tests.support.server import TWO_TEAMS, at, refusal, run_cli


def test_servers_that_start_together_migrate_once_to_todays_schema(postgres):
    url = postgres.new_database()
    script = "import sys; from fairslice.store.database import Database; Database(sys.argv[1])"
    starts = [subprocess.Popen([sys.executable, "-c", script, url]) for _ in range(3)]
    assert [start.wait() for start in starts] == [0, 0, 0]
    with closing(Database(url)) as database, database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_that_is_not_there_is_explained_without_its_password(postgres, tmp_path):
    url = postgres.new_database().replace("/lab", "/missing")
    message = refusal(
        run_cli(
            "serve", "--data-dir", tmp_path, "--port", 0, "--virtual-gpus", 1, "--database", url
        )
    )
    assert "does not exist" in message
    assert "swordfish" not in message


def test_a_database_of_the_first_release_opens_whole(serve, postgres, tmp_path):
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute(released.read("postgres.sql", tmp_path / "data"))
    released.check_opens_whole(serve, tmp_path / "data", url)
    with closing(Database(url)) as database, database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_one_statement_stores_what_several_do_and_nothing_for_a_former_leader(postgres):
    request = JobRequest(None, 2, 0, 1, ("a",), after=(7,), only_nodes=frozenset("n"))
    variables = {"A": "naïve'; -- %s \\u0000", "RAW": "\udc80"}
    launch = Launch(["echo", '"{}"'], "/", "ada", environment=variables, set_variables=["A"])

    def rows(job_id):
        new = jobs.StoredJob(Job(job_id, "ada", 5, request), "null", launch, workload={"a": 1.5})
        return jobs.rows_of([new], [jobs.Receipt(job_id, str(job_id), "x")], [(job_id, "token")])

    def stored(connection, job_id):
        keyed = ((table, table.c.get("job_id", table.c.get("id"))) for table in rows(job_id))
        found = (connection.execute(select(t).where(key == job_id)).all() for t, key in keyed)
        blank = dict.fromkeys(("id", "job_id", "unique_key"))
        return [row._asdict() | blank for each in found for row in each]

    with closing(Database(postgres.new_database())) as database:
        with database.writing() as connection:
            jobs.insert_rows(connection, rows(1))
        with database.connected() as connection:
            insert_as_leader(connection, rows(2), epoch=0, now=99)
            with pytest.raises(lease.LeaseLost):
                insert_as_leader(connection, rows(3), epoch=1, now=100)
            with database.reading() as other:
                assert len(stored(other, 1)) == 5
                assert stored(other, 2) == stored(other, 1)
                assert (stored(other, 3), lease.last_time(other)) == ([], 99)


def use_everything(server):
    client, soon = server.client, datetime.now() + timedelta(9)
    victim = server.shell(
        "[ $FAIRSLICE_RUN = 2 ] || { echo; sleep 600; }", budget="vision", gpus=8, min_runtime=0.1
    )
    server.ready(victim)
    array = server.shell("true", budget="speech", array="1-3%1", name="naïve'; --")
    server.finish(server.shell("exit 1", budget="speech", after=[array.id]))
    server.finish(victim)
    specs = [
        BudgetSpec("lab", 50),
        BudgetSpec("lab/vision", 60, was="vision", members=["victor"]),
        BudgetSpec("lab/new", 9),
        BudgetSpec("other", 1),
    ]
    client.apply(specs, settings={"express_reserve": {"virtual": 1}}, reason="moving")
    client.approve(server.as_person("victor").request_time(5, soon, "more").id)
    client.drain(client.nodes()[0].name, at=soon)
    return server.shell(
        "echo $WORD",
        budget="other",
        after=[server.shell("sleep 600", budget="other", timeout="1h").id],
        env={"WORD": "kept"},
    )


def picture(client, until):
    ended = [job for job in client.jobs(include_ended=True) if job.has_ended]
    kept = (client.lab(), client.requests(), client.changes(), client.events(), client.tokens())
    return (
        *kept,
        [(job.name, job.runs) for job in ended],
        client.usage(by=["budget", "person"], since=until - timedelta(1), until=until),
    )


def test_all_of_it_is_stored_and_a_backup_moves_it_between_both_kinds(serve, postgres, on_postgres):
    server = serve(TWO_TEAMS, flags=on_postgres)
    waiting, until = use_everything(server), datetime.now()
    client = server.client
    runs = [(job, run) for job in client.jobs(include_ended=True, budget="lab") for run in job.runs]
    held = sum(job.gpus * (at(run.end) - at(run.start)) for job, run in runs)
    assert client.budgets()[1].used_gpu_seconds == pytest.approx(held, abs=0.001)
    assert client.estimate(waiting.id).start
    assert server.http("GET", "/metrics")[0] == 200
    before = picture(client, until)

    for flags in ((), ("--database", postgres.new_database())):
        file = client.back_up().path
        server.kill()
        assert run_cli("restore", file, "--data-dir", server.data, *flags).returncode == 0
        server = serve(flags=flags)
        client = server.client
        *restored, tokens, runs, usage = picture(client, until)
        assert (*restored, tokens[:-1], runs, usage) == before
        server.json("reopen", "--yes")
        before = picture(client, until)
        assert client.environment(waiting.id)["WORD"] == "kept"
    assert [job.state for job in client.jobs()] == ["running", "waiting"]
    assert server.finish(server.shell("true", budget="other")).state == "succeeded"
    assert "swordfish" not in server.log
