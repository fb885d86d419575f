"""`fairslice usage`, on a history whose figures can be worked out by hand."""

from dataclasses import astuple

import pytest

from fairslice.accounting.usage_report import UsageQuery
from fairslice.model.decisions import Decisions
from fairslice.model.lab import Lab
from fairslice.model.launch import Launch
from fairslice.model.units import HOUR
from fairslice.store import jobs, lab, state, usage, usage_totals
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import START, Cluster, ms


@pytest.fixture
def report(tmp_path):
    def make(c, entitlements, by=("budget",), periods=None, **only):
        database = Database(sqlite_url(tmp_path / f"{len(list(tmp_path.iterdir()))}.db"))
        with database.writing() as connection:
            lab.seed(connection, Lab(c.settings, c.budgets, restart_cost=ms("6m")), START)
            launch = Launch(["true"], "/", "nobody")
            jobs.add_jobs(connection, [jobs.StoredJob(job, "", launch) for job in c.jobs.values()])
            state.save_decisions(connection, Decisions(runs=c.runs, charges=c.charges))
            for hours, gpus in entitlements.items():
                usage.record_entitlement(connection, "main", gpus, START + hours * HOUR)
        rows = usage_totals.usage_report(database, UsageQuery(START, c.now, periods, by, **only))
        return [tuple(each for each in astuple(row)[:10] if each is not None) for row in rows]

    return make


def test_every_column(report):
    c = Cluster(grace="6m", slice=0, restart_cost="6m")
    first = c.submit("A", 8, work="2h")
    c.submit("B", 8, work="1h")
    c.wait("4h")
    filler = c.submit("B", 2, protect=0)
    c.wait("1h")
    c.idle(filler)
    c.wait("1h")
    assert first.starts == [0, ms("2.1h")]
    # owed, received, funded, unfunded, idle, lost
    assert report(c, {0: {1: 4, 2: 4}}) == [
        ("A", 12.8, 17.6, 17.6, 0, 0, 1.6),
        ("B", 8.4, 12, 8, 4, 2, 0),
    ]


def test_what_is_owed_follows_the_share_of_its_time_and_is_split_between_people(report):
    c = Cluster()
    c.submit("A", 1, user="small")
    large = c.submit("A", 7, user="large")
    c.submit("A", 8, user="later", after=(large.id,))
    c.wait("2h")
    days = {START: "first", START + HOUR: "second"}
    rows = report(c, {0: {1: 4}, 1: {1: 1}}, by=["person"], periods=days)
    assert [row[:4] for row in rows] == [
        ("first", "large", 3, 7),
        ("first", "small", 1, 1),
        ("second", "large", 0.5, 7),
        ("second", "small", 0.5, 1),
    ]
    assert [row[:3] for row in report(c, {0: {1: 4}}, person="small")] == [("A", 2, 2)]


def test_all_the_work_of_a_job_that_cannot_resume_is_lost_when_it_is_stopped(report):
    c = Cluster(grace="6m", slice=0)
    c.submit("A", 8, resumable=False)
    c.submit("B", 8, work="1h")
    c.wait("3h")
    assert report(c, {0: {1: 4, 2: 4}}, budget_ids={1}) == [("A", 4.4, 8.8, 8.8, 0, 0, 8.8)]
