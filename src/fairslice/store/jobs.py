"""Stores and finds jobs, with what the scheduler does not see: name, command and environment."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    Connection,
    Executable,
    Integer,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    delete,
    func,
    insert,
    select,
    update,
)

from fairslice.model.errors import NotFound
from fairslice.model.jobs import LIVE_STATES, Job, JobState
from fairslice.model.launch import Launch
from fairslice.model.people import job_token
from fairslice.model.runs import Run
from fairslice.model.text import is_unicode
from fairslice.model.units import Millis
from fairslice.store import kept_variables, records, schema, snapshots, usage
from fairslice.store.codec import from_row, from_rows, load, to_row
from fairslice.store.schema import environments, jobs, runs, workloads

# What every submission or listing needs is built once.
_IDS = bindparam("ids", type_=Integer, expanding=True)
_BY_IDS = select(jobs).where(jobs.c.id.in_(_IDS))
_RUNS = select(runs).where(runs.c.job_id.in_(_IDS)).order_by(runs.c.job_id, runs.c.number)
_NEXT_ID = select(
    select(func.max(jobs.c.id)).scalar_subquery(), records.value_of(records.LEAST_JOB_ID)
)
_WITH_KEY = select(jobs.c.id, jobs.c.request_digest).where(
    jobs.c.owner == bindparam("owner"), jobs.c.unique_key == bindparam("key")
)
_insert_into = cache(insert)
_BATCH_SIZE = 500
_RAW = "="
"""No variable has this name."""
Rows = dict[Table, list[dict[str, Any]]]
Key = TypeVar("Key")
Query = TypeVar("Query", bound=Select[*tuple[Any, ...]])


@dataclass(frozen=True, slots=True)
class StoredJob:
    job: Job
    name: str
    launch: Launch
    """Without its environment, once it has been stored."""
    runs: list[Run] = field(default_factory=list)
    workload: Mapping[str, object] | None = None
    """What its forecast was asked. It is stored, and not read back with the job."""

    @property
    def may_be_requeued(self) -> bool:
        return not (self.job.origin or self.job.is_replica or self.launch.interactive)


class Receipt(NamedTuple):
    """The job that an idempotency key made, and from which request."""

    job_id: int
    key: str
    request_digest: str


@dataclass(frozen=True, slots=True)
class JobFilter:
    states: tuple[JobState, ...] = ()
    owner: str | None = None
    budget_ids: tuple[int, ...] | None = None
    cursor: int | None = None
    newest_first: bool = False
    submitted_since: Millis | None = None
    array_id: int | None = None
    idle: bool = False
    name: str = ""
    """A part of it."""
    pool: str = ""

    @property
    def is_for_live_jobs(self) -> bool:
        return bool(self.states) and set(self.states) <= set(LIVE_STATES)


def next_job_id(connection: Connection) -> int:
    last, least = connection.execute(_NEXT_ID).one()
    return int(max((last or 0) + 1, least or 0))


def add_jobs(connection: Connection, new: Sequence[StoredJob]) -> None:
    insert_rows(connection, rows_of(new))


def insert_rows(connection: Connection, rows: Rows) -> None:
    for table, own in rows.items():
        if own:
            connection.execute(_insert_into(table), own)


def rows_of(
    new: Sequence[StoredJob],
    receipts: Iterable[Receipt] = (),
    token_digests: Iterable[tuple[int, str]] = (),
) -> Rows:
    """All that is stored of new jobs."""
    rows = {
        each.job.id: to_row(each.job)
        | {"name": each.name, "launch": _without_environment(each.launch)}
        | {"unique_key": None, "request_digest": None}
        for each in new
    }
    for job_id, key, digest in receipts:
        rows[job_id] |= {"unique_key": key, "request_digest": digest}
    return {
        jobs: list(rows.values()),
        **_environment_rows(new),
        workloads: [
            {"job_id": each.job.id, "terms": each.workload} for each in new if each.workload
        ],
        schema.job_tokens: [{"job_id": job_id, "digest": each} for job_id, each in token_digests],
    }


def reopen(connection: Connection, stored: StoredJob, now: Millis) -> None:
    """Store a job that had ended as waiting again, with its new launch."""
    job = stored.job
    usage.keep_demand_of_ended(connection, job.id, now)
    values = to_row(job) | {"launch": _without_environment(stored.launch), "name": stored.name}
    row = update(jobs).where(jobs.c.id == job.id)
    connection.execute(row.values(values | {"revision": jobs.c.revision + 1}))
    for table in (environments, schema.kept_variables, schema.job_tokens):
        connection.execute(delete(table).where(table.c.job_id == job.id))
    insert_rows(connection, _environment_rows([stored]))


def _environment_rows(new: Sequence[StoredJob]) -> Rows:
    secrets = [
        {"job_id": each.job.id, "variables": _encode_environment(each.launch.environment)}
        for each in new
    ]
    kept = [kept_variables.row_of(each.job.id, each.launch) for each in new if each.may_be_requeued]
    return {environments: secrets, schema.kept_variables: kept}


def _without_environment(launch: Launch) -> dict[str, Any]:
    row = to_row(launch)
    del row["environment"], row["archive"]
    return row


def receipt(connection: Connection, owner: str, key: str) -> Receipt | None:
    row = connection.execute(_WITH_KEY, {"owner": owner, "key": key}).first()
    return Receipt(row.id, key, row.request_digest) if row else None


def ids_by_origin(connection: Connection, origins: Sequence[str]) -> dict[str, int]:
    """The latest job of each."""
    query = select(jobs.c.origin, jobs.c.id).order_by(jobs.c.id)
    batches = _batches(origins)
    found = (connection.execute(query.where(jobs.c.origin.in_(batch))) for batch in batches)
    return {row.origin: row.id for rows in found for row in rows}


def get_job(connection: Connection, job_id: int) -> StoredJob:
    if not (found := get_jobs(connection, [job_id])):
        raise NotFound(f"There is no job {job_id}. 'fairslice jobs --all' lists them.")
    return found[job_id]


def get_jobs(connection: Connection, job_ids: Sequence[int]) -> dict[int, StoredJob]:
    found = {}
    for ids in _batches(job_ids):
        result = connection.execute(_BY_IDS, {"ids": ids})
        rows = result.all()
        for row, job in zip(rows, from_rows(Job, result.keys(), rows), strict=True):
            found[job.id] = StoredJob(job, row.name, from_row(Launch, row.launch))
        if started := [row.id for row in rows if row.run_count]:
            for run in load(connection, Run, _RUNS, ids=started):
                found[run.job_id].runs.append(run)
    return found


def list_revisions(connection: Connection, wanted: JobFilter, limit: int) -> list[tuple[int, int]]:
    """The id and the revision of each job that matches."""
    text = connection.scalar(_revisions(wanted, limit))
    return sorted(map(tuple, json.loads(f"[{text or ''}]")), reverse=wanted.newest_first)


@lru_cache(1024)
def _revisions(wanted: JobFilter, limit: int) -> Executable:
    """People poll with the same filter, and building a query costs more than running it."""
    # Ordered by id alone, PostgreSQL would walk through all of history to find the live jobs.
    columns = [jobs.c.ended_at, jobs.c.id] if wanted.is_for_live_jobs else [jobs.c.id]
    order = [column.desc() if wanted.newest_first else column for column in columns]
    pair = "[" + cast(jobs.c.id, Text) + "," + cast(jobs.c.revision, Text) + "]"
    page = _filtered(select(pair.label("pair")).order_by(*order), wanted).limit(limit).subquery()
    # All in one row: SQLite gives the GIL up for each, and on a busy server must queue for it.
    return select(func.aggregate_strings(page.c.pair, ","))


def names_of(connection: Connection, wanted: JobFilter) -> dict[int, str]:
    rows = connection.execute(_filtered(select(jobs.c.id, jobs.c.name), wanted))
    return {row.id: row.name for row in rows}


def watched_files(
    connection: Connection, owner: str, directory: str, limit: int
) -> list[tuple[int, str, bool, dict[str, str] | None]]:
    """Of the latest live jobs from a folder: id, state, whether resumable, and files."""
    query = select(jobs.c.id, jobs.c.state, jobs.c.resumable, jobs.c.launch["watched"])
    query = _filtered(query, JobFilter(LIVE_STATES, owner))
    query = query.where(jobs.c.launch["directory"].as_string() == directory)
    order = (jobs.c.ended_at.desc(), jobs.c.id.desc())
    return list(connection.execute(query.order_by(*order).limit(limit)).tuples())


def _filtered(query: Query, wanted: JobFilter) -> Query:
    state, owner, budget_id = jobs.c.state + "", jobs.c.owner + "", jobs.c.budget_id + 0
    if wanted.is_for_live_jobs:
        # Few jobs are live. The sums above keep the planner off indexes that span all history.
        query = query.where(jobs.c.ended_at.is_(None))
    elif wanted.array_id is None:
        owner, budget_id = jobs.c.owner, jobs.c.budget_id
        state = state if wanted.owner else jobs.c.state
    if wanted.states:
        query = query.where(state.in_(wanted.states))
    if wanted.owner is not None:
        query = query.where(owner == wanted.owner)
    if wanted.budget_ids is not None:
        query = query.where(budget_id.in_(wanted.budget_ids))
    if wanted.array_id is not None:
        query = query.where(jobs.c.array_id == wanted.array_id)
    if wanted.name:
        query = query.where(jobs.c.name.icontains(wanted.name, autoescape=True))
    if wanted.pool:
        query = query.where(jobs.c.pool == wanted.pool)
    if wanted.idle:
        idle = select(runs.c.job_id).where(runs.c.ended_at.is_(None), runs.c.idle_since > 0)
        query = query.where(jobs.c.id.in_(idle))
    if wanted.submitted_since is not None:
        query = query.where(jobs.c.submitted_at >= wanted.submitted_since)
    if wanted.cursor is not None:
        beyond = jobs.c.id < wanted.cursor if wanted.newest_first else jobs.c.id > wanted.cursor
        query = query.where(beyond)
    return query


def has_live_tasks(connection: Connection, array_id: int) -> bool:
    query = select(jobs.c.id).where(jobs.c.array_id == array_id, jobs.c.ended_at.is_(None))
    return bool(connection.execute(query.limit(1)).first())


def tasks_of_array(connection: Connection, array_id: int) -> list[Job]:
    query = select(jobs).where(jobs.c.array_id == array_id).order_by(jobs.c.id)
    return load(connection, Job, query)


def first_failure(connection: Connection, name: int) -> Job | None:
    """A job that has ended without success, of the job or the job array with this id."""
    named = (jobs.c.id == name) | (jobs.c.array_id == name)
    failed = (jobs.c.state + "").not_in([*LIVE_STATES, JobState.SUCCEEDED])
    return next(iter(load(connection, Job, select(jobs).where(named, failed).limit(1))), None)


def latest_ended(connection: Connection, limit: int) -> list[Job]:
    """Oldest first."""
    query = select(jobs).where(jobs.c.ended_at > 0).order_by(jobs.c.ended_at.desc()).limit(limit)
    return load(connection, Job, query)[::-1]


def latest_successes(connection: Connection, owner: str, name: str, limit: int) -> list[Job]:
    alike = (jobs.c.owner == owner) & (jobs.c.name == name)
    query = select(jobs).where(alike, jobs.c.state + "" == JobState.SUCCEEDED)
    return load(connection, Job, query.order_by(jobs.c.id.desc()).limit(limit))


def finished_workloads(connection: Connection, limit: int) -> list[tuple[Job, dict[str, Any]]]:
    """The latest that succeeded with no retry, in the order in which they ended."""
    went_well = (jobs.c.state + "" == JobState.SUCCEEDED) & (jobs.c.retries_used == 0)
    query = select(jobs, workloads.c.terms).join_from(workloads, jobs).where(went_well)
    result = connection.execute(query.order_by(workloads.c.job_id.desc()).limit(limit))
    rows = sorted(result.all(), key=lambda row: row.ended_at)
    return list(zip(from_rows(Job, result.keys(), rows), (row.terms for row in rows), strict=True))


def names_by_id(connection: Connection, job_ids: Sequence[int]) -> dict[int, str]:
    query = select(jobs.c.id, jobs.c.name).where(jobs.c.id.in_(_IDS))
    found = (connection.execute(query, {"ids": ids}) for ids in _batches(job_ids))
    return {row.id: row.name for rows in found for row in rows}


def _batches(keys: Sequence[Key]) -> Iterator[Sequence[Key]]:
    return (keys[first : first + _BATCH_SIZE] for first in range(0, len(keys), _BATCH_SIZE))


def ended_before(connection: Connection, job_ids: Sequence[int], at: Millis) -> list[int]:
    query = select(jobs.c.id).where(jobs.c.id.in_(_IDS), jobs.c.ended_at + 0 < at)
    batches = _batches(job_ids)
    return [found for ids in batches for found in connection.execute(query, {"ids": ids}).scalars()]


def environment_of(connection: Connection, job_id: int) -> dict[str, str] | None:
    query = select(environments.c.variables).where(environments.c.job_id == job_id)
    variables: dict[str, Any] | None = connection.execute(query).scalar()
    if variables is None:
        return None
    raw = variables.pop(_RAW, [])
    return variables | {_text(name): _text(value) for name, value in raw}


def _encode_environment(environment: dict[str, str]) -> Mapping[str, object]:
    """JSON holds only Unicode, so other variables go in hex."""
    if is_unicode("".join([*environment, *environment.values()])):
        return environment
    raw = [name for name, value in environment.items() if not is_unicode(name + value)]
    pairs = [[_hex(name), _hex(environment[name])] for name in raw]
    return {**{name: environment[name] for name in environment.keys() - raw}, _RAW: pairs}


def _hex(text: str) -> str:
    return text.encode(errors="surrogateescape").hex()


def _text(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="surrogateescape")


def full_launch(connection: Connection, stored: StoredJob) -> Launch:
    if stored.job.origin:
        return stored.launch
    job, snapshot = stored.job, stored.launch.snapshot
    environment = environment_of(connection, job.id) or {}
    if stored.launch.has_token:
        key = records.read_value(connection, records.SESSION_KEY)
        environment["FAIRSLICE_TOKEN"] = job_token(key, job.id, job.run_count)
    return replace(
        stored.launch,
        environment=environment,
        archive=snapshots.archive_of(connection, job.owner, snapshot.digest) if snapshot else b"",
    )
