"""A run's use of its GPUs over time, in a bounded number of intervals."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from fairslice.model.runs import RunKey
from fairslice.model.units import SECOND, Millis

MAX_INTERVALS = 240


@dataclass(frozen=True, slots=True)
class Readings:
    """Of several GPUs, or several moments, added together."""

    count: int = 0
    total_percent: int = 0
    peak_memory_mib: int | None = None
    """Of one GPU."""

    def __add__(self, other: "Readings") -> "Readings":
        peaks = (each.peak_memory_mib for each in (self, other))
        return Readings(
            self.count + other.count,
            self.total_percent + other.total_percent,
            max((peak for peak in peaks if peak is not None), default=None),
        )

    @property
    def percent(self) -> int | None:
        return round(self.total_percent / self.count) if self.count else None


@dataclass(slots=True)
class GpuHistory:
    start: Millis
    gpu_memory_mib: int
    """How much the largest of its GPUs has."""
    step: Millis = 5 * SECOND
    intervals: dict[int, Readings] = field(default_factory=dict)
    """By their number from the start. Those in which nothing was read are missing."""

    def add(self, at: Millis, readings: Readings) -> None:
        while at - self.start >= MAX_INTERVALS * self.step:
            finer, self.intervals, self.step = self.intervals, {}, 2 * self.step
            for number, each in finer.items():
                self._add_to(number // 2, each)
        self._add_to(max(0, at - self.start) // self.step, readings)

    def _add_to(self, number: int, readings: Readings) -> None:
        self.intervals[number] = self.intervals.get(number, Readings()) + readings

    @property
    def total(self) -> Readings:
        return sum(self.intervals.values(), Readings())


@runtime_checkable
class GpuHistories(Protocol):
    """An optional extra of an engine."""

    def gpu_history(self, key: RunKey) -> GpuHistory | None:
        """None if its GPUs gave no readings, or its log has been deleted."""
