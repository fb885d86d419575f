"""What every request passes before its route, and the form of every error.

The middleware finds the leader, authenticates the caller, and limits the rate and the size.
"""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fairslice.clock import wall_clock
from fairslice.model.errors import (
    FairsliceError,
    TooLarge,
    Unauthenticated,
    Unavailable,
    status_of,
    suggest,
)
from fairslice.model.launch import MAX_ARCHIVE_BYTES
from fairslice.model.people import Person, run_behind
from fairslice.server.auth.directory import HOW_TO_SIGN_IN, unix_name_of
from fairslice.server.auth.sessions import Credential
from fairslice.server.context import Call, Instance, LeaderServices
from fairslice.server.limits import RateLimiter
from fairslice.server.listeners import Peer
from fairslice.server.validation import WITHOUT_NUL, Body
from fairslice.store import jobs
from fairslice.store.people import digest_of, token_behind

MAX_BODY_BYTES = 4 << 20
_SIGN_IN = "/oidc/device"
_JOBS = "/v1/jobs"
_NEW_WORK = (_JOBS, "/v1/services")


def error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    default = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return JSONResponse(
        {"message": message.encode(errors="replace").decode()}, status, headers or default
    )


class RequestMiddleware:
    def __init__(self, app: ASGIApp, instance: Instance) -> None:
        self._app = app
        self.instance = instance
        self._rate_limiter = RateLimiter(instance.options.requests_per_second, "requests")
        # Apart, so that whoever floods the server can still list and cancel what they have sent.
        self._submission_limiter = RateLimiter(instance.options.requests_per_second, "submissions")

    def covers(self, path: str) -> bool:
        return path.startswith("/v1/") or path == _SIGN_IN

    async def authenticate(self, scope: Scope) -> Call | None:
        """None lets in somebody who has not signed in."""
        return None if scope["path"] == _SIGN_IN else await authenticate(self.instance, scope)

    def refuse(self, scope: Scope, refusal: FairsliceError) -> Response:
        return error_response(status_of(refusal), str(refusal))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.covers(scope["path"]):
            return await self._app(scope, receive, send)
        try:
            if (onward := self._redirect_to_leader(scope)) is not None:
                return await onward(scope, receive, send)
            call = scope["call"] = await self.authenticate(scope)
            if call and scope["type"] == "websocket":
                self._rate_limiter.count(call.person.name)
                return await self._app(scope, receive, send)
            is_new_work = scope.get("method") == "POST" and scope["path"] in _NEW_WORK
            if call and is_new_work and (why := call.leader.loop.paused):
                raise Unavailable(f"The server takes no new work, so nothing was changed. {why}")
            is_archive = scope["path"].startswith("/v1/jobs/snapshots/")
            limit = MAX_ARCHIVE_BYTES if is_archive else MAX_BODY_BYTES
            _check_size(int(Headers(scope=scope).get("content-length", 0)), limit)
            if call and is_new_work and scope["path"] == _JOBS:
                async with self._submission_limiter.slot_for(call.person.name):
                    size, receive = await _whole_body(receive, limit)
                queue, commit_seconds = self.instance.submissions, call.leader.loop.commit_seconds
                async with queue.turn_for(call.person.name, size, commit_seconds):
                    return await self._app(scope, receive, send)
            async with self._rate_limiter.slot_for(call.person.name) if call else nullcontext():
                _, receive = await _whole_body(receive, limit)
                is_change = call and scope["method"] not in ("GET", "HEAD")
                is_listing = scope["method"] == "GET" and scope["path"] == _JOBS
                async with self.instance.change_slots if is_change else nullcontext():
                    with self.instance.submissions.beside_read() if is_listing else nullcontext():
                        return await self._app(scope, receive, send)
        except FairsliceError as refusal:
            return await self.refuse(scope, refusal)(scope, receive, send)

    def _redirect_to_leader(self, scope: Scope) -> Response | None:
        port = self.instance.election.leader_port
        if self.instance.leader or port is None or Peer.at(scope.get("client")):
            return None
        there = str(URL(scope=scope).replace(port=port))
        return error_response(307, "This server stands by. Another leads.", {"Location": there})


def require_leader(instance: Instance) -> LeaderServices:
    if not instance.election.connected:
        raise Unavailable(
            "The server cannot reach its database, so nothing was changed. Running jobs go on."
        )
    if instance.leader is None:
        raise Unavailable(
            "This server stands by, and no other answers. One will take over shortly."
        )
    return instance.leader


