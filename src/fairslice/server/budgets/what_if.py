"""What other budgets would have done to last week's jobs, found by replaying them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fairslice.accounting.usage import charged_gpu_ms
from fairslice.clock import wall_clock
from fairslice.model.budgets import BudgetTree
from fairslice.model.grants import Grant, GrantState
from fairslice.model.jobs import Job, JobKind
from fairslice.model.lab import Lab, TraceJob
from fairslice.model.nodes import Node
from fairslice.model.planning import Planned
from fairslice.model.units import HOUR, MINUTE, SECOND, WEEK, Millis
from fairslice.planning.forecasts.durations import DurationPredictor
from fairslice.server.background import WorkerPool
from fairslice.simulator.coarse_time import CoarseTime
from fairslice.simulator.replay import replay
from fairslice.store import lab, records, state, usage
from fairslice.store.database import Database
from fairslice.store.jobs import latest_ended
from fairslice.store.schema import grants as grants_table

MAX_JOBS = 10_000
_FEW_JOBS, _LEAST_STEPS = 1000, 1000
"""With more jobs, times are rounded: to about 9 minutes in a week."""


@dataclass(frozen=True, slots=True)
class BudgetOutcome:
    gpu_hours: float
    mean_wait_seconds: float


@dataclass(frozen=True, slots=True)
class WhatIf:
    jobs: int
    span: Millis
    """Less than a week if the server is younger, or has had too many jobs."""
    before: dict[int, BudgetOutcome]
    after: dict[int, BudgetOutcome]
    """By budget, with those below it."""


@dataclass(frozen=True, slots=True)
class RecentHistory:
    """Dependencies, arrays, blocks and grants are in it. Drains are not."""

    lab: Lab
    jobs: list[Job]
    since: Millis
    span: Millis
    work: Counter[int]
    """By job: how long it ran since then, and should still run."""
    done_before: Counter[int]
    """By job: its GPU time from before then."""

    def rows(self, world: Lab) -> list[TraceJob]:
        """One for each job, on a clock that begins at `since`."""
        return [
            _row(world, job, self.since, self.work[job.id], self.done_before[job.id])
            for job in self.jobs
        ]


def what_if(workers: WorkerPool, new: BudgetTree) -> WhatIf:
    # Each worker reads it, so that neither is still starting when the replays are due.
    history, _ = workers.run_each(recent_history, [(), ()])
    trees = (history.lab.budgets, new)
    before, after = workers.run_each(outcomes_under, [(history, tree) for tree in trees])
    return WhatIf(len(history.jobs), history.span, before, after)


def recent_history(database: Database) -> RecentHistory:
    now = wall_clock()
    with database.reading() as connection:
        jobs = usage.jobs_since(connection, now - WEEK, MAX_JOBS)
        since = max(now - WEEK, min((job.submitted_at for job in jobs), default=now))
        nodes = [Node(n.name, n.pool, n.capacity, n.rack) for n in state.load_nodes(connection)]
        grants = records.newest(connection, Grant, grants_table.c.expires_at > since)
        present = Lab(
            lab.load_settings(connection),
            lab.load_budgets(connection),
            tuple(nodes),
            lab.load_restart_cost(connection),
            lab.load_targets(connection),
            tuple(_grants_from(since, grants)),
        )
        durations = DurationPredictor(latest_ended(connection, MAX_JOBS))
        work, done_before = Counter[int](), Counter[int]()
        for run in usage.runs_between(connection, since, now):
            start = max(since, run.assigned_at)
            work[run.job_id] += max(0, (run.notice_at or run.ended_at or now) - start)
            done_before[run.job_id] += run.gpus * (start - run.assigned_at)
    for job in jobs:
        if job.ended_at is None:
            left = _work_left(job, work[job.id], done_before[job.id], durations, present)
            work[job.id] += max(MINUTE, left)
    jobs = [job for job in jobs if work[job.id] and job.size]
    return RecentHistory(present, jobs, since, now - since, work, done_before)


def outcomes_under(
    _: Database, recent: RecentHistory, budgets: BudgetTree
) -> dict[int, BudgetOutcome]:
    open_grants = tuple(g for g in recent.lab.grants if not budgets[g.budget_id].closed)
    world, until = replace(recent.lab, budgets=budgets, grants=open_grants), recent.span
    rows, coarse = recent.rows(world), None
    if len(rows) > _FEW_JOBS:
        coarse = CoarseTime(0, until // _LEAST_STEPS)
        rows = [replace(row, submit=coarse.rounded_up(row.submit)) for row in rows]
    histories = replay(world, rows, until=until, coarse=coarse).histories
    held, waits = defaultdict[int, float](float), defaultdict(list)
    for job, history in zip(recent.jobs, histories, strict=True):
        if job.request.budget_id is None:
            continue
        # What a job held before it was stopped for good was of no use to its budget.
        was_stopped = any(run.notice_at for run in history.runs)
        is_lost = was_stopped and not (job.request.resumable or history.finished)
        runs = [] if is_lost else history.runs
        gpu_ms = sum(charged_gpu_ms(run, 0, until) for run in runs)
        wait = (runs[0].assigned_at if runs else until) - history.ready_at
        for budget in world.budgets.lineage(job.request.budget_id):
            held[budget.id] += gpu_ms
            waits[budget.id].append(wait)
    return {key: BudgetOutcome(held[key] / HOUR, fmean(own) / SECOND) for key, own in waits.items()}


def _grants_from(since: Millis, grants: Sequence[Grant]) -> Iterator[Grant]:
    """On the replay's clock. One that began earlier, or was revoked, is cut in proportion."""
    for grant in reversed(grants):
        start, end = max(since, grant.made_at), grant.expires_at
        if grant.state is GrantState.REVOKED and grant.ended_at is not None:
            end = grant.ended_at
        if start < min(end, grant.ended_at or end):
            gpu_ms = grant.gpu_ms * (end - start) // (grant.expires_at - grant.made_at)
            yield Grant(grant.id, grant.budget_id, grant.pool, gpu_ms, start - since, end - since)


def _work_left(
    job: Job, worked: Millis, done_before: Millis, durations: DurationPredictor, world: Lab
) -> Millis:
    """Days of protection are a ceiling, and no guess of a job's length."""
    if (block := _block_of(job)) is not None:
        return (block.work - done_before) // job.size - worked
    left = durations.remaining(job, worked)
    return left if job.request.expected else min(left, max(worked, world.settings.max_min_runtime))


def _row(world: Lab, job: Job, since: Millis, work: Millis, done_before: Millis) -> TraceJob:
    """A replica becomes an ordinary job. `done_before` is its GPU time from before the replay."""
    tree, request = world.budgets, job.request
    budget_id = request.budget_id
    budget = "" if budget_id is None or tree[budget_id].closed else tree.path(budget_id)
    block = _block_of(job) if budget else None
    return TraceJob(
        name=str(job.id),
        submit=max(0, job.submitted_at - since),
        budget=budget,
        user=job.owner,
        gpus=job.size,
        duration=work,
        min_runtime=request.min_runtime,
        priority=request.priority,
        resumable=request.resumable,
        pools=request.pools if not (job.origin or block) else (job.pool,),
        change_pool=request.change_pool,
        after=tuple(map(str, request.after)),
        after_any=tuple(map(str, request.after_any)),
        block=block and block._replace(work=max(1, block.work - done_before)),
        array="" if job.array_id is None else str(job.array_id),
        array_limit=request.array_limit,
    )


def _block_of(job: Job) -> Planned | None:
    return job.request.planned if job.kind is JobKind.BLOCK else None
