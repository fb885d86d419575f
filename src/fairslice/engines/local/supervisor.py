"""One detached process for each member. It outlives the server, and leaves the result in a file.

It starts once for every run, so it imports little, and only from the standard library.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
import warnings  # noqa: F401  os.execvpe imports it, and the job's user may be unable to.
from typing import TYPE_CHECKING, Any, NoReturn

from fairslice.clock import wall_clock
from fairslice.engines.local import processes, run_folder
from fairslice.engines.local.processes import become_user, exit_code_of
from fairslice.engines.local.run_folder import RunFolder, Spec
from fairslice.engines.local.shared_log import MemberOutput
from fairslice.engines.local.signals import SigtermDelivery, warn
from fairslice.execution.logs import LoggedOutput

if TYPE_CHECKING:
    from fairslice.engines.local.terminal import Terminal

_HEARTBEAT_SECONDS = 5.0
_KILL_AGAIN_SECONDS = 0.02
_DELIVER_AGAIN_SECONDS = 0.05
_WRITE_AGAIN_SECONDS = 0.5
_NEVER = float("inf")
_NOT_FOUND, _CANNOT_RUN = 127, 126


def main() -> None:
    """Fork a supervisor for each of the specs on standard input."""
    specs: list[Spec] = json.load(sys.stdin)
    locks = {lock for spec in specs for lock in spec["locks"]}
    for spec in specs:
        if os.fork() == 0:
            for lock in locks.difference(spec["locks"]):
                os.close(lock)
            _supervise(spec)
            return
    os._exit(0)


def _supervise(spec: Spec) -> None:
    folder = RunFolder(spec["folder"])
    for lock in spec["locks"]:
        os.set_inheritable(lock, False)
    supervisor = Supervisor(folder, spec)
    launched = {"boot_id": run_folder.boot_id(), "pid": os.getpid()}
    _write_when_possible(folder, run_folder.LAUNCHED, launched, durable=False)
    _write_when_possible(folder, run_folder.RESULT, supervisor.run(), durable=True)
    run_folder.wake(os.path.dirname(folder.path))


def _write_when_possible(
    folder: RunFolder, name: str, content: dict[str, Any], durable: bool
) -> None:
    """On a full disk, the start waits and the exit code is kept until there is room."""
    while True:
        try:
            return folder.write(name, content, durable)
        except FileNotFoundError:
            sys.exit()
        except OSError:
            time.sleep(_WRITE_AGAIN_SECONDS)


class Supervisor:
    def __init__(self, folder: RunFolder, spec: Spec) -> None:
        self._folder = folder
        self._spec = spec
        self._output = _open_output(folder, spec)
        self._wakeup = run_folder.open_wakeup(folder.path)
        self._main_pid = 0
        self._exit_code: int | None = None
        self._had_notice = self._forced = False
        self._notice: SigtermDelivery | None = None
        self._terminate_at = self._kill_at = _NEVER
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS
        self._unannounced: dict[str, Any] | None = None
        self._detail = ""
        self._memory = processes.PeakMemory()

    def run(self) -> dict[str, Any]:
        processes.adopt_orphans()
        found = self._start_warnings() + self._spec["warnings"]
        if self._folder.has(run_folder.NOTICE) or self._folder.has(run_folder.KILL):
            processes.signal_children(signal.SIGKILL)
            return {"at": wall_clock(), "exit_code": None, "had_notice": True, "detail": ""}
        self._main_pid, self._detail = _spawn(self._spec, self._output.job_end)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._detail:
            self._output.say(self._detail)
        else:
            self._unannounced = {"at": wall_clock(), "warnings": found}
            self._announce_start()
        while self._reap():
            self._send_due_signals()
            self._wait()
        ended_at = wall_clock()
        self._output.finish()
        return {
            "at": ended_at,
            "exit_code": self._exit_code,
            "had_notice": self._had_notice,
            "forced": self._forced,
            "detail": self._detail or self._out_of_memory(),
            "peak_memory_mib": self._memory.mib,
        }

    def _start_warnings(self) -> list[str]:
        if not (self._spec["check_checkpoints"] or self._spec["check_git"]):
            return []
        from fairslice.engines.local.start_checks import warnings_for

        return warnings_for(self._spec)

    def _announce_start(self) -> None:
        """On a full disk it is tried again with each heartbeat."""
        if self._unannounced:
            try:
                self._folder.write(run_folder.STARTED, self._unannounced)
            except OSError:
                return
            self._unannounced = None
            run_folder.wake(os.path.dirname(self._folder.path))

    def _reap(self) -> bool:
        """Return whether any of the job's processes is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._main_pid and self._exit_code is None:
                code = exit_code_of(status)
                self._exit_code = self._notice.exit_code(pid, code) if self._notice else code
                # After notice, what the main process leaves behind keeps the grace.
                if self._had_notice:
                    self._terminate_at = 0
                else:
                    self._kill_at = 0

    def _send_due_signals(self) -> None:
        now = time.monotonic()
        if self._exit_code is None and not self._had_notice and self._folder.has(run_folder.NOTICE):
            self._take_notice(now)
        if now >= self._terminate_at:
            self._terminate(now)
        if self._folder.has(run_folder.KILL):
            self._had_notice, self._kill_at = True, 0
        if now >= self._kill_at:
            # Their children become ours, and are killed on the next round.
            processes.signal_children(signal.SIGKILL)
            self._forced = True
        if now >= self._heartbeat_at:
            self._heartbeat()

    def _take_notice(self, now: float) -> None:
        self._had_notice = True
        self._terminate_at = now + self._spec["sigterm_after"]
        self._kill_at = min(self._kill_at, now + self._spec["sigkill_after"])
        name = self._spec["warn_signal"]
        if name and not warn(signal.Signals[f"SIG{name}"]):
            self._output.say(f"no process of this job catches SIG{name}, so none was sent it")

    def _terminate(self, now: float) -> None:
        if self._notice is None:
            self._notice = SigtermDelivery(self._main_pid, self._kill_at - now, self._has_finished)
            if self._output.is_attached:
                # Its owner has been told to save, and must not lose an editor to SIGTERM.
                self._notice.signal_main_only()
        self._notice.deliver()
        self._terminate_at = time.monotonic() + _DELIVER_AGAIN_SECONDS

    def _has_finished(self) -> bool:
        return self._folder.mark().endswith(self._spec["finished_mark"])

    def _heartbeat(self) -> None:
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS
        self._announce_start()
        self._memory.sample()
        try:
            os.utime(self._folder.file(run_folder.LAUNCHED))
        except FileNotFoundError:
            self._kill_at = 0  # The data folder was deleted, so nobody could ever stop this run.
        except OSError:
            return

    def _wait(self) -> None:
        due = min(self._kill_at, self._heartbeat_at, self._terminate_at)
        self._output.wait(self._wakeup, max(_KILL_AGAIN_SECONDS, due - time.monotonic()))
        run_folder.drain_wakeup(self._wakeup)

    def _out_of_memory(self) -> str:
        """The kernel counts the processes that it killed at the memory limit."""
        if not self._exit_code or not self._spec["oom_file"]:
            return ""
        try:
            with open(self._spec["oom_file"]) as file:
                counts = dict(line.split() for line in file)
        except OSError:
            return ""
        if counts.get("oom_kill", "0") == "0":
            return ""
        return f"It ran out of its {self._spec['memory_mib']} MiB of memory. Raise --memory."


