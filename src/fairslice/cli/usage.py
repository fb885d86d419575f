"""`fairslice usage`: where GPU time went, monthly statements, and what opting in would give."""

import os
import re
from datetime import datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import click

from fairslice.cli.options import PAST_TIME, parsed_by
from fairslice.cli.output import emit, json_option, note
from fairslice.client import Client, InvalidInput
from fairslice.formats.dates import start_of
from fairslice.model.errors import suggest
from fairslice.model.units import SECOND, millis_of
from fairslice.reports import budgets as reports
from fairslice.reports import statements
from fairslice.reports.opt_in import opt_in_text

_GROUPS = ("budget", "person", "pool")
_PERIODS = ("day", "week", "month")


def _end_time(text: str) -> datetime:
    from fairslice.formats.dates import parse_time_argument

    moment = parse_time_argument(text, datetime.now(), ahead=False)
    if moment.time() != time() or re.search(r":|\dT\d", text):
        return moment
    return datetime.combine(moment.date() + timedelta(1), time()).astimezone()


@click.command()
@click.option(
    "--by",
    multiple=True,
    metavar="GROUPS",
    help="Group the rows by any of budget, person and pool, and by one of day, week and month, "
    "with commas between. [default: budget]",
)
@click.option(
    "--since",
    callback=PAST_TIME,
    metavar="TIME",
    help="The start: a date, or 30d for that long ago. [default: one ranking window ago, rounded"
    " down to a whole period]",
)
@click.option(
    "--until",
    callback=parsed_by(_end_time),
    metavar="TIME",
    help="The end. A date includes that day. [default: now]",
)
@click.option(
    "--month",
    metavar="MONTH",
    help="Show the statement of a month, with costs: 2027-03, this or last.",
)
@click.option(
    "--opt-in",
    is_flag=True,
    help="Show how much sooner each team's jobs would start if they could resume.",
)
@click.option("--budget", metavar="PATH", help="Only this budget and those below it.")
@click.option("--person", metavar="NAME", help="Only this person's jobs.")
@click.option("--pool", metavar="NAME", help="Only in this pool.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(
    by: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    month: str | None,
    opt_in: bool,
    as_csv: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Show GPU-hours owed, received, idle and lost to stops, or a month's statement."""
    if opt_in:
        budget = filters.pop("budget")
        others = {"by": by, "since": since, "until": until, "month": month, "csv": as_csv}
        _refuse_beside("--opt-in", **others, **filters)
        _opt_in(budget, as_json)
    elif month is not None:
        _refuse_beside("--month", by=by, since=since, until=until)
        found = Client().statement(month or "this", **filters)
        as_text = statements.statement_csv if as_csv else statements.statement_text
        emit(found, as_json, lambda: as_text(found).removesuffix("\n"))
    else:
        _report(by, since, until, as_csv, as_json, filters)


def _refuse_beside(flag: str, **others: object) -> None:
    for name in filter(others.get, others):
        raise InvalidInput(f"{flag} does not go with --{name}. Leave one of them out.")


def _opt_in(budget: str | None, as_json: bool) -> None:
    found = (client := Client()).opt_in(budget=budget, wait=False)
    if not found.ready:
        note("Replaying the recent history for each team. In a busy lab this takes minutes.")
        found = client.opt_in(budget=budget)
    emit(found, as_json, lambda: opt_in_text(found))


def _report(
    by: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    as_csv: bool,
    as_json: bool,
    filters: dict[str, Any],
) -> None:
    words = [word.strip().lower() for each in by for word in each.split(",") if word.strip()]
    for word in set(words).difference(_GROUPS, _PERIODS):
        raise InvalidInput(f"--by: '{word}' is not a group. {suggest(word, _GROUPS + _PERIODS)}")
    periods: list[Any] = [word for word in _PERIODS if word in words]
    if len(periods) > 1:
        raise InvalidInput("--by: choose one of day, week and month.")
    groups: list[Any] = [word for word in _GROUPS if word in words] or ["budget"]
    client, now, period = Client(), datetime.now().astimezone(), next(iter(periods), None)
    until = min(until or now, now)
    if since is None:
        start = millis_of(until - timedelta(seconds=client.settings()["window"]))
        start = start_of(start, period, _local_zone()) if period else start
        since = datetime.fromtimestamp(start / SECOND).astimezone()
    rows = client.usage(
        since=since, until=until, by=groups, period=period, time_zone=_local_zone(), **filters
    )
    columns = ["period"] * len(periods) + [
        word for word in ("pool", "budget", "person") if word in groups
    ]
    emit(
        rows,
        as_json,
        lambda: (
            reports.usage_csv(rows, columns)
            if as_csv
            else reports.usage_table(rows, columns, since, until)
        ),
    )


def _local_zone() -> str:
    name = os.environ.get("TZ", "").lstrip(":") or os.path.realpath("/etc/localtime")
    try:
        return ZoneInfo(name.rpartition("zoneinfo/")[2]).key
    except (KeyError, ValueError, OSError):
        return "UTC"
