"""Checks a soak, by what its jobs wrote. It imports nothing of fairslice.

    python benchmarks/soak/check.py FOLDER

Times are milliseconds on the wall clock. docs/contributors/soak.md gives the rules in words.
"""

import json
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

_UPTIME_STEP = 10
_RESTART_CHARGED = 120_000
_LATEST_REPORT = 60_000
_REPORT_STEP = 3.6
"""A usage report gives GPU-hours to six places."""
_SHOWN = 20
Json = dict[str, Any]


def millis(text: str | None) -> int | None:
    return None if text is None else round(datetime.fromisoformat(text).timestamp() * 1000)


@dataclass
class Process:
    """One journal. A line was written at its time here, or up to `Soak.blur` later."""

    task: str
    run: str
    rank: int
    members: int
    gpus: int
    promised: int
    node: str | None
    devices: list[str]
    first: int
    last: int
    notice: int | None
    exit_code: int | None

    @classmethod
    def parse(cls, journal: str, boot: int) -> "Process":
        lines = [line.split() for line in journal.splitlines()]
        times = [boot + round(float(line[0]) * 1000) for line in lines]
        task, job, run, rank, members, gpus, promised, node, devices = lines[0][2:]
        return cls(
            *(task, f"{job}-{run}", int(rank), int(members), int(gpus), millis(promised)),
            node=None if node == "-" else node,
            devices=[] if devices == "-" else devices.split(","),
            first=times[0],
            last=times[-1],
            notice=next(
                (t for t, line in zip(times, lines, strict=True) if "notice" in line), None
            ),
            exit_code=int(lines[-1][2]) if lines[-1][1] == "exit" else None,
        )


@dataclass
class Run:
    """The server's account of a run, beside the journals of its processes."""

    name: str
    start: int
    notice: int | None
    end: int | None
    protected_until: int | None
    protection: int
    nodes: dict[str, int]
    cause: str | None
    was_hit: bool
    """The soak killed one of its supervisors."""
    processes: list[Process] = field(default_factory=list)

    @property
    def gpus(self) -> int:
        return sum(self.nodes.values())

    @property
    def first(self) -> int:
        return min(each.first for each in self.processes)

    @property
    def last(self) -> int:
        return max(each.last for each in self.processes)

    @property
    def own_codes(self) -> list[int]:
        """Of the processes that came to the end of their work."""
        done = (each for each in self.processes if each.notice is None)
        return [each.exit_code for each in done if each.exit_code is not None]

    @property
    def succeeded(self) -> bool:
        return self.own_codes == [0] * len(self.nodes)

    @property
    def failed(self) -> bool:
        return self.was_hit or any(self.own_codes)


@dataclass
class Job:
    id: int
    task: str
    state: str
    ended: int | None
    grace: int
    submission: Json
    runs: list[Run]

    @property
    def asked(self) -> Json:
        return self.submission["options"]

    @property
    def protection(self) -> int:
        return 1000 * self.asked.get("min_runtime", self.asked.get("timeout"))

    @property
    def started_runs(self) -> list[Run]:
        return [run for run in self.runs if run.processes]

    def waits_at(self, at: int) -> bool:
        is_live = self.submission["sent"] <= at < (self.ended or at + 1)
        return is_live and not any(run.start <= at < (run.end or at + 1) for run in self.runs)


class Soak:
    def __init__(self, records: Json, journals: Iterable[str]) -> None:
        self.records, boot = records, records["boot_times"]
        self.blur = _UPTIME_STEP + 1 + boot[-1] - boot[0]
        self.rounding = records["rounding_ms"]
        self.processes = [Process.parse(each, boot[0]) for each in journals if each]
        submissions = {each["key"]: each for each in records["submissions"]}
        hit = {each["hit"] for each in records["faults"] if each["kind"] == "supervisor killed"}
        self.jobs = {
            job["id"]: Job(
                job["id"],
                f"{job['name']}.{job['array_index'] or 0}",
                job["state"],
                millis(job["ended"]),
                round(job["grace_seconds"] * 1000),
                submissions[job["name"]],
                [
                    Run(
                        name := f"{job['id']}-{run['number']}",
                        *(millis(run[at]) for at in ("start", "notice", "end", "protected_until")),
                        round((run["protection_seconds"] or 0) * 1000),
                        *(run["nodes"], run["cause"], name in hit),
                    )
                    for run in job["runs"]
                ],
            )
            for job in records["jobs"]
            if job["name"] in submissions
        }
        self.runs = {run.name: run for job in self.jobs.values() for run in job.runs}
        self.charges = [each for each in records["charges"] if each["job_id"] in self.jobs]
        for process in self.processes:
            if run := self.runs.get(process.run):
                run.processes.append(process)
                # A virtual node exists only as a name. Members are ranked in the order of those.
                process.node = process.node or sorted(run.nodes)[process.rank % len(run.nodes)]

    def ended_runs(self) -> Iterator[tuple[Job, Run]]:
        return ((job, run) for job in self.jobs.values() for run in job.runs if run.end is not None)

    def parents(self, job: Job, option: str) -> list[Job]:
        return [self.jobs[each] for each in job.asked.get(option, ()) if each in self.jobs]


