"""The local engine: gives out this machine's devices, and watches what becomes of them."""

import logging
import os
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from fairslice.clock import wall_clock
from fairslice.engines.local import cgroups, run_folder
from fairslice.engines.local.gpu_use import GpuUse
from fairslice.engines.local.gpus import GpuSource
from fairslice.engines.local.launcher import Launcher
from fairslice.engines.local.leader_lock import Deposed, LeaderLock
from fairslice.engines.local.machine import IdleDetector, LocalMachine, lasting_host_name
from fairslice.engines.local.runs import LocalRuns, was_handed_over
from fairslice.execution.engine import Emit, ExpectedState, ObservedState
from fairslice.execution.events import EngineEvent
from fairslice.execution.gpu_history import GpuHistory
from fairslice.execution.job_files import JobFolders
from fairslice.execution.launch import Assignment
from fairslice.execution.unix_users import find_unix_user
from fairslice.local_sockets import connect_unix, loopback_id
from fairslice.model.errors import Conflict, Forbidden, InvalidInput
from fairslice.model.jobs import Job
from fairslice.model.launch import Launch
from fairslice.model.nodes import Node
from fairslice.model.runs import Cause, Run, RunKey
from fairslice.model.units import Millis
from fairslice.model.views import StrangerView

_POLL_SECONDS = 0.5
_LISTENING = "0A"
_FRESH_ENOUGH: Millis = 20
log = logging.getLogger(__name__)


