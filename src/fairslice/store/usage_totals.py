"""Stored totals of usage, so that a report need not read the runs of the time that it covers.

A row holds the totals from the start of its week (counted from 1970) up to its own time. There is
one for each hour and for each of the lab's midnights, without a gap. The rows are only a cache: a
late report drops those that it outdates, and whatever they do not cover is summed from the runs.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import msgspec
from sqlalchemy import Connection, delete, func, insert, select

from fairslice.accounting.usage_report import (
    Spender,
    Totals,
    UsageQuery,
    first_difference,
    net_totals,
    usage_rows,
)
from fairslice.formats.dates import periods
from fairslice.model.decisions import Decisions
from fairslice.model.jobs import Job
from fairslice.model.units import HOUR, MINUTE, WEEK, Millis
from fairslice.model.views import UsageView
from fairslice.store import lab, records
from fairslice.store.database import Database
from fairslice.store.schema import usage_totals as rows
from fairslice.store.usage_spans import first_use, spans_of_jobs, sum_spans

DELAY = 15 * MINUTE
"""Nothing this recent is in a row, so changes to newer jobs need no check."""
_UNCHANGED_UNTIL = "usage_unchanged_until"
"""Usage before this time has not changed since the latest summing began. No row is later."""
_DECODER = msgspec.json.Decoder(list[tuple[Spender, list[int]]])


def usage_report(database: Database, query: UsageQuery) -> list[UsageView]:
    with database.reading() as connection:
        totals = read(connection, query.edges)
        return list(usage_rows(query, lab.load_budgets(connection), totals))


def read(connection: Connection, edges: Sequence[Millis]) -> list[Totals]:
    """For each period between the edges, exactly what `sum_spans` would give."""
    last = min(summed_until(connection), edges[-1])
    if last <= edges[0]:
        return sum_spans(connection, edges)
    recent = sum_spans(connection, [max(edge, last) for edge in edges])
    cuts = [min(edge, last) for edge in edges]
    wanted = {*cuts, *(cut - cut % HOUR for cut in cuts), *_ends_of_weeks(cuts[0], last)}
    found = connection.execute(select(rows).where(rows.c.at.in_(wanted)))
    stored = {at: _decode(content) for at, content in found}

    def in_its_week(cut: Millis) -> list[Totals]:
        at = cut if cut in stored else cut - cut % HOUR
        return [stored.get(at, {}) if at % WEEK else {}, *sum_spans(connection, [at, cut])]

    parts, totals = {cut: in_its_week(cut) for cut in set(cuts)}, []
    for (since, until), latest in zip(pairwise(cuts), recent, strict=True):
        weeks = (stored.get(at, {}) for at in _ends_of_weeks(since, until))
        totals.append(net_totals([*weeks, *parts[until], latest], parts[since]))
    return totals


def summed_until(connection: Connection) -> Millis:
    return connection.scalar(select(func.max(rows.c.at))) or 0


def is_behind(connection: Connection, now: Millis) -> bool:
    return (summed_until(connection) or first_use(connection) or now) < _last_hour(now)


def begin_summing(connection: Connection, now: Millis) -> Millis:
    """Commit this before `sum_next_rows`. Returns the time up to which rows may be made."""
    records.write_value(connection, _UNCHANGED_UNTIL, until := _last_hour(now))
    return until


def sum_next_rows(database: Database, until: Millis) -> dict[Millis, bytes]:
    """Up to the end of one week. It reads all the runs of that time, so call it in a worker."""
    with database.reading() as connection:
        since = summed_until(connection) or (first_use(connection) or until) // WEEK * WEEK
        if since >= (until := min(until, since - since % WEEK + WEEK)):
            return {}
        midnights = periods(since, until, "day", lab.load_settings(connection).time_zone)
        edges = sorted({since, *midnights, *range(until, since, -HOUR)})
        latest = select(rows.c.totals).where(rows.c.at == since)
        totals, made = _decode(connection.execute(latest).scalar_one()) if since % WEEK else {}, {}
        for end, added in zip(edges[1:], sum_spans(connection, edges), strict=True):
            totals |= net_totals([added, {who: totals[who] for who in added if who in totals}])
            made[end] = zlib.compress(msgspec.json.encode(list(totals.items())), 1)
    return made


def add_rows(connection: Connection, made: Mapping[Millis, bytes]) -> bool:
    """Those that a change has outdated while they were being summed are left out.

    Returns whether any was added.
    """
    first, last = summed_until(connection), records.read_value(connection, _UNCHANGED_UNTIL)
    if new := [{"at": at, "totals": each} for at, each in made.items() if first < at <= last]:
        connection.execute(insert(rows), new)
    return bool(new)


def outdate(connection: Connection, since: Millis) -> None:
    """The usage from this time on has changed."""
    if since < (records.read_value(connection, _UNCHANGED_UNTIL) or 0):
        records.write_value(connection, _UNCHANGED_UNTIL, since)
        connection.execute(delete(rows).where(rows.c.at > since))


@contextmanager
def following(
    connection: Connection,
    decisions: Decisions,
    live: Mapping[int, Job],
    new: Collection[Job],
    now: Millis,
) -> Iterator[None]:
    """Store the decisions inside this. `new` are the jobs that were added for them."""
    changed = {key.job_id: live.get(key.job_id) for key in decisions.runs} | decisions.jobs
    changed |= {job.id: job for job in new}
    old = {key for key, job in changed.items() if not job or job.submitted_at < now - DELAY}
    old |= {run.job_id for run in decisions.runs.values() if run.assigned_at < now - DELAY}
    if not old:
        yield
        return
    before = spans_of_jobs(connection, old.difference(job.id for job in new))
    yield
    outdate(connection, first_difference(before, spans_of_jobs(connection, old)))


def _ends_of_weeks(since: Millis, until: Millis) -> range:
    return range(since - since % WEEK + WEEK, until + 1, WEEK)


def _last_hour(now: Millis) -> Millis:
    return (now - DELAY) // HOUR * HOUR


def _decode(content: bytes) -> Totals:
    return dict(_DECODER.decode(zlib.decompress(content)))