def _open_output(folder: RunFolder, spec: Spec) -> LoggedOutput | Terminal:
    if spec["interactive"]:
        from fairslice.engines.local.terminal import Terminal

        return Terminal(folder.path)
    if spec["log_label"]:
        return MemberOutput(spec["log_folder"], spec["max_log_bytes"], spec["log_label"])
    return LoggedOutput(spec["log_folder"], spec["max_log_bytes"])


def _spawn(spec: Spec, output: int) -> tuple[int, str]:
    """Return the process id, and why the program could not be started if it could not."""
    failure_read, failure_write = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_job(spec, output, failure_write)
    os.close(failure_write)
    with open(failure_read, encoding="utf-8", errors="replace") as failure:
        return pid, failure.read()


def _become_job(spec: Spec, output: int, failure: int) -> NoReturn:
    doing, exit_code = "set the job up", _CANNOT_RUN
    try:
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        if spec["interactive"]:
            os.login_tty(os.dup(output))
        else:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
        if spec["uid"] != os.geteuid():
            # So that the job can open /dev/stdout.
            os.fchown(output, spec["uid"], spec["gid"])
        if spec["killed_first"]:
            processes.be_killed_first()
        become_user(spec)
        os.umask(spec["umask"])

        # Nothing that the submitter named is touched above this line.
        checkpoints = spec["environment"]["FAIRSLICE_CHECKPOINT_DIR"]
        if not os.access(checkpoints, os.W_OK):
            os.write(2, f"fairslice: this user cannot write to {checkpoints}\n".encode())
        doing = f"enter the folder {spec['directory']}"
        os.chdir(spec["directory"])
        doing, exit_code = f"run {spec['command'][0]}", _NOT_FOUND
        os.execvpe(spec["command"][0], spec["command"], spec["environment"])
    except OSError as error:
        exit_code = exit_code if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        os.write(failure, os.fsencode(f"Cannot {doing}: {error.strerror}."))
    finally:
        os._exit(exit_code)
