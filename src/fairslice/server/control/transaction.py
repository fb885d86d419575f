"""One transaction of the control loop: what a change may use, and what must be stored with it."""

import logging
from collections.abc import Callable, Iterable, Sequence

from sqlalchemy import Connection

from fairslice.execution.events import (
    EngineEvent,
    EngineUnreachable,
    JobConstrained,
    MemberFailed,
    NodeGone,
    RunDelayed,
    RunEnded,
    RunGuarded,
    RunIdle,
    RunLeftNode,
    RunShrank,
    RunStarted,
)
from fairslice.model.decisions import Decisions
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job
from fairslice.model.journal import Change, Event, EventKind, Subject
from fairslice.model.nodes import Node
from fairslice.model.people import Person
from fairslice.model.runs import RunKey
from fairslice.model.text import printable
from fairslice.model.units import Millis
from fairslice.scheduler import Scheduler
from fairslice.server import notifications
from fairslice.server.control.outside_jobs import OutsideJobSync
from fairslice.server.news import queue_news
from fairslice.store import jobs, records, state, usage, usage_totals
from fairslice.store.jobs import Receipt, Rows, StoredJob
from fairslice.store.one_statement import insert_as_leader
from fairslice.store.records import UNNUMBERED

_MAX_COMMANDS = 50
"""A pass with more to do goes on in the next transaction, so that changes can come between."""
log = logging.getLogger(__name__)


class NewJobs:
    """The jobs that a transaction accepts. Storing them together costs far less than singly."""

    def __init__(self, connection: Connection, next_id: int | None) -> None:
        self._connection = connection
        self.accepted: list[Job] = []
        self._unstored: list[StoredJob] = []
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._token_digests: dict[int, str] = {}
        self.known_next_id = next_id

    @property
    def next_id(self) -> int:
        self.known_next_id = self.known_next_id or jobs.next_job_id(self._connection)
        return self.known_next_id

    def receipt(self, owner: str, key: str) -> Receipt | None:
        return self._receipts.get((owner, key)) or jobs.receipt(self._connection, owner, key)

    def add(
        self,
        tasks: Sequence[StoredJob],
        key: str | None,
        digest: str,
        token_digest: str | None = None,
    ) -> None:
        """`digest` is that of the request which came with the key."""
        first = tasks[0].job
        if token_digest:
            self._token_digests |= {task.job.id: token_digest for task in tasks}
        if key:
            self._receipts[first.owner, key] = Receipt(first.id, key, digest)
        self._unstored += tasks
        self.accepted += (task.job for task in tasks)
        self.known_next_id = tasks[-1].job.id + 1

    def take_rows(self) -> Rows:
        """Of those that have not been stored."""
        if not self._unstored:
            return {}
        rows = jobs.rows_of(self._unstored, self._receipts.values(), self._token_digests.items())
        self._unstored, self._receipts, self._token_digests = [], {}, {}
        return rows


