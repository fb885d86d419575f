"""A follower answers as the scheduler does, whatever has happened."""

from copy import deepcopy
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fairslice.model.jobs import JobState
from fairslice.scheduler import Scheduler
from fairslice.scheduler.follower import Follower, Update
from tests.scheduler.test_invariants import BUDGETS, NODES, SETTINGS, Audited, random_event, seeded
from tests.support.cluster import Cluster


class Followed:
    """Passes events to the scheduler, and after each pass holds its follower against it."""

    def __init__(self, snapshot):
        self.live, self.follower = Scheduler(snapshot), Follower(deepcopy(snapshot))
        self.new_jobs, self.new_grants = [], []

    def __getattr__(self, name):
        return getattr(self.live, name)

    def submit(self, job):
        self.live.submit(job)
        self.new_jobs.append(job)

    def put_grant(self, grant):
        self.live.put_grant(grant)
        self.new_grants.append(grant)

    def decide(self, *limits):
        decisions = self.live.decide(*limits)
        self.follower.follow(Update.of(self.live, self.new_jobs, [decisions], self.new_grants))
        self.new_jobs, self.new_grants = [], []
        if decisions.changed_anything:
            assert answers(self.follower) == answers(self.live)
        return decisions


def answers(scheduler):
    ids = sorted(scheduler.jobs)
    waiting = [job_id for job_id in ids if scheduler.jobs[job_id].state is JobState.WAITING]
    return {
        "jobs": dict(scheduler.jobs),
        "runs": (scheduler.live_runs(), list(map(scheduler.current_run, ids))),
        "nodes": scheduler.nodes(),
        "reasons": scheduler.reasons(ids),
        "reservations": list(map(scheduler.reservation_of, ids)),
        "line": list(scheduler.line_up().items()),
        "standings": list(map(scheduler.standings, waiting[:3])),
        "pools": {p: (scheduler.shares(p), scheduler.plans(p)) for p in scheduler.pool_sizes},
        "indexes": (scheduler.planned_jobs, scheduler.outside_jobs, scheduler.grants),
    }


@seeded(5)
@given(st.randoms(use_true_random=True), SETTINGS)
def test_it_gives_the_same_answers_after_every_pass(rng, scheduling):
    c = Audited(NODES, BUDGETS, **scheduling)
    c.part_resumable = rng.choice([0.85, 0.5, 0])
    c.scheduler = Followed(replace(c.snapshot(), nodes=()))
    for node in NODES:
        c.scheduler.update_node(node)
    for _ in range(90):
        random_event(c, rng)
    assert c.runs


def test_an_update_holds_only_what_changed_and_nothing_that_changes_later():
    c = Cluster()
    first, *_ = [c.queue("A", 8) for _ in range(50)]
    c.decide()
    c.scheduler.cancel(first.id)
    update = Update.of(c.scheduler, (), [c.scheduler.decide()])
    c.confirm_end(first)
    assert [(job.id, job.state) for job in update.changed.jobs.values()] == [(1, "stopping")]
    assert [run.ended_at for run in update.changed.runs.values()] == [None]
