"""The simulated engine: it carries out a scheduler's decisions in memory, on simulated time.

Replays, start estimates, benchmarks and tests all run on it. They differ only in the program that
they give each job.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple, Protocol

from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Action, Decisions
from fairslice.model.runs import Cause, Run, RunKey
from fairslice.model.units import NEVER, Millis
from fairslice.simulator.coarse_time import CoarseTime


class RunListener(Protocol):
    """The scheduler, or a policy that stands in for it."""

    def run_started(self, key: RunKey, at: Millis) -> None: ...
    def run_ended(self, key: RunKey, ending: Ending) -> None: ...


class SimulatedProgram:
    """What a job does with its GPUs. This one runs until it is stopped, and takes its grace."""

    def start(self, run: Run, now: Millis) -> Millis:
        """Return when it will exit if it is left alone."""
        return NEVER

    def stop(self, run: Run, now: Millis) -> Millis:
        """It has been given notice. Return when it will have exited."""
        return max(now + run.grace, run.assigned_at + 1)

    def end(self, run: Run, now: Millis, cause: Cause) -> Ending:
        return Ending(now, 0, cause=cause)


class Scaling(NamedTuple):
    """How an elastic job's speed depends on its size."""

    gpus: int
    """The size at which its work is measured."""
    efficiency: float
    """Twice the GPUs make it twice as fast, times this."""

    def speed(self, gpus: int) -> float:
        return math.pow(2 * self.efficiency, math.log2(gpus / self.gpus))


@dataclass(kw_only=True)
class FiniteProgram(SimulatedProgram):
    """It exits when its work is done, and makes no progress while it restarts or stops."""

    work_left: Millis
    restart_cost: Millis = 0
    checkpoint_every: Millis = 0
    """The work between two saves. With 0 it saves whenever it is stopped."""
    scaling: Scaling | None = None

    def start(self, run: Run, now: Millis) -> Millis:
        length = self.work_left
        if self.scaling:
            length = math.ceil(length / self.scaling.speed(run.gpus))
        return now + self.restart_cost * (run.number > 1) + length

    def stop(self, run: Run, now: Millis) -> Millis:
        self.work_left -= self.work_saved(run, now)
        return super().stop(run, now)

    def end(self, run: Run, now: Millis, cause: Cause) -> Ending:
        if run.notice_at is None:
            self.work_left -= self.work_left if cause is Cause.EXITED else self.work_saved(run, now)
        return super().end(run, now, cause)

    def work_saved(self, run: Run, until: Millis) -> Millis:
        """By a run that stops working at `until`."""
        done = max(0, until - run.assigned_at - self.restart_cost * (run.number > 1))
        if self.scaling:
            done = int(done * self.scaling.speed(run.gpus))
        return done - done % (self.checkpoint_every or 1)


class SimulatedEngine:
    """Runs start the moment that they are assigned, and each end is reported on time."""

    def __init__(
        self,
        scheduler: RunListener,
        program_of: Callable[[int], SimulatedProgram],
        coarse: CoarseTime | None = None,
    ) -> None:
        self._coarse = coarse
        self._scheduler = scheduler
        self._program_of = program_of
        self._running: dict[RunKey, tuple[Run, Millis]] = {}
        """Each run with its end."""
        self._ends: list[tuple[Millis, RunKey]] = []
        """A heap. An end that has since moved stays in it, and is skipped."""

    def execute(self, decisions: Decisions, now: Millis) -> Millis:
        """Return when the scheduler should next decide, if no event comes first."""
        wake_at = decisions.wake_at or NEVER
        for action, key in decisions.commands:
            run = decisions.runs[key]
            if action is Action.START:
                self.start(run, now)
                # A server learns this from the cycle that the report of the start sets off.
                if run.protection:
                    wake_at = min(wake_at, now + run.protection)
            elif action is Action.GIVE_NOTICE:
                self._end_about(run, self._program_of(key.job_id).stop(run, now), now)
        return self._coarse.rounded_up(wake_at) if self._coarse else wake_at

    def start(self, run: Run, now: Millis) -> None:
        self._scheduler.run_started(run.key, now)
        self._end_about(run, self._program_of(run.job_id).start(run, now), now)

    def _end_about(self, run: Run, at: Millis, now: Millis) -> None:
        self.expect_end(run, self._coarse.end_of(run, at, now) if self._coarse else at)

    def expect_end(self, run: Run, at: Millis) -> None:
        self._running[run.key] = run, at
        heappush(self._ends, (at, run.key))

    def next_end(self) -> Millis:
        ends, running = self._ends, self._running
        while ends:
            at, key = ends[0]
            if key in running and running[key][1] == at:
                return min(at, NEVER)
            heappop(ends)
        return NEVER

    def advance(self, now: Millis) -> list[Run]:
        """End the runs that are due, and return them. The scheduler's clock must be at `now`."""
        ended = []
        while self.next_end() <= now:
            run = self._running[heappop(self._ends)[1]][0]
            self.end(run, now)
            ended.append(run)
        return ended

    def end(self, run: Run, now: Millis, cause: Cause = Cause.EXITED) -> None:
        self._running.pop(run.key, None)
        self._scheduler.run_ended(run.key, self._program_of(run.job_id).end(run, now, cause))

    def runs_on(self, node: str) -> list[Run]:
        """Those that have not ended, oldest first."""
        return [run for run, _ in self._running.values() if node in run.parts]
