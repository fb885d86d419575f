"""Jobs in words and tables: their state, who pays, their protection and their expected start."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence

from fairslice.model.errors import abridge
from fairslice.model.job_views import EstimateView, JobView, PreviewView, RunView, StandingView
from fairslice.model.launch import MAX_TIME_DETACHED
from fairslice.model.text import printable
from fairslice.model.units import SECOND, counted, format_duration, format_gpu_time, format_memory
from fairslice.reports.terminal import (
    duration,
    labelled_lines,
    local_time,
    seconds_until,
    shortened,
    table,
)

_SHELL_WARNING_SECONDS = 120
_UPDATABLE = ("With --timeout", "With --resumable", "With --min-runtime")
_HIDDEN = "Only its owner, its budget's managers and admins can see it."


def acceptance(job: JobView, tasks: int = 1) -> str:
    """Who pays, how long the job is protected, and that it runs or why it waits."""
    gpus = gpus_of(job)
    lines = [f"Job {job.id} ({job.name}), {gpus}.", payer(job), protection_rules(job), status(job)]
    if job.array_id is not None:
        pace = f", {job.array_limit} at a time" if job.array_limit else ""
        lines[0] = (
            f"Array {job.id} ({job.name}): jobs {job.id} to {job.id + tasks - 1}, with {gpus} "
            f"each{pace}. Job {job.id}:"
        )
    if job.snapshot:
        lines.append(f"It runs a snapshot of {job.snapshot.root}, and writes to {job.work_dir}.")
        if names := [name for name in job.snapshot.left_out if "/." not in f"/{name}"]:
            lines.append(f"Not in the snapshot, and so read when it runs: {abridge(names, 5)}.")
    return "\n".join(map(printable, lines))


def requeued(job: JobView) -> str:
    kept = f"Job {job.id} is queued again, and keeps its checkpoints in {job.checkpoint_dir}."
    return "\n".join(map(printable, [kept, protection_rules(job), status(job)]))


def snapshot_of(job: JobView) -> list[str]:
    if not (code := job.snapshot):
        return []
    text = f"{code.digest[:12]} of {code.root}"
    if code.commit:
        text += f", at commit {code.commit[:12]}{' with uncommitted changes' * code.uncommitted}"
    return [text, "What it left out is linked, so writes to that go to the folder itself."]


def changed_code(changed: Mapping[int, Sequence[str]]) -> str:
    """For jobs that have no snapshot of these files, and can still start."""
    names = abridge(
        sorted({os.path.relpath(path) for each in changed.values() for path in each}), 5
    )
    ids = abridge(sorted(changed), 8)
    who = f"jobs {ids} were" if len(changed) > 1 else f"job {ids} was"
    return printable(
        f"Warning: {names} changed after {who} submitted, and a job reads its files when it "
        "starts. Submit with --snapshot to keep a job's code as it is."
    )


def gpus_of(job: JobView) -> str:
    is_open = not job.runs and job.max_gpus and job.max_gpus > job.gpus
    if is_open:
        return f"{job.gpus} to {job.max_gpus} GPUs"
    is_elastic = job.max_gpus and not job.planned
    return counted(job.gpus, "GPU") + (f" of up to {job.max_gpus}" if is_elastic else "")


def pools_of(job: JobView) -> str:
    if job.runs or job.planned:
        return f"pool {job.pool}"
    return f"pool {' or '.join(job.pools)}" if job.pools else "any pool"


def payer(job: JobView) -> str:
    if not job.funded:
        return "It is unfunded: nobody pays, and it runs only on GPUs that funded jobs leave."
    text = f"Budget {job.budget} pays for as long as it holds them"
    if job.runs and (charged := job.runs[-1].charged_gpus) > job.gpus:
        text += f", at the rate of {charged:g} GPUs because of its CPUs or memory"
    return text + "."


def protection_rules(job: JobView) -> str:
    if job.planned == "replica":
        return "It is a replica of a service, protected for as long as the plan needs it."
    words = []
    if job.work_gpu_seconds:
        work = format_gpu_time(job.work_gpu_seconds * SECOND)
        words.append(f"It is a block, planned for {work} with weight {job.weight}.")
    is_running = job.state in ("running", "stopping")
    protected = (is_running and job.runs[-1].protection_seconds) or job.min_runtime_seconds
    limit = job.timeout_seconds and duration(job.timeout_seconds)
    if protected and job.timeout_seconds and job.timeout_seconds <= protected:
        words.append(
            "It runs to its end: it is protected and charged until it exits, or until its "
            f"timeout ends it after {limit}."
        )
    else:
        words.append(
            _resumable_protection(job, protected)
            if job.resumable
            else _single_run_protection(job, protected)
        )
        words += [f"Its timeout ends it after {limit} of running."] if limit else []
    if job.retries and not job.resumable:
        times = counted(job.retries, "time")
        words.append(f"If it fails or is stopped, it starts again from the top, up to {times}.")
    return " ".join(words)


def _resumable_protection(job: JobView, protected: float) -> str:
    when = f"It is protected for {duration(protected)}. After that" if protected else "At any time"
    return (
        f"{when} it may get {_notice(job)} and be started again from the top, so it must save "
        "and load a checkpoint itself."
    )


def _single_run_protection(job: JobView, protected: float) -> str:
    if not protected:
        return (
            "It is not protected and cannot resume: it can be ended at any time, with "
            f"{_notice(job)}."
        )
    opening = (
        f"It is protected and charged for {duration(protected)}."
        if job.interactive
        else "It runs to its end: it is protected and charged until it exits, for up to "
        f"{duration(protected)}."
    )
    if job.origin:
        return f"{opening} A time limit that it came with still ends it."
    return f"{opening} After that, unless you extend it, it can be ended if its GPUs are needed."


def _notice(job: JobView) -> str:
    text = f"SIGTERM ({duration(job.grace_seconds)} before SIGKILL"
    if job.warn_before_seconds:
        text += f", {duration(job.warn_before_seconds)} after a warning"
    return text + ")"


def status(job: JobView) -> str:
    if job.reason_code == "starting":
        return printable(f"It is starting on {', '.join(job.runs[-1].nodes)}. {job.reason}")
    if job.state == "running":
        run = job.runs[-1]
        until = run.protected_until
        is_protected = until and job.planned != "replica" and seconds_until(until) > 0
        safety = f", protected until {local_time(until)}" if is_protected else ""
        return f"It is running on {', '.join(run.nodes)}{safety}."
    opening = {"waiting": "It is waiting.", "succeeded": "It succeeded.", "failed": "It failed."}
    opening["stopping"] = "It is stopping."
    return printable(" ".join(filter(None, (opening.get(job.state), job.reason))))


def jobs_table(jobs: Sequence[JobView], width: int | None) -> str:
    rows = ((j.id, _title(j), j.owner, j.budget or "-", j.gpus, j.state, _detail(j)) for j in jobs)
    header = ("ID", "NAME", "OWNER", "BUDGET", "GPUS", "STATE", "DETAIL")
    return table(header, rows, right=("ID", "GPUS"), width=width)


def _title(job: JobView) -> str:
    return shortened(job.name, 24) + ("" if job.array_index is None else f"[{job.array_index}]")


def _detail(job: JobView) -> str:
    if job.state != "running" or job.reason_code == "starting":
        return job.reason or f"ended {local_time(job.ended)}"
    run = job.runs[-1]
    text = f"for {duration(round(-seconds_until(run.start)))}"
    if run.idle_since:
        idle = duration(round(-seconds_until(run.idle_since)))
        text += f", IDLE for {idle} ({format_gpu_time(run.idle_gpu_seconds * SECOND)})"
    elif job.expiring:
        return f"{text}, {_expiry(job)}"
    elif job.warnings:
        text += f", WARNING (see 'show {job.id}')"
    if run.protected_until is None:
        return f"{text}, unfunded"
    left = seconds_until(run.protected_until)
    return f"{text}, protected {duration(round(left))} more" if left > 0 else f"{text}, unprotected"


def _expiry(job: JobView) -> str:
    until = job.runs[-1].protected_until or ""
    left = round(seconds_until(until))
    if job.origin and left > 0:
        return f"TIME IS UP in {duration(left)} (see 'show {job.id}')"
    what = "ENDS" if job.times_out and job.times_out <= until else "UNPROTECTED"
    return f"{what}{f' in {duration(left)}' * (left > 0)}: fairslice extend {job.id}"


def needs(job: JobView) -> str:
    parts = [gpus_of(job)]
    parts += [f"{format_memory(job.gpu_memory_mib)} on each GPU"] if job.gpu_memory_mib else []
    parts += [counted(job.cpus, "CPU")] if job.cpus else []
    parts += [f"{format_memory(job.memory_mib)} of memory"] if job.memory_mib else []
    return f"{', '.join(parts)} in {pools_of(job)}, priority {job.priority}"


def job_details(job: JobView, outlook: Mapping[str, Sequence[str]]) -> str:
    known = {
        "Job": f"{job.id} ({_title(job)}), submitted by {job.owner} at {local_time(job.submitted)}",
        "State": status(job),
        "Warning": job.warnings,
        **outlook,
        "Array": "" if job.array_id is None else f"task {job.array_index} of array {job.array_id}",
        "After": abridge([*job.after, *job.after_any]),
        "Needs": needs(job),
        "Pays": payer(job),
        "Protection": protection_rules(job),
        "Forecast": f"about {duration(round(job.expected_seconds))}"
        if job.expected_seconds
        else "",
        "Times out": local_time(job.times_out) if job.times_out else "",
        "Used": usage(job.runs),
        "Retries": str(job.retries or ""),
        "Came as": (job.origin or "").partition("#")[0],
        "Image": job.image or "",
        "Command": _HIDDEN if job.command_shown == "hidden" else shlex.join(job.command),
        "Folder": "" if job.directory == "/" and (job.image or job.origin) else job.directory,
        "Output": job.output or "",
        "Snapshot": snapshot_of(job),
        "Works in": job.work_dir or "",
        "Checkpoints": job.checkpoint_dir,
    }
    text = labelled_lines(known)
    if not job.runs:
        return text
    rows = (
        (
            run.number,
            *map(local_time, (run.start, run.protected_until, run.notice, run.end)),
            "-" if run.exit_code is None else run.exit_code,
            (run.cause or "-").replace("_", " "),
            abridge(sorted(run.nodes), 3),
        )
        for run in job.runs
    )
    header = ("RUN", "START", "PROTECTED UNTIL", "NOTICE", "END", "EXIT", "CAUSE", "NODES")
    return f"{text}\n\n{table(header, rows, right=('RUN', 'EXIT'))}"


def usage(runs: Sequence[RunView]) -> str:
    """The peaks are over all runs. The GPUs' load is that of the last that was measured."""
    memory = max((run.peak_memory_mib or 0 for run in runs), default=0)
    on_gpu = max((run.peak_gpu_memory_mib or 0 for run in runs), default=0)
    busy = [run.gpu_percent for run in runs if run.gpu_percent is not None]
    parts = [f"peak memory {format_memory(memory)}"] if memory else []
    parts += [f"GPUs {busy[-1]}% busy"] if busy else []
    parts += [f"peak GPU memory {format_memory(on_gpu)}"] if on_gpu else []
    return ", ".join(parts)