def lost(soak: Soak) -> Iterator[str]:
    """Every accepted job has done its work, or has a reason that the soak itself gave it."""
    tasks = {job.task: job for job in soak.jobs.values()}
    for each in soak.records["submissions"]:
        if each["id"] is None and "after" not in each["options"]:
            yield f"Submission {each['key']} was refused: {each['refusal']}"
        for index in range(each["tasks"] if each["id"] else 0):
            job = tasks.get(f"{each['key']}.{index}")
            if job is None or job.id != each["id"] + index:
                yield f"Job {each['id'] + index} was accepted, and the server does not have it."
    for job in soak.jobs.values():
        if not _is_explained(soak, job):
            yield f"Job {job.id} is {job.state}, and nothing that it or the soak did explains that."
        if (answered := job.submission.get("cancel_answered")) and job.ended is not None:
            goes_on = job.state != "cancelled" and job.ended > answered + soak.rounding
            if goes_on or any(run.start > answered and run.notice is None for run in job.runs):
                yield f"Job {job.id} went on after its cancellation was answered."
        for parent in soak.parents(job, "after") + soak.parents(job, "after_any"):
            is_due = parent.state == "succeeded" or "after_any" in job.asked
            for run in job.started_runs:
                if not is_due or any(each.last > run.first for each in parent.started_runs):
                    yield f"Run {run.name} did not wait for job {parent.id}."


def _is_explained(soak: Soak, job: Job) -> bool:
    if job.state == "cancelled":
        lost_parent = any(each.state != "succeeded" for each in soak.parents(job, "after"))
        return "cancel_sent" in job.submission or lost_parent
    if job.ended is None or not job.runs:
        return False
    last = job.runs[-1]
    if job.state == "succeeded":
        return last.succeeded
    if job.state == "preempted":
        return last.notice is not None and not job.asked.get("resumable")
    if last.notice is not None and "timeout" in job.asked:
        held = sum((run.notice or run.end) - run.start for run in job.runs)
        if held >= 1000 * job.asked["timeout"]:
            return True
    return last.failed and sum(run.failed for run in job.runs) > job.asked.get("retries", 0)


def run_twice(soak: Soak) -> Iterator[str]:
    """A job starts again only if it is resumable and was stopped, or failed and has a retry."""
    for task, count in Counter(job.task for job in soak.jobs.values()).items():
        if count > 1:
            yield f"Submission {task} became {count} jobs."
    for job in soak.records["jobs"]:
        if job["id"] not in soak.jobs:
            yield f"The server has a job {job['id']}, {job['name']}, that nobody submitted."
    for (run, rank), count in Counter((p.run, p.rank) for p in soak.processes).items():
        if count > 1:
            yield f"Member {rank} of run {run} started {count} times."
        if run not in soak.runs:
            yield f"Run {run} took place, and the server has no record of it."
    for job in soak.jobs.values():
        retries = job.asked.get("retries", 0)
        for earlier, later in pairwise(job.started_runs):
            if earlier.last > later.first:
                yield f"Runs {earlier.name} and {later.name} ran at the same time."
            if not (job.asked.get("resumable") and earlier.notice is not None):
                retries -= 1
                if retries < 0 or not earlier.failed:
                    yield f"Job {job.id} ran again after run {earlier.name}, and had not asked to."


