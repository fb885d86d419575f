"""Slow answers, computed in the background so that a page need not wait for them."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from math import inf
from typing import Annotated, Any, NamedTuple, TypeVar

from cachetools import LRUCache
from fastapi import Depends, Request

T = TypeVar("T")
_MAX_WAIT_SECONDS = 0.25
_MAX_ENTRIES = 200


class _CachedAnswer(NamedTuple):
    started_at: float
    future: Future[Any]
    previous: Any
    asked_at: float

    @property
    def answer(self) -> Any:
        has_result = self.future.done() and not self.future.exception()
        return self.future.result() if has_result else self.previous


class BackgroundCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[Hashable, _CachedAnswer](_MAX_ENTRIES)

    def latest(self, key: Hashable) -> Any:
        """Without computing it again."""
        with self._lock:
            entry = self._entries.get(key)
        return entry.answer if entry else None

    def get(
        self, key: Hashable, fresh_seconds: float, work: Callable[[], T], kept_seconds: float = inf
    ) -> T | None:
        """The latest answer, or None while the first is being computed.

        One that nobody has asked for in `kept_seconds` is not shown while it is computed again.
        """
        now = time.monotonic()
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or (entry.future.done() and entry.started_at + fresh_seconds < now):
                kept = entry.answer if entry and now < entry.asked_at + kept_seconds else None
                entry = _CachedAnswer(now, _in_thread(work), kept, now)
            self._entries[key] = entry._replace(asked_at=now)
        if entry.answer is None:
            wait([entry.future], _MAX_WAIT_SECONDS)
        answer: T | None = entry.answer
        return answer


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, since an executor's threads would hold up the server's exit."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="page-cache", daemon=True).start()
    return future


async def _cache(request: Request) -> BackgroundCache:
    cache: BackgroundCache = request.app.state.cache
    return cache


Cache = Annotated[BackgroundCache, Depends(_cache)]
