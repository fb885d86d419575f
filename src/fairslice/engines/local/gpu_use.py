"""Records how each run uses its GPUs, in a file that is kept and deleted with the run's log."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from fairslice.engines.local.gpus import GpuReading
from fairslice.engines.local.machine import LocalMachine
from fairslice.execution.events import EngineEvent, RunEnded
from fairslice.execution.gpu_history import GpuHistory, Readings
from fairslice.execution.job_files import JobFolders
from fairslice.formats.files import write_private
from fairslice.model.runs import RunKey, RunUsage
from fairslice.model.units import SECOND, Millis

_SAVE_EVERY = 5 * SECOND


class GpuUse:
    def __init__(self, machine: LocalMachine, files: JobFolders) -> None:
        self._machine = machine
        self._files = files
        self._runs: dict[RunKey, GpuHistory] = {}
        self._saved_at: Millis = 0

    def sample(self, runs: Iterable[tuple[RunKey, Sequence[str], object]], now: Millis) -> None:
        """An MPS slot has no readings of its own."""
        for key, device_ids, _ in () if self._machine.is_virtual else runs:
            devices = map(self._machine.devices.get, device_ids)
            gpus = [gpu for gpu in devices if gpu and gpu.slot is None]
            read = sum((_counted(self._machine.monitor.reading(gpu)) for gpu in gpus), Readings())
            if read == Readings():
                continue
            if key not in self._runs:
                size = max(gpu.memory_mib for gpu in gpus)
                self._runs[key] = self.saved(key) or GpuHistory(now, size)
            self._runs[key].add(now, read)
        if abs(now - self._saved_at) >= _SAVE_EVERY:
            self._saved_at = now
            for key, history in self._runs.items():
                self._save(key, history)

    def added_to(self, event: EngineEvent) -> EngineEvent:
        if not isinstance(event, RunEnded):
            return event
        if history := self._runs.pop(event.key, None):
            self._save(event.key, history)
        elif not (history := self.saved(event.key)):
            return event
        usage = (event.ending.usage or RunUsage())._replace(
            gpu_percent=history.total.percent,
            peak_gpu_memory_mib=history.total.peak_memory_mib or None,
        )
        return replace(event, ending=replace(event.ending, usage=usage))

    def saved(self, key: RunKey) -> GpuHistory | None:
        """For any thread."""
        try:
            return msgspec.json.decode(self._file(key).read_bytes(), type=GpuHistory)
        except (OSError, msgspec.DecodeError):
            return None

    def _save(self, key: RunKey, history: GpuHistory) -> None:
        with suppress(OSError):  # A full disk costs readings, never the watch over the runs.
            os.makedirs(self._files.log_folder(key), 0o700, exist_ok=True)
            write_private(self._file(key), msgspec.json.encode(history).decode())

    def _file(self, key: RunKey) -> Path:
        return Path(self._files.log_folder(key), "gpu-use.json")


def _counted(reading: GpuReading) -> Readings:
    sizes = [each.memory_mib for each in reading.processes or () if each.memory_mib is not None]
    # A driver may list processes and not know their memory.
    held = sum(sizes) if sizes or reading.processes == [] else None
    return Readings(int(reading.utilization is not None), reading.utilization or 0, held)
