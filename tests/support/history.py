"""Days of a lab's life, stored by the server's own transactions on a clock that the test moves."""

import random
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from fairslice.accounting.usage_report import FUNDED, GPU, OWED, UNFUNDED, totals_between
from fairslice.clock import wall_clock
from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Decisions
from fairslice.model.jobs import Job
from fairslice.model.lab import Lab, TraceJob
from fairslice.model.launch import Launch
from fairslice.model.nodes import Node
from fairslice.model.requests import JobRequest
from fairslice.model.runs import Cause
from fairslice.model.settings import Settings
from fairslice.model.units import DAY, HOUR, MINUTE, NEVER, millis_of
from fairslice.scheduler import Scheduler
from fairslice.server.control.transaction import Transaction
from fairslice.simulator.replay import replay
from fairslice.store import jobs, lab, lease, state, usage, usage_spans, usage_totals
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import NODE, START, tree

LAUNCH = Launch(["true"], "/", "nobody")


class History:
    def __init__(self, database, budgets, start=START, nodes=1, **settings):
        self.database, self.now = database, start
        # No engine answers here, so a run may take as long as the test likes.
        patient = Settings(start_deadline=999 * DAY, stop_deadline=999 * DAY, **settings)
        with database.writing() as connection:
            self.epoch = lease.take(connection, lease.current(connection), "test", 0)
            lab.seed(connection, Lab(patient, tree(budgets)), start)
            self.scheduler = Scheduler(state.load_snapshot(connection, start))
        with self.at(start):
            for number in range(nodes):
                self.scheduler.update_node(Node(f"n{number}", "main", NODE))

    @contextmanager
    def at(self, now):
        self.now = now
        with self.database.writing() as connection:
            lease.renew(connection, self.epoch, now)
            self.scheduler.advance(now)
            yield (transaction := Transaction(connection, self.scheduler))
            transaction.run_cycle()
        self.scheduler = transaction.scheduler

    def submit(self, budget, owner, gpus, protect=HOUR, ago=0, running_on=None, **fields):
        budget_id = self.scheduler.budgets.leaf(budget).id if budget else None
        request = JobRequest(budget_id, gpus, protect, MINUTE, **fields)
        with self.at(self.now) as transaction:
            job = Job(transaction.new_jobs.next_id, owner, self.now - ago, request)
            if running_on:
                self.scheduler.adopt(job, {running_on: NODE.portion(gpus)}, self.now - ago)
            else:
                self.scheduler.submit(job)
            transaction.new_jobs.add([jobs.StoredJob(job, "", LAUNCH)], None, "")
        return job

    def end(self, job, at=None):
        with self.at(self.now):
            run = self.scheduler.current_run(job.id)
            self.scheduler.run_started(run.key, run.assigned_at)
            self.scheduler.run_ended(run.key, Ending(at or self.now, 0))

    def stop(self, job):
        with self.at(self.now):
            run = self.scheduler.current_run(job.id)
            self.scheduler.run_started(run.key, run.assigned_at)
            self.scheduler.run_failing(run.key, Cause.DRAINED)
        self.end(job)

    def sum_totals(self, meanwhile=lambda: None):
        with self.database.writing() as connection:
            until = usage_totals.begin_summing(connection, self.now)
        made = usage_totals.sum_next_rows(self.database, until)
        meanwhile()
        with self.database.writing() as connection:
            has_added = usage_totals.add_rows(connection, made)
        if has_added:
            self.sum_totals()


def requeue_as_resumable(transaction, old):
    again = Job(old.id, old.owner, old.submitted_at, replace(old.request, resumable=True, pools=()))
    again.run_count, again.released_at = old.run_count, transaction.now
    transaction.scheduler.submit(again)
    jobs.reopen(transaction.connection, jobs.StoredJob(again, "", LAUNCH), transaction.now)


