"""One cycle over Slurm: read it, report what has changed, and gather the edits that are due."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fairslice.engines.slurm.borrowing import Borrowing
from fairslice.engines.slurm.cluster import SiteConfig, SlurmCluster, SlurmSnapshot, read_nodes
from fairslice.engines.slurm.commands import Slurm, SlurmError
from fairslice.engines.slurm.edits import Edits
from fairslice.engines.slurm.eligibility import (
    NEWLY_FAILED,
    Eligibility,
    PendingJob,
    Refusals,
    judge,
)
from fairslice.engines.slurm.jobs import (
    ADMIN_HOLD,
    TOP_PRIORITY,
    QueueReader,
    SlurmJob,
    SlurmRequest,
    ended_runs,
)
from fairslice.engines.slurm.limits import SlurmAccounting
from fairslice.engines.slurm.nodes import Drains, NodeReporter
from fairslice.engines.slurm.outside_jobs import OutsideJobTracker, TimeLimits
from fairslice.engines.slurm.placement import Placer
from fairslice.engines.slurm.run_history import RunHistory, parts_in_one_pool
from fairslice.engines.slurm.runs import ManagedRun, ManagedRuns, explain_notice
from fairslice.engines.slurm.settings import SlurmSettings
from fairslice.engines.slurm.submissions import Submissions
from fairslice.execution.engine import ExpectedState
from fairslice.execution.events import EngineEvent, JobConstrained, RunEnded
from fairslice.model.jobs import Job, JobState
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause, Run, RunKey
from fairslice.model.units import SECOND, Millis

log = logging.getLogger(__name__)

_REREAD_SITE_AFTER = 30 * SECOND
_ADMIN_CALLS = ("ACCOUNTING_UPDATE", "RECONFIGURE", "_PARTITION", "_RESERVATION")


class Watched(NamedTuple):
    """A job from `fairslice submit` that waits, or has waited."""

    job: Job
    """The scheduler's own record, which shows when its dependencies are met."""
    request: SlurmRequest
    answer: JobConstrained
    """The last that the scheduler was given."""