def protection(job: JobView) -> str:
    until = job.runs[-1].protected_until or ""
    left = duration(max(0, round(seconds_until(until))))
    text = f"Job {job.id} is protected until {local_time(until)}, {left} from now."
    if job.times_out:
        when = "then" if job.times_out <= until else f"at {local_time(job.times_out)}"
        text += f" Its timeout ends it {when}."
    return text


def shell_notices(job: JobView) -> Iterator[tuple[object, str]]:
    """What a shell's owner should be told now. Each comes with a key, to be printed once."""
    run = job.runs[-1]
    if job.state == "stopping" and job.reason_code != "cancelled":
        yield (
            "notice",
            f"{job.reason} Save your work: it is killed in {duration(job.grace_seconds)}.",
        )
    if job.state != "running":
        return
    if run.idle_since and job.warnings:
        yield run.idle_since, job.warnings[-1]
    left = seconds_until(run.protected_until) if run.protected_until else 0
    cure = " Ctrl-] then e extends it." if job.funded else ""
    if left <= 0:
        notice = duration(job.grace_seconds)
        text = f"This shell is not protected now, and can be ended with {notice} of notice."
        yield ("over", run.protected_until), text + cure
    elif left <= min(_SHELL_WARNING_SECONDS, job.min_runtime_seconds / 2):
        text = f"This shell is protected for {duration(round(left))} more."
        yield ("soon", run.protected_until), text + cure


