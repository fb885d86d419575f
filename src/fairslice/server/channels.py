"""Notification channels: choosing what to hear through each, and sending the queued messages.

Only an admin's file names addresses. A message that fails is tried again for a day.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Path
from pydantic import Field

from fairslice.clock import wall_clock
from fairslice.formats.channels import NotificationChannel
from fairslice.model.errors import NotFound, suggest
from fairslice.model.topics import DEFAULT_TOPICS, Topic
from fairslice.model.units import DAY
from fairslice.model.views import ChannelView
from fairslice.server.background import PeriodicTask
from fairslice.server.context import Caller, Server
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.validation import Body, Label
from fairslice.store import messages
from fairslice.store.database import Database
from fairslice.store.messages import Message

_POLL_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 300.0
_MAX_BODY = 1800
"""Discord takes 2,000 characters."""
_MAX_LINE = 600
_MENTION = re.compile(r"(?<!\w)@")
_FAILING = (
    "The last message could not be sent, and is being tried again. The server's log says why."
)
log = logging.getLogger(__name__)


class Delivery:
    """Each channel has a thread, so that one which hangs holds up no other."""

    def __init__(
        self,
        channels: Mapping[str, NotificationChannel],
        database: Database,
        loop: ControlLoop,
        public_url: str,
    ) -> None:
        self._public_url = public_url
        self.channels, self._database, self._loop = channels, database, loop
        self._retries: dict[tuple[str, str], tuple[float, float]] = {}
        """For a channel and a person: when to try again, and the pause until then."""

    @property
    def tasks(self) -> list[PeriodicTask]:
        return [PeriodicTask(f"channel {n}", partial(self._step, n)) for n in self.channels]

    def is_failing(self, channel: str, person: str) -> bool:
        return (channel, person) in self._retries

    def retry_now(self, channel: str, person: str) -> None:
        self._retries.pop((channel, person), None)

    def _step(self, channel: str) -> float:
        waiting = defaultdict(list)
        with self._database.reading() as connection:
            for message in messages.pending(connection, channel):
                waiting[message.person].append(message)
        for person, theirs in waiting.items():
            if time.monotonic() >= self._retries.get((channel, person), (0, 0))[0]:
                self._deliver(channel, person, theirs)
        return _POLL_SECONDS

    def _deliver(self, channel: str, person: str, theirs: Sequence[Message]) -> None:
        self._loop.read(lambda _: None)  # A server that no longer leads sends nothing.
        fresh = [each.text for each in theirs if each.at > wall_clock() - DAY]
        link = self._public_url and f"{self._public_url}/jobs?{urlencode({'owner': person})}"
        if fresh and not _send(self.channels[channel].url_for(person), fresh, link):
            pause = min(2 * self._retries.get((channel, person), (0, 0.5))[1], _MAX_PAUSE_SECONDS)
            self._retries[channel, person] = (time.monotonic() + pause, pause)
            log.warning("Could not tell %s through %s. It will be tried again.", person, channel)
            return
        self.retry_now(channel, person)
        self._loop.change(
            lambda change: messages.mark_done(change.connection, channel, person, theirs[-1].id)
        )


def _send(url: str, texts: Sequence[str], link: str) -> bool:
    """All that has gathered goes as one message."""
    from apprise import Apprise, NotifyFormat

    lines: list[str] = []
    for text in texts:
        # A job's name must not be able to call a whole chat.
        line = _MENTION.sub("@\N{ZERO WIDTH SPACE}", text[:_MAX_LINE])
        if len("\n".join([*lines, line])) > _MAX_BODY:
            lines.append(f"And {len(texts) - len(lines)} more: fairslice jobs --mine --all")
            break
        lines.append(line)
    subject = lines[0].partition(". ")[0][:120] if len(texts) == 1 else "News of your jobs"
    lines += [link] if link else []
    return bool(
        Apprise(url).notify(
            "\n".join(lines), f"fairslice: {subject}", body_format=NotifyFormat.TEXT
        )
    )


router = APIRouter(prefix="/me/channels", tags=["people"])


class ChannelChoice(Body):
    topics: list[Topic] = Field(list(DEFAULT_TOPICS), description="Empty turns the channel off.")
    test: bool = Field(False, description="Send a message now.")


@router.get("")
def list_channels(server: Server, caller: Caller) -> list[ChannelView]:
    """Those that an admin has set, each with what the caller hears through it."""
    delivery = server.feature(Delivery)
    with server.database.reading() as connection:
        chosen = messages.topics_of(connection, [caller.name]).get(caller.name, {})
    problems = {name: _FAILING for name in chosen if delivery.is_failing(name, caller.name)}
    return [ChannelView(n, chosen.get(n, []), problems.get(n)) for n in delivery.channels]


@router.put("/{name}")
def choose_topics(
    name: Annotated[Label, Path()], choice: ChannelChoice, server: Server, caller: Caller
) -> ChannelView:
    delivery, topics = server.feature(Delivery), [t.value for t in Topic if t in choice.topics]
    if name not in delivery.channels:
        cure = "An admin sets them with 'fairslice serve --notification-channels FILE'."
        cure = suggest(name, delivery.channels) if delivery.channels else cure
        raise NotFound(f"There is no channel '{name}'. {cure}")

    def choose(transaction: Transaction) -> None:
        messages.choose(transaction.connection, caller.name, name, topics)
        if choice.test:
            text = f"This is a test for {caller.name}. News of your jobs will come this way."
            messages.add(transaction.connection, caller.name, name, transaction.now, text, None)

    server.loop.change(choose)
    delivery.retry_now(name, caller.name)
    return ChannelView(name, topics)