class SlurmReconciler:
    """It keeps nothing that the database and Slurm could not tell a new one."""

    def __init__(
        self,
        slurm: Slurm,
        settings: SlurmSettings,
        submissions: Submissions,
        expected: ExpectedState,
    ) -> None:
        self._slurm, self._settings, self._submissions = slurm, settings, submissions
        self._queue = QueueReader(slurm)
        self._history = RunHistory(slurm, expected.known_until)
        self._refusals = Refusals()
        self._to_kill: set[RunKey] = set()
        self._surplus: list[SlurmJob] = []
        self._site: SiteConfig | None = None
        self._accounting = SlurmAccounting()
        self._site_read_at, self._admin_calls = 0, -1
        self.watched: dict[int, Watched] = {}
        self.snapshot: SlurmSnapshot | None = None
        self.nodes, self.drains, self.time_limits = NodeReporter(), Drains(), TimeLimits()
        self.outside = OutsideJobTracker(self._history)
        self.runs = ManagedRuns(self._history, submissions, settings.start_patience)
        self.submitted: Mapping[str, RunKey] = {}
        """By Slurm's id, the runs from `fairslice submit` that are not over, known or not."""
        self.busy_partitions: set[str] = set()
        """Those in which a job waits for its turn."""
        self.has_runs_without_gpus = False
        self.events: list[EngineEvent] = []
        """Not yet passed on. A cycle that fails halfway loses none."""
        submissions.load({each.run.key for each in expected.runs}, expected.known_until)
        self.outside.track(expected.outside_jobs)
        for assignment in expected.runs:
            self.runs.add(assignment)

    @property
    def is_busy(self) -> bool:
        return self.runs.is_busy or self._history.has_gaps

    def give_notice(self, run: Run, now: Millis) -> None:
        if managed := self._managed(run.key):
            managed.give_notice(run.cause or Cause.PREEMPTED, now, explain_notice(run))
            if managed.submission:
                self._submissions.give_notice(run.key)

    def kill(self, key: RunKey, now: Millis) -> None:
        if managed := self._managed(key):
            managed.kill(now)
        else:
            self._to_kill.add(key)

    def forget(self, key: RunKey) -> None:
        if (managed := self.runs.by_key.pop(key, None)) and managed.submission:
            self._submissions.forget(key)

    def watch_job(self, watched: Watched) -> None:
        self.watched[watched.job.id] = watched

    def forget_job(self, job_id: int) -> None:
        self.watched.pop(job_id, None)

    def _managed(self, key: RunKey) -> ManagedRun | None:
        if managed := self.runs.by_key.get(key):
            return managed
        for job_id, job in self.outside.tracked.items():
            if (job.job_id, job.run_count) == key:
                return self.runs.take_over(key, job_id, job)
        return None

    def cycle(
        self, now: Millis, governs: bool, may_govern: bool, blocks_all: bool = False
    ) -> Edits:
        """With `blocks_all`, the scheduler is to start nothing."""
        self.snapshot = snapshot = self._read(now, governs, may_govern)
        placer, edits = Placer(snapshot), Edits(now)
        for run in self.runs.by_key.values():
            if run.job_id and not run.ending:
                run.claim(self._history.of(run.job_id))
        borrowing = Borrowing(snapshot, placer, self.submitted, self.runs.not_yet_counted(snapshot))
        eligibility = self._judge(snapshot, placer, borrowing)
        self.has_runs_without_gpus = borrowing.is_in_use
        if blocks_all:
            text = "The jobs have been handed back to Slurm."
            eligibility = {key: replace(each, obstacle=text) for key, each in eligibility.items()}
        to_cancel = self._requeued_unasked(snapshot)
        for event in self.runs.advance(snapshot, placer, borrowing, eligibility, to_cancel, edits):
            self.events.append(event)
            if isinstance(event, RunEnded):
                self._after_end(self.runs.by_key[event.key], snapshot)
        self.events += self.nodes.update(
            snapshot, self._allocated(snapshot), self._foreign(snapshot)
        )
        managed = {run.job_id for run in self.runs.by_key.values() if run.job_id}
        self.events += self.outside.events(snapshot, eligibility, managed, to_cancel)
        self.events += self._changed_constraints(snapshot, eligibility)
        self.events += self.time_limits.update(self._known_jobs(snapshot))
        self._history.forget_purged(snapshot.queue)
        offered = (job for job in snapshot.outside if _is_offered(job, eligibility, self.outside))
        self.busy_partitions = {name for job in offered for name in job.request.partitions}
        if any(
            not each.answer.blocked and each.request.resources.gpus
            for each in self._waiting_submissions().values()
        ):
            self.busy_partitions.update(self._settings.partitions)
        if governs:
            self._cancel(snapshot, to_cancel, edits)
            self.drains.mirror(snapshot.cluster.nodes, edits)
            eligibility = {key: each for key, each in eligibility.items() if key not in to_cancel}
            released = self._keep_held(snapshot, placer, eligibility, edits)
            self._release_ungoverned(snapshot, edits)
            self.outside.explain(snapshot, eligibility, managed | released, edits)
        return edits

    def _read(self, now: Millis, governs: bool, may_govern: bool) -> SlurmSnapshot:
        settings, own = self._settings, self._submissions.keys
        nodes, queue = read_nodes(self._slurm), self._queue.read()
        self._recognize_own(queue)
        # After the jobs, so that each is judged by rules that are at least as new as it is.
        cluster = SlurmCluster.of(settings, self._read_site(now), nodes)
        ours = [
            job for job in queue.values() if job.id in own or cluster.site.governs(job, settings)
        ]
        self._history.update(cluster, queue, ours, own, now)
        for job_id in own.keys() & self._history.purged.keys():
            del self._history.purged[job_id]
        self.submitted = {
            job.id: own[job.id] for job in ours if job.id in own and job.phase != "over"
        }
        outside = [job for job in ours if job.id not in own]
        return SlurmSnapshot(now, cluster, self._accounting, queue, outside, governs, may_govern)

    def _recognize_own(self, queue: Mapping[str, SlurmJob]) -> None:
        """Before anything takes them for somebody's own sbatch jobs."""
        self._surplus = self.runs.recognize(queue.values())
        if self.snapshot is None and (runs := self.runs.unanswered):
            # While no server ran, its job may have run and left the queue.
            with suppress(SlurmError):
                self.runs.recognize(ended_runs(self._slurm, min(run.assigned_at for run in runs)))

    def _read_site(self, now: Millis) -> SiteConfig:
        counts = self._slurm.rpc_counts().items()
        calls = sum(
            count
            for name, count in counts
            if "_INFO" not in name and any(map(name.__contains__, _ADMIN_CALLS))
        )
        if (
            self._site
            and calls == self._admin_calls
            and now < self._site_read_at + _REREAD_SITE_AFTER
        ):
            return self._site
        site = SiteConfig.read(self._slurm)
        try:
            self._accounting = SlurmAccounting.read(self._slurm, site.conf)
        except SlurmError as error:
            log.warning("Slurm's accounts and limits cannot be read: %s", error)
        if calls != self._admin_calls:
            self._refusals.clear()
        self._site, self._site_read_at, self._admin_calls = site, now, calls
        return site

    def _waiting_submissions(self) -> dict[int, Watched]:
        running = {key.job_id for key, run in self.runs.by_key.items() if not run.ending}
        return {key: each for key, each in self.watched.items() if key not in running}

    def _judge(
        self, snapshot: SlurmSnapshot, placer: Placer, borrowing: Borrowing
    ) -> dict[str, Eligibility]:
        candidates = list(self._candidates(snapshot))
        found = judge(snapshot, placer, candidates, self._refusals)
        found = {each.id: borrowing.keep_off(each, found[each.id]) for each in candidates}
        without_gpus = [
            (each.job, found[f"fairslice-{job_id}"])
            for job_id, each in self._waiting_submissions().items()
            if not each.request.resources.gpus
        ]
        reserved = {name for each in self.outside.reasons.values() for name in each.reserved_nodes}
        offers = borrowing.offer(without_gpus, reserved)
        return found | {f"fairslice-{job_id}": each for job_id, each in offers.items()}

    def _candidates(self, snapshot: SlurmSnapshot) -> Iterator[PendingJob]:
        starting = {run.job_id: run.nodes for run in self.runs.by_key.values() if run.is_starting}
        own = (snapshot.queue[job_id] for job_id in self.submitted)
        for job in (*snapshot.outside, *own):
            if job.phase == "pending":
                reason = self.outside.reasons.get(job.id)
                reserved = reason.reserved_nodes if reason else ()
                granted = starting.get(job.id) or (reserved if reason and reason.nominated else ())
                yield PendingJob(job.id, job.request, job, granted, bool(reserved))
        for job_id, each in self._waiting_submissions().items():
            yield PendingJob(f"fairslice-{job_id}", each.request)

    def _after_end(self, run: ManagedRun, snapshot: SlurmSnapshot) -> None:
        job = snapshot.queue.get(run.job_id or "")
        if job and not run.submission and job.phase == "pending":
            self.events.append(self.outside.block(job.id))
        if run.was_refused and run.ending:
            if job:
                self._refusals.add(job.request, run.ending.detail, snapshot.now)
            if waiting := self.watched.get(run.key.job_id):
                self._refusals.add(waiting.request, run.ending.detail, snapshot.now)

    def _changed_constraints(
        self, snapshot: SlurmSnapshot, eligibility: Mapping[str, Eligibility]
    ) -> Iterator[EngineEvent]:
        for job_id, watched in self.watched.items():
            if found := eligibility.get(f"fairslice-{job_id}"):
                answer = JobConstrained(
                    job_id, snapshot.cluster.restriction(found.nodes), found.obstacle
                )
                if answer != watched.answer:
                    self.watched[job_id] = watched._replace(answer=answer)
                    yield answer

    def _requeued_unasked(self, snapshot: SlurmSnapshot) -> set[str]:
        """Jobs that cannot resume, and that Slurm has requeued by itself.

        They keep Requeue=1, because scripts count on `scontrol requeue`. Their end is reported only
        after they are cancelled, so that a crash in between cannot let one start again.
        """
        open_runs = {
            job_id: [run for run in self._history.of(job_id) if not run.is_claimed][-1:]
            for job_id, job in self.outside.tracked.items()
            if not job.resumable and job.state is not JobState.WAITING
        }
        for run in self.runs.by_key.values():
            if run.job_id and not (run.resumable or run.ending):
                open_runs[run.job_id] = [run.slurm_run] if run.slurm_run else []
        nodes = snapshot.cluster.nodes
        return {
            job.id
            for job in snapshot.outside
            if snapshot.may_govern and job.phase == "pending"
            for run in open_runs.get(job.id, ())
            if run.was_interrupted or any(n not in nodes or nodes[n].is_silent for n in run.nodes)
        }

    def _known_jobs(self, snapshot: SlurmSnapshot) -> dict[int, SlurmJob]:
        """By fairslice's id."""
        ids = {job.job_id: job_id for job_id, job in self.outside.tracked.items()}
        for key, run in self.runs.by_key.items():
            if run.job_id and run.submission and not run.ending:
                ids[key.job_id] = run.job_id
        return {ours: job for ours, job_id in ids.items() if (job := snapshot.queue.get(job_id))}

    def _allocated(self, snapshot: SlurmSnapshot) -> Iterator[Mapping[str, Resources]]:
        """The parts of each run that the scheduler knows to be running."""
        for managed in self.runs.by_key.values():
            if managed.slurm_run and not managed.ending:
                job = snapshot.queue.get(managed.job_id or "")
                if job and managed.submission and not managed.submission.run.gpus:
                    # Slurm rounds up to whole cores, and the difference would keep a GPU from use.
                    yield {managed.nodes[0]: job.request.resources}
                else:
                    yield managed.parts
        for job in snapshot.outside:
            for run in self._history.of(job.id) if job.phase != "pending" else ():
                if not run.is_claimed and not run.ending:
                    yield parts_in_one_pool(run, snapshot.cluster)

    def _foreign(self, snapshot: SlurmSnapshot) -> list[SlurmJob]:
        """The jobs that Slurm schedules by itself."""
        governed = {job.id for job in snapshot.outside} | self.submitted.keys()
        return [
            job for job in snapshot.queue.values() if job.phase != "over" and job.id not in governed
        ]

    def _cancel(self, snapshot: SlurmSnapshot, to_cancel: set[str], edits: Edits) -> None:
        self.outside.cancel(snapshot, edits)
        self._to_kill.intersection_update(self.submitted.values())
        for job_id in to_cancel:
            edits.record(
                snapshot.queue[job_id], "Its node failed, and it did not ask for --requeue."
            )
        for job_id in to_cancel | {k for k, key in self.submitted.items() if key in self._to_kill}:
            edits.cancel(snapshot.queue[job_id])
        for job in self._surplus:
            edits.cancel(job)

    def _keep_held(
        self,
        snapshot: SlurmSnapshot,
        placer: Placer,
        eligibility: Mapping[str, Eligibility],
        edits: Edits,
    ) -> set[str]:
        """Hold each pending job whose turn has not come. Return those that are released anyway."""
        starting = {run.job_id for run in self.runs.by_key.values() if run.is_starting}
        early = self._to_release_early(snapshot, eligibility)
        for job in snapshot.outside:
            found = eligibility.get(job.id)
            if job.phase in ("over", "completing") or job.id in starting or "cron" in job.stamp:
                continue
            if job.has_changes or not (job.is_stamped or job.is_held_by_a_person):
                edits.restamp(job)
            if not found:
                continue
            if job.hold == ADMIN_HOLD and job.reason == "JobHeldUser":
                edits.let_owner_release(job)  # That was `scontrol uhold`.
            elif found.obstacle == NEWLY_FAILED:
                # Slurm must see that before it forgets the other job.
                if not job.priority:
                    edits.show_failed_dependency(job)
            elif job.id in early:
                nodes, priority = early[job.id]
                if (
                    not job.priority
                    or set(job.required_nodes) != set(nodes)
                    or job.reason == "BeginTime"
                ):
                    tracked = self.outside.tracked.get(job.id)
                    limit = placer.shortened_limit(job.request, nodes)
                    edits.release(job, nodes, priority, limit, bool(tracked and tracked.resumable))
            elif job.priority:
                edits.hold(job)
            elif job.is_stamped and (
                set(job.required_nodes) != set(job.request.named_nodes) or "time" in job.stamp
            ):
                edits.undo_release(job)
        return set(early)

    def _to_release_early(
        self, snapshot: SlurmSnapshot, eligibility: Mapping[str, Eligibility]
    ) -> dict[str, tuple[tuple[str, ...], int | None]]:
        """The nodes and the priority of each job that Slurm is to start as soon as it can.

        A held job reserves nothing in Slurm. So where jobs that are not governed compete for CPUs
        and memory, the job that has the scheduler's reservation waits in Slurm's own queue.
        """
        early: dict[str, tuple[tuple[str, ...], int | None]] = {
            job_id: (found.other_nodes, None)
            for job_id, found in eligibility.items()
            if found.other_nodes and job_id in snapshot.queue and job_id not in self.submitted
        }
        reserved = {
            job_id: reason
            for job_id, reason in self.outside.reasons.items()
            if reason.reserved_nodes and (found := eligibility.get(job_id)) and not found.obstacle
        }
        contested = _contested_nodes(snapshot, self._foreign(snapshot)) if reserved else set()
        being_cleared = {
            n for each in reserved.values() if each.nominated for n in each.reserved_nodes
        }
        for job_id, reason in reserved.items():
            nodes = reason.reserved_nodes
            is_next = reason.nominated or being_cleared.isdisjoint(nodes)
            if (
                is_next
                and not contested.isdisjoint(nodes)
                and eligibility[job_id].nodes >= set(nodes)
            ):
                early.setdefault(job_id, (nodes, TOP_PRIORITY - 1))
        return {
            key: each
            for key, each in early.items()
            if not snapshot.queue[key].is_just_requeued(snapshot.now)
        }

    def _release_ungoverned(self, snapshot: SlurmSnapshot, edits: Edits) -> None:
        """The script held these, but they have no GPUs after all, or have been moved."""
        for job in self._foreign(snapshot):
            if job.phase != "pending" or not (job.is_stamped or job.has_changes):
                continue
            partitions = job.request.partitions
            if (
                "moved" in job.stamp
                and job.request.exclusive
                and not snapshot.cluster.gpu_only_partitions.isdisjoint(partitions)
            ):
                edits.restamp(job, whole=1)
            elif job.needs_handing_back:
                edits.leave_to_slurm(job)
            elif job.has_changes:
                edits.restamp(job)


def _is_offered(
    job: SlurmJob, eligibility: Mapping[str, Eligibility], tracker: OutsideJobTracker
) -> bool:
    found = eligibility.get(job.id)
    return found is not None and not found.obstacle and job.id in tracker.tracked


def _contested_nodes(snapshot: SlurmSnapshot, foreign: list[SlurmJob]) -> set[str]:
    """The governed nodes on which such jobs run, or which one waits for."""
    waiting = (job for job in foreign if job.phase == "pending" and job.priority)
    partitions = {name for job in waiting for name in job.request.partitions}
    wanted = (
        name for name, node in snapshot.cluster.nodes.items() if partitions & set(node.partitions)
    )
    return {name for job in foreign for name in job.nodes}.union(wanted)
