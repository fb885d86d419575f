"""What all pages share: rendering templates, and their filters."""

import shlex
from datetime import datetime, tzinfo
from typing import Any
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from fastapi import Request, Response
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from starlette.responses import HTMLResponse, RedirectResponse

from fairslice import __version__
from fairslice.model.errors import abridge
from fairslice.model.units import SECOND, counted, format_duration, format_memory
from fairslice.reports import budgets, jobs
from fairslice.reports.replays import hours
from fairslice.server.context import Instance
from fairslice.web.teams import Teams

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_DONE = {
    "saved": "The change was saved.",
    "asked": "Your request was sent.",
    "approve": "The request was approved.",
    "decline": "The request was declined.",
    "withdraw": "The request was withdrawn.",
    "granted": "The grant was made.",
    "revoked": "The grant was revoked.",
    "cancelled": "The job was cancelled.",
    "extended": "The job was extended.",
    "ended": "The job had already ended, so nothing was cancelled.",
    "drain": "The node is being drained.",
    "booked": "The drain is booked. Until then, jobs that fit can still start.",
    "resume": "The node is back in service.",
    "lifted": "The drain is lifted, but the node is still out of service.",
}


_Instant = str | int
"""RFC 3339, or milliseconds."""


def instance_of(request: Request) -> Instance:
    instance: Instance = request.app.state.instance
    return instance


def zone_of(request: Request) -> tzinfo:
    session = request.scope.get("session")
    return ZoneInfo(session.time_zone if session else "UTC")


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    call = request.scope.get("call")

    def link(**changes: object) -> str:
        query = {**request.query_params, "done": None, **changes}
        return "?" + urlencode({key: value for key, value in query.items() if value})

    text = _TEMPLATES.get_template(template).render(
        root=instance_of(request).options.path_prefix,
        me=call and call.person,
        teams=call and Teams(call.leader.loop.budgets, call.person.name),
        is_shadow=call and call.leader.engine.is_shadow,
        csrf_token=request.scope.get("csrf_token"),
        section=request.url.path.split("/")[1],
        now=datetime.now(zone_of(request)),
        done=_DONE.get(request.query_params.get("done", "")),
        link=link,
        query=request.query_params,
        version=__version__,
        **values,
    )
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)


def back_to(path: str, done: str) -> Response:
    return RedirectResponse(f"{path}?done={done}", 303)


def _local_time(context: Context, at: _Instant) -> datetime:
    zone = context["now"].tzinfo
    if isinstance(at, str):
        return datetime.fromisoformat(at).astimezone(zone)
    return datetime.fromtimestamp(at / SECOND, zone)


@pass_context
def _clock(context: Context, at: _Instant | None) -> str:
    if at is None:
        return "\u2013"
    moment = _local_time(context, at)
    if moment.date() == context["now"].date():
        return f"{moment:%H:%M}"
    return moment.strftime(
        "%-d %b %H:%M" if moment.year == context["now"].year else "%-d %b %Y %H:%M"
    )


@pass_context
def _date(context: Context, at: _Instant) -> str:
    """In full, for a date that somebody has typed and may have got wrong."""
    return f"{_local_time(context, at):%-d %b %Y %H:%M}"


@pass_context
def _for_date_field(context: Context, at: _Instant) -> str:
    return f"{_local_time(context, at):%Y-%m-%dT%H:%M}"


@pass_context
def _has_passed(context: Context, at: _Instant) -> bool:
    return bool(_local_time(context, at) <= context["now"])


@pass_context
def _distance_from_now(context: Context, at: _Instant) -> str:
    """How far from now, either way."""
    return _length(abs((_local_time(context, at) - context["now"]).total_seconds()))


def _length(seconds: float) -> str:
    rounded = round(seconds) if seconds < 600 else round(seconds / 60) * 60
    return format_duration(rounded * SECOND)


def _roughly(millis: int) -> str:
    """Short enough to fit on one GPU."""
    units = (("d", 86_400, 2), ("h", 3600, 1), ("m", 60, 1), ("s", 1, 0))
    unit, size = next((u, s) for u, s, least in units if millis >= least * s * SECOND)
    return f"{-(-millis // (size * SECOND))}{unit}"


def _signed_hours(gpu_hours: float) -> str:
    return ("+" if gpu_hours > 0 else "\u2212" if gpu_hours < 0 else "") + _hours(abs(gpu_hours))


def _hours(gpu_hours: float) -> str:
    return hours(round(gpu_hours, 2))


_FILTERS: dict[str, Any] = {
    "clock": _clock,
    "for_date_field": _for_date_field,
    "has_passed": _has_passed,
    "date": _date,
    "abridged": abridge,
    "why_no_log": jobs.why_no_log,
    "away": _distance_from_now,
    "length_of_time": _length,
    "roughly": _roughly,
    "hours": _hours,
    "signed_hours": _signed_hours,
    "counted": counted,
    "number": "{:,}".format,
    "percent": lambda value: f"{round(value, 1):g}%",
    "segment": lambda text: quote(text, safe=""),
    "command": shlex.join,
    "payer": jobs.payer,
    "needs": jobs.needs,
    "usage": jobs.usage,
    "memory": format_memory,
    "job_rules": budgets.job_rules,
    "protection_rules": jobs.protection_rules,
    "standing": jobs.standing,
}


_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("fairslice.web"), PackageLoader("fairslice.reports")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= _FILTERS
