"""Taking each of the scheduler's runs through Slurm: its release, start, notice and end."""

import errno
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from fairslice.engines.slurm.borrowing import Borrowing
from fairslice.engines.slurm.cluster import SlurmSnapshot
from fairslice.engines.slurm.commands import SlurmError
from fairslice.engines.slurm.edits import Edits
from fairslice.engines.slurm.eligibility import Eligibility
from fairslice.engines.slurm.jobs import TOP_PRIORITY, SlurmJob
from fairslice.engines.slurm.outside_jobs import slurm_id_of
from fairslice.engines.slurm.placement import Placer
from fairslice.engines.slurm.run_history import RunHistory, SlurmRun
from fairslice.engines.slurm.submissions import PORT_SLOTS, Submissions
from fairslice.execution.changed_files import change_warnings
from fairslice.execution.events import EngineEvent, RunEnded, RunStarted
from fairslice.execution.launch import Assignment
from fairslice.execution.outside import TrackedJob
from fairslice.execution.run_states import STOPS_BY_POLICY, Ending
from fairslice.execution.unix_users import find_unix_user
from fairslice.model.errors import FairsliceError, abridge
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.runs import EXIT_RUN_AGAIN, Cause, Run, RunKey, RunState
from fairslice.model.units import NEVER, SECOND, Millis

log = logging.getLogger(__name__)

_REQUEUED_FOR = (*STOPS_BY_POLICY, Cause.NODE_FAILED)
_NOTICE_SIGNAL = "URG"
"""For notice.sh. Any other process ignores it."""
_REPEAT_AFTER = 2 * SECOND
_REFUSED_AFTER = 5 * SECOND
"""By default, Slurm tries a released job within four seconds."""
_LEAVE_EARLY_BY = 5 * SECOND
_MAX_SUBMISSIONS = 10
_MAY_STILL_START = re.compile(
    "None|Resources|Priority|Cleaning|Prolog|BeginTime|BurstBuffer|JobHeld|Nodes required"
    "|ReqNodeNotAvail(?!.*[Rr]eserv)"
)
_ABOUT_THE_NODES = re.compile("BadConstraints|ReqNodeNotAvail|Resources|Nodes required")
_CALLED_OFF = "It was called off before it started."
_OUT_OF_TIME = "It was stopped to run again, because its time in Slurm was running out."


@dataclass(slots=True)
class ManagedRun:
    key: RunKey
    job_id: str | None
    """Slurm's. A job from `fairslice submit` has none until sbatch has run."""
    parts: Mapping[str, Resources]
    resumable: bool
    grace: Millis
    assigned_at: Millis = 0
    submission: Assignment | None = None
    """Only for a job from `fairslice submit`, each of whose runs is a Slurm job."""
    is_wrapped: bool = False
    """notice.sh runs its program."""
    slurm_run: SlurmRun | None = None
    first_released_at: Millis | None = None
    released_at: Millis | None = None
    refusal: Ending | None = None
    """Set once it is given up before it has started."""
    was_refused: bool = False
    """Slurm would not start it, for a reason that other nodes would not cure."""
    notice_at: Millis | None = None
    cause: Cause = Cause.PREEMPTED
    explanation: str = ""
    """For its owner, until it has been delivered."""
    is_out_of_time: bool = False
    """The notice is the engine's own, to leave before a time limit that it set."""
    grace_from: Millis | None = None
    """When the notice could first be sent. An outage before that does not use up the grace."""
    signalled_at: Millis | None = None
    warnings: tuple[str, ...] = ()
    reported_start: bool = False
    ending: Ending | None = None

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.parts)

    @property
    def is_starting(self) -> bool:
        return not self.slurm_run and not self.ending

    def give_notice(self, cause: Cause, at: Millis, explanation: str = "") -> None:
        if self.notice_at is None:
            self.notice_at, self.cause, self.explanation = at, cause, explanation
        elif cause is Cause.CANCELLED:
            self.cause = cause

    def kill(self, now: Millis) -> None:
        self.give_notice(Cause.NODE_FAILED, now)
        self.grace = 0

    def claim(self, runs: list[SlurmRun]) -> None:
        """Slurm may have run the job elsewhere while fairslice was down. That is another run."""
        for run in runs if self.slurm_run is None else ():
            # A job that was released ahead of its turn can start, and end, before it is assigned.
            end = run.ending
            is_last = not end or (end.cause is Cause.EXITED and end.exit_code != EXIT_RUN_AGAIN)
            is_new = is_last or run.start >= self.assigned_at // SECOND * SECOND
            is_match = is_new and not run.is_claimed and set(run.nodes) == set(self.nodes)
            if self.submission or is_match:
                self.slurm_run, run.is_claimed = run, True
                return


