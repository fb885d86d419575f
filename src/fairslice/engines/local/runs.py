"""Following runs through the files that their members' supervisors write."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from fairslice.clock import wall_clock
from fairslice.engines.local import cgroups, run_folder
from fairslice.engines.local.machine import Occupancy
from fairslice.engines.local.run_folder import RunFolder
from fairslice.execution.events import EngineEvent, MemberFailed, RunEnded, RunStarted
from fairslice.execution.job_files import with_mark
from fairslice.execution.run_states import Ending
from fairslice.model.runs import Cause, RunKey, RunUsage

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Member:
    folder: RunFolder
    node: str
    gpu_ids: list[str]
    supervisor: int | None = None
    started: dict[str, Any] | None = None
    ending: Ending | None = None

    def read(self) -> None:
        if self.ending:
            return
        result, folder = _result_of(self.folder), self.folder
        self.supervisor = self.supervisor or (folder.read(run_folder.LAUNCHED) or {}).get("pid")
        self.started = self.started or folder.read(run_folder.STARTED)
        if result:
            self.ending, self.supervisor = _ending(result), None


@dataclass(slots=True)
class _Followed:
    members: list[_Member]
    started: bool = False
    is_failing: bool = False

    @property
    def gpu_ids(self) -> list[str]:
        return [gpu for member in self.members for gpu in member.gpu_ids]

    @property
    def supervisors(self) -> list[int]:
        return [member.supervisor for member in self.members if member.supervisor]

    def news(self, key: RunKey) -> Iterator[EngineEvent]:
        starts = [member.started for member in self.members if member.started]
        if not self.started and len(starts) == len(self.members):
            self.started = True
            warnings = tuple(starts[0].get("warnings", ()))
            yield RunStarted(key, max(start["at"] for start in starts), warnings)
        endings = [member.ending for member in self.members if member.ending]
        if len(endings) == len(self.members):
            ending = self._combined(endings) if len(endings) > 1 else endings[0]
            yield RunEnded(key, with_mark(ending, self.members[0].folder.mark()))
        elif not self.is_failing and (failed := [e for e in endings if e.exit_code != 0]):
            self.is_failing = True
            yield MemberFailed(key, _in_a_started_run(failed[0]).cause)

    def _combined(self, endings: list[Ending]) -> Ending:
        """The member that failed first speaks for the run: the others may have failed of that."""
        if any(each.cause is not Cause.REFUSED for each in endings):
            endings = list(map(_in_a_started_run, endings))
        rank = min(range(len(endings)), key=lambda n: (endings[n].exit_code == 0, endings[n].at))
        first, had_notice = endings[rank], any(each.had_notice for each in endings)
        if first.exit_code != 0:
            # It can lose a peer to the notice before its own supervisor has seen the notice.
            noticed_at = self.members[0].folder.written_at(run_folder.NOTICE)
            had_notice = first.had_notice or (noticed_at is not None and noticed_at <= first.at)
            if not had_notice and first.cause is Cause.EXITED and self.started:
                how = first.detail or f"It exited with code {first.exit_code}."
                words = f"Member {rank}, on {self.members[rank].node}, ended first. {how}"
                first = replace(first, detail=words)
        peaks = [each.usage.peak_memory_mib or 0 for each in endings if each.usage]
        return replace(
            first,
            usage=RunUsage(sum(peaks)) if len(peaks) == len(endings) else None,
            at=max(each.at for each in endings),
            had_notice=had_notice,
            forced=any(each.forced for each in endings),
        )


def _in_a_started_run(ending: Ending) -> Ending:
    """A refused run is started again, which must not happen once another member has run."""
    return replace(ending, cause=Cause.EXITED) if ending.cause is Cause.REFUSED else ending


class LocalRuns:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._followed: dict[RunKey, _Followed] = {}

    def folder(self, key: RunKey) -> RunFolder:
        """That of its first member."""
        return RunFolder(str(self._folder / f"{key.job_id}-{key.number}"))

    def existing(self) -> dict[RunKey, bool]:
        """Each run that was handed over, and whether it still goes on."""
        matches = (re.fullmatch(r"(\d+)-(\d+)", name) for name in os.listdir(self._folder))
        keys = [RunKey(int(match[1]), int(match[2])) for match in matches if match]
        return {
            key: any(_is_supervised(m) and not m.has(run_folder.RESULT) for m in folder.members())
            for key in keys
            if was_handed_over(folder := self.folder(key))
        }

    def find_all(self) -> set[RunKey]:
        self._followed.clear()
        for key in self.existing():
            self.follow(key)
        return set(self._followed)

    def follow(self, key: RunKey) -> None:
        members = []
        for folder in self.folder(key).members():
            assignment = folder.read(run_folder.ASSIGNMENT) or {}
            members.append(_Member(folder, assignment.get("node", ""), assignment.get("gpus", [])))
        self._followed[key] = _Followed(members)

    def end_unstarted(self, key: RunKey, result: dict[str, Any]) -> None:
        for folder in self.folder(key).members():
            folder.write(run_folder.RESULT, {"at": wall_clock(), **result})
        self.follow(key)
        run_folder.wake(str(self._folder))

    def forget(self, key: RunKey) -> None:
        self._followed.pop(key, None)
        for folder in reversed(self.folder(key).members()):
            cgroups.remove((folder.read(run_folder.ASSIGNMENT) or {}).get("cgroups", ()))
            shutil.rmtree(folder.path, ignore_errors=True)

    def occupancy(self) -> Occupancy:
        return Occupancy(
            {gpu: key.job_id for key, run in self._followed.items() for gpu in run.gpu_ids},
            {pid for run in self._followed.values() for pid in run.supervisors},
        )

    def started(self) -> Iterator[tuple[RunKey, list[str], list[int]]]:
        """Each with its devices and its supervisors' process ids."""
        for key, run in self._followed.items():
            if run.started and run.supervisors:
                yield key, run.gpu_ids, run.supervisors

    def collect(self) -> list[EngineEvent]:
        events: list[EngineEvent] = []
        for key, run in list(self._followed.items()):
            try:
                for member in run.members:
                    member.read()
            except OSError as error:
                log.warning("Cannot follow job %s: %s", key.job_id, error)
                continue
            events += run.news(key)
            if all(member.ending for member in run.members):
                del self._followed[key]
        return events


