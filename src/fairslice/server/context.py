"""What routes are given: the leader's services, the caller, and shared parameter types."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Protocol, TypeVar

import fastapi
from fastapi import Depends, Query
from starlette.requests import HTTPConnection

from fairslice.execution.engine import Engine
from fairslice.model.errors import (
    Forbidden,
)
from fairslice.model.people import Person
from fairslice.model.views import Page
from fairslice.server.auth.sessions import Credential, Sessions
from fairslice.server.background import Workers
from fairslice.server.control.election import Election
from fairslice.server.control.loop import ControlLoop
from fairslice.server.limits import SubmissionQueue
from fairslice.server.options import ServeOptions
from fairslice.server.validation import MAX_ID, Label
from fairslice.store.database import Database

if TYPE_CHECKING:
    from fairslice.server.auth.oidc import OidcProvider


Feature = TypeVar("Feature")
_MAX_CHANGES = 16
"""Each waits for the control loop in one of the server's 40 threads, and reads need some too."""


@dataclass(frozen=True, slots=True)
class LeaderServices:
    """What exists only while this server leads."""

    options: ServeOptions
    database: Database
    engine: Engine
    loop: ControlLoop
    workers: Workers
    home: Path
    sessions: Sessions
    restart_leadership: Callable[[], None]
    features: Sequence[object]
    """The objects in which features keep their state. This module imports none of them."""

    def feature(self, kind: type[Feature]) -> Feature:
        return next(each for each in self.features if isinstance(each, kind))


@dataclass(slots=True)
class Instance:
    """A server, whether it leads or stands by."""

    options: ServeOptions
    election: Election
    oidc: "OidcProvider | None"
    leader: LeaderServices | None = None
    url: str = ""
    submissions: SubmissionQueue = field(default_factory=SubmissionQueue)
    change_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_CHANGES))


@dataclass(frozen=True, slots=True)
class Call:
    leader: LeaderServices
    identify: Callable[[], Person]
    """It raises once the caller's token is revoked or the caller is disabled."""
    person: Person
    credential: Credential
    token_digest: str | None
    """Of the token that the call rests on: the caller's own, or the one that started its job."""
    is_from_job: bool

    def refuse_if_from_job(self, what: str) -> None:
        """Whoever steals a token can start a job, and must gain nothing that lasts."""
        if self.is_from_job:
            raise Forbidden(f"A job cannot make {what}. Do it from a login of your own.")


async def _call(connection: HTTPConnection) -> Call:
    call: Call = connection.scope["call"]
    return call


async def _leader(connection: HTTPConnection) -> LeaderServices:
    return (await _call(connection)).leader


async def _caller(connection: HTTPConnection) -> Person:
    return (await _call(connection)).person


CurrentCall = Annotated[Call, Depends(_call)]
Server = Annotated[LeaderServices, Depends(_leader)]
Caller = Annotated[Person, Depends(_caller)]

PathId = Annotated[int, fastapi.Path(ge=0, le=MAX_ID)]
Filter = Annotated[Label | None, Query()]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID)]
Limit = Annotated[int, Query(ge=1, le=500)]


class _Numbered(Protocol):
    @property
    def id(self) -> int: ...


Record = TypeVar("Record", bound=_Numbered)
Item = TypeVar("Item")
View = TypeVar("View")


def page_of(found: Sequence[Record], limit: int, view: Callable[[Record], View]) -> Page[View]:
    """`found` has one more than the limit if there is a page after this one."""
    return Page(list(map(view, found[:limit])), found[limit - 1].id if len(found) > limit else None)


def slice_of(
    everything: Sequence[Item], cursor: int | None, limit: int, view: Callable[[Item], View]
) -> Page[View]:
    end = (cursor or 0) + limit
    return Page(
        list(map(view, everything[end - limit : end])), end if end < len(everything) else None
    )
