"""The client's calls about jobs and shells. Commands that need no others import only these."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack
from urllib.parse import quote

from fairslice.client.login import find_server
from fairslice.client.logs import LogReader
from fairslice.client.named_files import digests_of, named_files
from fairslice.client.project import find_project
from fairslice.client.submission import submission_body
from fairslice.client.transport import Transport, retry_while_unavailable
from fairslice.model.errors import Conflict, InvalidInput, NoAnswer, NotFound, Unavailable
from fairslice.model.job_options import (
    JOB_OPTIONS,
    REQUEUE_OPTIONS,
    DurationValue,
    JobOptions,
    PriorityName,
)
from fairslice.model.job_views import (
    ArrayView,
    CancellationView,
    EstimateView,
    JobView,
    PreviewView,
    RequeueView,
    TaskView,
    WatchedView,
)
from fairslice.model.launch import MAX_WATCHED_FILES

if TYPE_CHECKING:
    from fairslice.client.channels import Channel
    from fairslice.client.futures import JobExecutor

RESTART_TIMEOUT_SECONDS = 60.0
"""How long a call that waits for a job goes on while the server is away."""
_BUSY_SECONDS = 3600
"""For how long a submission is sent again to a server that is past its capacity."""
_RESUBMIT_SECONDS = 5.0
_POLL_SECONDS = 0.5
_LIVE_STATES = ("waiting", "running", "stopping")
_IMAGE_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
T = TypeVar("T")
Watcher = Callable[[JobView], object]
"""Called with the job each time that it is read, about twice a second."""


class OneTaskWarning(UserWarning):
    """A call that was given a job array's id has acted on its first task alone."""


