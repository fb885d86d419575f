"""What must hold under any sequence of events."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partialmethod

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fairslice.accounting.oversized_runs import repayment
from fairslice.accounting.usage import charged_gpu_ms
from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Action
from fairslice.model.errors import Conflict, InvalidInput
from fairslice.model.grants import Grant
from fairslice.model.lab import Lab
from fairslice.model.launch import Launch
from fairslice.model.nodes import Node
from fairslice.model.requests import Priority, Role
from fairslice.model.reservations import Purpose
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.runs import Cause, RunState
from fairslice.model.shares import transfer_of
from fairslice.model.units import HOUR, MINUTE
from fairslice.scheduler import Scheduler, cycle, pools, ranking, starts
from fairslice.scheduler.shapes import cpu_only_limit
from fairslice.store import jobs, lab, records, state
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import NODE, Cluster

FOR_JOBS = (Purpose.JOB, Purpose.NOMINATION)
BUDGETS = {
    "P": {"share": 60, "max_gpus": 20},
    "P/A": {"share": 70, "pool_shares": {"small": 10}},
    "P/B": {"share": 30, "max_gpus": 9},
    "C": {"share": 30, "shared_priority": True},
    "Z": 0,
}
NODES = [
    *(Node(f"n{index}", "big", NODE, rack=f"r{index // 2}") for index in range(4)),
    Node("half", "big", NODE.portion(4), rack="r1"),
    Node("other", "small", NODE.portion(4)),
]
EVENT_WEIGHTS = {
    "submit": 45,
    "wait": 30,
    "cancel": 6,
    "drain": 3,
    "resume": 4,
    "silence": 2,
    "foreign": 2,
    "heal": 4,
    "plan": 2,
    "block": 2,
    "array": 3,
    "amend": 3,
    "idle": 2,
    "extend": 2,
    "grant": 1,
    "refuse": 1,
    "gang": 5,
    "shrink": 3,
    "constrain": 2,
    "close": 1,
    "fail": 4,
    "adopt": 3,
    "remove": 2,
}


class Twinned:
    """Sends each event to the live scheduler and to one rebuilt from SQLite before it."""

    def __init__(self, live, connection):
        self.live, self.connection, self.twin = live, connection, None

    def __getattr__(self, name):
        return getattr(self.live, name)

    def rebuilt(self):
        self.twin = self.twin or Scheduler(state.load_snapshot(self.connection, self.live.now))
        return self.twin

    def both(self, event, *arguments, **options):
        getattr(self.rebuilt(), event)(*arguments, **options)
        getattr(self.live, event)(*arguments, **options)

    advance = partialmethod(both, "advance")
    cancel = partialmethod(both, "cancel")
    set_blocked = partialmethod(both, "set_blocked")
    run_started = partialmethod(both, "run_started")
    run_ended = partialmethod(both, "run_ended")
    update_node = partialmethod(both, "update_node")
    drain = partialmethod(both, "drain")
    resume = partialmethod(both, "resume")
    plan = partialmethod(both, "plan")
    amend = partialmethod(both, "amend")
    extend = partialmethod(both, "extend")
    run_idle = partialmethod(both, "run_idle")
    run_failing = partialmethod(both, "run_failing")
    run_shrank = partialmethod(both, "run_shrank")
    constrain = partialmethod(both, "constrain")
    node_vanished = partialmethod(both, "node_vanished")

    def put_grant(self, grant):
        self.both("put_grant", grant)
        (records.add if grant.ended_at is None else records.save)(self.connection, grant)

    def submit(self, job):
        self.rebuilt().submit(replace(job))
        self.live.submit(job)
        self.store(job)

    def adopt(self, job, parts, since):
        self.rebuilt().adopt(replace(job), parts, since)
        self.live.adopt(job, parts, since)
        self.store(job)

    def store(self, job):
        jobs.add_jobs(
            self.connection, [jobs.StoredJob(job, "job", Launch(["true"], "/", "nobody"))]
        )

    def decide(self):
        decisions = self.live.decide()
        assert self.rebuilt().decide() == decisions
        state.save_decisions(self.connection, decisions)
        self.twin = None
        return decisions


class Audited(Cluster):
    """Checks every pass against the records alone."""

    part_resumable = 0.85

    def __init__(self, *arguments, **scheduling):
        super().__init__(*arguments, **scheduling)
        self.adopted = []
        self.has_lost_nodes = False

    def note(self, decisions):
        super().note(decisions)
        if not decisions.changed_anything:
            return
        scheduler = getattr(self.scheduler, "live", self.scheduler)
        assert not scheduler.decide().changed_anything, "a second pass did more"
        self.check_capacity()
        self.check_dependencies()
        for job in decisions.jobs.values():
            starts = sum(run.started_at is not None for run in self.handles[job.id].runs)
            assert job.request.resumable or starts <= 1 + job.request.retries, "ran twice"
            self.check_outcome(job)
            pools = [run.pool for run in self.handles[job.id].runs if run.started_at is not None]
            is_free = job.request.change_pool or not job.request.resumable or self.has_lost_nodes
            assert is_free or len(set(pools)) <= 1, "resumed on another kind of GPU"
        stopped = [self.runs[key] for act, key in decisions.commands if act is Action.GIVE_NOTICE]
        for run in stopped:
            self.check_stop(run)

    def check_outcome(self, job):
        runs = self.handles[job.id].runs
        failures = sum(run.cause is Cause.EXITED and run.exit_code == 1 for run in runs)
        assert failures <= 1 + job.request.retries, "retried too often"
        if job.state == "succeeded":
            assert (runs[-1].cause, runs[-1].exit_code) == (Cause.EXITED, 0)
        if job.state in ("failed", "preempted") and job.cause is not Cause.TIMED_OUT:
            assert job.retries_used == job.request.retries, "ended with retries left"

    def check_reasons(self):
        for job in self.jobs.values():
            assert bool(self.scheduler.reason(job.id)) == (job.state == "waiting")

    def live(self):
        return [run for run in self.runs.values() if run.ended_at is None]

    def check_capacity(self):
        taken, cpu_only, by_budget = defaultdict(Resources), defaultdict(Resources), Counter()
        for run in self.live():
            sizes, asked = [part.gpus for part in run.parts.values()], self.jobs[run.job_id].request
            assert asked.gpus <= sum(sizes) <= (asked.max_gpus or asked.gpus) or run.earlier_rates
            assert max(sizes) - min(sizes) <= 1 or asked.roles or run.earlier_rates
            for name, part in run.parts.items():
                (taken if part.gpus else cpu_only)[name] += part
            for budget in self.budgets.lineage(run.budget_id) if run.funded else ():
                by_budget[budget] += run.gpus
        assert all(self.nodes[name].capacity.covers(total) for name, total in taken.items())
        assert all(cpu_only_limit(self.nodes[name]).covers(held) for name, held in cpu_only.items())
        reserved = Counter(owner for purpose, owner in self.reservations if purpose in FOR_JOBS)
        assert max(reserved.values(), default=1) == 1
        assert all(gpus <= (budget.max_gpus or gpus) for budget, gpus in by_budget.items())
        assert max(Counter(run.job_id for run in self.live()).values(), default=1) == 1

    def check_dependencies(self):
        running = [self.jobs[run.job_id] for run in self.live()]
        for job in running:
            assert sum(job.array_id == other.array_id for other in running) <= (
                job.request.array_limit or 99
            )
            for other in self.jobs.values():
                assert other.state == "succeeded" or other.known_as.isdisjoint(job.request.after)
                assert other.ended_at or other.known_as.isdisjoint(job.request.after_any)

    def check_stop(self, run):
        if run.cause in (Cause.CANCELLED, Cause.TIMED_OUT, Cause.NODE_FAILED):
            return
        if run.cause in (Cause.MOVED, Cause.RESIZED):
            goes_on = self.reservations.get((Purpose.NOMINATION, str(run.job_id)))
            assert not run.funded or goes_on.gpus >= self.jobs[run.job_id].request.gpus
            if run.cause is Cause.RESIZED:
                return
        if run.cause is Cause.IDLE:
            assert run.notice_at >= run.idle_since + 2 * HOUR
        elif run.funded and run.stopped_for and not self.jobs[run.job_id].request.resumable:
            assert self.jobs[run.stopped_for].request.budget_id != run.budget_id
        maintenance = [
            reservation
            for reservation in self.reservations.values()
            if reservation.purpose in (Purpose.DRAIN, Purpose.PLAN)
            and reservation.parts.keys() & run.parts.keys()
        ]
        forced = any(reservation.force for reservation in maintenance)
        assert run.notice_at >= run.protected_until or forced, "stopped while protected"
        if run.stopped_for is None:
            assert maintenance, "stopped for nothing"
        else:
            assert self.jobs[run.stopped_for].funded
            assert self.jobs[run.stopped_for].ended_at is None

    def counted_again(self, run):
        if not (run.conditions.excess and run.ended_at):
            return 0
        rate, length = repayment(run, self.settings)
        return rate * min(length, self.now - run.ended_at) / 1000

    def check_charges(self):
        for pool in ("big", "small"):
            for budget in self.budgets:
                below = self.budgets.ids_below(self.budgets.path(budget.id))
                held = sum(
                    charged_gpu_ms(run, 0, self.now) + self.counted_again(run)
                    for run in self.runs.values()
                    if run.funded and run.pool == pool and run.budget_id in below
                )
                billed = sum(
                    c.gpu_ms for c in self.charges if (c.pool, c.budget_id in below) == (pool, True)
                )
                charged = self.scheduler.faded_usage(pool, budget.id)
                moved = [
                    grant.spent_gpu_ms * transfer_of(self.budgets, grant).get(budget.id, 0)
                    for grant in self.grants.values()
                    if grant.pool == pool
                ]
                rounding = sum(map(abs, moved)) / 100 + 1e-6
                wanted = pytest.approx(held + billed + sum(moved), abs=rounding)
                assert self.settings.half_life or charged == wanted


def random_options(c, rng):
    gpus = rng.choice([0, 1, 1, 1, 2, 2, 3, 4, 4, 8, 8, 9, 16, 24, 36])
    options = {
        "user": rng.choice("xyz"),
        "protect": rng.choice([0, "5m", "15m", "1h", "1h", "4h", "8h"]),
        "work": rng.choice(["3m", "20m", "2h", "7h"]),
        "stop_takes": rng.choice([None, None, 0, "20s"]),
        "priority": rng.choice(["low", "normal", "normal", "urgent"]),
        "resumable": rng.random() < c.part_resumable,
        "retries": rng.choice([0, 0, 0, 2]),
        "exit_code": rng.choice([0] * 9 + [1]),
        "grace": rng.choice([None, None, "30s", "10m"]),
        "timeout": rng.choice([None] * 8 + ["10m", "3h"]),
        "memory_mib": rng.choice([None] * 5 + [NODE.memory_mib // 2]),
        "millicpus": rng.choice([None] * 5 + [1000]),
        "pools": rng.choice([(), (), ("big",), ("small", "big")]),
        "change_pool": rng.random() < 0.5,
        "only_nodes": rng.choice([None] * 9 + [frozenset({"n0", "n3"})]),
    }
    if not options["resumable"]:
        options["protect"] = rng.choice([options["protect"], "1d", "7d", "7d"])
    elif gpus and rng.random() < 0.25:
        options["max_gpus"] = gpus * rng.choice([2, 3, 8])
    unharmed = [
        job.id
        for job in c.jobs.values()
        if all(other.ended_at is None for other in c.jobs.values() if job.id in other.known_as)
    ]
    if unharmed and rng.random() < 0.15:
        options[rng.choice(["after", "after_any"])] = (rng.choice(unharmed),)
    return {
        "budget": rng.choice(["P/A", "P/A", "P/B", "C", "C", "Z", None]),
        "gpus": gpus,
        **options,
    }


def random_array(c, rng):
    options, first = random_options(c, rng), c.queue("C", 1, work="1m").id + 1
    for _ in range(4):
        c.queue(**options, array_id=first, array_limit=2)


def random_gang(c, rng):
    limits = rng.choice([None, None, (("n0", 1), ("n1", 4), ("half", 2))])
    roles = (Role(rng.choice([2, 3, 6]), rng.choice([1, 2]), limits=limits), Role(1, 4))
    roles = roles[: rng.choice([1, 2])]
    gpus = sum(role.replicas * role.gpus for role in roles)
    c.queue(
        **random_options(c, rng)
        | {"gpus": gpus, "roles": roles, "only_nodes": None, "max_gpus": None}
    )


def adopt_where_free(c, rng, node):
    """A run that began without the scheduler, on GPUs that were free."""
    taken = sum((run.parts.get(node.name, NOTHING) for run in c.live() if run.gpus), NOTHING)
    if node.name in c.nodes and (node.capacity - taken).covers(node.capacity.portion(2)):
        resumable, since = rng.random() < c.part_resumable, rng.choice([0, "10m"])
        c.adopted.append(c.running("C", 2, node.name, since, resumable=resumable, work="1h"))


def fail(c, rng, handle):
    if rng.random() < 0.5:
        c.scheduler.run_failing(handle.runs[-1].key, Cause.NODE_FAILED)
    else:
        c.scheduler.run_ended(handle.runs[-1].key, Ending(c.now, 1, had_notice=False))


def shrink(c, run):
    if c.jobs[run.job_id].request.max_gpus or not run.gpus:
        return
    name, part = min(run.parts.items())
    rest = {other: each for other, each in run.parts.items() if other != name}
    c.scheduler.run_shrank(run.key, rest or {name: part.portion(max(1, part.gpus // 2))}, c.now)


def random_grant(c, rng):
    if active := [grant for grant in c.grants.values() if grant.ended_at is None]:
        spent = (c.now - active[0].made_at) // 2
        c.grant(replace(active[0], ended_at=c.now, spent_gpu_ms=spent))
    else:
        budget = rng.choice(list(c.budgets))
        c.grant(Grant(len(c.grants) + 1, budget.id, "big", HOUR, c.now, c.now + HOUR, boost=0.3))


def random_event(c, rng):
    node = rng.choice(NODES)
    handle = rng.choice(list(c.handles.values())) if c.handles else None
    match rng.choices(list(EVENT_WEIGHTS), list(EVENT_WEIGHTS.values()))[0]:
        case "submit":
            with suppress(InvalidInput):
                c.queue(**random_options(c, rng))
        case "array":
            with suppress(InvalidInput):
                random_array(c, rng)
        case "gang":
            with suppress(InvalidInput):
                random_gang(c, rng)
        case "adopt":
            adopt_where_free(c, rng, node)
        case "fail" if live := c.live():
            fail(c, rng, c.handles[rng.choice(live).job_id])
        case "shrink" if live := c.live():
            shrink(c, rng.choice(live))
        case "constrain" if handle:
            nodes = rng.choice([None, frozenset({"n0", "n1", "n2"}), frozenset({"other"})])
            c.has_lost_nodes = True
            c.scheduler.constrain(handle.id, only_nodes=nodes)
        case "close":
            c.scheduler.update_node(replace(node, closed="it is cordoned"))
        case "remove":
            c.has_lost_nodes = True
            c.scheduler.node_vanished(node.name)
        case "drain" | "resume" | "plan" if node.name not in c.nodes:
            heal(c, node)
        case "amend" if handle:
            protection = rng.choice([0, 5 * MINUTE, HOUR])
            with suppress(Conflict, InvalidInput):
                c.scheduler.amend(
                    handle.id, priority=rng.choice(list(Priority)), min_runtime=protection
                )
        case "idle" if handle and handle.runs:
            c.idle(handle, rng.random() < 0.7)
        case "extend" if handle:
            with suppress(Conflict):
                c.scheduler.extend(handle.id, rng.choice([15 * MINUTE, 2 * HOUR, 24 * HOUR]))
        case "refuse":
            c.refusing ^= {node.name}
        case "grant":
            random_grant(c, rng)
        case "wait":
            c.wait(rng.choice(["1s", "1m", "4m", "20m", "70m"]))
        case "cancel" if handle:
            c.scheduler.cancel(handle.id)
        case "block" if handle:
            c.scheduler.set_blocked(handle.id, rng.random() < 0.6)
        case "drain":
            at = c.now + rng.choice([0, 0, HOUR])
            c.scheduler.drain(node.name, at=at, force=rng.random() < 0.2)
        case "resume":
            c.scheduler.resume(node.name)
        case "silence":
            c.scheduler.update_node(replace(node, silent_since=c.now))
        case "foreign":
            c.scheduler.update_node(replace(node, foreign=Resources(rng.choice([1, 4]))))
        case "heal":
            heal(c, node)
        case "plan":
            start = c.now + rng.choice([0, 30 * MINUTE, 2 * HOUR])
            part = node.capacity.portion(rng.choice([2, 4]))
            c.scheduler.plan(rng.choice("pq"), {node.name: part}, start, start + HOUR)
    c.decide()


def heal(c, node):
    c.scheduler.update_node(node)
    for run in list(c.runs.values()):
        if run.state is RunState.LOST and node.name in run.parts:
            c.confirm_end(c.handles[run.job_id], run.number)


def seeded(examples):
    quirks = [HealthCheck.function_scoped_fixture]
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=quirks,
        phases=[Phase.generate],
    )


SETTINGS = st.fixed_dictionaries(
    {
        "half_life": st.sampled_from([None, "1h", "3.5d"]),
        "lookahead": st.sampled_from([0, "12h"]),
        "slice": st.sampled_from(["2h", "4h"]),
        "window": st.just("60d"),
        "express_reserve": st.sampled_from([{}, {}, {"big": 3}]),
    }
)


@pytest.fixture(params=["small", "large"])
def rules(request, monkeypatch):
    """Those for large clusters, which would be too slow to reach with real sizes."""
    if request.param == "large":
        monkeypatch.setattr(pools, "_MANY_NODES", 0)
        monkeypatch.setattr(ranking, "_FEW_SIBLINGS", 0)
        monkeypatch.setattr(starts, "_FEW_RUNS", 0)
        monkeypatch.setattr(cycle, "_FEW_HOSTS", -10)


@seeded(20)
@given(rng=st.randoms(use_true_random=True), scheduling=SETTINGS)
def test_the_rules_hold_and_every_job_finishes(rules, rng, scheduling):
    c = Audited(NODES, BUDGETS, **scheduling)
    c.part_resumable = rng.choice([0.85, 0.5, 0])
    for step in range(80):
        random_event(c, rng)
        if step % 10 == 9:
            c.check_reasons()
            c.check_charges()
    c.refusing.clear()
    for node in NODES:
        heal(c, node)
        c.scheduler.resume(node.name)
    for job_id in c.jobs:
        c.scheduler.set_blocked(job_id, False)
        c.scheduler.constrain(job_id, only_nodes=None)
    for job in c.adopted:
        if job.runs[0].ended_at is None:
            c.confirm_end(job, 1)
    c.decide()
    c.wait("30d")
    assert [job for job in c.jobs.values() if job.ended_at is None] == []
    assert c.reservations == {}
    c.check_charges()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return Database(sqlite_url(tmp_path_factory.mktemp("twin") / "db"))


@seeded(4)
@given(rng=st.randoms(use_true_random=True), scheduling=SETTINGS)
def test_a_state_rebuilt_from_storage_decides_the_same(rules, database, rng, scheduling):
    c = Audited(NODES, BUDGETS, **scheduling | {"window": "5h", "half_life": "20m"})
    c.part_resumable = rng.choice([0.85, 0.5, 0])
    with database.reading() as never_committed:
        lab.seed(never_committed, Lab(c.settings, c.budgets), c.now)
        c.scheduler = Twinned(Scheduler(replace(c.snapshot(), nodes=())), never_committed)
        for node in NODES:
            c.scheduler.update_node(node)
        for _ in range(90):
            random_event(c, rng)
    assert c.runs


@seeded(150)
@given(st.randoms(use_true_random=True))
def test_sparing_any_victim_would_leave_the_newcomer_without_room(rng):
    c = Cluster(nodes=5, budgets={"A": 50, "B": 50}, slice=0, express_max_gpus=0)
    for _ in range(30):
        gpus, resumable = rng.choice([1, 1, 2, 3, 4, 5, 8, 10, 16]), rng.random() < 0.7
        memory = rng.choice([None, None, None, NODE.memory_mib // 2])
        job = c.submit(
            "B",
            gpus,
            protect=rng.choice([0, "1h", "1h", "8h"]),
            resumable=resumable,
            memory_mib=memory,
        )
        if not job.runs:
            c.cancel(job)
        c.wait("6m")
    c.wait("2h")
    for job in list(c.handles.values()):
        if job.state == "waiting":
            c.cancel(job)
    gpus = rng.choice([1, 3, 4, 8, 9, 16, 20, 24])
    newcomer = c.submit("A", gpus)
    victims = [run for run in c.runs.values() if run.stopped_for == newcomer.id]

    def has_room(without):
        free = {name: node.capacity for name, node in c.nodes.items()}
        for run in c.runs.values():
            for name, part in run.parts.items():
                free[name] -= part if run.ended_at is None and run not in without else NOTHING
        count = -(-gpus // 8)
        parts = [gpus // count + (index < gpus % count) for index in range(count)]
        return all(
            sum(room.covers(NODE.portion(size)) for room in free.values())
            >= sum(part >= size for part in parts)
            for size in parts
        )

    assert not victims or has_room(victims)
    assert not any(has_room([run for run in victims if run is not spared]) for spared in victims)