def _is_supervised(folder: RunFolder) -> bool:
    if (lock := folder.try_lock()) is not None:
        os.close(lock)
    return lock is None


def was_handed_over(folder: RunFolder) -> bool:
    """If not, nothing has been started from this folder and nothing will be."""
    signs = (run_folder.FORKED, run_folder.LAUNCHED, run_folder.RESULT)
    return any(_is_supervised(each) or any(map(each.has, signs)) for each in folder.members())


def _result_of(folder: RunFolder) -> dict[str, Any] | None:
    # The lock first: a supervisor writes its result before it lets go.
    supervised = _is_supervised(folder)
    if (result := folder.read(run_folder.RESULT)) or supervised:
        return result
    if not folder.has(run_folder.LAUNCHED):
        detail = "Its supervisor process could not start."
        result = {"at": wall_clock(), "cause": Cause.REFUSED, "detail": detail}
    elif (result := _result_without_supervisor(folder)) is None:
        return None
    result["had_notice"] = folder.has(run_folder.NOTICE)
    folder.write(run_folder.RESULT, result)
    return result


def _ending(result: dict[str, Any]) -> Ending:
    return Ending(
        at=result["at"],
        exit_code=result.get("exit_code"),
        had_notice=result.get("had_notice", False),
        cause=Cause(result.get("cause", Cause.EXITED)),
        detail=result.get("detail", ""),
        forced=result.get("forced", False),
        usage=RunUsage(result["peak_memory_mib"]) if "peak_memory_mib" in result else None,
    )


def _result_without_supervisor(folder: RunFolder) -> dict[str, Any] | None:
    """Kill what is left of the run. Return its result once nothing is, and None until then."""
    launched = folder.read(run_folder.LAUNCHED) or {}
    if launched.get("boot_id") != run_folder.boot_id():
        last_beat = folder.written_at(run_folder.LAUNCHED) or wall_clock()
        return {"at": last_beat, "cause": "node_failed", "detail": "The machine restarted."}
    leftovers = _leftovers(folder)
    for process in leftovers:
        with suppress(psutil.Error):
            process.kill()
    if leftovers:
        return None
    return {"at": wall_clock(), "forced": True, "detail": "Its supervisor process was killed."}


def _leftovers(folder: RunFolder) -> list[psutil.Process]:
    """Processes in the member's cgroups, and those whose environment names its folder."""
    members: set[int] = set()
    for cgroup in (folder.read(run_folder.ASSIGNMENT) or {}).get("cgroups", ()):
        with suppress(OSError):
            members.update(map(int, Path(cgroup, "cgroup.procs").read_text().split()))
    mark, found = folder.file(run_folder.NOTICE), []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid in members or process.environ().get("FAIRSLICE_NOTICE_FILE") == mark:
                found += [process, *process.children(recursive=True)]
    return found
