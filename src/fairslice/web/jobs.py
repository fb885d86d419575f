"""The pages of the queue and of one job."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from fairslice.execution.gpu_history import GpuHistories
from fairslice.model.job_views import JobView
from fairslice.model.jobs import LIVE_STATES, Job, JobState
from fairslice.model.runs import RunKey
from fairslice.model.units import MINUTE
from fairslice.scheduler import Scheduler
from fairslice.server.auth.access import may_manage
from fairslice.server.context import Caller, LeaderServices, PathId, Server
from fairslice.server.jobs import routes as api
from fairslice.server.jobs.changes import Extension
from fairslice.server.validation import MAX_ID, Label
from fairslice.store import jobs
from fairslice.store.jobs import JobFilter
from fairslice.web.cache import Cache
from fairslice.web.charts import gpu_charts
from fairslice.web.forms import Form, filled
from fairslice.web.logs import log_tail
from fairslice.web.rendering import back_to, render

router = APIRouter(prefix="/jobs")

PAGE = 100
_ESTIMATE_SECONDS = 30
_ENDED = tuple(state for state in JobState if state not in LIVE_STATES)
_ID = re.compile("#?([0-9]{1,9})")


@dataclass(frozen=True, slots=True)
class JobSearch:
    state: Literal["waiting", "running", "idle", "ended"] | None = None
    owner: Label = ""
    budget: Label = ""
    pool: Label = ""
    name: Label = ""
    after: Annotated[int, Query(ge=0, le=MAX_ID)] = 0
    """How many live jobs to pass over, or the id below which ended ones are listed."""


@router.get("")
def queue(
    request: Request, server: Server, caller: Caller, search: Annotated[JobSearch, Depends()]
) -> Response:
    below = server.loop.budgets.ids_below(search.budget) if search.budget else None
    name, owner = search.name.strip(), _known_spelling(server, search.owner.strip())
    wanted = JobFilter(LIVE_STATES, owner or None, below, name=name, pool=search.pool)
    past = replace(wanted, states=_ENDED, newest_first=True)
    lists, places = server.loop.read(_live_lists)
    with server.database.reading() as connection:
        number = _ID.fullmatch(name)
        by_id = jobs.get_jobs(connection, [int(number[1])]) if number else {}
        if is_filtered := bool(owner or below or name or search.pool):
            matching = jobs.names_of(connection, wanted).keys() | by_id
            lists = {state: [n for n in ids if n in matching] for state, ids in lists.items()}
        cursor = search.after or None if search.state == "ended" else None
        if is_filtered or search.state == "ended":
            page = jobs.list_revisions(connection, replace(past, cursor=cursor), PAGE + 1)
            named = [n for n in by_id if by_id[n].job.ended_at and not cursor]
            lists["ended"] = named + [job_id for job_id, _ in page if job_id not in by_id]
    first = next((state for state, ids in lists.items() if ids), "waiting")
    state = search.state or first
    counts = {name: len(found) for name, found in lists.items()}
    if state == "ended":
        ids = lists[state]
        onward = ids[PAGE - 1] if len(ids) > PAGE else None
        if cursor or not is_filtered:
            del counts[state]
    else:
        ids = lists[state][search.after :]
        onward = search.after + PAGE if len(ids) > PAGE else None
    return render(
        request,
        "jobs.html",
        search=search,
        state=state,
        counts=counts,
        jobs=api.job_views(server, caller, ids[:PAGE]),
        places=places,
        onward=onward,
        page_size=PAGE,
        budgets=[server.loop.budgets.path(budget.id) for budget in server.loop.budgets],
        pools=server.loop.read(lambda scheduler: list(scheduler.pool_sizes)),
    )


def _known_spelling(server: LeaderServices, typed: str) -> str:
    if not typed:
        return ""
    people = {
        name for budget in server.loop.budgets for name in (*budget.members, *budget.managers)
    }
    people |= server.loop.read(lambda scheduler: {job.owner for job in scheduler.jobs.values()})
    alike = (name for name in sorted(people) if name.casefold() == typed.casefold())
    return typed if typed in people else next(alike, typed)


def _live_lists(scheduler: Scheduler) -> tuple[dict[str, list[int]], dict[int, int | None]]:
    """The jobs of each tab, and the places of those that wait."""
    runs = [run for job_id in scheduler.jobs if (run := scheduler.current_run(job_id))]
    places = scheduler.line_up()
    return {
        "waiting": list(places),
        "running": [run.job_id for run in runs],
        "idle": [run.job_id for run in runs if run.idle_since is not None],
    }, places


@router.get("/{job_id}")
def one_job(
    request: Request, job_id: PathId, server: Server, caller: Caller, cache: Cache, run: int = 0
) -> Response:
    view, estimate, log = api.get_job(job_id, server, caller), None, None
    job: Job = api.stored_job(server, job_id).job
    may_act = may_manage(caller, job, server.loop.budgets)
    if view.state == "waiting" and not view.held:
        # An estimate from before any of these changed would contradict the reason beside it.
        reserved = server.loop.read(lambda scheduler: scheduler.reservation_of(job_id))
        key = (
            job_id,
            len(view.runs),
            job.request,
            view.reason_code,
            reserved and reserved.start // MINUTE,
        )
        work = partial(api.estimate_start, job_id, server, advice=True)
        estimate = cache.get(key, _ESTIMATE_SECONDS, work, kept_seconds=_ESTIMATE_SECONDS)
    number = run if 1 <= run <= len(view.runs) else len(view.runs)
    if number and may_act:
        log = log_tail(server.engine, RunKey(job_id, number))
    recorder = server.engine if isinstance(server.engine, GpuHistories) else None
    history = recorder.gpu_history(RunKey(job_id, number)) if recorder else None
    return render(
        request,
        "job.html",
        job=view,
        estimate=estimate,
        may_act=may_act,
        log=log,
        log_run=number,
        records_gpus=recorder is not None,
        gpu_charts=history and gpu_charts(history),
        spans=_spans(view),
    )


@router.post("/{job_id}/cancel")
def cancel(job_id: PathId, _: Form, server: Server, caller: Caller) -> Response:
    job = api.cancel_job(job_id, server, caller)
    was_too_late = job.has_ended and job.state != JobState.CANCELLED
    return back_to(f"/jobs/{job_id}", "ended" if was_too_late else "cancelled")


@router.post("/{job_id}/extend")
def extend(
    request: Request, job_id: PathId, form: Form, server: Server, caller: Caller
) -> Response:
    api.extend_job(job_id, server, caller, Extension.model_validate(filled(request, form)))
    return back_to(f"/jobs/{job_id}", "extended")


def _spans(job: JobView) -> list[tuple[str, float, float]]:
    """Each stretch of its life, with its start and length as percent of the whole."""

    def seconds(timestamp: str | None) -> float:
        return (datetime.fromisoformat(timestamp) if timestamp else datetime.now()).timestamp()

    begin, spans = seconds(job.submitted), []
    whole = max(1e-3, seconds(job.ended) - begin)
    for run in job.runs:
        start, notice, end = map(seconds, (run.start, run.notice or run.end, run.end))
        safe = min(notice, seconds(run.protected_until)) if run.protected_until else start
        spans += [
            ("protected", start, safe),
            ("unprotected" if run.protected_until else "unfunded", safe, notice),
            ("stopping", notice, end if run.notice else notice),
        ]
    return [(k, 100 * (a - begin) / whole, 100 * (b - a) / whole) for k, a, b in spans if b > a]
