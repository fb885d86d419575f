"""A run's output, in files named by their offset. The first and the newest are kept."""

import os
import select
import stat
from contextlib import suppress
from itertools import pairwise

_SEGMENTS = 8


def segment_size(max_bytes: int) -> int:
    return max(1, max_bytes // _SEGMENTS)


class LogWriter:
    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        self._segment_size = segment_size(max_bytes)
        self.offset = 0
        self._descriptor: int | None = None

    def resume(self) -> None:
        """Go on after what an earlier writer left."""
        for start in _segments(self._folder)[-1:]:
            self.offset = start + os.path.getsize(_path(self._folder, start))
            if self.offset % self._segment_size:
                self._descriptor = os.open(_path(self._folder, start), os.O_WRONLY | os.O_APPEND)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def write(self, data: bytes) -> None:
        try:
            while data:
                room = self._segment_size - self.offset % self._segment_size
                written = os.write(self._segment(), data[:room])
                self.offset += written
                data = data[written:]
                if written == room:
                    self.close()
        except OSError:
            pass  # A full disk costs output, never the job.

    def _segment(self) -> int:
        if self._descriptor is None:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            # The head, where a program prints its configuration, stays.
            oldest_kept = self.offset - (_SEGMENTS - 2) * self._segment_size
            for start, end in pairwise([*_segments(self._folder), self.offset]):
                if start and end <= oldest_kept:
                    os.unlink(_path(self._folder, start))
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._descriptor = os.open(_path(self._folder, self.offset), flags, 0o600)
        return self._descriptor


class LoggedOutput:
    """A pipe from the job into its log."""

    is_attached = False

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._log = LogWriter(folder, max_bytes)
        self._pipe, self.job_end = os.pipe()
        os.set_blocking(self._pipe, False)

    def say(self, line: str) -> None:
        self._log.write(f"fairslice: {line}\n".encode())

    def wait(self, wakeup: int, timeout: float) -> None:
        select.select([self._pipe, wakeup], [], [], timeout)
        self._copy()

    def finish(self) -> None:
        while self._copy():
            pass

    def _copy(self) -> bool:
        try:
            data = os.read(self._pipe, 1 << 16)
        except BlockingIOError:
            return False
        self._log.write(data)
        return bool(data)


def read_log(folder: str, offset: int, max_bytes: int) -> tuple[int, bytes]:
    """Return the first output at or after `offset` that is still kept, and where it begins."""
    for start in _segments(folder):
        try:
            if data := _read_segment(folder, start, max(0, offset - start), max_bytes):
                return max(offset, start), data
        except FileNotFoundError:
            if start not in _segments(folder):
                return read_log(folder, offset, max_bytes)
    return offset, b""


def log_size(folder: str) -> int:
    """With what has been dropped."""
    for start in _segments(folder)[-1:]:
        with suppress(FileNotFoundError):
            return start + os.lstat(_path(folder, start)).st_size
    return 0


def _read_segment(folder: str, start: int, position: int, max_bytes: int) -> bytes:
    """On Slurm the folder is the job's own, so a link in it must not show another's file."""
    if not stat.S_ISREG(os.lstat(_path(folder, start)).st_mode):
        return b""
    descriptor = os.open(_path(folder, start), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        is_own = os.stat(folder).st_uid in (os.geteuid(), os.fstat(descriptor).st_uid)
        return os.pread(descriptor, max_bytes, position) if is_own else b""
    finally:
        os.close(descriptor)


def _path(folder: str, start: int) -> str:
    return os.path.join(folder, f"{start}.log")


def _segments(folder: str) -> list[int]:
    try:
        stems = [name.removesuffix(".log") for name in os.listdir(folder)]
    except FileNotFoundError:
        return []
    return sorted(int(stem) for stem in stems if stem.isdigit())
