"""One start of a job, on all its nodes together."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fairslice.model.resources import Resources
from fairslice.model.units import Millis

EXIT_RUN_AGAIN = 75
"""The exit code for "saved, run me again": EX_TEMPFAIL of sysexits.h."""


class RunKey(NamedTuple):
    job_id: int
    number: int


class RunState(StrEnum):
    ASSIGNED = "assigned"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"
    LOST = "lost"
    """Given up on, with no confirmed end. Its nodes stay out of use until there is one."""


class Cause(StrEnum):
    """Why a run ended. This, not the exit code, decides what becomes of its job."""

    EXITED = "exited"
    PREEMPTED = "preempted"
    DRAINED = "drained"
    MOVED = "moved"
    """Started again at once on other GPUs, to free a node for a waiting job."""
    RESIZED = "resized"
    """An elastic job's run, started again at once on more or fewer GPUs."""
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    NODE_FAILED = "node_failed"
    NEVER_STARTED = "never_started"
    """Its members were not all running by the start deadline."""
    REFUSED = "turned_away"
    """The engine found its GPUs taken and launched nothing."""
    IDLE = "idle"
    """Stopped for a waiting job, because its GPUs had sat idle for `idle_limit`."""
    DETACHED = "detached"
    """A shell that was past its protection, and that nobody had been attached to for long."""
    DEPENDENCY_FAILED = "dependency_failed"


class RunForecast(NamedTuple):
    """How long a run that cannot resume should take. It never changes its protection."""

    limit: Millis
    typical: Millis
    high: Millis
    """Most runs like it were over by then."""

    def length_after(self, age: Millis) -> Millis:
        """What to expect of a run that has lasted this long. It rises in steps."""
        if age < self.high:
            return self.typical if age < self.typical else self.high
        length = max(1, self.high)
        while age >= length:
            length *= 2
        return length


class StartConditions(NamedTuple):
    """How a job came by its GPUs."""

    express: bool = False
    backfilled_before: tuple[int, ...] = ()
    """Jobs whose reserved GPUs it borrowed, and to which it yields once unprotected."""
    chain_began: Millis | None = None
    """Set if it is one of a chain of its owner's short jobs, which reuse the same nodes."""
    forecast: RunForecast | None = None
    guessed: bool = False
    """Only its forecast, and not its protection, ends before those jobs' reservations."""
    restarted: bool = False
    """It follows a run that was moved or shrunk for another job."""
    portion: int = 0
    """Set if it took more than its budget's fair portion: that, in thousandths of a GPU."""
    excess: int = 0
    """And then how many thousandths of a GPU its budget held beyond its rivals, share for share."""


ORDINARY = StartConditions()


class RunUsage(NamedTuple):
    """What a run made of what it held. None is what its engine could not measure."""

    peak_memory_mib: int | None = None
    gpu_percent: int | None = None
    """The mean over its GPUs and its length."""
    peak_gpu_memory_mib: int | None = None
    """On its fullest GPU."""


@dataclass(slots=True)
class Run:
    job_id: int
    number: int
    owner: str
    budget_id: int | None
    pool: str
    parts: dict[str, Resources]
    """What it holds on each node."""
    rate: int
    """Its dominant resource, in thousandths of a GPU."""
    funded: bool
    protection: Millis
    grace: Millis
    assigned_at: Millis
    conditions: StartConditions = ORDINARY

    state: RunState = RunState.ASSIGNED
    started_at: Millis | None = None
    notice_at: Millis | None = None
    ended_at: Millis | None = None
    deadline: Millis | None = None
    """When the engine must have confirmed the start, or the stop."""
    cause: Cause | None = None
    stopped_for: int | None = None
    exit_code: int | None = None
    detail: str = ""
    unconfirmed_nodes: tuple[str, ...] = ()
    """Where a lost run may still have processes."""
    idle_since: Millis | None = None
    idle_spells: tuple[tuple[Millis, Millis], ...] = ()
    """Those that are over."""
    warnings: tuple[str, ...] = ()
    """What the engine noticed at its start."""
    earlier_rates: tuple[tuple[Millis, int], ...] = ()
    """If it has given GPUs back: until when it was charged at which rate."""
    guarded: bool = False
    """A disruption budget covers it, so other runs are preempted first."""
    warned_at: Millis | None = None
    """When its owner was told that its protection ends soon. Only if it cannot resume."""
    usage: RunUsage | None = None

    @property
    def key(self) -> RunKey:
        return RunKey(self.job_id, self.number)

    @property
    def gpus(self) -> int:
        return sum(part.gpus for part in self.parts.values())

    @property
    def protected_until(self) -> Millis:
        """Exact once it runs; until then, the earliest that protection can end."""
        return (self.assigned_at if self.started_at is None else self.started_at) + self.protection

    def spells_of_idleness(self, now: Millis) -> tuple[tuple[Millis, Millis], ...]:
        return self.idle_spells + (() if self.idle_since is None else ((self.idle_since, now),))


@dataclass(frozen=True, slots=True)
class Charge:
    """GPU time billed outside any run: for moving other runs, or for a reservation given up."""

    job_id: int
    owner: str
    budget_id: int
    pool: str
    at: Millis
    gpu_ms: int
