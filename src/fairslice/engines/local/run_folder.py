"""The files through which the engine and one supervisor talk, across server restarts.

A run has a folder for each member: JOB-RUN for the first, and JOB-RUN.RANK for the others.
A newer server meets the folders of older supervisors, so names and fields may only be added.
"""

import fcntl
import json
import os
from typing import Any, TypedDict

ASSIGNMENT = "assignment"
"""From the engine: the node, devices and cgroups that the member was given."""
FORKED = "forked"
"""From the engine, in the first member's folder, once it has started the supervisors."""
NOTICE = "notice"
KILL = "kill"
LAUNCHED = "launched"
"""From the supervisor, before it starts anything. Its time stamp is the supervisor's heartbeat."""
STARTED = "started"
RESULT = "result"
WAKEUP = "doorbell"
"""A FIFO on which the supervisor waits. The engine has one too, in the folder above."""
LEADER_LOCK = "fence"
"""In the folder above. It names the server that may act on the runs."""
TERMINAL = "terminal"
"""The socket of a shell's terminal."""
FINISHED = "finished"
"""The job's own file, in which it says that it has finished or wants to run again."""
_LOCK = "lock"
_LONGEST_MARK = 64


class Spec(TypedDict):
    """What a new supervisor reads from its standard input."""

    folder: str
    locks: list[int]
    """The descriptors to keep open for as long as it lives."""
    command: list[str]
    directory: str
    environment: dict[str, str]
    umask: int
    uid: int
    gid: int
    groups: list[int]
    interactive: bool
    warn_signal: str | None
    sigterm_after: float
    sigkill_after: float
    """Both in seconds from the notice."""
    finished_mark: str
    warnings: list[str]
    """For its owner. The two checks may add more."""
    check_checkpoints: bool
    check_git: bool
    submitted: int
    log_folder: str
    log_label: str
    """Goes before each line, if the log is shared with other members."""
    max_log_bytes: int
    cgroup_entries: list[str]
    oom_file: str | None
    memory_mib: int | None
    killed_first: bool
    """When the machine runs out of memory."""


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    def member(self, rank: int) -> "RunFolder":
        return RunFolder(f"{self.path}.{rank}") if rank else self

    def members(self) -> list["RunFolder"]:
        """By rank, beginning with this one."""
        found = [self]
        while os.path.isdir((following := self.member(len(found))).path):
            found.append(following)
        return found

    def make(self) -> None:
        os.makedirs(self.path, exist_ok=True)
        os.chmod(self.path, 0o711)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has(self, name: str) -> bool:
        return os.path.exists(self.file(name))

    def written_at(self, name: str) -> int | None:
        try:
            return os.stat(self.file(name)).st_mtime_ns // 1_000_000
        except FileNotFoundError:
            return None

    def read(self, name: str) -> dict[str, Any] | None:
        try:
            with open(self.file(name)) as file:
                return dict(json.load(file))
        except (FileNotFoundError, ValueError):
            return None

    def write(self, name: str, content: dict[str, Any], durable: bool = False) -> None:
        partial = self.file(f"{name}.partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(content, file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, self.file(name))

    def touch(self, name: str) -> None:
        os.close(os.open(self.file(name), os.O_WRONLY | os.O_CREAT, 0o600))

    def mark(self) -> str:
        """The end of the finished file. The runs of older servers have none."""
        try:
            with open(self.file(FINISHED), "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _LONGEST_MARK))
                return file.read(_LONGEST_MARK).decode(errors="replace").strip()
        except OSError:
            return ""

    def try_lock(self) -> int | None:
        """Return the lock's descriptor, unless a supervisor holds it. It dies with its holder."""
        descriptor = os.open(self.file(_LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor


def open_wakeup(folder: str) -> int:
    path = os.path.join(folder, WAKEUP)
    if not os.path.exists(path):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def wake(folder: str) -> None:
    """Nobody need be listening: the facts are in the files, and this only saves waiting."""
    try:
        descriptor = os.open(os.path.join(folder, WAKEUP), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return
    try:
        os.write(descriptor, b".")
    except OSError:
        pass
    finally:
        os.close(descriptor)


def drain_wakeup(wakeup: int) -> None:
    try:
        os.read(wakeup, 4096)
    except BlockingIOError:
        return


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