class JobClient:
    """The part of `Client` that is about jobs."""

    def __init__(
        self, url: str | None = None, token: str | None = None, timeout: float = 30
    ) -> None:
        self._http = Transport(*find_server(url, token), timeout)

    @property
    def url(self) -> str:
        return self._http.url

    def submit(
        self,
        command: Sequence[str],
        *,
        idempotency_key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> JobView:
        """Queue a command, and return once the job is stored.

        The same `idempotency_key` again returns the same job. Durations are seconds, or text such
        as '1h30m'. The options are:
        """
        body = self._with_code(submission_body(command, options), options)
        if options.get("api_access"):
            body["server_url"] = self.url
        return self._submit_once(body, idempotency_key)

    submit.__doc__ = f"{submit.__doc__}" + "".join(
        f"\n        {name}: {option.help}" for name, option in JOB_OPTIONS.items()
    )

    def _with_code(
        self, body: dict[str, Any], options: JobOptions, upload: bool = True
    ) -> dict[str, Any]:
        """Add a snapshot if one is wanted, and the digests of what the job reads where it is."""
        in_image, wanted = bool(options.get("image")), options.get("snapshot")
        folder = Path(os.path.abspath(options.get("directory", ".")))
        project = None if wanted is False else find_project(folder)
        named = named_files(body["command"], str(folder))
        if project is None or not (wanted or project.snapshot):
            return body if in_image else body | {"watched": digests_of(named) or None}
        from fairslice.client.snapshots import pack  # Here, because it is slow to import.

        snapshot, archive = pack(project.root, folder, body["command"], body["environment"], named)
        if upload:
            path = f"/jobs/snapshots/{snapshot.digest}"
            try:
                self._http.send("GET", path)
            except NotFound:
                headers = {"Content-Type": "application/octet-stream"}
                self._http.send("PUT", path, body=archive, headers=headers, min_timeout=120)
        live = [path for path in named if not Path(path).is_relative_to(project.root)]
        live += (f"{project.root}/{name}" for name in snapshot.left_out if "/." not in f"/{name}")
        watched = {} if in_image else digests_of(live[:MAX_WATCHED_FILES])
        return body | {"code": asdict(snapshot), "directory": str(folder), "watched": watched}

    def snapshot(self, job_id: int) -> bytes:
        """The code that the job runs, as a gzipped tar file. For those who may read its logs."""
        return self._http.send("GET", f"/jobs/{job_id}/snapshot", min_timeout=120).data

    def changed_files(self, folder: str | os.PathLike[str] = ".") -> dict[int, list[str]]:
        """For each job of yours from there that can still start, its files that have changed."""
        directory = os.path.abspath(folder)
        groups = self._http.get(list[WatchedView], "/jobs/watched", directory=directory)
        now = digests_of({path for group in groups for path in group.files})
        changed = (
            (group, [path for path, digest in group.files.items() if now.get(path) != digest])
            for group in groups
        )
        return {job_id: paths for group, paths in changed if paths for job_id in group.job_ids}

    def executor(
        self, folder: str | os.PathLike[str] = ".fairslice", **options: Unpack[JobOptions]
    ) -> "JobExecutor":
        """A `concurrent.futures` executor that makes each call a job with these options.

        Arguments and results pass through `folder`, which the jobs must be able to reach.
        """
        from fairslice.client.futures import JobExecutor

        return JobExecutor(self, Path(folder).absolute(), options)

    def _submit_once(self, body: dict[str, Any], key: str | None) -> JobView:
        """If the answer is lost, the key makes it safe to ask again."""
        key = key or os.urandom(16).hex()
        headers = {"Idempotency-Key": quote(key, safe="/:@+=,")}

        def send() -> JobView:
            return self._http.call(
                JobView, "POST", "/jobs", body=body, headers=headers, patience=_BUSY_SECONDS
            )

        with suppress(NoAnswer):
            return send()
        try:
            return retry_while_unavailable(send, _RESUBMIT_SECONDS)
        except Unavailable:
            raise Unavailable(
                f"The server at {self.url} stopped answering, and may have accepted the job. "
                f"Submit again with the idempotency key {key} to make it once."
            ) from None

    def preview(self, command: Sequence[str], **options: Unpack[JobOptions]) -> PreviewView:
        """When such a job would start, and what would start it sooner. Nothing is submitted."""
        body = self._with_code(submission_body(command, options), options, upload=False)
        return self._http.post(PreviewView, "/jobs/preview", **body)

    def job(self, job_id: int) -> JobView:
        return self._http.get(JobView, f"/jobs/{job_id}")

    def estimate(self, job_id: int, *, advice: bool = False) -> EstimateView:
        """Raises Conflict unless the job waits. `advice` also tries what would start it sooner."""
        return self._http.get(EstimateView, f"/jobs/{job_id}/estimate", advice=advice or None)

    def jobs(
        self,
        *,
        include_ended: bool = False,
        states: Sequence[str] = (),
        owner: str | None = None,
        budget: str | None = None,
        array_id: int | None = None,
        idle: bool = False,
        submitted_since: datetime | None = None,
        newest_first: bool = False,
        limit: int | None = None,
    ) -> list[JobView]:
        """In order of submission. By default, those that wait or run."""
        return self._http.pages(
            JobView,
            "/jobs",
            limit,
            "jobs",
            state=list(states) or (None if include_ended else _LIVE_STATES),
            owner=owner,
            budget=budget,
            array_id=array_id,
            idle=idle or None,
            submitted_since=submitted_since,
            newest_first=newest_first,
        )

    def update(
        self,
        job_id: int,
        *,
        priority: PriorityName | None = None,
        min_runtime: DurationValue | None = None,
        budget: str | None = None,
        weight: int | None = None,
        resumable: bool | None = None,
        timeout: DurationValue | None = None,
        pool: str | None = None,
        gpu_memory: int | str | None = None,
        change_pool: bool | None = None,
    ) -> JobView:
        """Change a job that waits. Only `resumable` changes whether it is."""
        fields = {"priority": priority, "min_runtime": min_runtime, "budget": budget}
        return self._http.patch(
            JobView,
            f"/jobs/{job_id}",
            **fields,
            pool=pool,
            gpu_memory=gpu_memory,
            change_pool=change_pool,
            weight=weight,
            resumable=resumable,
            timeout=timeout,
        )

    def extend(self, job_id: int, length: DurationValue | None = None) -> JobView:
        """Protect a running job that cannot resume for `length` from now, and put off its timeout.

        Raises Conflict if a reservation needs its GPUs.
        """
        return self._http.post(JobView, f"/jobs/{job_id}/extend", length=length)

    def cancel(self, job_id: int) -> JobView:
        """A running job is `stopping` until it exits or its grace is over."""
        job = self._http.post(JobView, f"/jobs/{job_id}/cancel")
        _warn_if_array(job, f"cancel_matching(array_id={job_id}) cancels them all")
        return job

    def hold(self, job_id: int, *, whole_array: bool = False) -> JobView:
        """Keep a job that waits from starting. With `whole_array`, every task that waits."""
        return self._http.call(JobView, "POST", f"/jobs/{job_id}/hold", {"array": whole_array})

    def release(self, job_id: int, *, whole_array: bool = False) -> JobView:
        return self._http.call(JobView, "POST", f"/jobs/{job_id}/release", {"array": whole_array})

    def requeue(
        self,
        job_id: int,
        command: Sequence[str] = (),
        *,
        whole_array: bool = False,
        states: Sequence[str] = (),
        **options: Unpack[JobOptions],
    ) -> RequeueView:
        """Queue a job of yours that has ended again, with the same id and checkpoint folder.

        With `whole_array`, so are its array's tasks that ended in one of `states`, or in any.
        It keeps its command, options and snapshot, except for what you give here.
        """
        if unknown := options.keys() - set(REQUEUE_OPTIONS):
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        job = self.job(job_id)
        tasks = (
            self.jobs(include_ended=True, array_id=job.array_id)
            if whole_array and job.array_id
            else [job]
        )
        words = command or list(dict.fromkeys(word for task in tasks for word in task.command))
        # An image inherits nothing, but the server takes from here what it has deleted as secret.
        body = submission_body(words, {**options, "directory": job.directory, "image": None})
        body["image"], wanted = options.get("image"), options.get("snapshot")
        if words and (wanted or wanted is False or not job.snapshot):
            where: JobOptions = {"directory": job.directory, "image": job.image}
            if wanted and job.directory == "/":
                raise InvalidInput(f"snapshot: job {job_id} had none, and has no folder to copy.")
            body = self._with_code(body, where | {"snapshot": bool(wanted)})
        body |= {"command": list(command), "keep_snapshot": wanted is None}
        query = {"array": whole_array, "state": list(states)}
        return self._http.call(RequeueView, "POST", f"/jobs/{job_id}/requeue", query, body=body)

    def cancel_matching(
        self,
        *,
        owner: str | None = None,
        budget: str | None = None,
        array_id: int | None = None,
        name: str | None = None,
        state: Literal["waiting", "running"] | None = None,
        dry_run: bool = False,
    ) -> CancellationView:
        """With no owner, budget or job array, only the caller's own jobs match."""
        fields = {"owner": owner, "budget": budget, "array_id": array_id, "name": name}
        return self._http.post(
            CancellationView, "/jobs/cancel", **fields, state=state, dry_run=dry_run
        )

    def wait(
        self, job_id: int, timeout: float | None = None, *, watcher: Watcher | None = None
    ) -> JobView:
        """Return the job once it has ended, or raise TimeoutError. It outlasts a server restart."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        for job in self._watch(job_id):
            if watcher:
                watcher(job)
            if job.has_ended:
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job_id} is still {job.state}.")
        _warn_if_array(job, f"wait_array({job_id}) waits for them all")
        return job

    def logs(
        self,
        job_id: int,
        *,
        run: int | None = None,
        follow: bool = False,
        tail: int | None = None,
        watcher: Watcher | None = None,
    ) -> Iterator[bytes]:
        """The output of every run, or of one. `follow` goes on until there can be no more.

        With `tail`, it begins that many lines before the end.
        """
        reader = None
        for job in self._watch(job_id):
            reader = reader or LogReader(self._http, job, run, tail)
            try:
                if not (run and follow and run > len(job.runs)):
                    yield from reader.read_on(job)
            except Unavailable:
                if not follow:
                    raise
                continue
            if watcher:
                watcher(job)
            if job.has_ended or not follow or reader.is_done:
                return

    def array(self, job_id: int) -> ArrayView:
        """The whole job array that this job belongs to."""
        return self._http.get(ArrayView, f"/jobs/arrays/{job_id}")

    def wait_array(self, job_id: int, timeout: float | None = None) -> ArrayView:
        """Return the job array once all its tasks have ended, or raise TimeoutError."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        for array in _poll(lambda: self.array(job_id)):
            if array.has_ended:
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Array {array.id} is still {array.state}.")
        return array

    def array_logs(
        self, job_id: int, *, follow: bool = False, tail: int | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Each line of the output of every task, with the task's index."""
        readers: dict[int, LogReader] = {}
        unfinished: dict[int, bytes] = {}
        read_out: set[TaskView] = set()
        for polls, array in enumerate(_poll(lambda: self.array(job_id))):
            for task in (each for each in array.tasks if each.runs and each not in read_out):
                job = retry_while_unavailable(partial(self.job, task.id), RESTART_TIMEOUT_SECONDS)
                if task.id not in readers:
                    readers[task.id] = LogReader(self._http, job, None, None if polls else tail)
                for data in readers[task.id].read_on(job):
                    *lines, unfinished[task.id] = (unfinished.get(task.id, b"") + data).split(b"\n")
                    yield from ((task.index, line) for line in lines)
                if task.state not in ("running", "stopping") or not follow:
                    read_out.add(task)
                    if rest := unfinished.pop(task.id, b""):
                        yield task.index, rest
            if array.has_ended or not follow:
                return

    def _watch(self, job_id: int) -> Iterator[JobView]:
        return _poll(lambda: self.job(job_id))

    def environment(self, job_id: int) -> dict[str, str]:
        """For the job's owner alone, until it ends."""
        return self._http.get(dict[str, str], f"/jobs/{job_id}/environment")

    def engine(self) -> str:
        """What runs the jobs: local, kubernetes or slurm."""
        return self._http.get(dict[str, str], "/jobs/engine")["engine"]

    def shell(
        self,
        command: Sequence[str] = (),
        *,
        ports: Sequence[int] = (),
        **options: Unpack[JobOptions],
    ) -> JobView:
        """Submit an interactive job: by default $SHELL, with the express lane's protection."""
        default = _IMAGE_SHELL if options.get("image") else [os.environ.get("SHELL") or "/bin/sh"]
        body = submission_body(command or default, options)
        body = self._with_code(body, options) if options.get("snapshot") else body
        return self._submit_once(body | {"interactive": True, "ports": list(ports)}, None)

    def attach(self, job_id: int) -> "Channel":
        """Wait for the shell to start, and open its terminal. Whoever had it open is detached."""

        def open_terminal() -> "Channel":
            if (job := self.job(job_id)).has_ended:
                raise Conflict(f"Job {job_id} has ended. {job.reason or ''}".strip())
            return self._open_channel(f"/jobs/{job_id}/terminal")

        for job in self._watch(job_id):
            if job.state != "waiting" or not job.interactive:
                break
        return retry_while_unavailable(open_terminal, RESTART_TIMEOUT_SECONDS)

    def open_port(self, job_id: int, port: int) -> "Channel":
        """One connection to a port that was named when the shell was submitted."""
        self.job(job_id)  # This finds the leader, if the address is a standby's.
        return self._open_channel(f"/jobs/{job_id}/ports/{port}")

    def _open_channel(self, path: str) -> "Channel":
        from fairslice.client.channels import Channel  # websockets is slow to import.

        return Channel(self._http, path)


def _warn_if_array(job: JobView, cure: str) -> None:
    if job.id == job.array_id:
        text = f"Job {job.id} is only the first task of its array. {cure}."
        warnings.warn(text, OneTaskWarning, stacklevel=3)


def _poll(read: Callable[[], T]) -> Iterator[T]:
    """What it gives now, again and again: quickly at first, for jobs that end at once."""
    yield read()
    for polls in count():
        time.sleep(min(0.02 + 0.01 * polls, _POLL_SECONDS))
        yield retry_while_unavailable(read, RESTART_TIMEOUT_SECONDS)
