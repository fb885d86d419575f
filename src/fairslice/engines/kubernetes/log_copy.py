"""Copying a run's output as it comes: a pod's log is gone seconds after the pod."""

import asyncio
import logging
import os
import re
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from fairslice.engines.kubernetes.api import Api, Away, Refused
from fairslice.engines.kubernetes.edits import pod_path
from fairslice.engines.kubernetes.pods import Pod
from fairslice.execution.job_files import JobFolders
from fairslice.execution.launch import Assignment
from fairslice.execution.logs import LogWriter, log_size
from fairslice.model.runs import RunKey

_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:]{8})(\.\d+)?(Z|[-+]\d\d:\d\d) ")
_RETRY_SECONDS = 1.0
_LAST_WORDS_SECONDS = 5.0
log = logging.getLogger(__name__)


class LogCopies:
    def __init__(
        self, api: Api, files: JobFolders, max_bytes: int, still_leads: Callable[[], bool]
    ) -> None:
        self._files = files
        self._new_copy = partial(_LogCopy, api, max_bytes, still_leads)
        self._copies: dict[RunKey, _LogCopy] = {}

    def follow(self, assignment: Assignment, pods: Collection[Pod]) -> None:
        """What is typed into a shell stays off the server's disk."""
        key = assignment.run.key
        if not assignment.launch.interactive and any(pod.status.started_at for pod in pods):
            if key not in self._copies:
                self._copies[key] = self._new_copy(assignment, self._files.log_folder(key))
            self._copies[key].follow(pods)

    async def finish(self, key: RunKey) -> None:
        if copy := self._copies.get(key):
            await copy.finish()
            self._copies.pop(key, None)


class _LogCopy:
    def __init__(
        self,
        api: Api,
        max_bytes: int,
        still_leads: Callable[[], bool],
        assignment: Assignment,
        folder: str,
    ) -> None:
        self._api, self._max_bytes, self._still_leads = api, max_bytes, still_leads
        self._assignment, self._folder = assignment, folder
        self._writer: LogWriter | None = None
        self._writing = threading.Lock()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._pods: dict[str, Pod] = {}
        self._finishing = asyncio.Event()
        self._last_write = Path(folder, "last-write")
        self._mend_bookmark()

    def follow(self, pods: Collection[Pod]) -> None:
        for pod in pods:
            self._pods[pod.uid] = pod
            if pod.status.started_at and pod.uid not in self._tasks:
                self._tasks[pod.uid] = asyncio.create_task(self._copy(pod, self._label(pod, pods)))

    async def finish(self) -> None:
        """Helpers may live on, and are not waited for."""
        self._finishing.set()
        if ending := [task for uid, task in self._tasks.items() if self._pods[uid].is_over]:
            await asyncio.wait(ending, timeout=_LAST_WORDS_SECONDS)
        for task in self._tasks.values():
            task.cancel()
        with self._writing:
            if self._writer:
                self._writer.close()

    def _mend_bookmark(self) -> None:
        """A server may have been killed after it wrote some lines, and before it noted them."""
        with suppress(OSError, ValueError):
            end, name, stamp, _ = self._last_write.read_bytes().split(b"\n", 3)
            if log_size(self._folder) >= int(end):
                _overwrite(Path(self._folder, name.decode()), stamp)

    def _label(self, pod: Pod, pods: Collection[Pod]) -> bytes:
        if not self._assignment.job.origin:
            is_gang = len(self._assignment.run.parts) > 1
            return f"[{pod.name.rpartition('-')[2]}] ".encode() if is_gang else b""
        return f"[{pod.name}] ".encode() if len(pods) > 1 else b""

    async def _copy(self, pod: Pod, label: bytes) -> None:
        """A stream also ends when the log is rotated or the container restarts."""
        bookmark = Path(self._folder, f"{pod.uid}.bookmark")
        while True:
            was_over = self._pods[pod.uid].is_over
            try:
                await self._stream(pod, label, bookmark)
                if was_over:
                    return
            except Refused as refusal:
                if refusal.status == 403:
                    log.warning("Cannot read the log of pod %s: %s", pod.title, refusal)
                if was_over or refusal.status in (403, 404):
                    return
            except Away:
                await asyncio.sleep(_RETRY_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._finishing.wait(), _RETRY_SECONDS)

    async def _stream(self, pod: Pod, label: bytes, bookmark: Path) -> None:
        query, seen = {"container": pod.container, "follow": "true", "timestamps": "true"}, b""
        with suppress(OSError):
            if stamp := _STAMPED.match(bookmark.read_bytes()):
                query["sinceTime"], seen = (stamp[1] + stamp[3]).decode(), stamp[0]
        async for lines in self._api.lines(f"{pod_path(pod)}/log", None, **query):
            fresh, latest = [], b""
            # A line with no time is the kubelet's own complaint that the log is gone.
            for stamp in filter(None, map(_STAMPED.match, lines)):
                if stamp[0] > seen:
                    seen, latest = b"", max(latest, stamp[0])
                    text = stamp.string[stamp.end() :]
                    fresh.append(label + text.rstrip(b"\n") + b"\n" if label else text)
            if fresh:
                if not self._still_leads():
                    raise Away("another server may be copying it")
                await asyncio.to_thread(self._write, b"".join(fresh), bookmark, latest)

    def _write(self, data: bytes, bookmark: Path, stamp: bytes) -> None:
        with self._writing, suppress(OSError):
            if self._writer is None:
                os.makedirs(self._folder, 0o700, exist_ok=True)
                self._writer = LogWriter(self._folder, self._max_bytes)
                self._writer.resume()
            end = self._writer.offset + len(data)
            _overwrite(self._last_write, b"%d\n%b\n%b\n" % (end, bookmark.name.encode(), stamp))
            self._writer.write(data)
            _overwrite(bookmark, stamp)


def _overwrite(path: Path, data: bytes) -> None:
    """Without truncating, so that a crash never leaves it empty."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
