"""The engine's state machine, on rows that real Slurm printed as one job went through its states.

Steps in small letters are recorded states, each read by one cycle. `+10` reads the last one again,
10 seconds later. Steps in capitals are the server's.
"""

import re
from dataclasses import replace

import pytest

from fairslice.engines.slurm.reconciler import SlurmReconciler
from fairslice.engines.slurm.settings import SlurmSettings
from fairslice.engines.slurm.submissions import Submissions
from fairslice.execution import run_states
from fairslice.execution.engine import ExpectedState
from fairslice.execution.events import RunEnded, RunStarted
from fairslice.execution.launch import Assignment
from fairslice.execution.outside import JobFound, JobGone, TrackedJob
from fairslice.model.jobs import Job, JobState
from fairslice.model.launch import Launch
from fairslice.model.requests import JobRequest
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause, Run
from fairslice.model.units import HOUR, SECOND
from tests.support.slurm_rows import FOLDER, RecordedSlurm

RUNS = "held START running"
# The recorded life, the steps, what the last cycle reports, and what it changes in Slurm.
TABLE = [
    ("succeeds", "held", "waits", ""),
    ("succeeds", "held +10", "", ""),
    ("succeeds", "held START +0", "", "release"),
    ("succeeds", "held START PREEMPT +0", "ended preempted, job waiting", ""),
    ("succeeds", RUNS, "started", ""),
    ("succeeds", f"{RUNS} +10", "", ""),
    ("succeeds", f"{RUNS} completed", "ended exited 0, job succeeded; gone", ""),
    ("succeeds", "held START completed", "started; ended exited 0, job succeeded; gone", ""),
    ("succeeds", "held +30 START completed", "started; ended exited 0, job succeeded; gone", ""),
    ("succeeds", f"{RUNS} RESTART completed", "ended exited 0, job succeeded; gone", ""),
    ("succeeds", f"{RUNS} RESTART PURGE completed", "ended exited 0, job succeeded; gone", ""),
    ("succeeds", f"{RUNS} PREEMPT completed", "ended exited 0, job succeeded; gone", ""),
    ("succeeds", "held running", "found running", ""),
    ("succeeds", "held completed", "found exited; gone", ""),
    ("fails", f"{RUNS} failed", "ended exited 3, job failed; gone", ""),
    ("times_out", f"{RUNS} timeout", "ended timed_out, job failed; gone", ""),
    ("exits_75", f"{RUNS} requeued", "ended exited 75, job waiting", "hold"),
    ("withdrawn", "held cancelled", "gone", ""),
    ("withdrawn", "held START cancelled", "ended cancelled, job cancelled; gone", ""),
    ("withdrawn", "held CANCEL +0", "", "cancel"),
    ("cancelled", f"{RUNS} completing", "", ""),
    ("cancelled", f"{RUNS} completing cancelled", "ended cancelled, job cancelled; gone", ""),
    ("cancelled", f"{RUNS} PREEMPT +0", "", "notify"),
    ("cancelled", f"{RUNS} PREEMPT +0 +1", "", "cancel"),
    ("cancelled", f"{RUNS} PREEMPT cancelled", "ended preempted, job preempted; gone", ""),
    ("requeued", f"{RUNS} PREEMPT +0", "", "signal URG"),
    ("requeued", f"{RUNS} PREEMPT +0 +4", "", "requeue; signal URG"),
    ("requeued", f"{RUNS} PREEMPT RESTART +4", "", "signal URG"),
    ("requeued", f"{RUNS} PREEMPT RESTART +60 +4", "", "requeue; signal URG"),
    ("requeued", f"{RUNS} PREEMPT +60", "", "signal URG"),
    ("requeued", f"{RUNS} PREEMPT completing", "", ""),
    ("requeued", f"{RUNS} PREEMPT requeued", "ended preempted, job waiting", "hold"),
    ("requeued", f"{RUNS} requeued", "ended preempted, job waiting", "hold"),
    ("requeued", f"{RUNS} requeued held_again", "waits", ""),
    ("requeued", f"{RUNS} requeued held_again START +5", "", "release"),
    ("requeuehold", f"{RUNS} requeued +60", "blocked: It is on hold", ""),
    ("holds", "held owners_hold", "blocked: It is on hold", ""),
    ("holds", "held owners_hold lifted", "waits", ""),
    ("holds", "held admins_hold", "blocked: It is on hold", ""),
    ("holds", "held START admins_hold", "ended turned_away, job waiting", ""),
    ("plain_on_lost_node", f"{RUNS} requeued", "", "cancel"),
    ("plain_on_lost_node", f"{RUNS} requeued cancelled", "ended node_failed, job failed; gone", ""),
    ("resumable_on_lost_node", f"{RUNS} requeued", "ended node_failed, job waiting", "hold"),
    ("overtaken", "held released", "", "hold"),
    ("overtaken", "held START +0 released +10", "", "hold"),
    ("overtaken", "held START +0 released +10 held_again", "ended turned_away, job waiting", ""),
    ("prolog_fails", "held START requeued +60", "blocked: Slurm has put it on hold", "explain"),
]
_EDITS = {
    "release": "^release ",
    "hold": "Priority=0 ReqNodeList=",
    "explain": 'Priority=0 .*"|^update JobId=\\S+ AdminComment=\\S+ Comment="',
    "notify": "^notify ",
    "requeue": "^requeue ",
}


