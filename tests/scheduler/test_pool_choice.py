"""A job's pool is chosen when it starts, and fairness holds over the pools together."""

import pytest

from fairslice.model.errors import InvalidInput
from fairslice.model.nodes import Node
from fairslice.model.reservations import Purpose
from fairslice.model.units import HOUR, MINUTE
from tests.support.cluster import NODE, Cluster


def two_pools(budgets=None, **scheduling):
    return Cluster([Node("a", "a100", NODE), Node("h", "h100", NODE)], budgets, **scheduling)


def pools_of(job):
    return [run.pool for run in job.runs]


@pytest.mark.parametrize("first_free", ["a100", "h100"])
@pytest.mark.parametrize("protect", ["8h", 0])
def test_a_waiting_job_takes_the_pool_that_is_free_first(first_free, protect):
    c = two_pools()
    for pool in ("a100", "h100"):
        c.ordinary("B", 8, pool=pool, work="1h" if pool == first_free else "3d")
    job = c.submit("A", 8, protect=protect)
    c.wait("2h")
    assert (job.starts, pools_of(job)) == ([HOUR], [first_free])


@pytest.mark.parametrize("pools", [("a100", "h100"), ("h100", "a100")])
@pytest.mark.parametrize("options", [{}, {"protect": 0}, {"protect": "5m"}])
def test_idle_pools_are_taken_in_the_order_listed(pools, options):
    c = two_pools(express_max_gpus=8, express_gpus_per_person=16)
    jobs = [c.queue("A", 8, pools=pools, **options) for _ in range(2)]
    c.decide()
    assert tuple(job.runs[0].pool for job in jobs) == pools


def test_each_pool_numbers_its_own_line():
    c = two_pools()
    first, _ = (c.ordinary("B", 8, pool=pool) for pool in ("a100", "h100"))
    here, there = (c.submit("A", 8, pool=pool) for pool in ("a100", "h100"))
    behind, anywhere = c.submit("A", 8, pool="a100"), c.submit("A", 8)
    dependent = c.submit("A", 8, after=(first.id,))
    assert list(c.scheduler.line_up().items()) == [
        (here.id, 1),
        (there.id, 1),
        (behind.id, 2),
        (anywhere.id, 2),
        (dependent.id, None),
    ]


def test_a_job_that_names_no_pool_takes_the_cheapest():
    assert pools_of(two_pools(pool_weights={"a100": 2}).submit("A", 8)) == ["h100"]


@pytest.mark.parametrize(("busy", "idle"), [("a", "h100"), ("h", "a100")])
def test_nothing_is_stopped_while_another_pool_has_idle_gpus(busy, idle):
    c = two_pools()
    c.running("B", 8, on=busy)
    assert (pools_of(c.submit("A", 8)), c.stops) == ([idle], 0)


@pytest.mark.parametrize(("funded", "unfunded"), ["ah", "ha"])
def test_unfunded_work_in_any_pool_is_stopped_before_funded_work(funded, unfunded):
    c = two_pools()
    kept, stopped = c.running("B", 8, on=funded), c.running("B", 8, on=unfunded, protect=0)
    c.submit("A", 8)
    assert (kept.state, stopped.state) == ("running", "stopping")


@pytest.mark.parametrize(("sooner", "later"), ["ah", "ha"])
def test_a_job_has_one_reservation_where_it_starts_first(sooner, later):
    c = two_pools(slice=0)
    c.used("B", 500)
    c.running("B", 8, on=sooner, since=0, protect="2h")
    c.running("B", 8, on=later, since=0, protect="6h")
    first, second = c.submit("A", 8, user="x"), c.submit("A", 8, user="y")
    reserved = {
        job: list(c.reservations[Purpose.JOB, str(job)].parts) for job in (first.id, second.id)
    }
    assert reserved == {first.id: [sooner], second.id: [later]}
    c.wait("3h")
    assert (first.starts, first.nodes) == ([2 * HOUR + 5 * MINUTE], [sooner])


def test_a_job_of_two_pools_does_not_pass_a_better_ranked_job_of_one():
    c = two_pools()
    c.used("B", 500)
    c.ordinary("B", 8, pool="a100", work="3d")
    c.ordinary("B", 8, pool="h100", work="1h")
    flexible, ahead = c.submit("B", 4), [c.submit("A", 4, pool="h100") for _ in range(2)]
    c.wait("61m")
    assert [job.state for job in (flexible, *ahead)] == ["waiting", "running", "running"]


@pytest.mark.parametrize(("change_pool", "pools"), [(False, ["a100"]), (True, ["a100", "h100"])])
def test_a_job_resumes_on_its_kind_of_gpu_unless_its_owner_allows_a_change(change_pool, pools):
    c = two_pools()
    job = c.submit("A", 8, change_pool=change_pool)
    c.drain("a")
    c.wait("2h")
    assert pools_of(job) == pools


