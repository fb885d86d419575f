"""Failures that users have reported against other schedulers: shares over days and weeks."""

from itertools import pairwise

import pytest

from fairslice.accounting.oversized_runs import repayment
from fairslice.model.units import DAY, HOUR, MINUTE
from tests.support.cluster import START, Cluster

THREE = {"A": 33, "B": 33, "C": 33}


def keep_busy(c, days, backlogs, every="1h"):
    """Top each backlog up to its length. A backlog is (length, function of a counter)."""
    waiting, made = [[] for _ in backlogs], 0
    until = c.now + days * DAY
    while c.now < until:
        for line, (length, make) in zip(waiting, backlogs, strict=True):
            line[:] = [job for job in line if not job.runs]
            while len(line) < length:
                made += 1
                line.append(make(made))
        c.decide()
        c.wait(every)


def part_of(c, budget=None, user=None, **period):
    return 100 * c.gpu_hours(budget, user, **period) / c.gpu_hours(**period)


def take_turns(jobs):
    starts = sorted((start, job.id) for job in jobs for start in job.starts)
    return all(len(job.runs) >= 3 for job in jobs) and all(
        one[1] != other[1] for one, other in pairwise(starts)
    )


def test_09_two_jobs_that_cannot_run_together_take_turns():
    c = Cluster(gpus=3)
    jobs = [c.submit("A", 2), c.submit("B", 2)]
    c.wait("2d")
    assert jobs[0].starts[0] == 0
    assert take_turns(jobs)
    assert part_of(c, "A") == pytest.approx(50, abs=5)


def test_18_people_of_one_budget_take_turns():
    c = Cluster()
    jobs = [c.submit("A", 8, user=user) for user in "xyz"]
    c.wait("3d")
    assert take_turns(jobs)
    assert [part_of(c, user=user) for user in "xyz"] == pytest.approx([33.3] * 3, abs=5)


def part_of_a_among_three(make, length=12):
    c = Cluster(nodes=3, budgets=THREE, grace="1m")
    honest = [(12, lambda _, team=team: c.queue(team, 2, work="3h")) for team in "BC"]
    keep_busy(c, 14, [(length, lambda n: make(c, n)), *honest])
    return part_of(c, "A")


@pytest.fixture(scope="module")
def honest_part():
    return part_of_a_among_three(lambda c, n: c.queue("A", 2, work="3h"))


@pytest.mark.parametrize(
    "trick",
    [
        lambda c, n: c.queue("A", 2, work="3h", priority="urgent"),
        lambda c, n: c.queue("A", 2, work="15m", protect="15m"),
        lambda c, n: c.queue("A", 2, work="3h", user=f"u{n % 20}"),
        lambda c, n: c.queue("A", 2, work="15m", protect="15m", user=f"u{n % 20}"),
    ],
    ids=["urgent", "express", "many people", "express and many people"],
)
def test_22_gaming_gains_less_than_a_point(trick, honest_part):
    assert honest_part == pytest.approx(33.3, abs=1)
    assert part_of_a_among_three(trick, length=40) < honest_part + 1


@pytest.mark.parametrize(
    "trick",
    [
        lambda c: c.queue("A", 16, work="8h", protect="8h"),
        lambda c: [c.queue("A", 16, work="15m", protect="15m") for _ in range(8)][-1],
        lambda c: c.queue("A", 24, work="40h", protect="2d", resumable=False),
    ],
    ids=["two thirds of the pool", "the same in short jobs", "the whole pool for days"],
)
def test_oversized_jobs_gain_less_than_a_point_in_four_windows(trick):
    c = Cluster(nodes=3, budgets=THREE, grace="1m", window="2d", half_life="1d")
    honest = [(4, lambda _, team=team: c.queue(team, 8, work="7h")) for team in "BC"]
    for _ in range(4):
        keep_busy(c, 2, [(1, lambda _: trick(c)), *honest], every="2h")
        c.restart()
    assert 20 < part_of(c, "A") < 33.3 + 1


