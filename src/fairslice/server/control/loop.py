"""The control loop: one thread that owns the scheduler and every write.

A transaction takes all that is in the inbox, runs one scheduling cycle and commits. Only then is
the new state published, the engine told, and callers answered. Reads never enter the inbox.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from fairslice.clock import wall_clock
from fairslice.execution.engine import Engine
from fairslice.execution.events import EngineEvent
from fairslice.execution.outside import OutsideJobs
from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import FairsliceError, NoAnswer, ServerFault, Unavailable
from fairslice.model.runs import RunKey
from fairslice.model.settings import Settings
from fairslice.model.units import NEVER, SECOND, Millis
from fairslice.scheduler import Scheduler
from fairslice.scheduler.arrivals import need_a_pass
from fairslice.scheduler.follower import Follower, Update
from fairslice.server.auth.directory import Directory
from fairslice.server.control.dispatch import Dispatcher
from fairslice.server.control.published import PublishedState
from fairslice.server.control.reconcile import Rebuilt, apply_constraints, rebuild
from fairslice.server.control.transaction import Transaction, log_entries
from fairslice.store import lease, state
from fairslice.store.database import Database, DatabaseAway

_RETRY = SECOND
_SCRUB_DELAY = SECOND // 4
_MAX_CYCLE_DELAY = SECOND // 4
_LONGEST_DELAY = 30 * SECOND
_MAX_SLEEP = 5 * SECOND
_TIMEOUT_SECONDS = 20
_COMMITS_TIMED = 15
_MAX_COMMIT_SECONDS = 0.5
_OUTAGES = (Unavailable, lease.LeaseLost)
_OWN_FAULT = (
    "The server met an error of its own in this request, and changed nothing. Its log has more."
)
P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Change:
    apply: Callable[[Transaction], Any]
    then: Callable[[Scheduler, Any], Any] = lambda _, outcome: outcome
    only_submits: bool = False
    future: Future[Any] = field(default_factory=Future)


class ControlLoop:
    def __init__(
        self,
        database: Database,
        engine: Engine,
        epoch: int,
        on_deposed: Callable[[], None],
        awaits_review: bool = False,
    ) -> None:
        """While a restored database awaits review, the engine is neither asked nor told."""
        self.awaits_review = awaits_review
        self._database = database
        self._engine = engine
        self._epoch = epoch
        self._on_deposed = on_deposed
        self._dispatcher = Dispatcher(database, engine, self.emit)
        self._inbox: SimpleQueue[_Change | list[EngineEvent]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="control-loop", daemon=True)
        self._scheduler: Scheduler | None = None
        self._next_job_id: int | None = None
        self._published: PublishedState | None = None
        self._in_step = threading.Event()
        """Clear from just before a commit until it is published, unless it only adds jobs."""
        self._commit_times = deque([0.0], maxlen=_COMMITS_TIMED)
        self._wake_at = self._scrub_at = NEVER
        self._stopping = self._committing = self._is_stale = False
        self._failure: Exception | None = None
        self.paused: str | None = None
        """Why nothing is to start or be preempted, from the next transaction on."""
        self._busy_since: float | None = None

        # As of the last commit. They are replaced and never changed, so any thread may read them.
        self.budgets = BudgetTree([])
        self.settings = Settings()
        self.directory = Directory([], [])
        self.observers: list[Callable[[Transaction, float], None]] = []
        """Each is told of every committed transaction, and how many seconds it took."""

    @property
    def healthy(self) -> bool:
        return self._scheduler is not None and self._thread.is_alive()

    @property
    def outage(self) -> Unavailable:
        """What to tell callers while it is not healthy."""
        error = self._failure
        if error is None or isinstance(error, DatabaseAway | lease.LeaseLost):
            what = "cannot write to its database"
        elif isinstance(error, Unavailable):
            what = f"cannot read its cluster ({str(error).rstrip('.')})"
        else:
            what = "has met an error of its own"
        return Unavailable(
            f"The server {what}, so nothing was changed. Running jobs go on. "
            "Try again, or see the server's log."
        )

    @property
    def seconds_busy(self) -> float:
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    @property
    def commit_seconds(self) -> float:
        """How long the database takes to make a commit durable, these days."""
        times = sorted(self._commit_times)
        return times[len(times) // 4]

    def start(self) -> None:
        """Reconcile with the engine before any call is accepted."""
        self._transact_or_bisect([], [])
        self._scrub_at = wall_clock()
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put([])
        if self._thread.is_alive():
            self._thread.join(_TIMEOUT_SECONDS)

    def emit(self, events: list[EngineEvent]) -> None:
        self._inbox.put(events)

    def note_drained(self, replicas: Iterable[RunKey]) -> None:
        """They are stopping and have no requests left, so they may have their notice."""
        if new := set(replicas) - self._dispatcher.drained:
            self.change(lambda _: self._dispatcher.drained.update(new))

    def change(
        self, apply: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return once committed. `apply` may raise FairsliceError only before it changes things."""
        change = _Change(lambda each: apply(each, *args, **kwargs))
        self._inbox.put(change)
        for _ in range(_TIMEOUT_SECONDS):
            try:
                result: T = change.future.result(timeout=1)
                return result
            except TimeoutError:
                if not self._thread.is_alive():
                    break
        raise _abandon(change)

    async def submit(
        self, apply: Callable[[Transaction], Any], then: Callable[[Scheduler, Any], T]
    ) -> T:
        """A change that only adds jobs. It holds no thread, and `then` sees the committed state."""
        self._inbox.put(change := _Change(apply, then, only_submits=True))
        try:
            result: T = await asyncio.wait_for(asyncio.wrap_future(change.future), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise _abandon(change) from None
        return result

    def read(self, question: Callable[[Scheduler], T]) -> T:
        """Ask the state as of the last commit, on the caller's thread. It must change nothing."""
        # The caller may have seen a commit in the database a moment before it is published.
        self._in_step.wait(_MAX_COMMIT_SECONDS)
        if self._stopping:
            raise Unavailable("The server is stopping. Try again.")
        if self._scheduler is None or self._published is None:
            raise self.outage
        return self._published.read(question)

    def _run(self) -> None:
        while not self._stopping:
            changes, events = self._receive()
            self._busy_since = time.monotonic()
            if changes or events or wall_clock() >= self._wake_at:
                self._try_transaction(changes, events)
            if wall_clock() >= self._scrub_at:
                self._scrub()
            self._busy_since = None

    def _receive(self) -> tuple[list[_Change], list[EngineEvent]]:
        # The sleep is bounded because the wall clock can jump.
        wait = min(self._wake_at, self._scrub_at, wall_clock() + _MAX_SLEEP) - wall_clock()
        messages = []
        try:
            messages.append(self._inbox.get(timeout=max(0, wait) / SECOND))
            while True:
                messages.append(self._inbox.get_nowait())
        except Empty:
            changes = [each for each in messages if isinstance(each, _Change)]
            return (
                [change for change in changes if change.future.set_running_or_notify_cancel()],
                [event for batch in messages if isinstance(batch, list) for event in batch],
            )

    def _try_transaction(self, changes: list[_Change], events: list[EngineEvent]) -> None:
        try:
            self._transact_or_bisect(changes, events)
        except Exception as error:
            is_outage = isinstance(error, _OUTAGES)
            if self._failure is None or str(error) != str(self._failure):
                log.error("Could not commit: %s", error, exc_info=not is_outage)
            # Memory may be ahead of the database, so the next transaction rebuilds it.
            self._scheduler, self._failure, self._wake_at = None, error, wall_clock() + _RETRY
            # A commit whose answer was lost on the network may have happened.
            unsure = self._committing and self._database.is_shared
            for change in changes:
                if not change.future.done():
                    change.future.set_exception(_undecided() if unsure else self.outage)
            if isinstance(error, lease.LeaseLost):
                self._stopping = True
                self._on_deposed()

    def _transact_or_bisect(self, changes: list[_Change], events: list[EngineEvent]) -> None:
        """After a fault, the changes are tried again in halves until the one to blame is alone."""
        try:
            self._transact(changes, events)
            return
        except _OUTAGES:
            raise
        except Exception:
            is_to_blame = len(changes) == 1 and not events and self._scheduler is not None
            log.exception("A transaction failed, and was rolled back.")
        self._is_stale = True
        self._transact([], [], drop_bad_events=True)
        if is_to_blame:
            changes[0].future.set_exception(ServerFault(_OWN_FAULT))
            return
        middle = len(changes) // 2
        for half in filter(None, (changes[:middle], changes[middle:])):
            self._transact_or_bisect(half, [])

    def _transact(
        self, changes: list[_Change], events: list[EngineEvent], drop_bad_events: bool = False
    ) -> None:
        began, self._committing = time.monotonic(), False
        only_submits = not events and all(change.only_submits for change in changes)
        with ExitStack() as until_published:
            with self._database.connected() as connection:
                transaction, unknown_runs = self._begin(
                    connection, events, only_submits, drop_bad_events
                )
                transaction.scheduler.paused = self.paused
                outcomes = [_outcome(change, transaction) for change in changes]
                directory = self.directory
                if transaction.people_changed:
                    directory = Directory.load(transaction.connection)
                _hold_jobs_of(directory.disabled, transaction.scheduler)
                if not self.awaits_review:
                    changed = [*transaction.new_jobs.accepted, *transaction.scheduler.changed_jobs]
                    apply_constraints(transaction, self._engine, changed)
                wake_at = self._decide(transaction, only_submits)
                published, update = self._to_publish(transaction)
                self._committing, commit_began = True, time.monotonic()
                if update.changed.changed_anything or published is not self._published:
                    self._in_step.clear()
                    until_published.callback(self._in_step.set)
                transaction.finish(self._epoch)
            self._commit_times.append(time.monotonic() - commit_began)
            published.add(update)
            # Only the cluster knows which of the jobs that were held there are free to start.
            enabled = self.directory.disabled - directory.disabled
            self._is_stale = bool(enabled) and isinstance(self._engine, OutsideJobs)
            scheduler, self._wake_at = transaction.scheduler, wake_at
            self._next_job_id = transaction.new_jobs.known_next_id
            self._published, self._scheduler, self.directory = published, scheduler, directory
            self.budgets, self.settings = scheduler.budgets, scheduler.settings
            self._committing, self._failure = False, None
        self._dispatcher.done.clear()
        if transaction.cycles and not self.awaits_review:
            self._act(transaction, unknown_runs)
        _guarded(log_entries, transaction)
        for change, outcome in zip(changes, outcomes, strict=True):
            if isinstance(outcome, FairsliceError):
                change.future.set_exception(outcome)
            else:
                _answer(change, scheduler, outcome)
        for observe in self.observers:
            _guarded(observe, transaction, time.monotonic() - began)

    def _decide(self, transaction: Transaction, only_submits: bool) -> Millis:
        """Return when to decide next. Jobs that only join a line need no cycle each."""
        scheduler = transaction.scheduler
        if (
            not only_submits
            or scheduler is not self._scheduler
            or max(scheduler.now, wall_clock()) >= self._wake_at
            or need_a_pass(scheduler, transaction.new_jobs.accepted)
        ):
            transaction.run_cycle()
            return transaction.cycles[-1].wake_at or NEVER
        return min(self._wake_at, scheduler.now + _MAX_CYCLE_DELAY)

    def _to_publish(self, transaction: Transaction) -> tuple[PublishedState, Update]:
        """Only what has changed, unless the scheduler itself was built again."""
        scheduler, published = transaction.scheduler, self._published
        if published and not published.is_broken and scheduler is self._scheduler:
            new_jobs = transaction.new_jobs.accepted
            return published, Update.of(scheduler, new_jobs, transaction.cycles, transaction.grants)
        snapshot = state.load_snapshot(transaction.connection, transaction.now)
        follower = Follower(snapshot, scheduler.is_shadow)
        return PublishedState(follower, self._transact_soon), Update.of(scheduler)

    def _transact_soon(self) -> None:
        self._inbox.put(_Change(lambda _: None))

    def _begin(
        self,
        connection: Connection,
        events: list[EngineEvent],
        only_submits: bool,
        drop_bad_events: bool,
    ) -> Rebuilt:
        now = wall_clock()

        def begin() -> None:
            self._database.begin(connection)
            lease.renew(connection, self._epoch, now)
            state.remove_from_outbox(connection, self._dispatcher.done)

        may_wait = (
            only_submits and self._scheduler and not (self._is_stale or self._dispatcher.done)
        )
        if not may_wait:
            begin()
        if (scheduler := self._scheduler) and not self._is_stale:
            scheduler.advance(now)
            if now > self._wake_at + _LONGEST_DELAY:
                # This process was frozen, and the engine has yet to say what happened meanwhile.
                scheduler.engine_was_away()
            transaction = Transaction(
                connection, scheduler, self._next_job_id, begin if may_wait else None
            )
            transaction.apply(events)
            return Rebuilt(transaction, set())
        self._dispatcher.has_work = True
        if self.awaits_review:
            transaction = Transaction(connection, Scheduler(state.load_snapshot(connection, now)))
            transaction.people_changed = True
            return Rebuilt(transaction, set())
        # Observing the engine repeats whatever these events say.
        return rebuild(connection, self._engine, now, drop_bad_events)

    def _act(self, transaction: Transaction, unknown_runs: set[RunKey]) -> None:
        dispatcher = self._dispatcher
        for key in unknown_runs:
            self._is_stale |= not _guarded(self._engine.kill, key)
        self._is_stale |= not _guarded(dispatcher.notify_engine, transaction)
        if dispatcher.has_work or any(decisions.commands for decisions in transaction.cycles):
            _guarded(dispatcher.carry_out_pending, transaction.scheduler.budgets)
        if dispatcher.has_work or self._is_stale:
            self._wake_at = min(self._wake_at, wall_clock() + _RETRY)
        for key in transaction.ended_runs:
            _guarded(self._engine.forget, key)
        dispatcher.drained -= transaction.ended_runs
        if any(job.ended_at is not None for job in transaction.changed_jobs):
            self._scrub_at = min(self._scrub_at, wall_clock() + _SCRUB_DELAY)

    def _scrub(self) -> None:
        try:
            self._scrub_at = NEVER if self._database.scrub() else wall_clock() + _SCRUB_DELAY
        except Exception as error:
            log.warning("Could not empty the write-ahead log: %s", error)
            self._scrub_at = wall_clock() + _MAX_SLEEP


def _outcome(change: _Change, transaction: Transaction) -> Any:
    try:
        return change.apply(transaction)
    except FairsliceError as refusal:
        return refusal


def _answer(change: _Change, scheduler: Scheduler, outcome: Any) -> None:
    try:
        change.future.set_result(change.then(scheduler, outcome))
    except Exception as error:
        change.future.set_exception(error)


def _abandon(change: _Change) -> Unavailable:
    if change.future.cancel():
        return Unavailable("The server is stopping or stuck, and did nothing. Try again.")
    return _undecided()


def _hold_jobs_of(owners: Collection[str], scheduler: Scheduler) -> None:
    """One that is running goes on, and does not start again."""
    if any(map(scheduler.count_jobs_of, owners)):
        for job in [job for job in scheduler.jobs.values() if job.owner in owners]:
            scheduler.set_blocked(job.id, True)


def _guarded(step: Callable[..., object], *arguments: Any) -> bool:
    """For after the commit, which no fault can undo. Return whether it went well."""
    try:
        step(*arguments)
    except Exception as error:
        is_bug = not isinstance(error, FairsliceError | OSError)
        log.error("A step after a commit failed: %s", error, exc_info=is_bug)
        return False
    return True


def _undecided() -> NoAnswer:
    return NoAnswer("The database did not answer, so the change may or may not have been made.")