def booked_twice(soak: Soak) -> Iterator[str]:
    """No two processes had one GPU at once, and no node had more in use than it has."""
    users, written, booked = defaultdict(list), defaultdict(list), defaultdict(list)
    for process in soak.processes:
        written[process.node] += [(process.first, process.gpus), (process.last, -process.gpus)]
        for device in process.devices if soak.records["names_devices"] else ():
            users[process.node, device].append(process)
    for (node, device), processes in users.items():
        for one, other in pairwise(sorted(processes, key=lambda each: (each.first, each.last))):
            if one.last > other.first:
                yield f"Runs {one.run} and {other.run} both had GPU {device} of {node}."
    for _, run in soak.ended_runs():
        for node, gpus in run.nodes.items():
            booked[node] += [(run.start, gpus), (run.end, -gpus)]
    for source, by_node in (("the journals", written), ("the server's runs", booked)):
        for node, changes in by_node.items():
            held = 0
            for at, change in sorted(changes):
                if (held := held + change) > soak.records["gpus_per_node"]:
                    yield f"By {source}, {node} had {held} GPUs in use at {at}."


def protection_broken(soak: Soak) -> Iterator[str]:
    """No run is stopped before the time that it was promised, or killed within its grace."""
    for job, run in soak.ended_runs():
        if run.was_hit or not run.processes:
            continue
        notices = [each.notice + soak.blur for each in run.processes if each.notice is not None]
        is_killed = any(each.exit_code is None for each in run.processes)
        if run.notice is None:
            if notices or is_killed:
                yield f"Run {run.name} was stopped, and the server has no record of a notice."
            continue
        if is_killed and notices and run.end + soak.rounding < run.notice + job.grace:
            yield f"Run {run.name} was killed within its grace period."
        stopped = min([run.notice + soak.rounding * (run.notice == run.end), *notices])
        until = max(run.protected_until or 0, *(each.promised for each in run.processes))
        is_cancelled = job.submission.get("cancel_sent", stopped + 1) <= stopped
        may_shrink = "max_gpus" in job.asked and run.gpus > job.asked["gpus"]
        if stopped < until and not (is_cancelled or may_shrink):
            yield f"Run {run.name} was stopped {until - stopped} ms before its protection ended."


def usage_wrong(soak: Soak) -> Iterator[str]:
    """Each run is charged for its true size and time, and each budget for exactly its runs."""
    sums: Counter[tuple[str, bool]] = Counter()
    for job, run in soak.ended_runs():
        yield from (f"Run {run.name} {fault}." for fault in _misstated(soak, job, run))
        sums[job.submission["budget"], job.protection > 0] += run.gpus * (run.end - run.start)
    yield from _wrong_charges(soak)
    for charge in soak.charges:
        sums[soak.jobs[charge["job_id"]].submission["budget"], True] += charge["gpu_ms"]
    budgets = {each["path"]: each for each in soak.records["budgets"]}
    report = {each["budget"]: each for each in soak.records["usage"]}
    for path in sorted({*budgets, *report, *(path for path, _ in sums)}):
        for funded, seconds, hours in (
            (True, "used_gpu_seconds", "funded"),
            (False, "unfunded_gpu_seconds", "unfunded"),
        ):
            true = sums[path, funded]
            if (shown := round(budgets.get(path, {}).get(seconds, 0) * 1000)) != true:
                yield f"Budget {path} shows {shown} GPU-ms as {seconds}, and not {true}."
            if abs(report.get(path, {}).get(hours, 0) * 3_600_000 - true) > _REPORT_STEP / 2 + 1e-3:
                yield f"The usage report of {path} does not give {true} GPU-ms as {hours}."