def test_a_job_that_waits_in_a_drained_pool_can_be_given_another():
    c = two_pools()
    c.drain("a")
    job = c.submit("A", 8, pool="a100")
    with pytest.raises(InvalidInput, match="no pool 'h10'"):
        c.scheduler.amend(job.id, pools=("h10",))
    c.scheduler.amend(job.id, pools=("h100",))
    c.decide()
    assert pools_of(job) == ["h100"]


def test_a_pool_that_appears_takes_waiting_jobs():
    c = Cluster()
    c.ordinary("A", 8)
    job = c.submit("A", 8)
    c.scheduler.update_node(Node("new", "h100", NODE))
    c.decide()
    assert pools_of(job) == ["h100"]


def test_jobs_follow_a_pool_whose_nodes_are_relabelled():
    c = two_pools()
    job = c.submit("A", 8, pool="a100")
    c.drain("a")
    c.wait("2h")
    c.change_node("a", pool="a100-80gb")
    c.resume("a")
    assert pools_of(job) == ["a100", "a100-80gb"]


@pytest.mark.parametrize("restart", [False, True])
def test_usage_outlives_the_name_of_its_pool(restart):
    c = two_pools()
    c.ordinary("A", 8, pool="a100", work="5h")
    c.wait("6h")
    c.change_node("a", pool="a100-80gb")
    if restart:
        c.restart()
    jobs = [c.queue(budget, 8, pool="h100") for budget in "AB"]
    c.decide()
    assert [job.state for job in jobs] == ["waiting", "running"]


def test_a_job_that_stays_in_a_drained_pool_is_told_how_to_leave():
    c = two_pools()
    job = c.submit("A", 8)
    c.drain("a")
    c.wait("2h")
    assert "--change-pool" in job.reason.text


def test_the_reason_covers_every_pool():
    c = two_pools()
    c.drain("a")
    c.ordinary("A", 8, pool="h100")
    c.submit("A", 8, pool="h100", priority="urgent")
    text = c.submit("A", 8).reason.text
    assert "In pool a100: Too few nodes" in text
    assert "In pool h100: It needs 8 GPUs" in text


def weeks_of_demand(c, **pools):
    for _ in range(20):
        for budget, pool in pools.items():
            c.queue(budget, 1, protect="4h", pools=pool, change_pool=True)
    c.decide()
    c.wait("14d")


def held(c, budget, pool):
    runs = (run for run in c.runs.values() if run.owner == budget and run.pool == pool)
    return sum(run.gpus * ((run.ended_at or c.now) - run.assigned_at) for run in runs) / (
        14 * 24 * HOUR
    )


def test_a_team_that_can_use_only_one_pool_gets_its_share_of_both_there():
    c = two_pools()
    weeks_of_demand(c, A=("h100",), B=())
    assert held(c, "A", "h100") == pytest.approx(8, abs=0.5)


def test_the_better_gpu_costs_more():
    c = two_pools(pool_weights={"h100": 3})
    weeks_of_demand(c, A=("h100",), B=())
    # Half of the 8 + 3 * 8 units is 5.33 GPUs at 3 each.
    assert held(c, "A", "h100") == pytest.approx(16 / 3, abs=0.5)


def test_a_pool_with_shares_of_its_own_is_ranked_by_itself():
    c = two_pools({"A": {"pool_shares": {"h100": 25}}, "B": {"pool_shares": {"h100": 75}}})
    weeks_of_demand(c, A=("h100",), B=())
    assert held(c, "A", "h100") == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize(
    ("gib", "pools"),
    [
        (16, {"t4", "l40s", "a100", "h100-80gb-hbm3", "old"}),
        (40, {"l40s", "a100", "h100-80gb-hbm3"}),
        (48, {"l40s", "h100-80gb-hbm3"}),
        (80, {"h100-80gb-hbm3"}),
    ],
)
def test_gpu_memory_selects_pools_by_their_name_or_the_labs_setting(gib, pools):
    names = ["t4", "l40s", "a100", "h100-80gb-hbm3", "a100-mig-1g.10gb", "old", "unknown"]
    c = Cluster([Node(name, name, NODE) for name in names], gpu_memory={"old": 24 * 1024})
    jobs = [c.ordinary("A", 8, limit="1h", gpu_memory_mib=gib * 1024) for _ in names]
    assert {run.pool for job in jobs for run in job.runs} == pools


def test_a_job_that_no_gpu_is_large_enough_for_is_refused():
    with pytest.raises(InvalidInput, match="pool 'a100' have only 40"):
        two_pools().submit("A", 1, gpu_memory_mib=100 * 1024)
