"""Rounds the times of a long simulation, so that many events share one scheduling cycle.

A cycle costs the same for one event as for dozens. Forecasts use this, and replays of traces don't.
"""

from fairslice.model.runs import Run
from fairslice.model.units import NEVER, Millis

_STEPS_IN_A_RUN = 4


class CoarseTime:
    """Steps are powers of two, so that the times of a coarse step are also those of a finer one."""

    def __init__(self, origin: Millis, step: Millis = 0, growth: float = 0) -> None:
        """The step is up to `step`, plus `growth` times the distance from `origin`."""
        self._origin, self._step, self._growth = origin, step, growth
        self._surplus = 0
        """The GPU-milliseconds that rounding has added to runs so far."""

    def end_of(self, run: Run, at: Millis, now: Millis) -> Millis:
        """Rounded up or down, whichever keeps the total GPU time nearer to the truth."""
        if at >= NEVER:
            return at
        before, after = self._around(at, (at - run.assigned_at) // _STEPS_IN_A_RUN)
        choices = (before, after) if before >= now else (after,)
        chosen = min(choices, key=lambda each: abs(self._surplus + (each - at) * run.gpus))
        self._surplus += (chosen - at) * run.gpus
        return chosen

    def rounded_up(self, at: Millis) -> Millis:
        return at if at >= NEVER else self._around(at, NEVER)[1]

    def _around(self, at: Millis, longest_step: Millis) -> tuple[Millis, Millis]:
        distance = at - self._origin
        longest = min(longest_step, self._step + int(self._growth * distance))
        step = 1 << max(1, longest).bit_length() - 1
        return at - distance % step, at + -distance % step
