"""Looking again and again at which runs exist, without asking fairslice."""

import threading
import time
from collections.abc import Callable

from fairslice.clock import wall_clock


class Witness:
    def __init__(self, live_runs: Callable[[], set[str] | None]) -> None:
        self._live_runs = live_runs
        self.looks: list[tuple[int, int, list[str]]] = []
        """When each began and ended, and the runs that it found."""
        self.boot_times: set[int] = set()
        """There is more than one if the clock has been set."""
        self.seen: set[str] = set()
        self.last_new_run = time.monotonic()

    @property
    def sees_runs(self) -> bool:
        return bool(self.looks and self.looks[-1][2])

    def watch(self, pause: float, done: threading.Event) -> None:
        while not done.wait(pause):
            self.look()

    def look(self) -> None:
        before = wall_clock()
        if (runs := self._live_runs()) is not None:
            self.looks.append((before, wall_clock(), sorted(runs)))
            if runs - self.seen:
                self.seen, self.last_new_run = self.seen | runs, time.monotonic()
        # A pause between the two readings can only make their difference smaller.
        readings = (time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) for _ in range(5))
        self.boot_times.add(int(max(readings) * 1000))
