"""A job as the scheduler sees it. What it launches is not here."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from fairslice.model.requests import JobRequest, ProtectionRules
from fairslice.model.runs import Cause
from fairslice.model.settings import Settings
from fairslice.model.units import Millis

FROM_SLURM = "Slurm job "
"""Begins the origin of a job that came through sbatch, srun or salloc."""


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"


class JobKind(StrEnum):
    JOB = "job"
    BLOCK = "block"
    REPLICA = "replica"


LIVE_STATES = (JobState.WAITING, JobState.RUNNING, JobState.STOPPING)


@dataclass(slots=True)
class Job:
    id: int
    owner: str
    submitted_at: Millis
    request: JobRequest
    array_id: int | None = None
    """The id of the first task of its array."""
    array_index: int | None = None
    origin: str | None = None
    """The engine's name for a job that came from outside: a pod, an `sbatch`."""
    blocked: bool = False
    """It waits for something that the scheduler cannot see."""
    held: bool = False
    """It is blocked because somebody has asked for that."""
    cancelled_by: str | None = None
    obstacle: str = ""
    """Why its cluster would not start it now. It is in no queue while this is set."""

    # The scheduler keeps the rest.
    pool: str = ""
    """That of its run or reservation. Without either, of its last run or else its first choice."""
    state: JobState = JobState.WAITING
    gated: bool = False
    """It waits for other jobs to end."""
    released_at: Millis | None = None
    run_count: int = 0
    last_run_gpus: int | None = None
    grown_at: Millis | None = None
    """When it was last restarted on more GPUs."""
    ran_for: Millis = 0
    """The length of its finished runs, up to their notice."""
    retries_used: int = 0
    failures: int = 0
    """How many runs in a row were refused, or failed soon after their start."""
    failed_on: frozenset[str] | None = None
    """Nodes that it goes to only if no other has room."""
    refused_at: Millis | None = None
    """Set if its last run could not be started."""
    retry_at: Millis | None = None
    """Until then it waits in no queue."""
    withheld_gpu_ms: int = 0
    """What its reservations have kept from funded jobs since it last started."""
    ended_at: Millis | None = None
    cause: Cause | None = None
    exit_code: int | None = None

    def with_request(self, **changes: Any) -> Self:
        """A copy that asks for something else."""
        return replace(self, request=replace(self.request, **changes))

    @property
    def size(self) -> int:
        """The GPUs of its latest run, or what it asks for if it has had none."""
        return self.last_run_gpus or self.request.gpus

    @property
    def is_eligible(self) -> bool:
        """Nothing but a lack of GPUs keeps it from starting."""
        return not (self.blocked or self.obstacle or self.gated) and self.retry_at is None

    @property
    def stays_in_pool(self) -> bool:
        """A plan is for one pool, and a checkpoint may not load on another kind of GPU."""
        asked = self.request
        has_checkpoint = asked.resumable and self.ran_for > 0
        return asked.planned is not None or (has_checkpoint and not asked.change_pool)

    @property
    def known_as(self) -> set[int]:
        return {self.id, self.id if self.array_id is None else self.array_id}

    @property
    def funded(self) -> bool:
        return self.request.funded

    @property
    def has_site_limit(self) -> bool:
        """Slurm has accepted its time limit, so `max_runtime` does not bind it."""
        return not self.request.resumable and (self.origin or "").startswith(FROM_SLURM)

    @property
    def is_bound_by_lab_limits(self) -> bool:
        """Whether `max_runtime` and `max_min_runtime` apply to the protection that it asks for."""
        return not (self.request.planned or self.has_site_limit)

    @property
    def service_id(self) -> int | None:
        return self.request.planned.service_id if self.request.planned else None

    @property
    def is_replica(self) -> bool:
        return self.service_id is not None

    @property
    def kind(self) -> JobKind:
        if self.request.planned is None:
            return JobKind.JOB
        return JobKind.REPLICA if self.is_replica else JobKind.BLOCK

    @property
    def runs_to_end(self) -> bool:
        """To stop it is to destroy work that was paid for."""
        return not self.request.resumable and self.funded and not self.is_replica

    def planned_length(self, gpus: int, settings: Settings) -> Millis:
        if self.request.planned is None or self.is_replica:
            return settings.replica_protection
        left = -(-self.request.planned.work // gpus) - self.ran_for
        return max(1, min(left, settings.max_block_runtime))

    def block_protection(self, gpus: int, settings: Settings, rules: ProtectionRules) -> Millis:
        """Its planned length is only a forecast, and a guessed one is not even its owner's."""
        declared = (
            0
            if self.request.planned and self.request.planned.guessed
            else self.planned_length(gpus, settings)
        )
        if self.request.resumable:
            return declared or max(1, rules.default(resumable=True))
        return max(declared, rules.default(resumable=False, time_limit=self.request.timeout))

    @property
    def protection(self) -> Millis:
        """How long its next run is protected: never beyond its timeout."""
        asked = self.request
        if not asked.funded:
            return 0
        return (
            asked.min_runtime if asked.timeout is None else self.within_timeout(asked.min_runtime)
        )

    def within_timeout(self, length: Millis) -> Millis:
        timeout = self.request.timeout
        return length if timeout is None else min(length, timeout - self.ran_for)