def explain_notice(run: Run) -> str:
    if run.cause is Cause.CANCELLED:
        return "It was cancelled through fairslice."
    if run.cause is Cause.DRAINED:
        return "It was stopped because its node is being drained."
    whom = f"job {run.stopped_for}" if run.stopped_for else "planned work"
    return f"It was preempted, past its protected time, to make room for {whom} of fairslice."


class ManagedRuns:
    """Those that the scheduler has ordered, or has taken over from Slurm."""

    def __init__(
        self, history: RunHistory, submissions: Submissions, start_timeout: Millis
    ) -> None:
        self._history, self._submissions = history, submissions
        self._start_timeout = start_timeout
        self.by_key: dict[RunKey, ManagedRun] = {}

    def add(self, assignment: Assignment) -> None:
        job, run = assignment.job, assignment.run
        if run.key in self.by_key:
            return
        managed = ManagedRun(
            run.key, None, run.parts, job.request.resumable, run.grace, run.assigned_at
        )
        if job.origin:
            managed.job_id = slurm_id_of(job.origin)
        else:
            ids = (job_id for job_id, key in self._submissions.keys.items() if key == run.key)
            managed.job_id, managed.submission = next(ids, None), assignment
            managed.is_wrapped = not managed.job_id or self._submissions.is_wrapped(run.key)
        if managed.job_id and (start := run.started_at) is not None:
            whole = sum(run.parts.values(), NOTHING)
            managed.slurm_run = SlurmRun(start, managed.nodes, whole, start, is_claimed=True)
            managed.reported_start = True
            self._history.remember(managed.job_id, managed.slurm_run)
        if run.notice_at is not None:
            managed.give_notice(run.cause or Cause.PREEMPTED, run.notice_at, explain_notice(run))
        if run.state is RunState.LOST:
            managed.kill(run.assigned_at)
        self.by_key[run.key] = managed

    def take_over(self, key: RunKey, job_id: str, job: TrackedJob) -> ManagedRun | None:
        """Manage a run that Slurm began by itself. It may just have ended."""
        unclaimed = [run for run in self._history.of(job_id) if not run.is_claimed]
        if not unclaimed:
            return None
        run = unclaimed[-1]
        run.is_claimed = True
        self.by_key[key] = ManagedRun(
            key, job_id, run.parts, job.resumable, job.grace, slurm_run=run, reported_start=True
        )
        return self.by_key[key]

    @property
    def unanswered(self) -> list[ManagedRun]:
        """Those that have no job yet, though an sbatch may have got through."""
        runs = filter(None, map(self.by_key.get, self._submissions.unanswered.values()))
        return [run for run in runs if run.job_id is None and not run.ending]

    def recognize(self, jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
        """Give a run the first job that such an sbatch made. Return those that no run needs."""
        calls, surplus = self._submissions.unanswered, []
        found = [job for job in jobs if (job.name, job.request.user) in calls]
        for job in sorted(found, key=lambda job: job.order):
            key = self._submissions.keys[job.id] = calls[job.name, job.request.user]
            run = self.by_key.get(key)
            # Its owner could give the same name to a larger job.
            is_right = run and job.request.resources.gpus <= sum(p.gpus for p in run.parts.values())
            if run and is_right and run.job_id is None and not run.ending:
                run.job_id = job.id
                self._submissions.store_id(key, job.id)
            elif job.phase != "over" and not (run and run.job_id == job.id):
                surplus.append(job)
        return surplus

    @property
    def is_busy(self) -> bool:
        """Something is due at a time, and not only when Slurm changes."""
        return any(
            not each.ending and (each.notice_at is not None or not each.slurm_run)
            for each in self.by_key.values()
        )

    def not_yet_counted(
        self, snapshot: SlurmSnapshot
    ) -> Iterator[tuple[Assignment | None, Mapping[str, Resources]]]:
        """The runs that are about to start, and of whose nodes the queue says nothing."""
        for run in self.by_key.values():
            if run.is_starting and not (run.submission and run.job_id in snapshot.queue):
                yield run.submission, run.parts

    def advance(
        self,
        snapshot: SlurmSnapshot,
        placer: Placer,
        borrowing: Borrowing,
        eligibility: Mapping[str, Eligibility],
        to_cancel: Collection[str],
        edits: Edits,
    ) -> list[EngineEvent]:
        """Nothing is said of the jobs in `to_cancel` until Slurm has cancelled them."""
        events: list[EngineEvent] = []
        submissions = _MAX_SUBMISSIONS
        for run in self.by_key.values():
            if run.ending or run.job_id in to_cancel:
                continue
            job = snapshot.queue.get(run.job_id or "")
            if run.job_id is None:
                if run.notice_at is not None or not snapshot.may_govern:
                    run.ending = _turned_away(_CALLED_OFF)
                elif submissions and snapshot.governs:
                    submissions -= 1
                    run.ending = self._submit(run, snapshot, placer, borrowing)
            elif run.slurm_run:
                if not run.reported_start:
                    run.reported_start = True
                    start = run.slurm_run.start
                    events.append(RunStarted(run.key, start, run.warnings, from_accounting=True))
                if run.slurm_run.ending:
                    run.ending = self._ending_of(run, run.slurm_run.ending)
                elif job and job.phase == "running" and job.start == run.slurm_run.start:
                    self._stop_if_due(run, job, snapshot, edits)
            elif self._history.is_complete(run.job_id):
                found = eligibility.get(run.job_id)
                run.ending = self._start(run, job, found, snapshot, placer, edits)
            if run.ending:
                events.append(RunEnded(run.key, run.ending))
        return events

    def _submit(
        self,
        run: ManagedRun,
        snapshot: SlurmSnapshot,
        placer: Placer,
        borrowing: Borrowing,
    ) -> Ending | None:
        assert run.submission
        if not snapshot.cluster.nodes.keys() >= set(run.nodes):
            return _turned_away("Its node has left Slurm.")
        if run.key in borrowing.crowded_out:
            return _turned_away("Another job took its CPUs or memory first.")
        try:
            owner = find_unix_user(run.submission.launch.unix_user)
            run.warnings = tuple(change_warnings(run.submission, owner))
            each, slot = borrowing.ask_for(run.submission), self._free_slot(run, snapshot)
            run.job_id = self._submissions.submit(run.submission, each, slot, snapshot, placer)
        except (FairsliceError, OSError) as error:
            if isinstance(error, SlurmError) and error.is_transient:
                raise
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                return _turned_away(f"Its files could not be written: {error.strerror}.")
            # Other nodes may take it, unlike a wrong account.
            if "node configuration" in str(error).lower():
                return _turned_away(str(error), node_at_fault=True)
            return Ending(0, cause=Cause.NEVER_STARTED, detail=str(error))
        return None

    def _free_slot(self, run: ManagedRun, snapshot: SlurmSnapshot) -> int:
        """Of ports. Several of Slurm's nodes can be one host."""
        nodes = snapshot.cluster.nodes
        hosts = {nodes[name].address for name in run.nodes}
        taken = {
            self._submissions.slots.get(key)
            for key, other in self.by_key.items()
            if not other.ending
            and any(name in nodes and nodes[name].address in hosts for name in other.nodes)
        }
        slots = ((run.key.job_id + step) % PORT_SLOTS for step in range(PORT_SLOTS))
        return next((slot for slot in slots if slot not in taken), run.key.job_id % PORT_SLOTS)

    def _start(
        self,
        run: ManagedRun,
        job: SlurmJob | None,
        eligibility: Eligibility | None,
        snapshot: SlurmSnapshot,
        placer: Placer,
        edits: Edits,
    ) -> Ending | None:
        """Return how it ended, if it has done so without starting."""
        if run.notice_at is not None:
            run.refusal = run.refusal or _turned_away(_CALLED_OFF)
        if job is None or job.phase == "over":
            gone = "It has left Slurm's queue."
            cancelled = Ending(0, cause=Cause.CANCELLED, detail=gone)
            return run.refusal or (cancelled if job else _turned_away(gone))
        if job.phase == "running" or not snapshot.may_govern:
            return _turned_away("Slurm has taken it over.")
        if job.phase != "pending" or not snapshot.governs:
            return None
        run.refusal = run.refusal or self._refusal(run, job, eligibility, snapshot, placer)
        if not run.refusal:
            _release(run, job, snapshot.now, placer, edits)
        elif run.submission:
            edits.cancel(job)
        elif job.priority or job.reason == "BadConstraints":
            edits.hold(job)
        else:
            return run.refusal
        return None

    def _refusal(
        self,
        run: ManagedRun,
        job: SlurmJob,
        eligibility: Eligibility | None,
        snapshot: SlurmSnapshot,
        placer: Placer,
    ) -> Ending | None:
        request, gpus = job.request, sum(part.gpus for part in run.parts.values())
        if eligibility and eligibility.obstacle:
            return _turned_away(eligibility.obstacle)
        is_same_size = request.exclusive or run.submission or request.resources.gpus == gpus
        if not (eligibility and is_same_size and placer.options(request).nodes >= set(run.nodes)):
            return _turned_away("It was changed in Slurm before it started.")
        if run.first_released_at is None:
            return None
        waited, reason = snapshot.now - run.first_released_at, job.reason
        if reason == "Resources" and waited > _REFUSED_AFTER and _was_overtaken(run, snapshot):
            return _turned_away("A job that fairslice does not govern took its CPUs or memory.")
        # Slurm gives the reason of one partition, and may yet try the others.
        is_final = not _MAY_STILL_START.match(reason) and len(request.partitions) == 1
        # A node takes no new job while an old one is leaving it.
        timeout = self._start_timeout + snapshot.cluster.site.kill_wait
        if reason != "BadConstraints" and waited <= (_REFUSED_AFTER if is_final else timeout):
            return None
        text = f"Slurm did not start it on {abridge(run.nodes)} ({reason})."
        log.warning("Job %s: %s", run.key.job_id, text)
        run.was_refused = not _ABOUT_THE_NODES.match(reason)
        return _turned_away(text, node_at_fault=not run.was_refused)

    def _stop_if_due(
        self, run: ManagedRun, job: SlurmJob, snapshot: SlurmSnapshot, edits: Edits
    ) -> None:
        now = snapshot.now
        has_our_limit = run.resumable and (run.submission or "time" in job.stamp)
        if has_our_limit and run.notice_at is None and job.time_limit:
            lead_time = min(run.grace + _LEAVE_EARLY_BY, job.time_limit // 2)
            if now >= (job.end or NEVER) - lead_time:
                run.give_notice(Cause.DRAINED, now)
                run.is_out_of_time = True
        if run.notice_at is None or not snapshot.governs:
            return
        requeues = run.resumable and job.can_requeue and run.cause in _REQUEUED_FOR
        if run.explanation and not requeues and not run.submission:
            # The message needs a moment to reach a job that still runs.
            edits.record(job, run.explanation)
            edits.notify(job, run.explanation)
            run.explanation = ""
        elif not _is_left_to_save(run, job, now, edits):
            (edits.requeue if requeues else edits.cancel)(job)

    def _ending_of(self, run: ManagedRun, ending: Ending) -> Ending:
        if run.submission:
            ending = self._submissions.with_mark(run.key, ending)
        # An sbatch script that exits by itself is over for Slurm, even if it had been warned.
        was_stopped = ending.cause in (Cause.PREEMPTED, Cause.CANCELLED)
        reached_it = bool(run.submission) or was_stopped or ending.exit_code == EXIT_RUN_AGAIN
        ending = replace(ending, had_notice=run.notice_at is not None and reached_it)
        hit_our_limit = run.submission and run.resumable and ending.cause is Cause.TIMED_OUT
        if hit_our_limit or (run.is_out_of_time and reached_it):
            return replace(ending, cause=Cause.DRAINED, detail=_OUT_OF_TIME)
        return ending


def _turned_away(detail: str, node_at_fault: bool = False) -> Ending:
    """It never started, so it ends where it began and costs nothing."""
    return Ending(0, cause=Cause.REFUSED, detail=detail, node_at_fault=node_at_fault)


def _was_overtaken(run: ManagedRun, snapshot: SlurmSnapshot) -> bool:
    nodes = [snapshot.cluster.nodes.get(name) for name in run.nodes]
    return any(
        node and "completing" not in node.states and not node.free.covers(run.parts[node.name])
        for node in nodes
    )


def _release(run: ManagedRun, job: SlurmJob, now: Millis, placer: Placer, edits: Edits) -> None:
    if job.is_just_requeued(now) or edits.is_full:
        return
    is_placed = job.priority == TOP_PRIORITY and set(job.required_nodes) == set(run.nodes)
    is_waiting_in_slurm = is_placed and job.reason != "BeginTime"
    if run.released_at and (is_waiting_in_slurm or now < run.released_at + _REPEAT_AFTER):
        return
    limit = placer.shortened_limit(job.request, run.nodes)
    edits.release(job, run.nodes, TOP_PRIORITY, limit, run.resumable)
    run.released_at, run.first_released_at = now, run.first_released_at or now


def _is_left_to_save(run: ManagedRun, job: SlurmJob, now: Millis, edits: Edits) -> bool:
    """Send the signals that are due before Slurm is told to end it."""
    run.grace_from = run.grace_from or now
    waited, last = now - run.grace_from, run.signalled_at
    if not run.submission and run.cause not in _REQUEUED_FOR:
        return False
    if run.is_wrapped or "wrapped" in job.stamp:
        # The first may come before the wrapper has started.
        is_due = last is None or now >= last + _REPEAT_AFTER
        if is_due and edits.signal(job, _NOTICE_SIGNAL, to_shell=not run.submission):
            run.signalled_at = now
        return waited < run.grace
    if run.submission:
        is_due = last is None and waited >= run.submission.notice.sigterm_after
        if is_due and edits.signal(job, "TERM"):
            run.signalled_at = now
        return waited < run.grace
    # With no wrapper, a script that exited on a warning would count as completed.
    return False
