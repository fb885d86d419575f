"""When a job will start, found by running a copy of the scheduler forward from the present.

`advice_for` tries out what the submitter could ask for instead, to start sooner.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fairslice.model.decisions import Action, Decisions, Snapshot
from fairslice.model.errors import InvalidInput
from fairslice.model.jobs import Job, JobKind, JobState
from fairslice.model.planning import plan_owner
from fairslice.model.requests import ProtectionRules
from fairslice.model.runs import Run, RunState
from fairslice.model.units import (
    DAY,
    HOUR,
    MINUTE,
    NEVER,
    SECOND,
    Millis,
    exact_duration,
    format_duration,
)
from fairslice.planning.forecasts.durations import DurationPredictor
from fairslice.planning.live.rolling import PlanningInputs
from fairslice.scheduler import Scheduler
from fairslice.simulator.background import GrantCounter
from fairslice.simulator.coarse_time import CoarseTime
from fairslice.simulator.engine import SimulatedEngine, SimulatedProgram

HORIZON = 14 * DAY
MAX_CYCLES = 10_000
_FEW_JOBS = 500
_STEP_PER_WAIT = 1 / 16
"""With more jobs, times are rounded to steps of up to this part of how far ahead they lie."""
_MAX_PLANS = 30
_PLANS_PER_HORIZON = 2

_COMMON_LENGTHS = (
    *(3 * DAY, DAY, 12 * HOUR, 8 * HOUR, 4 * HOUR, 2 * HOUR, HOUR),
    *(30 * MINUTE, 15 * MINUTE, 5 * MINUTE),
)
_MAX_CYCLES_PER_ALTERNATIVE = 500


@dataclass(slots=True)
class StartEstimate:
    start: Millis | None = None
    looked_until: Millis | None = None
    """Set if the search was broken off. With neither, the job cannot start as things stand."""
    ahead: dict[int, Run] = field(default_factory=dict)
    """The first run of each job of its pool that starts before it."""


class _PredictedProgram(SimulatedProgram):
    """It runs for as long as is forecast, whichever job it is."""

    def __init__(
        self, scheduler: Scheduler, durations: DurationPredictor, restart_cost: Millis
    ) -> None:
        self._scheduler, self._durations, self._restart_cost = scheduler, durations, restart_cost

    def start(self, run: Run, now: Millis) -> Millis:
        job = self._scheduler.jobs[run.job_id]
        age = 0 if run.started_at is None else now - run.started_at
        planned_length = (
            run.conditions.forecast.typical if run.conditions.forecast else run.protection
        )
        if job.kind is not JobKind.JOB and planned_length > age:
            return now + planned_length - age
        warm_up = max(0, self._restart_cost - age) if job.ran_for else 0
        return now + warm_up + self._durations.remaining(job, job.ran_for + age)


class Projection:
    """A copy of the present in which nothing is submitted but what the caller submits.

    Dependencies are met and grants are spent as on a server. With `planning`, blocks that have no
    reservation are planned too.
    """

    def __init__(
        self,
        present: Snapshot,
        durations: DurationPredictor,
        restart_cost: Millis,
        planning: PlanningInputs | None = None,
    ) -> None:
        runs = [run if run.state is RunState.ENDED else replace(run) for run in present.runs]
        jobs = list(map(replace, present.jobs))
        self.scheduler = scheduler = Scheduler(replace(present, jobs=jobs, runs=runs))
        self.durations = durations
        program = _PredictedProgram(scheduler, durations, restart_cost)
        coarse = CoarseTime(scheduler.now, growth=_STEP_PER_WAIT) if len(jobs) > _FEW_JOBS else None
        self._engine = SimulatedEngine(scheduler, lambda _: program, coarse)
        for run in runs:
            if run.ended_at is None and run.notice_at is None:
                self._engine.start(run, scheduler.now)
            elif run.ended_at is None and run.notice_at is not None:
                self._engine.expect_end(run, max(scheduler.now + 1, run.notice_at + run.grace))
        self._grants = GrantCounter(scheduler, runs=runs if scheduler.grants else ())
        self._planning = planning and planning._replace(planner=replace(planning.planner))
        self._plans_left = _MAX_PLANS if planning else 0
        self._plan_at = scheduler.now + scheduler.settings.plan_horizon // _PLANS_PER_HORIZON
        self._first_cycle: Decisions | None = None

    def plan(self) -> None:
        """Replicas neither come nor go, but the GPUs that they will need are reserved."""
        if self._planning:
            scheduler, (planner, services, traffic) = self.scheduler, self._planning
            cycle = replace(planner.prepare(scheduler, services, traffic), begins_step=False)
            planner.apply(scheduler, cycle, cycle.plan_fast())
            self._plans_left -= 1
            self._plan_at = scheduler.now + scheduler.settings.plan_horizon // _PLANS_PER_HORIZON

    def decide_now(self) -> Decisions:
        self._first_cycle = self._first_cycle or self.scheduler.decide()
        return self._first_cycle

    def until_start(
        self, job_id: int, horizon: Millis = HORIZON, max_cycles: int = MAX_CYCLES
    ) -> StartEstimate:
        scheduler, engine, estimate = self.scheduler, self._engine, StartEstimate()
        job, limit = scheduler.jobs[job_id], scheduler.now + horizon
        decisions = self.decide_now()
        for _ in range(max_cycles):
            if scheduler.current_run(job_id):
                return replace(estimate, start=scheduler.now)
            if job.kind is not JobKind.JOB and not job.gated:
                if reservation := scheduler.plans(job.pool).get(plan_owner(job_id)):
                    return replace(estimate, start=max(reservation.start, scheduler.now))
                if self._plans_left <= 0:
                    seen = scheduler.now + scheduler.settings.plan_horizon
                    return replace(estimate, looked_until=seen)
            for action, key in decisions.commands:
                if action is Action.START and (run := decisions.runs[key]).pool == job.pool:
                    estimate.ahead.setdefault(run.job_id, run)
            wake_at = engine.execute(decisions, scheduler.now)
            self._grants.after_cycle((), decisions)
            plan_at = self._next_plan(decisions)
            if (due := min(wake_at, engine.next_end(), plan_at)) == NEVER:
                return estimate
            scheduler.advance(min(due, limit))
            engine.advance(scheduler.now)
            if due > limit:
                break
            self._grants.before_cycle()
            if due == plan_at:
                self.plan()
            decisions = scheduler.decide()
        return replace(estimate, looked_until=scheduler.now)

    def _next_plan(self, decisions: Decisions) -> Millis:
        """Plans are slow, so one is made only while some block has no reservation."""
        scheduler = self.scheduler
        if not (self._planning and self._plans_left > 0 and scheduler.planned_jobs):
            return NEVER
        reserved = {owner for pool in scheduler.pool_sizes for owner in scheduler.plans(pool)}
        if not any(
            job.kind is JobKind.BLOCK and job.state is JobState.WAITING and not job.gated
            for job in scheduler.planned_jobs.values()
            if plan_owner(job.id) not in reserved
        ):
            return NEVER
        is_outdated = self._planning.planner.is_outdated_by((), [decisions])
        return scheduler.now if is_outdated else max(scheduler.now, self._plan_at)


class _Alternative(NamedTuple):
    flags: str
    job: Job
    drawback: str = ""
    """What the submitter gives up for it."""


def advice_for(
    job: Job,
    estimate: StartEstimate,
    present: Snapshot,
    new_projection: Callable[[], Projection],
    is_shell: bool = False,
    out_of_time: Callable[[], bool] = lambda: False,
) -> list[str]:
    """The changes that at least halve the wait. `new_projection` does not hold the job."""
    wait = HORIZON if estimate.start is None else estimate.start - present.now
    if not wait or job.gated or job.kind is not JobKind.JOB or job.origin:
        return []

    # With rounded times, a cycle does the work of several.
    cycles = _MAX_CYCLES_PER_ALTERNATIVE // (1 if len(present.jobs) <= _FEW_JOBS else 4)

    def wait_with(variant: Job, longest: Millis) -> Millis | None:
        projection = new_projection()
        try:
            projection.scheduler.submit(variant)
        except InvalidInput:
            return None
        start = projection.until_start(variant.id, longest, cycles).start
        return None if start is None else start - present.now

    def best(alternatives: Iterable[_Alternative]) -> list[str]:
        """Each asks more than the last. Name the first that helps, and the best."""
        lines, to_beat = [], wait
        for alternative in alternatives:
            if not to_beat or out_of_time():
                break
            if (shorter := wait_with(alternative.job, to_beat // 2)) is not None:
                flags, _, drawback = alternative
                lines.append(f"With {flags} it would start {_when(shorter)}{drawback}.")
                to_beat = shorter
        return lines[:1] + lines[1:][-1:]

    rules = ProtectionRules.of(present.settings, present.budgets, job.request.budget_id)
    common = {*_COMMON_LENGTHS, rules.max_min_runtime, present.settings.express_max_min_runtime}
    lengths = sorted((each for each in common if 0 < each < job.protection), reverse=True)
    if job.request.resumable:
        kinds = [_shorter_turns(job, lengths)]
    else:
        kinds = [
            _timeouts(job, lengths),
            _resumable(job, rules, lengths) if not is_shell else iter(()),
        ]
    kinds += [_fewer_gpus(job), _other_pools(job, present), _no_funding(job)]
    return [line for alternatives in kinds for line in best(alternatives)]


def _when(wait: Millis) -> str:
    step = MINUTE if wait >= 5 * MINUTE else SECOND
    return f"in about {format_duration(max(1, round(wait / step)) * step)}" if wait else "now"


def _timeouts(job: Job, lengths: list[Millis]) -> Iterator[_Alternative]:
    for length in lengths:
        if not job.ran_for and length >= (job.request.expected or 0):
            text = exact_duration(length)
            yield _Alternative(
                f"--timeout {text}",
                job.with_request(min_runtime=length, timeout=length),
                f", and be ended after {text} if it has not finished",
            )


def _resumable(job: Job, rules: ProtectionRules, lengths: list[Millis]) -> Iterator[_Alternative]:
    default = rules.default(resumable=True)
    said_nothing = job.request.min_runtime == rules.default(False, job.request.timeout)
    for length in (default, *(each for each in lengths if each < default)) if job.funded else ():
        text = exact_duration(length)
        yield _Alternative(
            "--resumable" + f" --min-runtime {text}" * (length != default or not said_nothing),
            job.with_request(resumable=True, min_runtime=length),
            f". After {text} it could be stopped and started again from the top, so it must "
            "save and load a checkpoint itself",
        )


def _shorter_turns(job: Job, lengths: list[Millis]) -> Iterator[_Alternative]:
    for length in lengths:
        yield _Alternative(
            f"--min-runtime {exact_duration(length)}", job.with_request(min_runtime=length)
        )


def _fewer_gpus(job: Job) -> Iterator[_Alternative]:
    for gpus in (job.request.gpus // 2, job.request.gpus // 4):
        if gpus:
            yield _Alternative(f"--gpus {gpus}", job.with_request(gpus=gpus))


def _other_pools(job: Job, present: Snapshot) -> Iterator[_Alternative]:
    named = job.request.pools
    for pool in sorted({node.pool for node in present.nodes} - set(named)) if named else ():
        pools = (*named, pool)
        yield _Alternative(f"--pool {','.join(pools)}", job.with_request(pools=pools))


def _no_funding(job: Job) -> Iterator[_Alternative]:
    """Not for a job that cannot resume: it would likely lose its work."""
    if job.funded and job.request.resumable:
        drawback = ", unfunded, and could be stopped at any time"
        yield _Alternative("--min-runtime 0", job.with_request(min_runtime=0), drawback)