async def authenticate(instance: Instance, scope: Scope) -> Call:
    leader = require_leader(instance)
    scheme, _, secret = Headers(scope=scope).get("authorization", "").strip().partition(" ")
    secret = secret.strip() if scheme.lower() == "bearer" else ""
    if not secret and (peer := Peer.at(scope.get("client"))):
        return await asyncio.to_thread(_call_on_socket, leader, peer)
    if not secret:
        raise Unauthenticated(f"No token was given. {HOW_TO_SIGN_IN}")
    if secret.count(".") == 2 and instance.oidc:
        return call_by(
            leader, Credential("oidc", await asyncio.to_thread(instance.oidc.name_in, secret))
        )
    if run := run_behind(leader.sessions.key, secret):
        return await asyncio.to_thread(_call_with_job_token, leader, *run)
    return call_by(leader, Credential("token", digest_of(secret)))


def _call_on_socket(leader: LeaderServices, peer: Peer) -> Call:
    origin = peer.origin(leader.home / "runs", leader.options.engine)
    if origin.job_id is not None:
        with leader.database.reading() as connection:
            stored = jobs.get_jobs(connection, [origin.job_id]).get(origin.job_id)
            digest = token_behind(connection, origin.job_id)
        # Several people may share a Unix account. But any process can pose as a supervisor.
        if stored and unix_name_of(peer.uid) == stored.launch.unix_user:
            return call_by(leader, Credential("job", stored.job.owner), True, digest)
        return call_by(leader, Credential("unix", str(peer.uid)), True, digest)
    return call_by(leader, Credential("unix", str(peer.uid)), origin.is_job)


def _call_with_job_token(leader: LeaderServices, job_id: int, number: int) -> Call:
    with leader.database.reading() as connection:
        stored, digest = jobs.get_job(connection, job_id), token_behind(connection, job_id)
    if not any(run.number == number and run.ended_at is None for run in stored.runs):
        raise Unauthenticated(f"This token ended with run {number} of job {job_id}.")
    return call_by(leader, Credential("job", stored.job.owner), True, digest)


def call_by(
    leader: LeaderServices,
    credential: Credential,
    is_from_job: bool = False,
    job_token: str | None = None,
) -> Call:
    def identify() -> Person:
        directory, oidc = leader.loop.directory, leader.options.oidc
        if credential.kind == "oidc":
            return directory.behind_oidc_name(credential.value, oidc.domain if oidc else None)
        if credential.kind == "token":
            return directory.holder_of(credential.value, wall_clock())
        try:
            if job_token:
                directory.holder_of(job_token, wall_clock())
        except Unauthenticated as refusal:
            raise Unauthenticated(
                f"A job can use the API as long as the token that submitted it. {refusal}"
            ) from None
        if credential.kind == "job":
            return directory.owner_of_job(credential.value)
        return directory.behind_uid(int(credential.value))

    digest = credential.value if credential.kind == "token" else job_token
    return Call(leader, identify, identify(), credential, digest, is_from_job)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"The request is larger than the limit of {limit >> 20} MiB.")


async def _whole_body(receive: Receive, limit: int) -> tuple[int, Receive]:
    """Its size, and a way to receive it again. It may come in chunks, with no length declared."""
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        _check_size(len(body), limit)
        if not message.get("more_body"):
            break
    unread: list[Message] = [{**message, "body": bytes(body)}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return len(body), again


def describe_invalid(error: Mapping[str, Any]) -> str:
    """Says what is wrong with a field. It never repeats the input, which may be a secret."""
    place = error["loc"][1:] or ["body"]
    field = ".".join(map(str, place if place[0] == "budgets" else place[:1]))[:200]
    if error["type"] == "json_invalid":
        return "The body is not valid JSON."
    if error["type"] == "extra_forbidden":
        hint = suggest(field, _fields_below(Body) - {field})
        return (
            f"Unknown field '{field}'. {hint if hint.startswith('Did') else 'See /openapi.json.'}"
        )
    if error["type"] == "string_pattern_mismatch":
        if field == "directory":
            return "directory: it must be an absolute path."
        nul = error["ctx"]["pattern"] == WITHOUT_NUL
        return f"{field}: it holds {'a NUL character' if nul else 'a character that it may not'}."
    return f"{field}: {error['msg'].removeprefix('Value error, ')}."


def _fields_below(body: type[Body]) -> set[str]:
    return set(body.model_fields).union(*map(_fields_below, body.__subclasses__()))
