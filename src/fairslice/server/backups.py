"""Backups, and reopening the server after a restore.

A restored server starts and stops nothing until an admin has reviewed how the backup differs from
the runs that really exist.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fastapi import APIRouter, Request
from pydantic import Field
from sqlalchemy import Connection
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from fairslice.clock import wall_clock
from fairslice.execution.engine import Engine
from fairslice.model.errors import Conflict
from fairslice.model.jobs import Job
from fairslice.model.journal import Subject
from fairslice.model.people import Person, Token
from fairslice.model.runs import RunKey
from fairslice.model.units import rfc3339
from fairslice.model.views import BackupView, Fate, RestoredJob, RestoreView
from fairslice.server import people
from fairslice.server.auth.access import require_admin
from fairslice.server.auth.directory import Directory
from fairslice.server.context import Caller, Instance, LeaderServices, Server
from fairslice.server.control.transaction import Transaction
from fairslice.server.people import token_info
from fairslice.server.validation import Body, Label
from fairslice.store import jobs, records, services
from fairslice.store.backups import back_up as copy_database

ExistingRuns = Mapping[RunKey, bool]
AWAITS_REVIEW = (
    "The database was restored from a backup. Nothing starts or is stopped until an admin has "
    "run 'fairslice reopen'."
)


_REOPENING_SECONDS = 15
_backing_up = threading.Lock()

router = APIRouter(tags=["operations"])


class ReopenRequest(Body):
    version: Label = Field(description="Of the list that was seen.")
    run_again: bool = Field(False, description="Do not cancel the jobs that have run since.")
    revoke_tokens: bool = Field(False, description="Revoke every token of the backup.")


@router.post("/backups", status_code=201)
def back_up(server: Server, caller: Caller) -> BackupView:
    """The file holds jobs' secrets, so it stays on the server's machine."""
    require_admin(caller, "make a backup")
    file = server.home / "backups" / f"fairslice-{rfc3339(wall_clock()).replace(':', '')}.db"
    if not _backing_up.acquire(blocking=False):
        raise Conflict("A backup is being made already.")
    try:
        server.workers.backups.run(copy_database, file)
    finally:
        _backing_up.release()
    return BackupView(str(file), file.stat().st_size)


@router.get("/restore")
def review_restore(server: Server, caller: Caller) -> RestoreView:
    """What reopening the server would do, if it was restored from a backup."""
    require_admin(caller, "review a restore")
    if not server.loop.awaits_review:
        return RestoreView(awaits_review=False)
    existing = server.engine.existing_runs()
    return server.loop.change(review, server.engine, existing)


@router.post("/restore/reopen")
def reopen(body: ReopenRequest, request: Request, server: Server, caller: Caller) -> RestoreView:
    """Confirm the review. It does nothing to a server that is open."""
    require_admin(caller, "reopen the server")
    if server.loop.awaits_review:
        engine, existing = server.engine, server.engine.existing_runs()
        server.loop.change(_reopen, body, engine, existing, caller)
        server.restart_leadership()
        _await_next_leadership(request.app.state.instance, server)
    return RestoreView(awaits_review=False)


def _await_next_leadership(instance: Instance, old: LeaderServices) -> None:
    Retrying(
        retry=retry_if_result(lambda leader: leader is None or leader is old),
        wait=wait_fixed(0.05),
        stop=stop_after_delay(_REOPENING_SECONDS),
        retry_error_callback=lambda _: None,
    )(lambda: instance.leader)


def skip_used_job_ids(connection: Connection, engine: Engine) -> None:
    """A later job's runs, logs and checkpoints must not pass to whoever gets its id next."""
    used = {key.job_id for key in engine.existing_runs()} | _jobs_with_files(engine)
    least = max(jobs.next_job_id(connection), max(used, default=0) + 1)
    records.write_value(connection, records.LEAST_JOB_ID, least)


