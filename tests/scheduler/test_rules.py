"""The rules of docs/reference/scheduling.md that no scenario covers."""

import pytest

from fairslice.execution.run_states import Ending
from fairslice.model.nodes import Node
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause
from fairslice.model.units import HOUR, MINUTE, SECOND
from tests.support.cluster import NODE, START, Cluster

GRACE = 5 * MINUTE


def start_order(c, jobs):
    c.decide()
    c.wait("1d")
    return sorted(range(len(jobs)), key=lambda index: jobs[index].starts[0])


# Charging


def test_the_dominant_resource_is_charged_grace_included():
    c = Cluster(half_life=None)
    job = c.submit("A", 1, memory_mib=NODE.memory_mib // 2)
    c.wait("55m")
    c.cancel(job)
    c.wait("1h")
    assert c.usage("A") == pytest.approx(4)


def test_memory_that_is_taken_keeps_other_jobs_off_the_node():
    c = Cluster()
    c.submit("A", 1, memory_mib=NODE.memory_mib // 2)
    assert [c.submit("B", gpus).state for gpus in (4, 1)] == ["running", "waiting"]


def test_a_late_report_corrects_the_ledger_and_a_missed_notice_is_no_preemption():
    c = Cluster(half_life=None)
    job = c.running("B", 8, stop_takes="forever")
    c.submit("A", 8)
    c.scheduler.run_ended(job.runs[0].key, Ending(c.now - HOUR, 0, had_notice=False))
    c.decide()
    assert (job.state, job.notices, c.usage("B")) == ("succeeded", [], pytest.approx(32))


def test_each_pool_has_its_own_usage_and_takes_the_jobs_that_name_none_in_turn():
    c = Cluster([Node("a", "main", NODE), Node("b", "other", NODE)], half_life=None)
    first, second = c.submit("A", 8), c.submit("B", 2)
    c.wait("1h")
    assert (first.nodes, second.nodes) == (["a"], ["b"])
    assert (c.usage("A", "main"), c.usage("A", "other")) == (pytest.approx(8), 0)


# Ranking


def test_a_whole_subtree_goes_before_its_sibling():
    budgets = {"P": 50, "P/heavy": 10, "P/light": 90, "Q": 50, "Q/idle": 50, "Q/busy": 50}
    c = Cluster(budgets=budgets, lookahead=0)
    c.used("P/heavy", 100), c.used("Q/busy", 120)
    jobs = [c.queue(path, 8, work="1m") for path in ("Q/busy", "Q/idle", "P/heavy", "P/light")]
    assert start_order(c, jobs) == [3, 2, 1, 0]


def test_one_persons_jobs_go_by_priority_then_submission():
    c = Cluster()
    priorities = ["normal", "low", "urgent", "normal", "high"]
    jobs = [c.queue("A", 8, priority=priority, work="1m") for priority in priorities]
    assert start_order(c, jobs) == [2, 4, 0, 3, 1]


@pytest.mark.parametrize(("shared", "order"), [(False, [0, 1]), (True, [1, 0])])
def test_priority_orders_a_budget_only_if_it_is_shared(shared, order):
    c = Cluster(budgets={"A": {"shared_priority": shared}})
    c.used("A", 50, user="heavy")
    light = c.queue("A", 8, user="light", work="1m")
    assert (
        start_order(c, [light, c.queue("A", 8, user="heavy", priority="high", work="1m")]) == order
    )


def test_unfunded_work_is_shared_equally_between_people():
    c = Cluster()
    jobs = {user: [c.queue(None, 1, user=user) for _ in range(8)] for user in "xy"}
    c.decide()
    assert [sum(job.state == "running" for job in jobs[user]) for user in "xy"] == [4, 4]


# The express lane


def over_served_a_and_b_on_every_gpu(gpus=1, **options):
    c = Cluster(nodes=2)
    c.used("A", 5000)
    for node in ("n0", "n1"):
        for _ in range(8 // gpus):
            c.running("B", gpus, on=node, **options)
    return c


def test_the_lane_takes_four_gpus_of_one_person():
    c = over_served_a_and_b_on_every_gpu()
    jobs = [c.submit("A", 2, protect="15m") for _ in range(3)]
    too_large, too_long = (
        c.submit("A", 3, protect="5m", user="y"),
        c.submit("A", 1, protect="16m", user="y"),
    )
    c.wait("10m")
    assert [job.starts for job in (*jobs, too_large, too_long)] == [[GRACE], [GRACE], [], [], []]


@pytest.mark.parametrize("options", [{"resumable": False}, {"since": "10m"}])
def test_the_lane_spares_runs_that_are_protected_or_not_resumable(options):
    c = over_served_a_and_b_on_every_gpu(**options)
    c.submit("A", 1, protect="5m")
    assert c.stops == 0


def test_the_lane_spares_multi_node_runs():
    c = Cluster(nodes=2)
    c.used("A", 5000)
    c.running("B", 16, on="n0 n1")
    c.submit("A", 1, protect="5m")
    assert c.stops == 0


def test_the_lane_closes_at_half_a_budgets_share():
    c = Cluster(budgets={"A": 5, "B": 95}, grace=0)
    c.used("A", 5000)
    for _ in range(8):
        c.running("B", 1)
    for _ in range(100):
        c.queue("A", 1, protect="15m", work="15m")
    c.decide()
    c.wait("20h")
    assert c.gpu_hours("A") == pytest.approx(0.05 * 8 * 24 / 2, abs=1)


# Stopping


def test_victims_are_unfunded_before_funded_and_resumable_before_not():
    c = Cluster()
    fragile, funded = c.running("B", 2, resumable=False), c.running("B", 3)
    unfunded = c.running(None, 3)
    c.used("B", 500)
    for expected in (unfunded, funded, fragile):
        c.submit("A", 2 + (expected is not fragile))
        assert expected.state == "stopping"
        assert c.stops == [unfunded, funded, fragile].index(expected) + 1
    c.wait("10m")
    assert (funded.state, fragile.state) == ("waiting", "preempted")


def test_a_job_waits_a_little_for_a_far_cheaper_victim():
    c = Cluster(nodes=3)
    c.used("B", 500)
    large = c.running("B", 16, on="n0 n1")
    c.running("A", 7, on="n2", since=0)
    small = c.running("B", 1, on="n2", since="57m")
    job = c.submit("A", 1)
    c.wait("20m")
    assert (large.notices, small.notices, job.starts) == ([], [3 * MINUTE], [3 * MINUTE + GRACE])


def test_a_higher_priority_stops_its_owners_run_and_long_jobs_do_not_rotate():
    c = Cluster()
    first, second = c.submit("A", 8), c.submit("A", 8)
    c.wait("3d")
    assert c.stops == 1
    assert (first.state, second.state) == ("waiting", "running")
    urgent = c.submit("A", 1, priority="urgent")
    c.wait("5m")
    assert urgent.state == "running"


def test_a_level_run_keeps_its_turn_and_a_far_better_challenger_waits_only_for_protection():
    def notice(b_used):
        c = Cluster()
        c.used("B", b_used)
        victim = c.submit("B", 8, protect="10m")
        c.submit("A", 8)
        c.wait("5h")
        return victim.notices[0]

    assert notice(b_used=0) > 2 * HOUR
    assert notice(b_used=100) == 10 * MINUTE


def test_a_timeout_counts_over_all_runs():
    c = Cluster()
    job = c.submit("A", 8, timeout="90m")
    c.drain("n0")
    c.wait("2h")
    c.resume("n0")
    c.wait("2h")
    assert (job.notices, job.state, job.job.cause) == (
        [HOUR, 150 * MINUTE],
        "failed",
        Cause.TIMED_OUT,
    )


def test_protection_starts_when_the_run_does_and_the_start_has_a_deadline():
    c = Cluster()
    late, never = c.queue("A", 4), c.queue("B", 4)
    c.note(c.scheduler.decide())
    c.wait("3m")
    c.scheduler.run_started(late.runs[0].key, c.now)
    c.wait("20m")
    assert late.runs[0].protected_until == START + 63 * MINUTE
    assert (never.notices, never.state) == ([10 * MINUTE], "failed")


def test_a_small_job_that_was_stopped_does_not_pass_the_stop_on_at_once():
    c = Cluster(nodes=2, budgets={"A": 30, "B": 30, "C": 30})
    c.running("B", 4, on="n0"), c.running("B", 4, on="n0")
    large = c.running("C", 8, on="n1")
    c.used("B", 20)
    c.submit("A", 4, protect="8h")
    c.wait("90m")
    assert (c.stops, large.state) == (1, "running")
    c.wait("1h")
    assert large.notices


# Turns


def burst_of_short_jobs(gpus, count):
    """A is ahead until B loses its GPUs, and no longer afterwards."""
    c = Cluster(nodes=2)
    c.used("A", 600), c.used("B", 500)
    long = c.running("B", 16, on="n0 n1")
    burst = [c.queue("A", gpus, protect="10m", work="5m") for _ in range(count)]
    c.decide()
    return c, long, burst


def test_a_burst_of_short_large_jobs_keeps_its_nodes():
    c, long, burst = burst_of_short_jobs(16, 10)
    c.wait("1h")
    assert [job.starts[0] for job in burst] == [GRACE + n * 5 * MINUTE for n in range(10)]
    assert (len(long.runs), c.stops) == (2, 1)


def test_a_turn_is_no_longer_than_the_longest_protection():
    c, long, _ = burst_of_short_jobs(16, 200)
    c.wait("9h")
    assert 7 * HOUR < long.starts[1] <= 8 * HOUR


def test_a_turn_does_not_pass_its_owners_higher_priority():
    c, _, burst = burst_of_short_jobs(16, 10)
    c.wait("6m")
    c.submit("A", 16, priority="high")
    c.wait("1h")
    assert sum(bool(job.runs) for job in burst) == 1


def test_a_turn_yields_to_a_drain():
    c, _, burst = burst_of_short_jobs(16, 10)
    c.wait("6m")
    c.drain("n1")
    c.wait("1h")
    assert sum(bool(job.runs) for job in burst) == 1


def test_a_job_that_asks_for_less_passes_its_owners_others_but_only_so_far():
    c = Cluster()
    c.submit("A", 8, protect="8h", work="7h")
    long = c.submit("A", 8, protect="1h", work="1m")
    early = c.submit("A", 8, protect="30m", work="1m")
    c.wait("5h")
    late = c.submit("A", 8, protect="30m", work="1m")
    assert start_order(c, [long, early, late]) == [1, 0, 2]


# Placing


def test_small_jobs_are_packed_and_large_ones_spread_evenly_over_the_fewest_nodes():
    c = Cluster(nodes=3)
    small = [c.submit("A", gpus) for gpus in (1, 4, 2, 1)]
    assert {job.nodes[0] for job in small} == {"n0"}
    assert [part.gpus for part in c.submit("B", 9).runs[0].parts.values()] == [5, 4]


def test_a_multi_node_job_stays_in_one_rack_where_it_can():
    c = Cluster([Node(f"n{i}", "main", NODE, rack=rack) for i, rack in enumerate("xyzzyz")])
    assert c.submit("A", 16).nodes == ["n1", "n4"]
    assert len(c.submit("A", 32).nodes) == 4


def test_a_reservation_is_lost_only_to_a_better_ranked_job():
    c = Cluster(budgets={"A": 30, "B": 30, "C": 30})
    c.used("B", 100), c.used("C", 900)
    c.running("C", 8, since=0)
    b = c.submit("B", 8)
    c.submit("C", 8, user="other")
    assert b.reason.code == "reserved"
    a = c.submit("A", 8)
    assert (a.reason.code, b.reason.code) == ("reserved", "no_room")


def test_a_large_job_is_not_starved_under_a_cap():
    c = Cluster(nodes=4, budgets={"P": {"max_gpus": 8}, "P/A": 50, "P/B": 50})
    c.used("P/B", 500)
    for _ in range(8):
        c.submit("P/B", 1, work="61m")
        c.wait("7m")
    large = c.submit("P/A", 8)
    for _ in range(50):
        c.submit("P/B", 1, work="61m")
    c.wait("65m")
    assert large.state == "running"


def test_a_plan_clears_its_gpus_in_time_and_gives_them_back():
    c = Cluster()
    jobs = [c.running("A", 2) for _ in range(4)]
    c.scheduler.plan("peak", {"n0": NODE.portion(3)}, c.now + HOUR, c.now + 2 * HOUR)
    c.decide()
    c.wait("3h")
    assert sorted(job.notices for job in jobs) == [[], [], [HOUR - GRACE], [HOUR - GRACE]]
    assert sorted(job.starts[1:] for job in jobs) == [[], [], [2 * HOUR], [2 * HOUR]]


def test_a_job_reserves_from_the_end_of_a_plan():
    c = Cluster()
    c.scheduler.plan("peak", {"n0": NODE.portion(4)}, c.now, c.now + HOUR)
    large = c.submit("A", 8)
    long, short = c.submit("B", 4, protect="8h"), c.submit("B", 4, protect="30m", work="30m")
    c.wait("61m")
    assert (large.starts, long.starts, short.starts) == ([HOUR], [], [0])


def test_capacity_may_fall_below_what_is_held():
    c = Cluster()
    held = c.submit("A", 8, work="1h")
    c.change_node("n0", foreign=Resources(2))
    waiting = c.submit("B", 7)
    c.wait("2h")
    assert (held.state, waiting.state) == ("succeeded", "waiting")
    c.change_node("n0", capacity=NODE.portion(4), foreign=Resources())
    assert waiting.reason.code == "cannot_fit"


def test_a_blocked_job_holds_nothing_until_it_is_released():
    c = Cluster(nodes=2)
    job = c.submit("A", 8, blocked=True, only_nodes=frozenset({"n1"}))
    c.wait("1s")
    assert job.reason.code == "blocked"
    c.scheduler.set_blocked(job.id, False)
    c.decide()
    assert (job.starts, job.nodes) == ([SECOND], ["n1"])


def test_a_plan_that_is_called_off_frees_its_gpus():
    c = Cluster()
    c.scheduler.plan("peak", {"n0": NODE.portion(4)}, c.now)
    job = c.submit("A", 8)
    c.wait("1s")
    c.scheduler.cancel_plan("peak")
    c.decide()
    assert job.starts == [SECOND]


def test_the_healthy_node_of_a_lost_run_returns_when_its_member_has_gone():
    c = Cluster(nodes=2)
    lost = c.submit("A", 16)
    c.change_node("n1", silent_since=c.now)
    c.wait("6m")
    other = c.submit("B", 8)
    assert other.state == "waiting"
    c.scheduler.run_left_node(lost.runs[0].key, "n0")
    c.decide()
    assert other.nodes == ["n0"]


def test_debug_jobs_on_gpus_that_nobody_else_can_use_leave_the_lane_open():
    c = Cluster(nodes=2)
    c.used("B", 500)
    c.running("A", 4, since="1m", protect="8h")
    rival = c.running("A", 8, on="n1")
    c.submit("B", 8, protect="8h")
    burst = [c.submit("B", 1, protect="10m", stop_takes=0) for _ in range(5)]
    assert [job.starts for job in burst[:4]] == [[0]] * 4
    assert rival.runs[0].stopped_for == burst[4].id