def left_running(job: JobView) -> str:
    return (
        f"Job {job.id} goes on{', and is charged' * job.funded}. Once it is unprotected and has "
        f"been detached for {format_duration(MAX_TIME_DETACHED)}, it gets notice and ends. "
        f"To go back: fairslice shell --attach {job.id}"
    )


def why_no_log(job: JobView) -> str:
    from fairslice.model.jobs import FROM_SLURM  # Here, because it would slow every listing.

    if (job.origin or "").startswith(FROM_SLURM):
        return f"is {job.origin}, so its output is where Slurm puts it"
    return "is a shell, and keeps no log" if job.interactive else "has printed nothing"


def expectation(estimate: EstimateView) -> str:
    if estimate.start:
        wait = round(seconds_until(estimate.start))
        if wait < 1:
            return "It should start at once."
        rounded = wait if wait < 600 else round(wait / 60) * 60
        return (
            f"It should start in about {duration(rounded)}, at {local_time(estimate.start)}, if "
            "nothing is submitted ahead of it and jobs last as long as similar ones did."
        )
    if estimate.looked_until:
        return f"It is not expected to start before {local_time(estimate.looked_until)}."
    return "It cannot start as things stand: a node, a cap or its request has to change."


def outlook(estimate: EstimateView) -> dict[str, list[str]]:
    ahead = [
        f"  job {job.id} of {job.owner} ({job.budget or 'unfunded'}), {counted(job.gpus, 'GPU')}, "
        f"at about {local_time(job.start)}"
        for job in estimate.ahead
    ]
    count = f"{counted(estimate.jobs_ahead, 'job')} with {counted(estimate.gpus_ahead, 'GPU')}"
    summary = (
        f"{count} should start before it{', first' if estimate.jobs_ahead > len(ahead) else ''}:"
    )
    return {
        "Rank": list(map(standing, estimate.standings)),
        "Ahead": [summary, *ahead] if ahead else ["No waiting job should start before it."],
        "Expected": [expectation(estimate)],
        "Advice": estimate.advice,
    }


