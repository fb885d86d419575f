"""The overview page: how full each pool is, and what is wrong."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from fairslice.clock import wall_clock
from fairslice.model.errors import abridge
from fairslice.model.grants import RequestState
from fairslice.model.people import Person
from fairslice.model.units import counted, rfc3339
from fairslice.scheduler import Scheduler
from fairslice.server.budgets.grants import list_requests
from fairslice.server.context import Caller, LeaderServices, Server
from fairslice.server.journal import list_events
from fairslice.server.notifications import is_expiring
from fairslice.server.services.routes import list_services
from fairslice.server.shares import ShareSnapshot
from fairslice.web.nodes import KINDS, PoolSummary, is_booked, pool_summaries
from fairslice.web.rendering import render
from fairslice.web.teams import Teams

router = APIRouter()

_MAX_EXPIRING_ALERTS = 5


class Alert(NamedTuple):
    is_serious: bool
    text: str
    link: str


class TeamRow(NamedTuple):
    path: str | None
    entitled: float
    held: int
    waiting: int


@router.get("/")
def overview(request: Request, server: Server, caller: Caller) -> Response:
    pools, snapshot = server.loop.read(lambda s: (pool_summaries(s), ShareSnapshot.of(s)))
    return render(
        request,
        "overview.html",
        pools=pools,
        kinds=KINDS,
        rows={name: _team_rows(snapshot, name, pool) for name, pool in pools.items()},
        alerts=sorted(_alerts(server, caller, pools), key=lambda alert: not alert.is_serious),
        events=list_events(server, caller, limit=4).items,
    )


def _team_rows(snapshot: ShareSnapshot, name: str, pool: PoolSummary) -> list[TeamRow]:
    teams, parts = Teams(snapshot.budgets), snapshot.parts(name)
    held, waiting = Counter[str | None](), Counter[str | None]()
    for by_team, by_budget in ((held, pool.held), (waiting, pool.waiting)):
        for budget, gpus in by_budget.items():
            by_team[teams.of(budget)] += gpus
    size = snapshot.pool_sizes.get(name, 0)
    rows = [
        TeamRow(path, size * parts[snapshot.budgets.named(path).id], held[path], waiting[path])
        for path in teams.paths
    ]
    return rows + [TeamRow(None, 0, held[None], waiting[None])] * bool(held[None] or waiting[None])


def _expiring_jobs(scheduler: Scheduler, person: Person) -> list[int]:
    return [
        job.id
        for job in scheduler.jobs.values()
        if job.owner == person.name and (run := scheduler.current_run(job.id))
        if is_expiring(job, run, scheduler.now)
    ]


def _alerts(
    server: LeaderServices, caller: Person, pools: dict[str, PoolSummary]
) -> Iterator[Alert]:
    statuses = [status for pool in pools.values() for status, _ in pool.nodes]
    booked = [each for each in statuses if each.state == "draining" and is_booked(each)]
    for state in ("down", "drained", "draining"):
        if names := [s.node.name for s in statuses if s.state == state and s not in booked]:
            text = f"{counted(len(names), 'node')} {state}: {abridge(names, 4)}"
            yield Alert(state == "down", text, f"/nodes?state={state}")
    if names := [status.node.name for status in booked]:
        yield Alert(False, f"A drain is booked for {abridge(names, 4)}", "/nodes?state=draining")
    if foreign := sum(pool.gpus["others"] for pool in pools.values()):
        yield Alert(False, f"{counted(foreign, 'GPU')} in use outside fairslice", "/nodes")
    if idle := [job_id for pool in pools.values() for job_id in pool.idle_jobs]:
        yield Alert(True, f"{counted(len(idle), 'job')} holding idle GPUs", "/jobs?state=idle")
    for job_id in server.loop.read(lambda s: _expiring_jobs(s, caller))[:_MAX_EXPIRING_ALERTS]:
        text = f"Your job {job_id} is running out of time. Extend it if it needs longer"
        yield Alert(True, text, f"/jobs/{job_id}")
    for service in list_services(server, caller):
        if service.problem:
            yield Alert(True, f"Service {service.name}: {service.problem}", "/plan")
    now, found = rfc3339(wall_clock()), list_requests(server, RequestState.OPEN, limit=500)
    requests = [each for each in found.items if each.before > now]
    if mine := [each for each in requests if caller.admin or caller.name in each.deciders]:
        yield Alert(
            False, f"{counted(len(mine), 'request')} for you to decide", "/budgets#requests"
        )
