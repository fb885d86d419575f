"""Forecasts that learn from this server's history."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

from fastapi import APIRouter
from sqlalchemy import Connection

from fairslice.clock import wall_clock
from fairslice.formats.workloads import parse_workload
from fairslice.model.errors import InvalidInput
from fairslice.model.jobs import Job
from fairslice.model.people import Person
from fairslice.model.plan_views import ForecastView, ScoreView
from fairslice.model.planning import widths_between
from fairslice.model.units import SECOND, WEEK, Millis
from fairslice.planning.forecasts.calibration import forecast, past_error
from fairslice.planning.forecasts.evaluation import score_durations, score_traffic, score_workloads
from fairslice.planning.forecasts.workloads import Workload
from fairslice.reports.forecasts import forecast_view
from fairslice.server.context import Caller, LeaderServices, Server
from fairslice.server.jobs.request import JobSubmission, parse_pools
from fairslice.server.validation import Body, Features
from fairslice.store import jobs, services
from fairslice.store.database import Database

WorkloadFeatures = Mapping[str, object]

_RUNS_LEARNT_FROM = 300
_JOBS_SCORED = 20_000
_TRAFFIC_SCORED = 8 * WEEK


@dataclass(frozen=True, slots=True)
class SubmissionForecast:
    """A submission's forecast, on each number of GPUs that it may get."""

    features: WorkloadFeatures
    views: list[ForecastView]

    @property
    def fitting(self) -> list[ForecastView]:
        """Or else the widest."""
        return [view for view in self.views if view.fits] or self.views[-1:]

    @property
    def work(self) -> Millis:
        return round(max(view.gpus * view.p90_seconds for view in self.fitting) * SECOND)


def forecast_submission(
    connection: Connection, features: WorkloadFeatures, owner: str, widths: Sequence[int]
) -> SubmissionForecast:
    """With no widths, the features say how many GPUs."""
    workload = parse_workload(features)
    runs = _finished_runs(connection)
    errors = [past_error(job.owner, past, job.ran_for / SECOND) for job, past in runs]
    variants = [replace(workload, gpus=gpus) for gpus in widths or [workload.gpus]]
    return SubmissionForecast(
        features, [forecast_view(w, forecast(w, owner, errors)) for w in variants]
    )


def _finished_runs(connection: Connection) -> list[tuple[Job, Workload]]:
    runs = []
    for job, features in jobs.finished_workloads(connection, _RUNS_LEARNT_FROM):
        with suppress(InvalidInput):
            runs.append((job, replace(parse_workload(features), gpus=job.size)))
    return runs


def scores(database: Database) -> list[ScoreView]:
    with database.reading() as connection:
        ended, runs = jobs.latest_ended(connection, _JOBS_SCORED), _finished_runs(connection)
        since = wall_clock() - _TRAFFIC_SCORED
        traffic = {
            service: services.hourly_traffic(connection, service.id, since)
            for service in services.active(connection)
        }
    found = [score_durations(ended, 0), score_workloads(runs)]
    for service, hours in traffic.items():
        subject = f"traffic of {service.name}"
        found.append(score_traffic(subject, hours, ZoneInfo(service.time_zone), None))
    return list(filter(None, found))


router = APIRouter(prefix="/forecasts", tags=["forecasts"])


class ForecastRequest(Body):
    features: Features


@router.post("")
def forecast_workload(request: ForecastRequest, server: Server, caller: Caller) -> ForecastView:
    """Of training or quantization. Nothing is stored."""
    with server.database.reading() as connection:
        return forecast_submission(connection, request.features, caller.name, ()).views[0]


@router.get("/scores")
def score_forecasts(server: Server) -> list[ScoreView]:
    """How each forecast would have done on this server's history."""
    return server.workers.reports.run(scores)


def forecast_of(
    request: JobSubmission, server: LeaderServices, caller: Person
) -> SubmissionForecast | None:
    if request.forecast is None:
        return None
    pools = (
        parse_pools(request.pool)
        if request.pool
        else server.loop.read(lambda s: tuple(s.pool_sizes))
    )
    features = ({"gpu": pools[0]} if len(pools) == 1 else {}) | request.forecast
    widths = widths_between(request.gpus, request.max_gpus or request.gpus) if request.block else []
    try:
        with server.database.reading() as connection:
            return forecast_submission(connection, features, caller.name, widths or [request.gpus])
    except InvalidInput as error:
        raise InvalidInput(f"forecast: {error}") from None
