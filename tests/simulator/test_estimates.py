"""Start estimates."""

import random
from copy import deepcopy
from dataclasses import replace

import pytest

from fairslice.model.grants import Grant
from fairslice.model.jobs import Job
from fairslice.model.requests import JobRequest
from fairslice.model.units import DAY, HOUR
from fairslice.planning.forecasts.durations import DurationPredictor
from fairslice.planning.live.rolling import PlanningInputs
from fairslice.simulator.estimates import Projection
from tests.support.cluster import START, Cluster, ms
from tests.support.planned import PlannedCluster


def ended(owner, gpus, *lengths):
    return [
        Job(0, owner, 0, JobRequest(1, gpus, HOUR, 0), ran_for=ms(length)) for length in lengths
    ]


def test_with_known_durations_the_estimate_is_what_happens():
    c = Cluster(nodes=2, restart_cost="2m")
    known = DurationPredictor([*ended("A", 8, "7h"), *ended("B", 4, "3h")])
    jobs = [c.submit("A", 8, work="7h") for _ in range(4)]
    c.wait("20m")
    jobs += [*(c.submit("B", 4, work="3h") for _ in range(5)), c.submit("B", 16, work="2h")]
    jobs[-1].job.request = replace(jobs[-1].job.request, expected=ms("2h"))
    present, before = c.snapshot(), deepcopy(c.snapshot().jobs)
    estimates = {
        job.id: Projection(present, known, ms("2m")).until_start(job.id) for job in jobs[2:]
    }
    assert present.jobs == before
    c.wait("3d")
    for job in jobs[2:]:
        assert estimates[job.id].start == START + job.starts[0]
        earlier = {other.id for other in jobs[2:] if other.starts[0] < job.starts[0]}
        assert estimates[job.id].ahead.keys() - {1, 2} == earlier


def test_a_job_that_cannot_start_has_no_estimate_and_a_distant_one_has_a_bound():
    c = Cluster()
    c.submit("A", 8, protect="8h")
    job = c.submit("B", 8)
    distant = Projection(c.snapshot(), DurationPredictor([]), 0).until_start(job.id, horizon=HOUR)
    assert (distant.start, distant.looked_until) == (None, START + HOUR)
    c.drain("n0")
    never = Projection(c.snapshot(), DurationPredictor([]), 0).until_start(job.id)
    assert (never.start, never.looked_until) == (None, None)


def test_a_block_beyond_the_plan_and_the_job_after_it_get_the_starts_that_they_will_have():
    c = PlannedCluster(plan_horizon="2h")
    c.block("A", 8, work="24h")
    late = c.block("A", 8, work="8h")
    follower = c.submit("A", 8, after=(late.id,))
    assert late.reason.text.startswith("The plan for the next 2h has no place")
    present, inputs = c.snapshot(), PlanningInputs(c.planner, [], {})
    estimates = [
        Projection(present, DurationPredictor(), 0, inputs).until_start(job.id).start - START
        for job in (late, follower)
    ]
    c.wait("5h")
    assert estimates == pytest.approx([late.starts[0], follower.starts[0]], abs=ms("6m"))


def test_a_grant_is_spent_in_an_estimate_and_does_not_last_to_its_date():
    c = Cluster()
    for _ in range(3):
        c.ordinary("A", 8, limit="2h", expected=2 * HOUR)
    c.grant(Grant(1, 1, "main", 4 * HOUR, START, START + DAY, boost=0.1, counted_until=START))
    projection = Projection(c.snapshot(), DurationPredictor(), 0)
    assert projection.until_start(3).start == START + 4 * HOUR
    assert projection.scheduler.grants == []


def test_in_a_deep_queue_rounded_times_give_nearly_the_same_start_in_few_cycles(monkeypatch):
    c, rng = Cluster(nodes=16), random.Random(1)
    for _ in range(700):
        terms = {"resumable": False, "expected": rng.randrange(HOUR // 2, 4 * HOUR)}
        c.queue(rng.choice("AB"), rng.choice([1, 1, 2, 4]), protect="4h", **terms)
    last = c.queue("A", 1, priority="low")

    def wait(max_cycles):
        projection = Projection(c.snapshot(), DurationPredictor(), 0)
        start = projection.until_start(last.id, max_cycles=max_cycles).start
        return start and start - START

    rounded = wait(300)
    monkeypatch.setattr("fairslice.simulator.estimates._FEW_JOBS", 1000)
    assert wait(300) is None
    assert rounded == pytest.approx(wait(10_000), rel=0.1)
