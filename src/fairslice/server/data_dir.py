"""The server's data folder: claiming it, reacting when its disk fills, and deleting old files.

Only servers that share a PostgreSQL database may share one.
"""

import fcntl
import logging
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sqlalchemy import URL, Connection
from tenacity import retry, retry_if_not_result, stop_after_delay, wait_fixed

from fairslice.clock import wall_clock
from fairslice.execution.engine import Engine
from fairslice.execution.job_files import FileKind
from fairslice.model.errors import Conflict, InvalidInput
from fairslice.model.journal import EventKind
from fairslice.model.units import HOUR, SECOND, Millis, counted
from fairslice.scheduler import Scheduler
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.store import jobs, kept_variables, messages, records, snapshots, state
from fairslice.store.database import Database, checked_url, sqlite_url
from fairslice.store.jobs import StoredJob

_LOCK = "server.lock"
SOCKET = "fairslice.sock"
_POLL_SECONDS = 0.5
_MAX_WAIT_SECONDS = 60.0
_MEASURING_SECONDS = 30
_FULL_BYTES = 64 << 10
_RELEASE_BYTES = 256 << 10
_MAX_SPARE_BYTES = 32 << 20
_LOW_BYTES = 1 << 30
log = logging.getLogger(__name__)


@contextmanager
def claim(folder: Path, database: str, may_share: bool) -> Iterator[None]:
    """The lock dies with the process, so a crash leaves nothing to clean up."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.geteuid() == 0:
            # Other users pass through it to reach the socket and their checkpoints.
            folder.chmod(folder.stat().st_mode | stat.S_IXGRP | stat.S_IXOTH)
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise InvalidInput(f"Cannot use {folder} as the data folder: {error.strerror}.") from None
    with open(descriptor, "r+") as lock:
        if _try_lock(lock, fcntl.LOCK_EX):
            # Written over, not truncated first, so that it works on a full disk.
            print(os.getpid(), database, file=lock, flush=True)
            lock.truncate()
            for stale in folder.glob(f".{SOCKET}-*"):
                stale.unlink()
            if may_share:
                fcntl.flock(lock, fcntl.LOCK_SH)
        elif not (may_share and _join(lock) and _user_of(folder)[1] == database):
            raise Conflict(
                f"Another fairslice server (process {_user_of(folder)[0] or 'unknown'}) is already "
                f"using {folder}. Stop it, or choose another --data-dir."
            )
        yield


def _try_lock(lock: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@retry(
    retry=retry_if_not_result(bool),
    wait=wait_fixed(0.05),
    stop=stop_after_delay(1),
    retry_error_callback=lambda _: False,
)
def _join(lock: IO[str]) -> bool:
    """The first server has the lock to itself for a moment."""
    return _try_lock(lock, fcntl.LOCK_SH)


def _user_of(folder: Path) -> tuple[str, str]:
    """The process that claimed the folder last, and its database."""
    with suppress(OSError):
        pid, _, database = (folder / _LOCK).read_text().strip().partition(" ")
        return pid, database
    return "", ""


def database_url(folder: Path, given: str | None) -> URL:
    return checked_url(given or sqlite_url(folder / "fairslice.db"))


def find_home(connection: Connection, own: Path, database: str) -> Path:
    """Where the runs are. Servers on one database must agree, or a run would start twice."""
    stored = records.read_value(connection, records.HOME)
    if stored is None or Path(stored) == own or Path(database).is_relative_to(own):
        return own
    if _user_of(Path(stored))[1] == database:
        return Path(stored)
    if state.has_live_runs(connection) and not (own / "runs").exists():
        raise Conflict(
            f"Jobs of this database are running from {stored}. The local engine's servers must be "
            "on that machine, and give that --data-dir or the same --database."
        )
    return own


def closed_parent(folder: Path) -> Path | None:
    """A folder above this one that other users cannot pass through."""
    return next((up for up in folder.parents if not up.stat().st_mode & stat.S_IXOTH), None)


class SpareSpace:
    """A file of no content. On a full disk it is given up bit by bit, for runs' small files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "spare-space"
        self.full_size = min(_MAX_SPARE_BYTES, shutil.disk_usage(folder).total // 8)

    @property
    def left(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0

    @property
    def disk_is_full(self) -> bool:
        """For this process: a file system may keep some blocks for root."""
        disk = os.statvfs(self._folder)
        return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize < _FULL_BYTES

    def refill(self) -> None:
        if self.left < self.full_size and shutil.disk_usage(self._folder).free > 2 * self.full_size:
            with suppress(OSError), self._file.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, self.full_size)

    def release_some(self) -> None:
        if left := self.left:
            os.truncate(self._file, max(0, left - _RELEASE_BYTES))


class DiskMonitor:
    def __init__(self, folder: Path, database: Database, loop: ControlLoop, pauses: bool) -> None:
        """`pauses` if runs cannot start without space there."""
        self._folder, self._database, self._loop, self._pauses = folder, database, loop, pauses
        self._spare = SpareSpace(folder)
        self._wait, self._next_release_at = _POLL_SECONDS, 0.0
        self._stopping: set[int] = set()
        self._warned: set[str] = set()
        self._largest_user = ""

    def step(self) -> float:
        disk, was_full = shutil.disk_usage(self._folder), self._spare.disk_is_full
        if was_full:
            self._release_spare_space()
        else:
            self._wait, self._next_release_at = _POLL_SECONDS, 0.0
        low = min(_LOW_BYTES, disk.total // 20)
        if disk.free > 2 * low:
            self._warned.clear()
            self._spare.refill()
        elif disk.free < low:
            self._warn("full" if disk.free < _FULL_BYTES else "nearly full")
        why = None
        if self._pauses and was_full and self._spare.disk_is_full:
            why = f"Nothing starts while the disk of {self._folder} is full. {self._largest_user}"
        if why != self._loop.paused:
            if why is None:
                # Runs could neither start nor record their end, so their deadlines count anew.
                self._loop.change(lambda transaction: transaction.scheduler.engine_was_away())
            self._loop.paused = why
            self._loop.change(lambda _: None)
        return _POLL_SECONDS

    def _release_spare_space(self) -> None:
        """A job that is still writing takes whatever is given, so the waits grow."""
        if (stopping := self._loop.read(_stopping_jobs)) - self._stopping:
            self._wait, self._next_release_at = _POLL_SECONDS, 0.0
        self._stopping = stopping
        # The rest is for a restart, and for recording the end of a job that is cancelled.
        kept = 0 if stopping else self._spare.full_size // 2
        if time.monotonic() >= self._next_release_at and self._spare.left > kept:
            self._spare.release_some()
            self._wait = min(2 * self._wait, _MAX_WAIT_SECONDS)
            self._next_release_at = time.monotonic() + self._wait

    def _warn(self, state: str) -> None:
        if state in self._warned:
            return
        sizes = _checkpoint_sizes(self._folder / "checkpoints")
        largest = max(sizes, key=sizes.__getitem__, default=0)
        with self._database.reading() as connection:
            stored = jobs.get_jobs(connection, [largest]).get(largest)
        is_to_blame = sizes.get(largest, 0) > shutil.disk_usage(self._folder).total // 100
        self._largest_user = "No job's checkpoints take much of it."
        if stored := stored if is_to_blame else None:
            self._largest_user = (
                f"Job {largest} ({stored.name}) of {stored.job.owner} has the most on it: "
                f"{sizes[largest] / (1 << 20):,.0f} MiB in {self._folder}/checkpoints/{largest}. "
                "Delete files there, or cancel it."
            )
        text = f"The disk of {self._folder} is {state}. {self._largest_user}"
        self._loop.change(_announce, text, stored)
        self._warned |= {state, "nearly full"}


def _stopping_jobs(scheduler: Scheduler) -> set[int]:
    runs = filter(None, (scheduler.current_run(key.job_id) for key in scheduler.live_runs()))
    return {run.job_id for run in runs if run.notice_at is not None}


def _checkpoint_sizes(folder: Path) -> dict[int, int]:
    """In bytes, by job. Empty if that takes too long."""
    command = ["du", "-kxd1", "."]
    try:
        found = subprocess.run(command, cwd=folder, capture_output=True, timeout=_MEASURING_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = (line.partition(b"\t./") for line in found.stdout.splitlines())
    return {int(name): int(size) << 10 for size, _, name in lines if name.isdigit()}


def _announce(transaction: Transaction, text: str, largest: StoredJob | None) -> None:
    concerns = (largest.job.owner, largest.job.request.budget_id, largest.job.id) if largest else ()
    transaction.announce(EventKind.NODE, text, *concerns)


def delete_expired(
    keep: Mapping[FileKind, Millis], database: Database, engine: Engine, loop: ControlLoop
) -> float:
    """Deletes old files, then old records. Returns the seconds until the next time.

    Files go first, so that this works on a full disk. Jobs, runs and changes are kept for good.
    """
    now = wall_clock()
    for files, length in keep.items():
        with database.reading() as connection:
            old = jobs.ended_before(connection, engine.files.jobs_with(files), now - length)
        for job_id in old:
            try:
                engine.files.discard(files, job_id)
            except OSError as error:
                log.warning("Could not delete the %s of job %s: %s", files, job_id, error)
        if old:
            log.info("Deleted the %s of %s.", files, counted(len(old), "old job"))
    if "logs" in keep:
        loop.change(_delete_old_records, now - keep["logs"])
    return max(SECOND, min([HOUR, *(length // 4 for length in keep.values())])) / SECOND


def _delete_old_records(transaction: Transaction, before: Millis) -> None:
    records.prune_events(transaction.connection, before)
    snapshots.delete_unused(transaction.connection, before)
    kept_variables.delete_old(transaction.connection, before)
    messages.delete_old(transaction.connection, before)