def _misstated(soak: Soak, job: Job, run: Run) -> Iterator[str]:
    accounted, looks = soak.records["accounted"], soak.records["looks"]
    if accounted is not None:
        start, end = accounted.get(run.name, (run.start, run.start))
        if (start, end) != (run.start, run.end) and (start < end or run.start < run.end):
            yield f"is charged from {run.start} to {run.end}, and sacct has {start} to {end}"
    if not run.processes:
        if run.end > run.start and run.notice is None and not run.was_hit:
            yield "is charged, and neither ran nor was stopped"
        return
    for process in run.processes:
        size = {process.gpus, len(process.devices) or process.gpus, run.nodes.get(process.node)}
        if len(size) > 1 or process.members != len(run.nodes):
            yield f"had other GPUs on {process.node} than it is charged for"
        # A time limit is for all runs together, so a later run is protected for what is left.
        earlier = [each for each in job.runs if each.start < run.start and "timeout" in job.asked]
        spent = sum(each.end - each.start + soak.rounding for each in earlier)
        if not job.protection - spent <= run.protection <= job.protection:
            yield "has another protection than its job asked for"
        if accounted is None and process.promised - run.protection != run.start:
            yield "is not charged from the moment that its GPUs were assigned"
    if run.start > run.first + soak.blur:
        yield f"ran {run.start - run.first} ms before its charge begins"
    # Slurm's accounts end a job when it is cancelled, and not when its processes are gone.
    is_past_grace = run.notice is not None and run.end + soak.rounding >= run.notice + job.grace
    if run.end + soak.rounding + is_past_grace * soak.records["kill_wait_ms"] < run.last:
        yield f"ran {run.last - run.end} ms after its charge ends"
    later = (looks[n] for n in range(bisect_left(looks, [run.last + soak.blur]), len(looks)))
    gone = next((seen for _, seen, runs in later if run.name not in runs), None)
    if not run.was_hit and gone is not None and run.end > gone + soak.rounding:
        yield f"is charged for {run.end - gone} ms after it was seen to be gone"


def _wrong_charges(soak: Soak) -> Iterator[str]:
    """Beside runs, a job pays for those moved for it, and for a reservation that it cancels."""
    for charge in soak.charges:
        job, at = soak.jobs[charge["job_id"]], charge["at"]
        # A run that finished before the notice reached it has no notice in its record.
        moved = [
            run.gpus * (other.grace + _RESTART_CHARGED)
            for other, run in soak.ended_runs()
            if other.asked.get("resumable") and run.start <= at
            if run.notice == at or (run.notice in (None, run.end) and run.end > at - _LATEST_REPORT)
        ]
        sums = {0}
        for each in moved:
            sums |= {each + total for total in sums}
        is_for_moves = charge["gpu_ms"] in sums
        most = job.asked.get("max_gpus", job.asked["gpus"]) * (at - job.submission["sent"])
        if not (is_for_moves or (job.state == "cancelled" and charge["gpu_ms"] <= most)):
            yield f"Job {job.id} is charged {charge['gpu_ms']} GPU-ms for nothing that happened."


CHECKS = (lost, run_twice, booked_twice, protection_broken, usage_wrong)


def findings(soak: Soak) -> dict[str, list[str]]:
    return {check.__name__.replace("_", " "): list(check(soak)) for check in CHECKS}


def read(folder: Path) -> tuple[Json, list[str]]:
    journals = [file.read_text() for file in sorted((folder / "jobs" / "journal").iterdir())]
    return json.loads((folder / "records.json").read_text()), journals


def _counted(names: Iterable[str]) -> str:
    counts = Counter(names)
    return f"{counts.total():,} (" + ", ".join(f"{n:,} {k}" for k, n in counts.most_common()) + ")"


def summary(soak: Soak) -> Iterator[str]:
    records, runs = soak.records, [run for _, run in soak.ended_runs()]
    yield f"Faults in {records['seconds']:,} s: {_counted(f['kind'] for f in records['faults'])}"
    yield f"Jobs: {_counted(job.submission['kind'] for job in soak.jobs.values())}"
    waiting = [
        sum(job.waits_at(f["start"]) for job in soak.jobs.values()) for f in records["faults"]
    ]
    yield f"Jobs that waited when a fault came: {median(waiting or [0]):.0f} at the median"
    yield f"Ends of jobs: {_counted(job.state for job in soak.jobs.values())}"
    yield f"Runs: {_counted(run.cause for run in runs)}"
    charged = sum(run.gpus * (run.end - run.start) for run in runs) / 1000
    written = sum(each.gpus * (each.last - each.first) for each in soak.processes) / 1000
    yield f"GPU-seconds: {charged:,.0f} held by runs, {written:,.0f} of them within the journals"
    yield f"Tracebacks in the servers' logs: {records['tracebacks']}"


def main() -> None:
    soak = Soak(*read(Path(sys.argv[1])))
    print(*summary(soak), sep="\n")
    found = findings(soak)
    for name, each in found.items():
        print(f"{name.capitalize()}: {len(each)}", *each[:_SHOWN], sep="\n  ")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