def check_totals_against_runs(database, seed):
    """Random work with late reports. After each step, a random range must be exactly right."""
    rng = random.Random(seed)
    budgets = {"A": 20, "B": 70, "B/x": 100 / 3, "B/y": 60}
    settings = {"slice": 0, "window": 999 * DAY, "half_life": None, "time_zone": "Asia/Kolkata"}
    history = History(database, budgets, nodes=2, **settings)
    stored_ranges = 0
    for _ in range(60):
        history.now += rng.choice([1, MINUTE, HOUR, 5 * HOUR, DAY]) + rng.randrange(MINUTE)
        if rng.random() < 0.3:
            history.sum_totals(lambda: _random_change(history, rng))
        else:
            history.sum_totals()
            _random_change(history, rng)
        times = (rng.randrange(START - 2 * DAY, history.now) for _ in range(3))
        edges = sorted({history.now, *(at - at % rng.choice([1, HOUR // 2, DAY]) for at in times)})
        with database.reading() as connection:
            stored_ranges += usage_totals.summed_until(connection) > edges[0]
            found = usage_totals.read(connection, edges)
            assert found == usage_spans.sum_spans(connection, edges)
            _check_plainly(connection, edges, found)
    assert stored_ranges > 40


def _check_plainly(connection, edges, found):
    """Against all that is stored, with no index and no choice of rows by time."""
    everything = usage_spans.spans_of_jobs(connection, range(jobs.next_job_id(connection)))
    runs = list(usage.runs_between(connection, 0, NEVER))
    charges = state.load_snapshot(connection, 0).charges
    plain = totals_between(edges, everything)
    for since, until, totals, expected in zip(edges, edges[1:], found, plain, strict=False):
        held = Counter()
        for run in runs:
            starts = [run.assigned_at, *(at for at, _ in run.earlier_rates)]
            rates = [*(rate for _, rate in run.earlier_rates), run.rate]
            for rate, start, end in zip(rates, starts, [*starts[1:], run.ended_at], strict=True):
                length = max(0, min(end or until, until) - max(start, since))
                held[run.pool, run.budget_id, run.owner] += rate * length * GPU // 1000
        for each in charges:
            held[each.pool, each.budget_id, each.owner] += (
                each.gpu_ms * GPU * (since < each.at <= until)
            )
        assert +held == +Counter({who: own[FUNDED] + own[UNFUNDED] for who, own in totals.items()})
        others = max(OWED, FUNDED) + 1
        assert {who: own[others:] for who, own in totals.items() if any(own[others:])} == {
            who: own[others:] for who, own in expected.items() if any(own[others:])
        }


def _random_change(history, rng):
    scheduler, now = history.scheduler, history.now
    late = rng.choice([0, 0, MINUTE, 2 * HOUR, DAY])
    runs = [run for job_id in scheduler.jobs if (run := scheduler.current_run(job_id))]
    if len(scheduler.jobs) < rng.randrange(3, 10) or not runs:
        budget = rng.choice(["A", "B/x", "B/y", None])
        history.submit(
            budget,
            rng.choice(["ada", "bo", "cy"]),
            rng.choice([0, 1, 2, 8, 16] if not late else [1, 4]),
            rng.choice([0, HOUR, HOUR]) if budget else 0,
            late,
            "n1" if late and rng.random() < 0.5 else None,
            resumable=rng.random() < 0.5,
        )
        return
    run, job = rng.choice(runs), rng.choice(list(scheduler.jobs.values()))
    with history.at(now) as transaction:
        if rng.random() < 0.3:
            scheduler.charge_from(run.key, now - late)
        scheduler.run_started(run.key, run.assigned_at)
        match rng.randrange(10):
            case 0:
                scheduler.run_idle(run.key, None if run.idle_since else now - late)
            case 1 if len(run.parts) > 1:
                scheduler.run_shrank(run.key, dict([*run.parts.items()][:1]), now - late)
            case 2:
                scheduler.cancel(job.id)
            case 3:
                scheduler.set_blocked(job.id, not job.blocked)
            case 4:
                name = f"m{rng.randrange(3)}"
                scheduler.update_node(Node(name, "other" if name == "m0" else "main", NODE))
            case 5 if ended := jobs.latest_ended(transaction.connection, 3):
                requeue_as_resumable(transaction, rng.choice(ended))
            case _:
                for each in (run, *(r for r in runs if r.notice_at)):
                    scheduler.run_ended(each.key, Ending(now - late, 0))


def store_a_past_month(data_folder, **statement_settings):
    """Ten hours of work, about ten weeks ago, and then the server was down. Returns the month."""
    data_folder.mkdir(parents=True)
    day = (datetime.now(UTC) - timedelta(70)).replace(day=10)
    budgets = {"olmo": 60, "olmo/pretrain": 50, "olmo/evals": 50, "robotics": 40}
    with closing(Database(sqlite_url(data_folder / "fairslice.db"))) as database:
        history = History(database, budgets, millis_of(day), **statement_settings)
        work = [
            history.submit("olmo/pretrain", "zoë", 4),
            history.submit("olmo/evals", "=1+1", 1, protect=0),
            history.submit("robotics", "sam", 2),
        ]
        history.now += 10 * HOUR
        for job in work:
            history.end(job)
        with database.writing() as connection:
            lease.give_up(connection, history.epoch)
    return f"{day:%Y-%m}"


def store_two_busy_days(data_folder):
    """Each team sends eight jobs of an hour now and then. Only those of `saves` can resume."""
    data_folder.mkdir(parents=True)
    start = wall_clock() - 2 * DAY
    bursts = {"long": range(0, 40, 8), "saves": range(4, 40, 8), "new": [44]}
    world = Lab(budgets=tree({"long": 25, "saves": 50, "new": 25}), nodes=(Node("n", "p", NODE),))
    rows = []
    for team, hours in bursts.items():
        terms = {"min_runtime": HOUR if team == "saves" else 7 * DAY, "resumable": team == "saves"}
        rows += [TraceJob("", start + n * HOUR, team, team, 1, HOUR, **terms) for n in hours] * 8
    ended, stored = [], Decisions(nodes={node.name: node for node in world.nodes})

    def observe(_, arrived, decisions):
        ended.extend(jobs.StoredJob(job, "", LAUNCH) for job in arrived)
        stored.runs |= decisions.runs

    replay(world, rows, observe=observe)
    database = Database(sqlite_url(data_folder / "fairslice.db"))
    with closing(database), database.writing() as connection:
        lab.seed(connection, world, start)
        jobs.add_jobs(connection, ended)
        state.save_decisions(connection, stored)