class Transaction:
    def __init__(
        self,
        connection: Connection,
        scheduler: Scheduler,
        next_job_id: int | None = None,
        begin: Callable[[], None] | None = None,
    ) -> None:
        """With `begin`, the database's transaction is only begun once something needs it."""
        self._connection, self._begin = connection, begin
        self.new_jobs = NewJobs(connection, next_job_id)
        self.outside = OutsideJobSync(connection)
        self.scheduler = scheduler
        self.shares_changed = False
        self.people_changed = False
        self.plan_is_stale = False
        self.services_changed = False

        self.cycles: list[Decisions] = []
        self.grants: list[Grant] = []
        """Those that are new or have changed."""
        self.ended_runs: set[RunKey] = set()
        """Those that the engine may forget once this is committed."""
        self.entries: list[Event | Change] = []
        self._notifications: list[notifications.JobNotification] = []

    @property
    def connection(self) -> Connection:
        """Through it, the jobs that this transaction has accepted are already there."""
        if begin := self._begin:
            self._begin = None
            begin()
        jobs.insert_rows(self._connection, self.new_jobs.take_rows())
        return self._connection

    def finish(self, epoch: int) -> None:
        """Store what is left. New jobs with nothing else reach PostgreSQL in one round trip."""
        if self._begin and self.new_jobs.accepted and self._connection.dialect.name == "postgresql":
            insert_as_leader(self._connection, self.new_jobs.take_rows(), epoch, self.now)
        else:
            _ = self.connection

    @property
    def now(self) -> Millis:
        return self.scheduler.now

    @property
    def changed_jobs(self) -> list[Job]:
        return list({job.id: job for each in self.cycles for job in each.jobs.values()}.values())

    def apply(self, events: Sequence[EngineEvent]) -> None:
        scheduler = self.scheduler
        self.outside.prefetch(scheduler, events)
        for event in events:
            match event:
                case RunStarted():
                    self._notifications += notifications.of_start(scheduler, event)
                    if event.from_accounting:
                        scheduler.charge_from(event.key, event.at)
                    scheduler.run_started(event.key, event.at, event.warnings)
                case RunIdle():
                    self._notifications += notifications.of_idleness(scheduler, event)
                    scheduler.run_idle(event.key, event.since)
                case RunDelayed():
                    scheduler.run_delayed(event.key, event.reason)
                case RunShrank():
                    scheduler.run_shrank(event.key, event.parts, event.at)
                case RunGuarded():
                    scheduler.run_guarded(event.key, event.guarded)
                case MemberFailed():
                    scheduler.run_failing(event.key, event.cause)
                case RunLeftNode():
                    scheduler.run_left_node(event.key, event.node)
                case RunEnded():
                    scheduler.run_ended(event.key, event.ending)
                    self.ended_runs.add(event.key)
                case Node():
                    scheduler.update_node(event)
                case NodeGone():
                    scheduler.node_vanished(event.name)
                case EngineUnreachable():
                    scheduler.engine_was_away()
                case JobConstrained():
                    scheduler.constrain(event.job_id, only_nodes=event.only_nodes)
                    scheduler.set_obstacle(event.job_id, event.blocked)
                case _:
                    if new := self.outside.apply(scheduler, event, self.new_jobs.next_id):
                        self.new_jobs.add([new], None, "")

    def run_cycle(self) -> None:
        """Run a cycle, and store what it and the events before it have changed."""
        decisions = self.scheduler.decide(_MAX_COMMANDS)
        self.cycles.append(decisions)
        live, new = self.scheduler.jobs, self.new_jobs.accepted
        with usage_totals.following(self.connection, decisions, live, new, self.now):
            state.save_decisions(self.connection, decisions)
        state.add_to_outbox(self.connection, decisions.commands)
        if self.shares_changed or decisions.nodes:
            self._record_entitlements()
        self._notifications += notifications.of_decisions(self.scheduler, decisions)
        queue_news(self.connection, self.scheduler, decisions, self._notifications)
        found = jobs.get_jobs(self.connection, [each.job_id for each in self._notifications])
        for each in self._notifications:
            job = found[each.job_id].job
            text = each.message(found[job.id], self.scheduler.budgets)
            self.announce(each.kind, text, job.owner, job.request.budget_id, job.id)
        self._notifications.clear()

    def put_grant(self, grant: Grant) -> None:
        self.scheduler.put_grant(grant)
        self.grants.append(grant)

    def rebuild(self) -> None:
        """Take up new budgets or settings. Call `run_cycle` before storing them."""
        snapshot = state.load_snapshot(self.connection, self.now)
        self.scheduler = Scheduler(snapshot, self.scheduler.is_shadow)
        self.shares_changed = True

    def announce(
        self,
        kind: EventKind,
        text: str,
        person: str | None = None,
        budget_id: int | None = None,
        job_id: int | None = None,
    ) -> None:
        # Names and engines' messages get in here, and the text goes to terminals, logs and chats.
        event = Event(UNNUMBERED, self.now, kind, printable(text), person, budget_id, job_id)
        self.entries.append(records.add(self.connection, event))

    def log_change(
        self,
        author: Person,
        reason: str,
        subject: Subject,
        lines: Iterable[str],
        budget_ids: Iterable[int] = (),
    ) -> Change:
        touched = tuple(sorted(set(budget_ids)))
        change = Change(UNNUMBERED, self.now, author.name, reason, subject, tuple(lines), touched)
        self.entries.append(change := records.add(self.connection, change))
        return change

    def _record_entitlements(self) -> None:
        leaves = self.scheduler.budgets.leaves()
        for pool, size in self.scheduler.pool_sizes.items():
            shares = self.scheduler.shares(pool)
            gpus = {leaf.id: shares[leaf.id].of_pool * size for leaf in leaves}
            usage.record_entitlement(self.connection, pool, gpus, self.now)


def log_entries(transaction: Transaction) -> None:
    """For after the commit."""
    for entry in transaction.entries:
        if isinstance(entry, Event):
            fields = {"event": entry.kind, "job": entry.job_id, "person": entry.person}
            log.info("%s", entry.text, extra={"fields": fields})
        else:
            fields = {"event": "change", "subject": entry.subject, "person": entry.author}
            text = printable("; ".join(entry.lines))
            log.info("%s: %s", entry.author, text, extra={"fields": fields})