class LocalEngine:
    is_shadow = False

    def __init__(
        self,
        data_dir: Path,
        source: GpuSource,
        max_log_bytes: int,
        mps_slots: Mapping[int, int],
        on_deposed: Callable[[], None],
        host: str,
    ) -> None:
        self._host = host
        self._machine = LocalMachine(lasting_host_name(data_dir), source, mps_slots)
        self.files = JobFolders(data_dir)
        self.files.prepare()
        self._launcher = Launcher(self.files, self._machine, cgroups.discover(), max_log_bytes)
        self.isolation = _describe_isolation(self._launcher.cgroups, self._machine)
        self.network = loopback_id()
        self._runs_dir = data_dir / "runs"
        self._lock = LeaderLock(self._runs_dir / run_folder.LEADER_LOCK, on_deposed)
        self._wakeup = run_folder.open_wakeup(str(self._runs_dir))

        self._runs = LocalRuns(self._runs_dir)
        self._idleness = IdleDetector(self._machine)
        self._gpu_use = GpuUse(self._machine, self.files)
        self._nodes: list[Node] = []
        self._refreshed_at = 0
        self._forking: list[subprocess.Popen[bytes]] = []
        self._emit: Emit = lambda _: None
        self._idle_after: Callable[[], Millis | None] = lambda: None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="local-engine", daemon=True)

    def detect_idleness(self, idle_after: Callable[[], Millis | None]) -> None:
        self._idle_after = idle_after

    def watch(self, emit: Emit) -> None:
        self._emit = emit
        self._watcher.start()

    def close(self) -> None:
        self._closing.set()
        run_folder.wake(str(self._runs_dir))
        if self._watcher.is_alive():
            self._watcher.join()
        self._machine.monitor.close()
        os.close(self._wakeup)
        self._lock.close()

    def observe(self, expected: ExpectedState) -> ObservedState:
        with self._lock.held():
            runs, events = self._runs.find_all(), self._collect()
            self._idleness = IdleDetector(self._machine)
            self._nodes = self._machine.nodes(self._runs.occupancy())
            return ObservedState(self._nodes, runs, events)

    def existing_runs(self) -> Mapping[RunKey, bool]:
        with self._lock.held():
            return self._runs.existing()

    def check_launch(self, launch: Launch) -> list[EngineEvent]:
        if launch.image:
            raise InvalidInput("--image: this server runs jobs as processes. Leave it out.")
        find_unix_user(launch.unix_user)
        if abs(wall_clock() - self._refreshed_at) < _FRESH_ENOUGH:
            return []
        self._refreshed_at = wall_clock()
        self._machine.monitor.refresh()
        with self._lock.held():
            # They are sent too, or an older event that is still on its way would undo them.
            self._send(changes := self._node_changes())
        return changes

    def start(self, assignment: Assignment) -> None:
        folder = self._runs.folder(assignment.run.key)
        with self._lock.held():
            folder.make()
            if was_handed_over(folder) or (lock := folder.try_lock()) is None:
                return
            try:
                self._launch(assignment, lock)
            finally:
                os.close(lock)

    def _launch(self, assignment: Assignment, lock: int) -> None:
        run = assignment.run
        self._machine.monitor.refresh()
        if (gpus := self._machine.pick(run.parts, self._runs.occupancy())) is None:
            detail = "A process outside fairslice took its GPUs first, or one of them failed."
            self._nodes = []  # Whatever was last reported, the scheduler's picture is wrong.
            self._runs.end_unstarted(run.key, {"cause": Cause.REFUSED, "detail": detail})
            return
        try:
            folder = self._runs.folder(run.key)
            self._forking.append(self._launcher.launch(assignment, gpus, folder, lock))
            self._runs.follow(run.key)
            folder.touch(run_folder.FORKED)
        except Forbidden as refusal:
            self._runs.end_unstarted(run.key, {"detail": str(refusal)})

    def give_notice(self, run: Run) -> None:
        self._message(run.key, run_folder.NOTICE)

    def kill(self, key: RunKey) -> None:
        self._message(key, run_folder.KILL)

    def _message(self, key: RunKey, message: str) -> None:
        folder = self._runs.folder(key)
        with self._lock.held():
            folder.make()
            for member in folder.members():
                member.touch(message)
            for member in folder.members():
                run_folder.wake(member.path)
            if not was_handed_over(folder):
                self._runs.end_unstarted(key, {"had_notice": True})

    def forget(self, key: RunKey) -> None:
        with self._lock.held():
            self._runs.forget(key)

    def checkpoint_dir(self, job: Job) -> str:
        return self.files.checkpoint_dir(job.id)

    def open_terminal(self, key: RunKey) -> socket.socket:
        return connect_unix(self._runs.folder(key).file(run_folder.TERMINAL))

    def open_port(self, key: RunKey, launch: Launch, port: int) -> socket.socket:
        return _connect(port, find_unix_user(launch.unix_user).uid)

    def host_of(self, key: RunKey) -> str | None:
        return self._host

    def fault(self, node: str) -> str | None:
        self._machine.monitor.refresh_fully()
        return self._machine.fault(node)

    def gpu_faults(self, node: str) -> str | None:
        return self._machine.gpu_faults(node)

    def clear_errors(self, node: str) -> None:
        self._machine.clear_errors(node)

    def under_repair(self, node: str) -> AbstractContextManager[None]:
        return self._machine.monitor.released()

    def gpu_history(self, key: RunKey) -> GpuHistory | None:
        return self._gpu_use.saved(key)

    def strangers(self) -> list[StrangerView]:
        with self._lock.held():
            return list(self._machine.strangers(self._runs.occupancy()))

    def _watch(self) -> None:
        while not self._closing.is_set():
            select.select([self._wakeup], [], [], _POLL_SECONDS)
            run_folder.drain_wakeup(self._wakeup)
            try:
                with self._lock.held():
                    self._forking = [each for each in self._forking if each.poll() is None]
                    if events := self._collect():
                        # Or the processes of a run that has just ended would count as foreign.
                        self._machine.monitor.refresh()
                    self._send([*events, *self._node_changes()])
                    self._gpu_use.sample(self._runs.started(), wall_clock())
                    started, after = self._runs.started(), self._idle_after()
                    self._send([*self._idleness.sample(started, wall_clock(), after)])
            except Deposed:
                return
            except Exception:
                log.exception("Could not read the state of the runs; trying again.")

    def _collect(self) -> list[EngineEvent]:
        return list(map(self._gpu_use.added_to, self._runs.collect()))

    def _send(self, events: list[EngineEvent]) -> None:
        if events:
            self._emit(events)

    def _node_changes(self) -> list[EngineEvent]:
        before, self._nodes = self._nodes, self._machine.nodes(self._runs.occupancy())
        return [node for node in self._nodes if node not in before]


def _describe_isolation(available: cgroups.Cgroups, machine: LocalMachine) -> str:
    memory = "enforced" if available.memory else "advisory"
    has_files = any(map(os.path.exists, machine.source.device_files.values()))
    devices = "enforced" if available.devices and has_files else "advisory"
    if devices == "enforced" and any(gpu.sliced for gpu in machine.devices.values()):
        devices += " between whole GPUs only"
    return f"devices {devices}, memory {memory}"


def _connect(port: int, uid: int) -> socket.socket:
    """Jobs share the machine's ports, and what a browser sends must not go to another user."""
    owners = set(_listeners(port))
    if owners - {uid}:
        raise Conflict(f"Port {port} is in use by somebody else on that machine. Choose another.")
    for host in ("127.0.0.1", "::1") if owners else ():
        with suppress(OSError):
            return socket.create_connection((host, port), timeout=5)
    raise Conflict(f"Nothing in the shell listens on localhost:{port} yet.")


def _listeners(port: int) -> Iterator[int]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as file:
            for fields in map(str.split, file):
                if fields[3] == _LISTENING and int(fields[1].rpartition(":")[2], 16) == port:
                    yield int(fields[7])
