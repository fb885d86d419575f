"""Replaying a table of jobs under a policy: the event loop, and what it records of each job."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Action, Decisions
from fairslice.model.errors import InvalidInput
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job, JobState
from fairslice.model.lab import Lab, NodeEvent, TraceJob, as_resumable
from fairslice.model.requests import JobRequest, Priority, request_with_defaults
from fairslice.model.runs import Cause, Run
from fairslice.model.units import NEVER, Millis, format_duration
from fairslice.planning.live.rolling import as_block
from fairslice.scheduler import Scheduler
from fairslice.simulator.background import (
    BackgroundTask,
    BlockPlanner,
    GrantCounter,
    TargetSteering,
)
from fairslice.simulator.coarse_time import CoarseTime
from fairslice.simulator.engine import FiniteProgram, Scaling, SimulatedEngine
from fairslice.simulator.policies import Policy, policy_named

# Jobs that save nothing of their turns would rotate for ever.
_MAX_FRUITLESS_RUNS = 100
_FRUITLESS_BELOW = 0.01
_DEPENDENCY_FAILED = "A job that it needs to succeed did not."


@dataclass(kw_only=True)
class JobHistory(FiniteProgram):
    """What happened to one job."""

    job: TraceJob
    """A block's `gpus` and `duration` become those of the width that it was given."""
    ready_at: Millis
    """When it was submitted, or else when the jobs that it waited for had ended."""
    runs: list[Run] = field(default_factory=list)
    refusal: str = ""
    fruitless_runs: int = 0
    """Its latest runs in a row that saved next to no work."""

    @property
    def finished(self) -> bool:
        return self.work_left == 0

    @property
    def given_up(self) -> bool:
        return self.fruitless_runs >= _MAX_FRUITLESS_RUNS

    @property
    def ended_at(self) -> Millis:
        return self.runs[-1].ended_at or 0

    def start(self, run: Run, now: Millis) -> Millis:
        if (job := self.job).block and run.gpus != job.gpus:
            self.work_left = -(-self.work_left * job.gpus // run.gpus)
            self.job = replace(job, gpus=run.gpus, duration=-(-job.duration * job.gpus // run.gpus))
        self.runs.append(run)
        return super().start(run, now)

    def end(self, run: Run, now: Millis, cause: Cause) -> Ending:
        ending = super().end(run, now, cause)
        # A job whose owner gives up leaves the queue as one that says it has finished.
        return replace(ending, finished=True) if self.given_up else ending

    def work_done_by(self, until: Millis) -> Millis:
        """GPU-milliseconds of progress. That of a job which was stopped for good is lost."""
        if not self.finished:
            return 0
        if self.ended_at <= until:
            return self.job.gpus * self.job.duration
        stops = ((run, min(until, run.notice_at or run.ended_at or 0)) for run in self.runs)
        return self.job.gpus * sum(self.work_saved(run, stop) for run, stop in stops)


@dataclass(frozen=True, slots=True)
class ReplayResult:
    lab: Lab
    policy: str
    histories: list[JobHistory]
    drain_waits: list[Millis]
    """How long each drained node took to empty."""
    grants: list[Grant] = field(default_factory=list)
    """The lab's, with what each gave. A baseline has none."""

    def runs(self) -> Iterator[tuple[str, Run]]:
        return ((history.job.name, run) for history in self.histories for run in history.runs)


def replay(
    lab: Lab,
    jobs: Sequence[TraceJob],
    policy: str = "fairslice",
    events: Sequence[NodeEvent] = (),
    progress: Callable[[int], None] = lambda _: None,
    observe: Callable[[Millis, list[Job], Decisions], None] = lambda *_: None,
    until: Millis = NEVER,
    coarse: CoarseTime | None = None,
) -> ReplayResult:
    """Run until no job is left that can, or `until`, when some runs have no end yet.

    A job's id is its index in `jobs`. `progress` is told how many jobs have ended, and `observe`
    of each scheduling cycle and its new jobs.
    """
    return _Replay(lab, jobs, policy, events, until, coarse).run(progress, observe)


class _Replay:
    def __init__(
        self,
        lab: Lab,
        jobs: Sequence[TraceJob],
        policy: str,
        events: Sequence[NodeEvent],
        until: Millis,
        coarse: CoarseTime | None,
    ) -> None:
        self._lab, self._policy_name, self._until = lab, policy, until
        kind = policy_named(policy)
        if kind.all_checkpoint:
            jobs = [as_resumable(job, lab) for job in jobs]
        self._histories = [
            JobHistory(
                job=job,
                ready_at=job.submit,
                work_left=max(1, job.duration),
                restart_cost=lab.restart_cost,
                checkpoint_every=job.checkpoint_every,
                scaling=Scaling(job.gpus, lab.scaling_efficiency) if job.max_gpus else None,
            )
            for job in jobs
        ]
        self._policy = kind.make(lab, self._time_limit if kind.knows_only_limits else self._length)
        self._engine = SimulatedEngine(self._policy, self._histories.__getitem__, coarse)
        self._repairs = _NodeRepairs(lab, events, self._policy, self._engine)
        self._submitter = _Submitter(lab, self._histories, self._policy)
        self._tasks: list[BackgroundTask] = []
        self._grants: GrantCounter | None = None
        if isinstance(scheduler := self._policy, Scheduler):
            if lab.targets and not lab.targets.preview:
                self._tasks.append(TargetSteering(scheduler, lab.targets))
            if lab.grants:
                self._grants = GrantCounter(scheduler, lab.grants)
                self._tasks.append(self._grants)
            if any(job.block for job in jobs):
                self._tasks.append(BlockPlanner(scheduler))
        self._jobs_ended = self._latest_event = 0

    def run(
        self,
        progress: Callable[[int], None],
        observe: Callable[[Millis, list[Job], Decisions], None],
    ) -> ReplayResult:
        policy, engine = self._policy, self._engine
        wake_at = min([NEVER, *(grant.made_at for grant in self._lab.grants if self._grants)])
        while (now := self._next_cycle(wake_at)) != NEVER and now <= self._until:
            policy.advance(now)
            engine.advance(now)
            self._repairs.advance(now)
            new_jobs = self._submitter.submit_due(now)
            for task in self._tasks:
                task.before_cycle()
            decisions = policy.decide()
            self._record(decisions, now)
            wake_at = engine.execute(decisions, now)
            for task in self._tasks:
                wake_at = min(wake_at, task.after_cycle(new_jobs, decisions))
            progress(self._jobs_ended + self._submitter.refused)
            observe(now, new_jobs, decisions)
        grants = self._grants.finish() if self._grants else []
        drain_waits = self._repairs.drain_waits
        return ReplayResult(self._lab, self._policy_name, self._histories, drain_waits, grants)

    def _next_cycle(self, wake_at: Millis) -> Millis:
        """On an empty cluster, a job that a timer holds back has one window to start."""
        event_at = min(self._submitter.next_at, self._engine.next_end(), self._repairs.next_at)
        if event_at != NEVER:
            self._latest_event = event_at
            return min(event_at, wake_at)
        anyone_waits = self._jobs_ended + self._submitter.refused < len(self._histories)
        in_time = wake_at <= self._latest_event + self._lab.settings.window
        return wake_at if anyone_waits and in_time else NEVER

    def _record(self, decisions: Decisions, now: Millis) -> None:
        for job in decisions.jobs.values():
            if job.ended_at is not None:
                self._jobs_ended += 1
                if job.cause is Cause.DEPENDENCY_FAILED:
                    self._histories[job.id].refusal = _DEPENDENCY_FAILED
            elif job.released_at is not None:
                self._histories[job.id].ready_at = job.released_at
        for action, key in decisions.commands:
            if action is Action.GIVE_NOTICE:
                self._count_fruitless(self._histories[key.job_id], decisions.runs[key], now)

    def _count_fruitless(self, history: JobHistory, run: Run, now: Millis) -> None:
        job, lab = history.job, self._lab
        rival = None if run.stopped_for is None else self._histories[run.stopped_for].job
        if history.work_saved(run, now) >= _FRUITLESS_BELOW * (now + run.grace - run.assigned_at):
            history.fruitless_runs = 0
        # A drain ends, and so does the funded work that an unfunded job yields to.
        elif rival and (job.funded or not rival.funded) and self._until == NEVER:
            history.fruitless_runs += 1
        if history.given_up and lab.restart_cost >= job.checkpoint_every:
            raise InvalidInput(
                f"Job {job.name} would never finish: {_MAX_FRUITLESS_RUNS} of its turns in a row "
                "kept next to no work. Raise scheduling.slice "
                f"({format_duration(lab.settings.slice)}) or its min_runtime well above "
                f"simulation.restart_cost ({format_duration(lab.restart_cost)})."
            )

    def _length(self, job_id: int) -> Millis:
        """Of its next run, if that is not stopped."""
        history = self._histories[job_id]
        return history.work_left + (history.restart_cost if history.runs else 0)

    def _time_limit(self, job_id: int) -> Millis:
        """A minimum runtime is no limit. A job with none gets the longest, as on Slurm."""
        job = self._histories[job_id].job
        declared = 0 if job.resumable else job.min_runtime
        return declared or self._lab.rules_for(job.budget).max_runtime


class _Submitter:
    """Turns each row into a job when its time comes, as a server would accept it."""

    def __init__(self, lab: Lab, histories: Sequence[JobHistory], policy: Policy) -> None:
        self._lab, self._histories, self._policy = lab, histories, policy
        rows = [history.job for history in histories]
        self._due = deque(sorted(range(len(rows)), key=lambda index: rows[index].submit))
        self.next_at = rows[self._due[0]].submit if rows else NEVER
        self.refused = 0
        self._budget_ids = {lab.budgets.path(budget.id): budget.id for budget in lab.budgets}
        self._request = cache(self._make_request)
        awaited = {name for row in rows for name in (*row.after, *row.after_any)}
        self._ids = {row.name: index for index, row in enumerate(rows) if row.name in awaited}
        self._ids |= {rows[i].array: i for i in reversed(self._due) if rows[i].array}
        self._prerequisites: dict[int, list[Job]] = {
            self._ids[name]: [] for row in rows for name in row.after if name in self._ids
        }
        """The jobs so far under each id that another needs to succeed."""

    def submit_due(self, now: Millis) -> list[Job]:
        accepted = []
        while self.next_at <= now:
            index = self._due.popleft()
            self.next_at = self._histories[self._due[0]].job.submit if self._due else NEVER
            job = self._job(index, self._histories[index].job)
            try:
                self._submit(job)
                accepted.append(job)
            except InvalidInput as error:
                job.state, job.ended_at = JobState.CANCELLED, now
                self._histories[index].refusal = str(error)
                self.refused += 1
        return accepted

    def _submit(self, job: Job) -> None:
        for name in self._prerequisites.keys() & job.known_as if self._prerequisites else ():
            self._prerequisites[name].append(job)
        for name in job.request.after:
            for other in self._prerequisites[name]:
                if other.ended_at is not None and other.state is not JobState.SUCCEEDED:
                    raise InvalidInput(_DEPENDENCY_FAILED)
        self._policy.submit(job)

    def _job(self, index: int, row: TraceJob) -> Job:
        lab, ids = self._lab, self._ids
        request = self._request(
            row.budget, row.gpus, row.resumable, row.min_runtime, row.pools, row.priority
        )
        job = Job(index, row.user, row.submit, request, ids.get(row.array) if row.array else None)
        if row.after or row.after_any or row.array:
            job = job.with_request(
                after=tuple(ids[name] for name in row.after if name in ids),
                after_any=tuple(ids[name] for name in row.after_any if name in ids),
                array_limit=row.array_limit,
            )
        if row.change_pool or row.max_gpus:
            job = job.with_request(change_pool=row.change_pool, max_gpus=row.max_gpus)
        # A baseline has no planner, and runs a block as an ordinary job of its listed size.
        if row.block and isinstance(self._policy, Scheduler):
            job = as_block(job, row.block, lab.budgets, lab.settings)
        return job

    def _make_request(
        self,
        budget: str,
        gpus: int,
        resumable: bool,
        min_runtime: Millis,
        pools: tuple[str, ...],
        priority: Priority,
    ) -> JobRequest:
        lab, budget_id = self._lab, self._budget_ids.get(budget)
        request = request_with_defaults(
            lab.settings,
            lab.budgets,
            budget_id,
            gpus,
            resumable=resumable,
            min_runtime=min_runtime,
            clamp=True,
        )
        return replace(request, pools=pools, priority=priority)


class _NodeRepairs:
    """Nodes that fail or are drained, and come back. Repairs that overlap are done together."""

    def __init__(
        self, lab: Lab, events: Sequence[NodeEvent], policy: Policy, engine: SimulatedEngine
    ) -> None:
        self._nodes = {node.name: node for node in lab.nodes}
        self._events = deque(sorted(events, key=lambda event: event.at))
        self._policy, self._engine = policy, engine
        self._draining: dict[str, list[NodeEvent]] = defaultdict(list)
        self._back_at: dict[str, Millis] = {}
        self.drain_waits: list[Millis] = []
        self.next_at = self._events[0].at if self._events else NEVER

    def advance(self, now: Millis) -> None:
        if now < self.next_at and not self._draining:
            return
        while self._events and self._events[0].at <= now:
            self._begin(self._events.popleft())
        for name in [name for name in self._draining if not self._engine.runs_on(name)]:
            for event in self._draining.pop(name):
                self.drain_waits.append(now - event.at)
                self._repair(name, now + event.repair)
        for name in [name for name, at in self._back_at.items() if at <= now]:
            del self._back_at[name]
            self._policy.update_node(self._nodes[name])
            self._policy.resume(name)
        self.next_at = min([self._events[0].at if self._events else NEVER, *self._back_at.values()])

    def _begin(self, event: NodeEvent) -> None:
        if event.is_failure:
            self._policy.update_node(replace(self._nodes[event.node], silent_since=event.at))
            for run in self._engine.runs_on(event.node):
                self._engine.end(run, event.at, Cause.NODE_FAILED)
            self._repair(event.node, event.at + event.repair)
        else:
            self._policy.drain(event.node)
            self._draining[event.node].append(event)

    def _repair(self, name: str, until: Millis) -> None:
        self._back_at[name] = max(until, self._back_at.get(name, 0))
