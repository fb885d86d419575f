"""Exact usage over a sliding window in which older use fades.

A run is two steps: its rate is added when it starts and taken away when it ends. With W the
integral of the fading weight, usage is rate * W(now) - old_rate * W(now - window) + offset.
All three are integers, so the order in which steps arrive cannot change a result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count

from fairslice.model.resources import MILLI
from fairslice.model.units import Millis

_RESOLUTION = 1 << 16
_HALF_LIVES_PER_EPOCH = 8


@dataclass(slots=True, eq=False)
class Meter:
    rate: int = 0
    old_rate: int = 0
    """The rate as it was at the far edge of the window."""
    offset: int = 0


class Ledger:
    def __init__(self, window: Millis, half_life: Millis | None, now: Millis) -> None:
        self._window = window
        self._half_life = half_life
        self._scale = _RESOLUTION * (half_life or 0) / math.log(2)
        self._steps: list[tuple[Millis, int, int, Sequence[Meter]]] = []
        self._later_steps: list[tuple[Millis, int, int, Sequence[Meter]]] = []
        self._serial = count()
        self._epoch = 0
        self.advance(now)

    def advance(self, now: Millis) -> list[Meter]:
        """Return the meters whose rate has changed, now or at the far edge of the window."""
        if self._half_life:
            self._move_epoch(now - now % (_HALF_LIVES_PER_EPOCH * self._half_life))
        self._now, self._edge = now, now - self._window
        self._unit, self._weight_now, self._weight_at_edge = self._factors(now)
        changed = self._retire_steps()
        while self._later_steps and self._later_steps[0][0] <= now:
            at, _, change, meters = heappop(self._later_steps)
            self.change_rate(meters, at, change)
            changed += meters
        return changed

    def change_rate(self, meters: Sequence[Meter], at: Millis, change: int) -> None:
        """Change the rate from `at` on, in thousandths of a GPU. `at` may be any time."""
        if at > self._now:
            heappush(self._later_steps, (at, next(self._serial), change, meters))
            return
        weighted = change * self._weight(at)
        for meter in meters:
            meter.rate += change
            meter.offset -= weighted
        heappush(self._steps, (at, next(self._serial), change, meters))
        if at <= self._edge:
            self._retire_steps()

    def charge(self, meters: Sequence[Meter], at: Millis, gpu_ms: int) -> None:
        self.change_rate(meters, at - 1, gpu_ms * MILLI)
        self.change_rate(meters, at, -gpu_ms * MILLI)

    def usage(self, meter: Meter) -> float:
        """GPU-milliseconds in the window, faded."""
        return self._unit * (
            meter.rate * self._weight_now - meter.old_rate * self._weight_at_edge + meter.offset
        )

    def usage_at(self, meter: Meter, at: Millis) -> float:
        """At a later time, if neither of its rates changes. On the way it only rises or falls."""
        unit, weight, weight_at_edge = self._factors(at)
        return unit * (meter.rate * weight - meter.old_rate * weight_at_edge + meter.offset)

    def _factors(self, at: Millis) -> tuple[float, int, int]:
        growth = 2 ** ((at - self._epoch) / self._half_life) if self._half_life else 1.0
        return 1 / (_RESOLUTION * MILLI * growth), self._weight(at), self._weight(at - self._window)

    def _weight(self, at: Millis) -> int:
        if not self._half_life:
            return at * _RESOLUTION
        growth: float = 2 ** ((at - self._epoch) / self._half_life)
        return int(self._scale * growth)

    def _retire_steps(self) -> list[Meter]:
        changed: list[Meter] = []
        while self._steps and self._steps[0][0] <= self._edge:
            at, _, change, meters = heappop(self._steps)
            weighted = change * self._weight(at)
            for meter in meters:
                meter.old_rate += change
                meter.offset += weighted
            changed += meters
        return changed

    def _move_epoch(self, epoch: Millis) -> None:
        """Weights double every half-life, so now and then they are measured from a later time."""
        if epoch == self._epoch:
            return
        before = [self._weight(step[0]) for step in self._steps]
        self._epoch = epoch
        for old_weight, (at, _, change, meters) in zip(before, self._steps, strict=True):
            correction = change * (old_weight - self._weight(at))
            for meter in meters:
                meter.offset += correction
