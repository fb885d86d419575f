"""Work beside the control loop: periodic tasks in threads, and slow queries in processes."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import URL

from fairslice.model.errors import TooBusy, Unavailable
from fairslice.store.database import Database

_RETRY_SECONDS = 2.0
log = logging.getLogger(__name__)
T = TypeVar("T")


class PeriodicTask:
    """A thread that calls one function again and again."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        """`step` returns the seconds until it should next be called."""
        self._step = step
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """A step under way is not waited for: it can change nothing without the control loop."""
        self._stopping = True
        self.wake()

    def _run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            try:
                pause = self._step()
            except Unavailable:
                pause = _RETRY_SECONDS
            except Exception:
                log.exception("The task '%s' failed, and will be tried again.", self._thread.name)
                pause = 10 * _RETRY_SECONDS
            self._woken.wait(pause)


class WorkerPool:
    """Its processes start when they are first needed, and give way to the server for the CPU."""

    def __init__(self, url: URL, work: str, processes: int, max_calls: int) -> None:
        """`max_calls` may be under way or waiting. `work` names them in a refusal."""
        self._url, self._work, self._processes = url, work, processes
        self._slots = threading.Semaphore(max_calls)
        self._lock = threading.Lock()
        self._pool: ProcessPoolExecutor | None = None

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """`work` is given a Database before the arguments."""
        return self.run_each(work, [arguments])[0]

    def run_each(self, work: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Like `run`, side by side for each tuple of arguments."""
        if not self._slots.acquire(blocking=False):
            raise TooBusy(f"The server has too many {self._work} to make. Try again soon.")
        try:
            with self._lock:
                self._pool = self._pool or ProcessPoolExecutor(
                    self._processes, multiprocessing.get_context("spawn"), _start_worker
                )
                answers = [self._pool.submit(_work, self._url, work, each) for each in calls]
            return [answer.result() for answer in answers]
        except BrokenExecutor:
            self.close()
            raise Unavailable("The server's worker process died. Try again.") from None
        finally:
            self._slots.release()

    def close(self) -> None:
        with self._lock:
            if self._pool:
                # Before Python 3.14, no public call ends a worker that is busy.
                for worker in list(self._pool._processes.values()):
                    worker.kill()
                self._pool.shutdown(wait=False)
            self._pool = None


class Workers:
    """Each kind of slow work has its own processes, so that none waits for another kind."""

    def __init__(self, url: URL) -> None:
        self.estimates = WorkerPool(url, "estimates", processes=2, max_calls=8)
        self.reports = WorkerPool(url, "reports", processes=2, max_calls=8)
        self.replays = WorkerPool(url, "replays", processes=2, max_calls=6)
        self.backups = WorkerPool(url, "backups", processes=1, max_calls=2)
        self.plans = WorkerPool(url, "plans", processes=1, max_calls=1)

    def close(self) -> None:
        for pool in (self.estimates, self.reports, self.replays, self.backups, self.plans):
            pool.close()


def _start_worker() -> None:
    def exit_with_the_server() -> None:
        if server := multiprocessing.parent_process():
            server.join()
            os._exit(0)

    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_the_server, daemon=True).start()
    # The work builds many objects that live to its end, which each collection would walk.
    gc.set_threshold(200_000, 2, 2)


@cache
def _database(url: URL) -> Database:
    return Database(url, migrate=False)


def _work(url: URL, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return work(_database(url), *arguments)