def prospects(job: JobView, estimate: EstimateView) -> str:
    """For a job that has just been submitted, and waits."""
    lines = [expectation(estimate), *estimate.advice]
    in_place = any(line.startswith(_UPDATABLE) for line in estimate.advice)
    if in_place and job.array_id is None:
        lines.append(f"To change it while it waits: fairslice update {job.id} FLAGS")
    return "\n".join(map(printable, lines))


def standing(standing: StandingView) -> str:
    place = standing.place
    who = f"Budget {standing.name}" if standing.kind == "budget" else standing.name
    rivals = f"{standing.rivals} {'budgets' if standing.kind == 'budget' else 'people'}"
    return (
        f"{who} is {_ordinal(place)} of {rivals}: {standing.used:.0f}% of their recent use "
        f"({format_gpu_time(standing.used_gpu_seconds * SECOND)}) on a share of "
        f"{standing.share:.0f}%, and {counted(standing.gpus_held, 'GPU')} held now."
    )


def _ordinal(place: int) -> str:
    suffix = "th" if 10 < place % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return f"{place}{suffix}"


def dry_run(preview: PreviewView) -> str:
    job = preview.job
    what = f"an array of {preview.tasks} jobs, each with" if preview.tasks > 1 else "a job with"
    what += f" {gpus_of(job)} in pool {job.pool}"
    lines = {
        "Dry run": [f"Nothing was submitted. It would be {what}."],
        "Pays": [payer(job)],
        "Protection": [protection_rules(job)],
    }
    if preview.p50_seconds and preview.p90_seconds:
        basis = "its forecast" if job.expected_seconds else "your earlier jobs"
        lines["Length"] = [
            f"By {basis}, about {duration(round(preview.p50_seconds))}, and nine times in ten at "
            f"most {duration(round(preview.p90_seconds))}."
        ]
    lines["Warning"] = job.warnings
    if job.runs:
        return labelled_lines(
            lines | {"Expected": [f"It would start now, on {', '.join(job.runs[0].nodes)}."]}
        )
    lines["State"] = [f"It would wait. {job.reason}"]
    return labelled_lines(lines | outlook(preview.estimate) | {"Advice": preview.advice})