def test_one_job_that_fills_the_pool_for_days_is_repaid_with_ordinary_ones():
    scaled = {"window": "2d", "half_life": "1d", "lookahead": "3h"}
    c = Cluster(nodes=3, budgets=THREE, grace="1m", **scaled)
    huge = c.queue("A", 24, protect="2d", work="40h", resumable=False)
    backlogs = [(4, lambda _, team=team: c.queue(team, 4, work="9h")) for team in THREE]
    keep_busy(c, 1 / 24, backlogs[1:])
    for _ in range(4):
        keep_busy(c, 2, backlogs, every="2h")
        c.restart()
    assert huge.starts == [0]
    assert part_of(c, "A") == pytest.approx(33.3, abs=1.5)


def test_a_long_oversized_run_inherits_the_repayment_that_falls_due_while_it_runs():
    c = Cluster(nodes=3, budgets=THREE)
    first, second = (c.queue("A", 16, work="4d", protect="4d", resumable=False) for _ in range(2))
    for team in "BBCC":
        c.queue(team, 8, protect="8h")
    c.decide()
    c.wait("14d")
    before, after = first.runs[0], second.runs[0]
    rate, length = repayment(before, c.scheduler.settings)
    assert after.ended_at < before.ended_at + length
    assert after.conditions.excess == before.conditions.excess + rate


def test_an_oversized_job_that_is_held_back_says_so_and_takes_gpus_that_nobody_wants():
    c = Cluster(nodes=3, budgets=THREE)
    c.ordinary("B", 24, work="1h")
    first, second = (c.queue("A", 24, work="6d", protect="7d", resumable=False) for _ in range(2))
    others = [c.queue(team, 8, protect="8h") for team in "BBCC"]
    c.used("B", 100), c.used("C", 100)
    c.wait("7d")
    assert (first.starts, second.reason.code) == ([HOUR], "oversized")
    for job in others:
        c.cancel(job)
    c.wait("10m")
    assert second.state == "running"


def test_oversized_jobs_on_an_idle_cluster_cost_nothing_later():
    c = Cluster()
    keep_busy(c, 28, [(1, lambda _: c.queue("A", 8, work="8h"))], every="8h")
    keep_busy(c, 7, [(2, lambda _, t=team: c.queue(t, 8, work="8h")) for team in "AB"], every="4h")
    assert part_of(c, "A", since="32d") > 35


def test_23_a_squatter_delays_only_its_own_team():
    def run(squat):
        c = Cluster(nodes=6, budgets=THREE)
        if squat:
            c.submit("A", 8, protect="8h", user="squatter")
        keep_busy(c, 7, [(8, lambda _, t=team: c.queue(t, 4, work="3h")) for team in THREE])
        return c.gpu_hours("A", user="A"), [part_of(c, team) for team in "BC"]

    (useful_before, _), (useful, others) = run(squat=False), run(squat=True)
    assert useful < 0.7 * useful_before
    assert min(others) > 33


def test_24_a_team_that_was_idle_bursts_without_shutting_itself_or_others_out():
    c = Cluster(nodes=4, budgets={"A": 25, "B": 25, "C": 50})
    others = [(10, lambda _, team=team: c.queue(team, 2, work="6h")) for team in "BC"]
    keep_busy(c, 5, others)
    debug = []
    for _ in range(9):
        keep_busy(c, 1, [*others, (20, lambda _: c.queue("A", 2, work="6h"))])
        debug.append((c.now, c.submit("B", 1, protect="10m", work="10m", user="debugger")))
    c.wait("2h")
    days = [part_of(c, "A", since=f"{day}d", until=f"{day + 1}d") for day in range(5, 14)]
    assert days[0] > 50
    assert min(days) >= 15
    assert max(job.runs[0].assigned_at - asked for asked, job in debug) <= HOUR + 5 * MINUTE


@pytest.mark.parametrize("rivals", [[("A", "x"), ("B", "y")], [("A", "x"), ("A", "y")]])
def test_25_restarts_do_not_eat_the_cluster(rivals):
    c = Cluster(restart_cost="2m")
    jobs = [c.submit(budget, 8, user=user, protect="5m") for budget, user in rivals]
    c.wait("7d")
    assert take_turns(jobs)
    assert c.stops * (c.settings.grace + c.restart_cost) < 0.04 * 7 * DAY


