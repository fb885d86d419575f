"""The state that the control loop publishes after each commit, from which reads are served."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from fairslice.clock import wall_clock
from fairslice.model.errors import Unavailable
from fairslice.scheduler import Scheduler
from fairslice.scheduler.follower import Follower, Update

T = TypeVar("T")
log = logging.getLogger(__name__)


class PublishedState:
    """The loop only appends, and the next reader applies. So neither waits for the other."""

    def __init__(self, follower: Follower, on_fault: Callable[[], None]) -> None:
        self._follower = follower
        self._on_fault = on_fault
        self._updates: deque[Update] = deque()
        self._reading = threading.Lock()
        self.is_broken = False
        """The loop must then publish the whole state again."""

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def read(self, question: Callable[[Scheduler], T]) -> T:
        with self._reading:
            self._catch_up()
            self._follower.advance(wall_clock())
            return question(self._follower)

    def _catch_up(self) -> None:
        try:
            for _ in range(0 if self.is_broken else len(self._updates)):
                self._follower.follow(self._updates.popleft())
        except Exception:
            log.exception("The published state is out of step, and will be built again.")
            self.is_broken = True
            self._on_fault()
        if self.is_broken:
            raise Unavailable("The server is reading its state again. Try again.")