def _jobs_with_files(engine: Engine) -> set[int]:
    return {*engine.files.jobs_with("logs"), *engine.files.jobs_with("checkpoints")}


def review(transaction: Transaction, engine: Engine, existing: ExistingRuns) -> RestoreView:
    connection = transaction.connection
    directory = Directory.load(connection)
    if directory.tokens_on_hold is None:
        return RestoreView(awaits_review=False)
    outcomes = dict(_outcomes(transaction, engine, existing))
    stored = jobs.get_jobs(connection, sorted(outcomes))
    view = RestoreView(
        awaits_review=True,
        jobs=[
            RestoredJob(job_id, each.job.owner, each.name, fate)
            if (each := stored.get(job_id))
            else RestoredJob(job_id, None, None, fate)
            for job_id, fate in sorted(outcomes.items())
        ],
        services=[service.name for service in services.active(connection)],
        people=sorted(directory.people.keys() - directory.disabled),
        tokens=[
            token_info(token, transaction.now) for token in _old_tokens(transaction, directory)
        ],
    )
    return replace(view, version=hashlib.sha256(ascii(view).encode()).hexdigest()[:16])


def _old_tokens(transaction: Transaction, directory: Directory) -> list[Token]:
    on_hold = (directory.tokens[digest] for digest in sorted(directory.tokens_on_hold or ()))
    return [token for token in on_hold if token.state(transaction.now) == "valid"]


def _outcomes(
    transaction: Transaction, engine: Engine, existing: ExistingRuns
) -> Iterator[tuple[int, Fate]]:
    """Of two for one job, the later holds."""
    scheduler, with_files = transaction.scheduler, _jobs_with_files(engine)

    def has_later_files(job: Job) -> bool:
        later = RunKey(job.id, job.run_count + 1)
        return job.id in with_files and bool(
            not job.run_count or engine.files.read_log(later, 0, 1).data
        )

    for job in scheduler.jobs.values():
        # The cluster itself knows what has become of a job that was given to it.
        if run := scheduler.current_run(job.id):
            yield job.id, "goes_on" if job.origin or run.key in existing else "ran_since"
        else:
            yield job.id, "ran_since" if not job.origin and has_later_files(job) else "waits"
    yield from ((job_id, "ran_since") for job_id in _with_later_runs(transaction, existing))
    known = set(scheduler.live_runs())
    going = (key for key, goes_on in existing.items() if goes_on)
    yield from ((key.job_id, "killed") for key in going if key not in known)


def _with_later_runs(transaction: Transaction, existing: ExistingRuns) -> set[int]:
    live = transaction.scheduler.jobs
    return {id_ for id_, number in existing if id_ in live and number > live[id_].run_count}


def _reopen(
    transaction: Transaction,
    body: ReopenRequest,
    engine: Engine,
    existing: ExistingRuns,
    admin: Person,
) -> None:
    """The server then restarts its leadership, which kills the runs that it does not know."""
    if not (seen := review(transaction, engine, existing)).awaits_review:
        return
    if body.version != seen.version:
        raise Conflict("The list has changed since you saw it. Nothing was done. Look again.")
    # A job's next run cannot take the number of one that still exists.
    to_cancel = _with_later_runs(transaction, existing)
    if not body.run_again:
        to_cancel |= {job.id for job in seen.jobs if job.fate == "ran_since"}
    for job_id in sorted(to_cancel):
        transaction.scheduler.cancel(job_id)
    if body.revoke_tokens:
        people.revoke_tokens(
            transaction, _old_tokens(transaction, Directory.load(transaction.connection)), admin
        )
    records.write_value(transaction.connection, records.TOKENS_ON_HOLD, None)
    transaction.people_changed = True
    killed = [job.id for job in seen.jobs if job.fate == "killed"]
    lines = [f"Reopened after a restore. Killed: {killed}. Cancelled: {sorted(to_cancel)}."]
    transaction.log_change(admin, "", Subject.NODES, lines)
