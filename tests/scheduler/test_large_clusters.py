"""What only happens with many nodes, budgets or runs."""

import random

import pytest

from fairslice.model.decisions import Action
from fairslice.model.units import HOUR, MINUTE
from fairslice.scheduler import cycle, ranking, starts
from tests.support.cluster import Cluster

TEAMS = {f"t{index}": 1 + index % 5 / 4 for index in range(40)}


def busy_history(seed):
    rng = random.Random(seed)
    c = Cluster(nodes=6, budgets=TEAMS, window="6h", half_life="2h", slice="2h")
    for step in range(300):
        team = rng.choice(list(TEAMS))
        if step % 50 == 0:
            c.used(team, rng.uniform(1, 30))
        gpus, protect = rng.choice([1, 2, 4, 8, 16]), rng.choice(["10m", "1h"])
        c.submit(team, gpus, protect=protect, work=f"{rng.randrange(5, 300)}m")
        c.wait(f"{rng.randrange(300)}s")
    return [(key, run.parts, run.assigned_at, run.notice_at) for key, run in c.runs.items()]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_wide_tree_decides_as_if_every_sibling_were_scored(seed, monkeypatch):
    indexed = busy_history(seed)
    monkeypatch.setattr(ranking, "_FEW_SIBLINGS", len(TEAMS))
    assert busy_history(seed) == indexed
    assert any(notice_at for *_, notice_at in indexed)


def victims_of(newcomer_gpus, protect, seed):
    rng = random.Random(seed)
    c = Cluster(nodes=48, budgets={**TEAMS, "new": 30})
    for node in c.nodes:
        gpus = rng.choice([1, 2, 4, 8])
        for _ in range(8 // gpus):
            since = f"{rng.randrange(300, 900)}m"
            last = c.running(rng.choice(list(TEAMS)), gpus, on=node, since=since)
    if seed % 2:
        c.idle(last)
    newcomer = c.submit("new", newcomer_gpus, protect=protect)
    return {run.job_id for run in c.runs.values() if run.stopped_for == newcomer.id}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("gpus", "protect"), [(1, "10m"), (2, "10m"), (4, "1h"), (16, "1h")])
def test_a_shortlist_has_the_victims_of_a_full_search(gpus, protect, seed, monkeypatch):
    monkeypatch.setattr(cycle, "_FEW_HOSTS", 0)
    monkeypatch.setattr(starts, "_FEW_RUNS", 0)
    shortlisted = victims_of(gpus, protect, seed)
    monkeypatch.setattr(starts, "_FEW_RUNS", 10_000)
    assert victims_of(gpus, protect, seed) == shortlisted != set()


@pytest.mark.parametrize("protect", ["10m", "1h", 0])
def test_a_pass_with_a_limit_on_commands_goes_on_at_once(protect):
    c = Cluster(nodes=4, budgets=TEAMS)
    for team in TEAMS:
        c.queue(team, 1, protect=protect)
    steps = []
    while not steps or steps[-1].wake_at == c.now:
        steps.append(c.scheduler.decide(max_commands=10))
    started = [sum(action is Action.START for action, _ in step.commands) for step in steps]
    assert started == [10, 10, 10, 2]


def full_of_long_runs(nodes):
    """Only the run on n0 has lost its protection, just now."""
    c = Cluster(nodes=nodes, grace=0)
    c.used("A", 5000)
    runs = [c.running("A", 8, on=node, protect="8h", since="1h") for node in list(c.nodes)[1:]]
    return c, c.running("A", 8, protect="8h", since="8h"), runs


@pytest.mark.parametrize(
    ("nodes", "gpus", "protect", "wait"),
    [(16, 1, "10m", 0), (16, 8, "4h", 0), (16, 8, "8h", 3), (16, 1, "8h", 4), (15, 8, "8h", 0)],
)
def test_a_large_pool_leaves_an_unprotected_run_to_short_jobs_first(nodes, gpus, protect, wait):
    c, unprotected, _ = full_of_long_runs(nodes)
    c.submit("B", gpus, protect=protect)
    c.wait("5h")
    assert unprotected.notices[0] == wait * HOUR


def test_its_owners_urgent_job_does_not_wait_for_such_a_run():
    c, unprotected, _ = full_of_long_runs(16)
    c.submit("A", 8, protect="8h", priority="urgent")
    assert unprotected.notices == [0]


@pytest.mark.parametrize(("second_at", "is_kept_idle"), [("70m", False), ("7h", True)])
def test_a_large_job_waits_a_little_longer_to_leave_a_free_node_to_others(second_at, is_kept_idle):
    c = Cluster(nodes=16, budgets={"A": 30, "B": 30, "C": 30}, grace=0)
    c.used("A", 5000)
    c.used("C", 100)
    for index, protect in enumerate(["1h", second_at, *["8h"] * 13], 1):
        c.running("A", 8, on=f"n{index}", protect=protect, since="0s")
    large = c.queue("B", 16, protect="4h", work="1h")
    other = c.submit("C", 8, protect="4h")
    c.wait("2h")
    assert (other.starts[:1] != [0]) == is_kept_idle
    assert large.starts[0] // MINUTE == (60 if is_kept_idle else 70)
