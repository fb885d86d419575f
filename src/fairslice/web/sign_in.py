"""Signing in with a token, a one-time link or the OIDC provider, and signing out."""

import re
import secrets
from contextlib import suppress
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from starlette.responses import PlainTextResponse, RedirectResponse

from fairslice.clock import wall_clock
from fairslice.formats.dates import parse_zone
from fairslice.model.errors import (
    FairsliceError,
    InvalidInput,
    NotFound,
    Unauthenticated,
    status_of,
)
from fairslice.model.units import SECOND, Millis
from fairslice.server import people
from fairslice.server.auth.sessions import ATTEMPT_LIFETIME, Credential, OidcAttempt
from fairslice.server.context import Instance, Server
from fairslice.server.middleware import call_by, require_leader
from fairslice.store.people import digest_of
from fairslice.web.forms import Form
from fairslice.web.rendering import HEADERS, instance_of, render

router = APIRouter()

_CALLBACK = "/sign-in/oidc/callback"
_OWN_ADDRESS = re.compile(r"/(\w[\w/.:%~-]*)?([?#][!-~]*)?", re.ASCII)
_MAX_ADDRESS = 2000
"""It has to fit in a cookie."""


def cookie_name(instance: Instance) -> str:
    """A cookie from before the prefix was set would otherwise be read in place of a newer one."""
    prefix = instance.options.path_prefix
    return require_leader(instance).sessions.cookie_name + prefix.replace("/", "_")


@router.get("/form-key")
def form_key(request: Request) -> Response:
    return PlainTextResponse(request.scope["csrf_token"], headers=HEADERS)


@router.get("/sign-in")
def form_to_sign_in(request: Request, code: str = "", next: str = "/") -> Response:
    """A link is used up by the button and not by this, which a chat's preview may fetch."""
    return _page(request, next, code=code)


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    sessions, onward = require_leader(instance_of(request)).sessions, form.get("next", "")
    try:
        credential = Credential("token", digest_of(form.get("token", "")))
        if form.get("code"):
            credential = sessions.use_link(form["code"])
        return _start_session(request, credential, form.get("time_zone", ""), onward)
    except Unauthenticated as refusal:
        return _page(request, onward, refusal)


@router.get("/sign-in/oidc")
def go_to_the_provider(request: Request, next: str = "/", time_zone: str = "") -> Response:
    instance = instance_of(request)
    if instance.oidc is None:
        raise NotFound("This server has no OIDC provider.")
    sessions = require_leader(instance).sessions
    state, nonce, verifier = (secrets.token_urlsafe(32) for _ in range(3))
    attempt = OidcAttempt(state, nonce, verifier, _own_address(next), _zone_name(time_zone))
    try:
        there = instance.oidc.authorization_url(_base_url(request) + _CALLBACK, attempt)
    except FairsliceError as refusal:
        return _page(request, next, refusal)
    response = RedirectResponse(there, 303, HEADERS)
    name, value = _attempt_cookie(instance, state), sessions.seal_attempt(attempt)
    _set_cookie(request, response, name, value, ATTEMPT_LIFETIME, _CALLBACK)
    return response


@router.get(_CALLBACK)
def come_back_from_the_provider(request: Request, state: str = "") -> Response:
    instance, onward = instance_of(request), "/"
    if instance.oidc is None:
        raise NotFound("This server has no OIDC provider.")
    sessions, name = require_leader(instance).sessions, _attempt_cookie(instance, state)
    try:
        attempt = sessions.open_attempt(request.cookies.get(name, ""))
        onward, callback = attempt.onward, _base_url(request) + _CALLBACK
        person = instance.oidc.name_signed_in(callback, request.url.query, attempt)
        response = _start_session(request, Credential("oidc", person), attempt.time_zone, onward)
    except FairsliceError as refusal:
        response = _page(request, onward, refusal)
    _set_cookie(request, response, name, "", 0, _CALLBACK)
    return response


@router.post("/sign-out")
def sign_out(request: Request, _: Form, server: Server) -> Response:
    session = request.scope["session"]
    server.loop.change(people.end_session, digest_of(session.id), session.expires_at)
    response = RedirectResponse("/sign-in", 303)
    _set_cookie(request, response, cookie_name(instance_of(request)), "", 0)
    return response


def _page(
    request: Request, onward: str, refusal: FairsliceError | None = None, code: str = ""
) -> Response:
    instance = instance_of(request)
    return render(
        request,
        "sign_in.html",
        status_of(refusal) if refusal else 200,
        code=code,
        next=onward,
        message=str(refusal or "").partition(" Set FAIRSLICE_TOKEN")[0],
        # Its cookie has to be set on the host to which the provider sends people back.
        oidc_link=instance.oidc and f"{instance.options.public_url}/sign-in/oidc",
    )


def _start_session(request: Request, credential: Credential, zone: str, onward: str) -> Response:
    leader, name = require_leader(instance_of(request)), cookie_name(instance_of(request))
    call_by(leader, credential)
    response = RedirectResponse(_own_address(onward), 303, HEADERS)
    cookie = leader.sessions.new_cookie(credential, _zone_name(zone), wall_clock())
    _set_cookie(request, response, name, cookie, credential.longest_session)
    return response


def _own_address(asked: str) -> str:
    return asked if len(asked) <= _MAX_ADDRESS and _OWN_ADDRESS.fullmatch(asked) else "/"


def _zone_name(asked: str) -> str:
    with suppress(InvalidInput):
        return parse_zone(asked).key
    return "UTC"


def _attempt_cookie(instance: Instance, state: str) -> str:
    """One for each attempt, so that several tabs can sign in at once."""
    return f"{cookie_name(instance)}_{quote(state[:8], safe='')}"


def _is_encrypted(request: Request) -> bool:
    """Between the browser and the proxy, if there is one."""
    public_url = instance_of(request).options.public_url
    schemes = request.url.scheme, request.headers.get("x-forwarded-proto", "").partition(",")[0]
    origin = request.headers.get("origin") or public_url
    return "https" in schemes or origin.startswith("https:")


def _base_url(request: Request) -> str:
    """The provider accepts only registered addresses, so a false Host header gains nothing."""
    scheme = "https" if _is_encrypted(request) else "http"
    return instance_of(request).options.public_url or f"{scheme}://{request.url.netloc}"


def _set_cookie(
    request: Request, response: Response, name: str, value: str, lasts: Millis, path: str = ""
) -> None:
    response.set_cookie(
        name,
        value,
        max_age=lasts // SECOND,
        path=instance_of(request).options.path_prefix + path or "/",
        secure=_is_encrypted(request),
        httponly=True,
        samesite="lax",
    )
