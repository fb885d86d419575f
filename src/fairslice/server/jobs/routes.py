"""Submitting, reading, changing and cancelling jobs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from fairslice.clock import wall_clock
from fairslice.execution.outside import hard_end_of
from fairslice.model.errors import Conflict, NotFound, Unavailable
from fairslice.model.job_views import (
    ArrayView,
    CancellationView,
    EstimateView,
    JobPage,
    JobView,
    PreviewView,
    RequeueView,
)
from fairslice.model.jobs import LIVE_STATES, JobState
from fairslice.model.people import Person
from fairslice.model.runs import RunKey
from fairslice.model.units import SECOND, format_duration, millis_of
from fairslice.scheduler import Scheduler
from fairslice.scheduler.explain import Reason
from fairslice.server.auth.access import require_may_manage, require_owner
from fairslice.server.context import (
    Call,
    Caller,
    CurrentCall,
    Cursor,
    Filter,
    LeaderServices,
    Limit,
    PathId,
    Server,
)
from fairslice.server.control.transaction import Transaction
from fairslice.server.jobs import arrays, changes, estimates, requeue, snapshots, submission
from fairslice.server.jobs.forecasts import forecast_of
from fairslice.server.jobs.request import JobSubmission, parse_array
from fairslice.server.jobs.views import JobListCache, JobPresenter, as_json, page_as_json
from fairslice.server.planning.plan import Planning
from fairslice.server.validation import Id, Label, Moment, parsed
from fairslice.store import jobs
from fairslice.store.jobs import JobFilter, StoredJob

_LOG_CHUNK = 1 << 20
_JUST_CHANGED = Reason("handover", "Its state is changing this moment.")
_NO_DECISIONS = Reason("blocked", "The server cannot write to its database, so nothing starts.")
_ENDED_STATES = [state for state in JobState if state not in LIVE_STATES]
_WholeArray = Annotated[bool, Query(description="Every task of the job's array.")]

router = APIRouter(prefix="/jobs", tags=["jobs"])
router.include_router(snapshots.router)


@router.post("", status_code=201, response_model=JobView)
async def submit_job(
    request: JobSubmission,
    connection: Request,
    idempotency_key: Annotated[Label | None, Header(min_length=1, max_length=200)] = None,
) -> Response:
    """A job array returns its first task. The same Idempotency-Key again returns the same job."""
    # Taken by hand, because each of FastAPI's dependencies costs more than this route's own code.
    call: Call = connection.scope["call"]
    server, caller = call.leader, call.person
    launch = submission.launch_of(request, caller, server)
    max_jobs = server.options.max_jobs_per_person
    forecast = None
    if request.forecast is not None:
        forecast = await run_in_threadpool(forecast_of, request, server, caller)

    def accept(transaction: Transaction) -> StoredJob:
        transaction.apply(server.engine.check_launch(launch))
        sender = (caller, idempotency_key, call.token_digest)
        return submission.accept(transaction, request, launch, *sender, max_jobs, forecast)

    def show(scheduler: Scheduler, stored: StoredJob) -> JobView | int:
        """A new job is shown from memory, which saves reading it back."""
        job = stored.job
        if scheduler.jobs.get(job.id) is not job or request.block:
            return job.id
        runs = [run] if (run := scheduler.current_run(job.id)) else []
        return _presenter(server, caller).view(replace(stored, runs=runs), scheduler.reason(job.id))

    shown = await server.loop.submit(accept, show)
    if array := parsed(request, "array", parse_array):
        connection.app.state.instance.submissions.count_jobs(caller.name, len(array[0]) - 1)
    if isinstance(shown, int):
        await run_in_threadpool(server.feature(Planning).catch_up)
        shown = await run_in_threadpool(get_job, shown, server, caller)
    if forecast:
        shown = replace(shown, warnings=shown.warnings + forecast.fitting[0].warnings)
    return Response(as_json(shown), 201, media_type="application/json")


@router.post("/preview")
def preview_job(request: JobSubmission, server: Server, caller: Caller) -> PreviewView:
    """What would become of a submission, and what would start it sooner. Nothing is stored."""
    launch = submission.launch_of(request, caller, server)
    server.engine.check_launch(launch)
    rules = server.loop.budgets, server.loop.settings
    template = submission.job_template(request, launch, caller, *rules)
    forecast = forecast_of(request, server, caller)
    with server.database.reading() as connection:
        submission.check_dependencies(connection, template.job)
        template = submission.with_forecast_and_plan(
            connection, template, request, caller, *rules, forecast
        )
    first, *others = submission.tasks_of(request, template, 0, wall_clock())
    planning = server.feature(Planning).inputs_if_needed(is_block=request.block)
    seen = server.workers.estimates.run(estimates.preview, first.job, request.interactive, planning)
    stored = replace(first, job=replace(seen.job, id=0), runs=[seen.run] if seen.run else [])
    view = _presenter(server, caller).view(stored, seen.reason)
    lengths = [each / SECOND for each in seen.length[:2]] if seen.length else []
    if forecast:
        fitting = next((v for v in forecast.views if v.gpus == view.gpus), forecast.views[0])
        lengths = [fitting.p50_seconds, fitting.p90_seconds]
        view = replace(view, warnings=view.warnings + fitting.warnings)
    return PreviewView(view, 1 + len(others), seen.estimate, seen.advice, *lengths)


@router.get("", response_model=JobPage)
def list_jobs(
    server: Server,
    caller: Caller,
    state: Annotated[list[JobState] | None, Query()] = None,
    owner: Filter = None,
    budget: Annotated[Label | None, Query(description="This budget and those below it.")] = None,
    array_id: Id | None = None,
    idle: Annotated[bool, Query(description="Only those whose GPUs sit idle.")] = False,
    submitted_since: Moment | None = None,
    newest_first: bool = False,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    below = None if budget is None else server.loop.budgets.ids_below(budget)
    since = millis_of(submitted_since) if submitted_since else None
    states = tuple(state or (LIVE_STATES if idle else ()))
    wanted = JobFilter(states, owner, below, cursor, newest_first, since, array_id, idle)
    presenter = _presenter(server, caller)
    with server.database.reading() as connection:
        found = jobs.list_revisions(connection, wanted, limit + 1)
        page = server.feature(JobListCache).render(connection, found[:limit], presenter)
    reasons = _reasons(server, [each.job_id for each in page if each.is_waiting])
    text = page_as_json(page, reasons, page[-1].job_id if len(found) > limit else None, presenter)
    return Response(text, media_type="application/json")


@router.post("/cancel")
def cancel_jobs(body: changes.Cancellation, server: Server, caller: Caller) -> CancellationView:
    return server.loop.change(changes.cancel_matching, body, caller)


@router.get("/engine")
def get_engine(server: Server) -> dict[str, str]:
    """What runs the jobs: local, kubernetes or slurm."""
    return {"engine": server.options.engine}


@router.get("/arrays/{job_id}")
def get_array(job_id: PathId, server: Server) -> ArrayView:
    """The whole job array that this job belongs to."""
    with server.database.reading() as connection:
        return arrays.array_view(connection, job_id)


@router.get("/{job_id}")
def get_job(job_id: PathId, server: Server, caller: Caller) -> JobView:
    stored = stored_job(server, job_id)
    reasons = _reasons(server, [job_id] if stored.job.state is JobState.WAITING else [])
    return _presenter(server, caller).view(stored, reasons.get(job_id))


@router.patch("/{job_id}")
def update_job(job_id: PathId, body: changes.JobUpdate, server: Server, caller: Caller) -> JobView:
    """Only while it waits."""
    server.loop.change(changes.update, job_id, body, caller)
    server.feature(Planning).catch_up()
    return get_job(job_id, server, caller)


@router.get("/{job_id}/estimate")
def estimate_start(job_id: PathId, server: Server, advice: bool = False) -> EstimateView:
    """Only while it waits. `advice` also tries what would start it sooner."""
    stored = stored_job(server, job_id)
    if (state := stored.job.state) is not JobState.WAITING:
        raise Conflict(f"Job {job_id} is not waiting: it is {state}.")
    planning = server.feature(Planning).inputs_if_needed()
    return server.workers.estimates.run(
        estimates.estimate, job_id, advice, stored.launch.interactive, planning
    )


@router.post("/{job_id}/cancel")
def cancel_job(job_id: PathId, server: Server, caller: Caller) -> JobView:
    """A running job gets notice and its grace. Cancelling twice does no harm."""
    server.loop.change(changes.cancel, job_id, caller)
    return get_job(job_id, server, caller)


@router.post("/{job_id}/hold")
def hold_job(job_id: PathId, server: Server, caller: Caller, array: _WholeArray = False) -> JobView:
    """For a job that waits. It keeps its place, and does not start until it is released."""
    server.loop.change(changes.set_held, _ids(server, job_id, array), True, caller)
    return get_job(job_id, server, caller)


@router.post("/{job_id}/release")
def release_job(
    job_id: PathId, server: Server, caller: Caller, array: _WholeArray = False
) -> JobView:
    server.loop.change(changes.set_held, _ids(server, job_id, array), False, caller)
    return get_job(job_id, server, caller)


@router.post("/{job_id}/requeue")
def requeue_job(
    job_id: PathId,
    body: requeue.Requeue,
    server: Server,
    call: CurrentCall,
    array: _WholeArray = False,
    state: Annotated[list[JobState] | None, Query(description="Only if it ended so.")] = None,
) -> RequeueView:
    """For its owner, once it has ended. It keeps its id, its logs and its checkpoint folder."""
    if server.loop.paused:
        raise Unavailable(f"The server takes no new work. {server.loop.paused}")
    ids = _ids(server, job_id, array, state or (_ENDED_STATES if array else ()))
    limits = (server.engine, server.options.max_jobs_per_person)
    done = server.loop.change(requeue.requeue, ids, body, call.person, call.token_digest, *limits)
    server.feature(Planning).catch_up()
    return done


def _ids(
    server: LeaderServices, job_id: int, array: bool, states: Sequence[JobState] = ()
) -> list[int]:
    with server.database.reading() as connection:
        job = jobs.get_job(connection, job_id).job
        found = arrays.tasks_beside(connection, job_id) if array else [job]
    if ids := [each.id for each in found if not states or each.state in states]:
        return ids
    raise Conflict(f"Nothing of {'array' if array else 'job'} {job_id} is {' or '.join(states)}.")


@router.post("/{job_id}/extend")
def extend_job(
    job_id: PathId, server: Server, caller: Caller, body: changes.Extension | None = None
) -> JobView:
    """More time for a running job that cannot resume, unless a reservation needs its GPUs."""
    asked = body or changes.Extension.model_validate({})
    runs = stored_job(server, job_id).runs
    hard_end = hard_end_of(server.engine, runs[-1].key) if runs else None
    server.loop.change(changes.extend, job_id, asked, caller, hard_end)
    return get_job(job_id, server, caller)


@router.get(
    "/{job_id}/runs/{number}/log",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def read_log(
    job_id: PathId,
    number: PathId,
    server: Server,
    caller: Caller,
    offset: Annotated[int, Query(ge=0, le=2**62)] = 0,
) -> Response:
    """Up to 1 MiB. The Log-Offset header is beyond `offset` if older output was dropped."""
    job = stored_job(server, job_id).job
    require_may_manage(caller, job, server.loop.budgets, "read its logs")
    if not 1 <= number <= job.run_count:
        raise NotFound(f"Job {job_id} has no run {number}: it has had {job.run_count}.")
    chunk = server.engine.files.read_log(RunKey(job_id, number), offset, _LOG_CHUNK)
    keep = server.options.keep.get("logs")
    if keep and job.ended_at and job.ended_at + keep < wall_clock() and not (offset or chunk.data):
        raise NotFound(
            f"Logs are kept for {format_duration(keep)}, and job {job_id} ended before that."
        )
    size = server.engine.files.log_size(RunKey(job_id, number))
    headers = {
        "Log-Offset": str(chunk.offset),
        "Log-Size": str(size),
        "X-Content-Type-Options": "nosniff",
    }
    return Response(chunk.data, media_type="application/octet-stream", headers=headers)


@router.get("/{job_id}/environment")
def read_environment(job_id: PathId, server: Server, caller: Caller) -> dict[str, str]:
    """For the owner alone, until the job ends."""
    with server.database.reading() as connection:
        require_owner(caller, jobs.get_job(connection, job_id).job, "read its environment")
        if (environment := jobs.environment_of(connection, job_id)) is None:
            raise Conflict(f"Job {job_id} has ended, and its environment was deleted.")
    return {_readable(name): _readable(value) for name, value in environment.items()}


def _readable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def job_views(server: LeaderServices, caller: Person, job_ids: Sequence[int]) -> list[JobView]:
    with server.database.reading() as connection:
        found = jobs.get_jobs(connection, job_ids)
    reasons = _reasons(server, [n for n in job_ids if found[n].job.state is JobState.WAITING])
    presenter = _presenter(server, caller)
    return [presenter.view(found[job_id], reasons.get(job_id)) for job_id in job_ids]


def stored_job(server: LeaderServices, job_id: int) -> StoredJob:
    with server.database.reading() as connection:
        return jobs.get_job(connection, job_id)


def _presenter(server: LeaderServices, caller: Person) -> JobPresenter:
    loop = server.loop
    return JobPresenter(loop.budgets, server.engine, loop.settings.idle_limit, wall_clock(), caller)


def _reasons(server: LeaderServices, waiting: Sequence[int]) -> dict[int, Reason]:
    try:
        known = server.loop.read(lambda scheduler: scheduler.reasons(waiting)) if waiting else {}
    except Unavailable:
        return dict.fromkeys(waiting, _NO_DECISIONS)
    return {job_id: known.get(job_id, _JUST_CHANGED) for job_id in waiting}