@pytest.mark.parametrize(("gpus", "protect"), [(32, "1h"), (4, "1h"), (4, "8h")])
def test_26_a_small_teams_huge_job_finishes_at_about_its_share(gpus, protect):
    c = Cluster(nodes=4, budgets={"A": 5, "B": 95}, restart_cost="2m")
    others = [(12, lambda _: c.queue("B", gpus, work="12h", protect=protect))]
    keep_busy(c, 7, others)
    job = c.submit("A", 32, protect="2m", work="10h")
    for _ in range(21):
        if job.state != "succeeded":
            keep_busy(c, 1, others)
    assert job.state == "succeeded"
    meanwhile = job.job.ended_at - job.job.submitted_at
    assert 100 * c.gpu_hours("A") * HOUR / (32 * meanwhile) == pytest.approx(5, abs=1.5)


@pytest.mark.parametrize(("gpus", "protect"), [(32, "1h"), (4, "1h"), (4, "8h")])
def test_a_job_far_above_its_teams_share_gets_the_share_in_the_long_run(gpus, protect):
    c = Cluster(nodes=4, budgets={"A": 10, "B": 90})
    c.submit("A", 32)
    keep_busy(c, 35, [(12, lambda n: c.queue("B", gpus, work=f"{5 + n % 9}h", protect=protect))])
    assert c.gpu_hours(since="7d") > 0.9 * 32 * 24 * 28
    assert part_of(c, "A", since="7d") == pytest.approx(10, abs=1)


def test_27_urgent_gains_nothing_over_other_people():
    c = Cluster(nodes=3)
    priorities = {f"u{n}": "urgent" if n == 0 else "normal" for n in range(12)}
    backlogs = [
        (3, lambda _, u=user, p=priority: c.queue("A", 1, user=u, priority=p, work="3h"))
        for user, priority in priorities.items()
    ]
    keep_busy(c, 7, backlogs)
    urgent, *others = [c.gpu_hours(user=user) for user in priorities]
    assert urgent <= max(others) + 3


def test_29_reserving_and_cancelling_is_paid_for():
    c = Cluster(nodes=3, budgets=THREE)
    honest = [
        (8, lambda n, t=team: c.queue(t, 2, work=f"{100 + n * 37 % 140}m", protect="4h"))
        for team in "BC"
    ]
    keep_busy(c, 1, honest)
    for _ in range(12):
        c.queue("A", 2, protect=0)
    while c.now < START + 15 * DAY:
        decoy = c.submit("A", 24)
        for _ in range(9):
            keep_busy(c, 1 / 72, honest, every="20m")
        c.cancel(decoy)
        c.wait("6m")
    billed = sum(charge.gpu_ms for charge in c.charges) / HOUR
    unfunded = sum(
        run.gpus * ((run.ended_at or c.now) - run.assigned_at) / HOUR
        for run in c.runs.values()
        if not run.funded
    )
    assert unfunded > 1000
    assert billed == pytest.approx(unfunded, rel=0.1)
    assert min(c.gpu_hours(team, since="1d") for team in "BC") >= 0.33 * 24 * 24 * 14


@pytest.mark.parametrize(("gpus", "hours"), [(4, 20), (2, 120), (8, 120)])
def test_36_the_longest_protection_gains_a_team_no_share(gpus, hours):
    c = Cluster(nodes=4, budgets=THREE, grace="1m")
    size = min(gpus, 4)
    honest = [(9, lambda n, team=team: c.queue(team, size, work=f"{9 + n % 3}h")) for team in "BC"]
    options = {"protect": "7d", "resumable": False}
    claims = (8, lambda n: c.queue("A", gpus, work=f"{hours + n % 7}h", **options))
    keep_busy(c, 28, [claims, *honest], every="4h")
    assert 24 < part_of(c, "A") < 100 / 3 + 1
