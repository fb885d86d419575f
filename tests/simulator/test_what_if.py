"""Replaying a server's last week under other budgets."""

from contextlib import closing

import pytest

from fairslice.clock import wall_clock
from fairslice.model.decisions import Decisions
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job
from fairslice.model.launch import Launch
from fairslice.model.planning import Planned
from fairslice.model.requests import JobRequest
from fairslice.model.units import DAY, HOUR, MINUTE
from fairslice.server.budgets.what_if import outcomes_under, recent_history
from fairslice.store import lab, records, state
from fairslice.store.database import Database, sqlite_url
from fairslice.store.jobs import StoredJob, add_jobs
from tests.simulator.test_policies import LAB


def waiting(job_id, budget_id, gpus, age, limit=7 * DAY, **fields):
    request = JobRequest(budget_id, gpus, limit, MINUTE, resumable=False, **fields)
    return Job(job_id, f"user{budget_id}", wall_clock() - age, request, pool="p")


@pytest.fixture
def replayed(tmp_path):
    """The outcomes of budgets 1 and 2, on a server with these jobs and grants."""

    def run(jobs, grants=()):
        with closing(Database(sqlite_url(tmp_path / "db"))) as database:
            with database.writing() as connection:
                lab.seed(connection, LAB, wall_clock())
                launch = Launch(["true"], "/", "nobody")
                add_jobs(connection, [StoredJob(job, "", launch) for job in jobs])
                state.save_decisions(connection, Decisions(nodes={n.name: n for n in LAB.nodes}))
                for grant in grants:
                    records.add(connection, grant)
            found = outcomes_under(database, recent_history(database), LAB.budgets)
        return found[1], found[2]

    return run


def test_a_waiting_job_is_not_taken_to_need_all_of_its_week_of_protection(replayed):
    outcomes = replayed([waiting(n, n, 8, 2 * DAY) for n in (1, 2)])
    assert [each.gpu_hours for each in outcomes] == pytest.approx([64, 64])


def test_a_job_still_waits_for_its_dependency(replayed):
    first = waiting(1, 1, 4, 3 * HOUR, expected=2 * HOUR)
    second = waiting(2, 2, 4, 3 * HOUR, expected=2 * HOUR, after=(1,))
    assert [each.gpu_hours for each in replayed([first, second])] == pytest.approx([8, 4], abs=0.1)


def test_a_block_is_planned_and_widened(replayed):
    block = waiting(1, 1, 1, 2 * HOUR, planned=Planned(5, 1, 8, 12 * HOUR))
    assert replayed([block, waiting(2, 2, 1, 0)])[0].gpu_hours == pytest.approx(12)


def test_a_grant_tilts_the_shares(replayed):
    jobs = [waiting(n, 1 + n % 2, 1, 12 * HOUR, HOUR, expected=HOUR) for n in range(1, 140)]
    now = wall_clock()
    granted, other = replayed(jobs, [Grant(0, 1, "p", 12 * HOUR, now - 12 * HOUR, now)])
    assert (granted.gpu_hours, other.gpu_hours) == pytest.approx((48 + 12, 48 - 12), rel=0.1)
