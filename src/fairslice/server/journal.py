"""The journal of people's changes and of events: reading it, and posting events to webhooks."""

import hashlib
import json
import logging
import time
from collections.abc import Collection
from dataclasses import asdict
from html import escape
from urllib.parse import urlsplit

from fastapi import APIRouter
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import InvalidInput, Unavailable
from fairslice.model.journal import Change, Event, EventKind, Subject
from fairslice.model.text import printable
from fairslice.model.units import rfc3339
from fairslice.model.views import ChangeView, EventView, Page
from fairslice.server.auth.access import require_admin
from fairslice.server.context import Caller, Cursor, Limit, Server, page_of
from fairslice.server.control.loop import ControlLoop
from fairslice.store import records
from fairslice.store.database import Database
from fairslice.web_requests import WebResponse, fetch

router = APIRouter(tags=["operations"])
_MAX_EVENTS_PER_POST = 20
_SECONDS_BETWEEN_POSTS = 1.0
_MAX_PAUSE_SECONDS = 300.0
_TEMPORARY_STATUSES = (408, 425, 429)
_MAX_TRIES_AFTER_404 = 4
_BACKOFF = wait_exponential(2 * _SECONDS_BETWEEN_POSTS, max=_MAX_PAUSE_SECONDS)
log = logging.getLogger(__name__)


@router.get("/changes")
def list_changes(
    server: Server,
    caller: Caller,
    subject: Subject | None = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[ChangeView]:
    """Newest first. Only admins see the changes to people and tokens.

    The controller's many moves come only with `subject=targets`.
    """
    if subject is Subject.PEOPLE:
        require_admin(caller, "read the changes to people")
    visible = [each for each in Subject if caller.admin or each is not Subject.PEOPLE]
    visible.remove(Subject.TARGETS)
    with server.database.reading() as connection:
        found = records.newest(
            connection, Change, before=cursor, limit=limit + 1, subject=subject or visible
        )
    return page_of(found, limit, change_view)


@router.get("/events")
def list_events(
    server: Server,
    caller: Caller,
    kind: EventKind | None = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[EventView]:
    """Newest first: of the caller's jobs and requests, and of the budgets that they manage."""
    budgets = server.loop.budgets
    managed = [each.id for each in budgets.with_closed() if budgets.manages(caller.name, each.id)]
    own = [] if caller.admin else [records.concerning(caller.name, managed)]
    with server.database.reading() as connection:
        found = records.newest(connection, Event, *own, before=cursor, limit=limit + 1, kind=kind)
    return page_of(found, limit, lambda event: event_view(event, server.loop.budgets))


def change_view(change: Change) -> ChangeView:
    at, subject = rfc3339(change.at), change.subject.value
    return ChangeView(change.id, at, change.author, change.reason, subject, list(change.lines))


def event_view(event: Event, budgets: BudgetTree) -> EventView:
    budget = None if event.budget_id is None else budgets.path(event.budget_id)
    return EventView(
        event.id,
        rfc3339(event.at),
        event.kind.value,
        event.text,
        event.person,
        budget,
        event.job_id,
    )


def check_url(flag: str, url: str) -> None:
    """The message does not repeat it: the address is the secret."""
    try:
        address = urlsplit(url)
        good = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        good = False
    if not (good and url.isascii() and url.isprintable() and " " not in url):
        raise InvalidInput(f"{flag}: it must be a whole http:// or https:// address.")


class _PostFailed(Exception):
    def __init__(self, retry_after: float) -> None:
        self.retry_after = retry_after


def _wait_before_retry(attempts: RetryCallState) -> float:
    error = attempts.outcome.exception() if attempts.outcome else None
    return max(_BACKOFF(attempts), error.retry_after if isinstance(error, _PostFailed) else 0)


class Webhook:
    """It delivers each event at least once, in order, and remembers its place across restarts."""

    def __init__(
        self, url: str, kinds: Collection[EventKind], database: Database, loop: ControlLoop
    ) -> None:
        self._url = url
        self._kinds = kinds
        self._database = database
        self._loop = loop
        self._cursor_name = f"webhook:{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self._next_post_at = 0.0
        with database.reading() as connection:
            self._stored = records.read_value(connection, self._cursor_name)
            latest = records.last_id(connection, Event)
        self._delivered: int = latest if self._stored is None else self._stored

    def step(self) -> float:
        if (delivered := self._delivered) != self._stored:
            self._loop.change(
                lambda transaction: records.write_value(
                    transaction.connection, self._cursor_name, delivered
                )
            )
            self._stored = delivered
        if (pause := self._next_post_at - time.monotonic()) > 0:
            return pause
        if not self._pending():
            return _MAX_PAUSE_SECONDS
        for attempt in Retrying(
            retry=retry_if_exception_type(_PostFailed),
            wait=_wait_before_retry,
            # A server that no longer leads leaves the events to the one that does.
            before=lambda _: self._loop.read(lambda _: None),
        ):
            with attempt:
                self._deliver(self._pending(), attempt.retry_state.attempt_number)
        return 0

    def _pending(self) -> list[Event]:
        with self._database.reading() as connection:
            return records.events_after(
                connection, self._delivered, self._kinds, _MAX_EVENTS_PER_POST
            )

    def _deliver(self, events: list[Event], attempt: int) -> None:
        """Raises _PostFailed if the events should be sent again."""
        if not events:
            return
        try:
            status, _, retry_after = self._post(events)
            problem = "" if 200 <= status < 300 else str(status)
        except Unavailable as error:
            status, retry_after, problem = 503, 0, str(error)
        if problem:
            # A receiver that is being deployed can be missing for a while.
            may_return = status == 404 and attempt < _MAX_TRIES_AFTER_404
            is_temporary = status >= 500 or status in _TEMPORARY_STATUSES or may_return
            log.warning(
                "The webhook at %s failed (%s). Its events %s.",
                urlsplit(self._url).hostname,
                problem,
                "will be sent again" if is_temporary else "were dropped",
            )
            if is_temporary:
                raise _PostFailed(retry_after)
        self._delivered = events[-1].id
        self._next_post_at = time.monotonic() + max(_SECONDS_BETWEEN_POSTS, retry_after)

    def _post(self, events: list[Event]) -> WebResponse:
        views = [asdict(event_view(event, self._loop.budgets)) for event in events]
        views = [
            {k: printable(v) if isinstance(v, str) else v for k, v in e.items()} for e in views
        ]
        body = {
            # A job's name must not be able to call a channel or plant a link.
            "text": "\n".join(escape(view["text"], quote=False) for view in views),
            "mrkdwn": False,
            "events": views,
        }
        return fetch(
            self._url,
            json.dumps(body).encode(),
            timeout=10,
            headers={"Content-Type": "application/json"},
            follow_redirects=False,
        )