class Story:
    """The engine's cycle, with the server's part played by the shared state machine."""

    def __init__(self, version, life, folder):
        self.slurm, self.folder = RecordedSlurm(version), folder
        self.states = self.slurm.recording[life]
        self.began = self.now = self.states["held"]["at"]
        self.job = self.run = None
        self.is_purged = False
        self.restart()

    def restart(self):
        runs = [self.assignment] if self.run else []
        expected = ExpectedState(runs, [TrackedJob.of(self.job)] if self.job else [], self.began)
        settings = SlurmSettings(partitions=("other",))
        submissions = Submissions(self.slurm, settings, self.folder, max_log_bytes=0)
        self.engine = SlurmReconciler(self.slurm, settings, submissions, expected)

    @property
    def assignment(self):
        return Assignment(self.job, self.run, Launch([], "/", "victor"), "vision")

    def start(self):
        job, parts = self.job, {"n5": Resources(2, 1000, 100)}
        job.state, job.run_count = JobState.RUNNING, job.run_count + 1
        terms = (2000, True, HOUR, job.request.grace, self.now)
        self.run = Run(job.id, job.run_count, job.owner, 1, "a100", parts, *terms)
        self.engine.runs.add(self.assignment)

    def preempt(self):
        run_states.give_notice(self.run, self.now, Cause.PREEMPTED, HOUR)
        self.engine.give_notice(self.run, self.now)

    def cancel(self):
        self.job.state = JobState.CANCELLED

    def purge(self):
        self.is_purged = True

    def take(self, step):
        """Return what the cycle reports and what it changes, in words."""
        if step.isupper():
            return getattr(self, step.lower())()
        if step.startswith("+"):
            self.now += int(step) * SECOND
        else:
            self.slurm.rows = self.states[step] | ({"squeue": []} if self.is_purged else {})
            self.now = max(self.now, self.states[step]["at"])
        if self.job:
            self.engine.outside.track([TrackedJob.of(self.job)])
        edits = self.engine.cycle(self.now, governs=True, may_govern=True)
        events, self.engine.events = self.engine.events, []
        return "; ".join(filter(None, map(self.apply, events))), "; ".join(words_for(edits))

    def apply(self, event):
        job, run = self.job, self.run
        match event:
            case JobFound(request=asked):
                assert (asked.owner, asked.account, asked.gpus) == ("victor", "vision", 2)
                request = JobRequest(1, asked.gpus, HOUR, asked.grace)
                request = replace(request, resumable=bool(asked.resumable))
                self.job = job or Job(1, asked.owner, self.now, request, origin=event.origin)
                self.engine.outside.track([TrackedJob.of(self.job)])
                if event.runs:
                    return f"found {end.cause if (end := event.runs[0].ending) else 'running'}"
                return (
                    f"blocked: {re.split('[.(]', event.obstacle)[0].strip()}"
                    if event.obstacle
                    else "waits"
                )
            case RunStarted():
                assert run_states.start(run, event.at, self.now)
                return "started"
            case RunEnded():
                assert run_states.end(run, event.ending, self.now)
                run_states.apply_to_job(job, run)
                self.engine.forget(run.key)
                self.run = None
                code = "" if run.exit_code is None else f" {run.exit_code}"
                return f"ended {run.cause}{code}, job {job.state}"
            case JobGone():
                return "gone"
        return ""


def words_for(edits):
    for word, pattern in _EDITS.items():
        if any(re.search(pattern, line) for line in edits.lines):
            yield word
    for flags in edits.signals:
        yield flags[1].replace("--signal=", "signal ") if flags else "cancel"


VERSIONS = sorted(path.stem for path in FOLDER.glob("*.json"))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("life", "steps", "reported", "changed"), TABLE)
def test_what_a_cycle_reports_and_changes(tmp_path, version, life, steps, reported, changed):
    story = Story(version, life, tmp_path)
    assert [story.take(step) for step in steps.split()][-1] == (reported, changed)


def test_rows_are_recorded_for_the_oldest_version():
    assert VERSIONS[0].startswith("22.05")
