"""Who is served, who waits and who is refused. All of it is for one event loop."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.model.errors import TooBusy

_MAX_SERVED_PER_PERSON = 8
_MAX_WAITING_PER_PERSON = 200
_BURST_SECONDS = 2

SUBMISSIONS_SERVED, _MAX_SUBMISSIONS_SERVED = 8, 128
"""More would share a commit, but every read and cancel would share the CPU with them."""
_SECONDS_PER_SUBMISSION = 0.001
MAX_READS_UNDER_WAY = 4
MAX_WAITING_IN_BURST, MAX_WAITING_PAST_CAPACITY = 1000, 32
_MAX_WAITING_BYTES = 64 << 20
_MAX_WAIT_SECONDS = 10
_LONGEST_BURST_SECONDS = 2
_HALF_LIFE_SECONDS = 5
_PAST_CAPACITY = (
    "The server is getting more submissions than it can take, so this one was not accepted. "
    "Send it again in a moment."
)


@dataclass(slots=True)
class _TokenBucket:
    left: float
    counted_at: float
    in_flight: int = 0
    slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_SERVED_PER_PERSON)
    )


class RateLimiter:
    """Each person has a rate, and a few requests served at a time."""

    def __init__(self, per_second: int, what: str) -> None:
        self._per_second, self._what = per_second, what
        self._buckets: dict[str, _TokenBucket] = {}

    def count(self, person: str) -> _TokenBucket:
        now, burst = time.monotonic(), _BURST_SECONDS * self._per_second
        own = self._buckets.get(person) or self._buckets.setdefault(
            person, _TokenBucket(burst, now)
        )
        own.left = min(burst, own.left + (now - own.counted_at) * self._per_second)
        own.counted_at = now
        if own.left < 1:
            raise TooBusy(
                f"One person may make {self._per_second} {self._what} a second. Slow down."
            )
        if own.in_flight >= _MAX_WAITING_PER_PERSON:
            raise TooBusy(f"You have {own.in_flight} {self._what} waiting. Send fewer at a time.")
        own.left -= 1
        return own

    @asynccontextmanager
    async def slot_for(self, person: str) -> AsyncIterator[None]:
        own = self.count(person)
        own.in_flight += 1
        try:
            async with own.slots:
                yield
        finally:
            own.in_flight -= 1


class _Waiter(NamedTuple):
    is_admitted: asyncio.Future[bool]
    size: int


class SubmissionQueue:
    """A few submissions are served at a time, first those of whoever has sent the fewest jobs.

    A burst may wait in a long queue. One that does not empty shows that the server is past its
    capacity. It is then kept short, by refusing the latest submissions of the heaviest sender.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._queues: dict[str, deque[_Waiter]] = {}
        self._sent: dict[str, float] = defaultdict(float)
        """Each person's jobs, fading with time."""
        self._faded_at = self._empty_at = clock()
        self._served = self._places = self._bytes = self._reads = 0
        self.waiting = 0
        self.refused = 0

    @asynccontextmanager
    async def turn_for(
        self, person: str, size: int, commit_seconds: float = 0
    ) -> AsyncIterator[None]:
        """`size` is that of the request's body, which is in memory while it waits."""
        self._fade()
        # On a slow disk, as many more as can be prepared while a commit takes its time.
        more = int(commit_seconds / _SECONDS_PER_SUBMISSION)
        self._places = min(SUBMISSIONS_SERVED + more, _MAX_SUBMISSIONS_SERVED)
        if self._has_place and not self._queues:
            self._admit(person)
        elif not await self._wait(person, size):
            self.refused += 1
            raise TooBusy(_PAST_CAPACITY)
        try:
            yield
        finally:
            self._pass_turn_on()

    @contextmanager
    def beside_read(self) -> Iterator[None]:
        """Around a read that should be quick. When those pile up, submissions give way."""
        self._reads += 1
        try:
            yield
        finally:
            self._reads -= 1

    @property
    def _has_place(self) -> bool:
        return self._served < (1 if self._reads > MAX_READS_UNDER_WAY else self._places)

    def count_jobs(self, person: str, jobs: int) -> None:
        """Each submission counts as one job. This is for the rest of a job array."""
        self._sent[person] += jobs

    async def _wait(self, person: str, size: int) -> bool:
        loop = asyncio.get_running_loop()
        waiter = _Waiter(loop.create_future(), size)
        if not self.waiting:
            self._empty_at = self._clock()
        self._queues.setdefault(person, deque()).append(waiter)
        self.waiting, self._bytes = self.waiting + 1, self._bytes + size
        is_burst = self._clock() - self._empty_at < _LONGEST_BURST_SECONDS
        limit = MAX_WAITING_IN_BURST if is_burst else MAX_WAITING_PAST_CAPACITY
        while self.waiting > limit or self._bytes > _MAX_WAITING_BYTES:
            heaviest = max(self._queues, key=lambda p: self._sent[p] + len(self._queues[p]))
            self._answer(heaviest, self._queues[heaviest][-1], False)
        try:
            await asyncio.wait([waiter.is_admitted], timeout=_MAX_WAIT_SECONDS)
        except asyncio.CancelledError:
            if waiter.is_admitted.done() and waiter.is_admitted.result():
                self._pass_turn_on()
            raise
        finally:
            if not waiter.is_admitted.done():
                self._answer(person, waiter, False)
        return waiter.is_admitted.result()

    def _admit(self, person: str) -> None:
        self._served += 1
        self._sent[person] += 1

    def _pass_turn_on(self) -> None:
        self._served -= 1
        while self._queues and self._has_place:
            self._admit(lightest := min(self._queues, key=self._sent.__getitem__))
            self._answer(lightest, self._queues[lightest][0], True)

    def _answer(self, person: str, waiter: _Waiter, is_admitted: bool) -> None:
        self._queues[person].remove(waiter)
        if not self._queues[person]:
            del self._queues[person]
        self.waiting, self._bytes = self.waiting - 1, self._bytes - waiter.size
        waiter.is_admitted.set_result(is_admitted)

    def _fade(self) -> None:
        if (elapsed := self._clock() - self._faded_at) >= 1:
            self._faded_at += elapsed
            for person in self._sent:
                self._sent[person] *= 0.5 ** (elapsed / _HALF_LIFE_SECONDS)
