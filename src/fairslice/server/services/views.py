"""What the API shows of services."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection

from fairslice.clock import wall_clock
from fairslice.execution.engine import ChoosesPorts, ports_of
from fairslice.model.jobs import JobState
from fairslice.model.people import Person
from fairslice.model.plan_views import (
    ReplicaView,
    ServiceView,
    SurgeView,
    TrafficView,
    VersionView,
)
from fairslice.model.planning import Service, ServiceVersion
from fairslice.model.runs import RunKey
from fairslice.model.units import DAY, HOUR, counted, rfc3339, rfc3339_or_none
from fairslice.planning.live.demand import guaranteed_replicas
from fairslice.scheduler import Scheduler
from fairslice.server.auth.access import may_manage
from fairslice.server.context import LeaderServices
from fairslice.server.planning.plan import Planning
from fairslice.server.services.controller import ServiceStatus
from fairslice.server.services.controllers import ServiceControllers
from fairslice.server.services.listening import join_address
from fairslice.store import jobs, services


def service_views(
    server: LeaderServices, wanted: Sequence[Service], viewer: Person
) -> list[ServiceView]:
    with server.database.reading() as connection:
        active = services.active(connection)

    def look(scheduler: Scheduler) -> tuple[list[int], Mapping[int, int]]:
        ids = [job.id for job in scheduler.planned_jobs.values() if job.is_replica]
        return ids, guaranteed_replicas(scheduler, active)

    ids, guaranteed = server.loop.read(look)
    with server.database.reading() as connection:
        replicas = list(jobs.get_jobs(connection, ids).values())
        return [
            _service_view(server, connection, each, replicas, guaranteed[each.id], viewer)
            for each in wanted
        ]


def _service_view(
    server: LeaderServices,
    connection: Connection,
    service: Service,
    everyone: list[jobs.StoredJob],
    guaranteed: int,
    viewer: Person,
) -> ServiceView:
    now, planning = wall_clock(), server.feature(Planning)
    status = server.feature(ServiceControllers).status(service.id)
    versions = services.versions_of(connection, service)
    current = next(each for each in versions if each.number == service.version)
    own = [s for s in everyone if s.job.service_id == service.id and s.job.ended_at is None]
    replicas = [_replica_view(server, each, status) for each in own]
    wanted, is_trusted = (
        planning.wanted_replicas(service),
        may_manage(viewer, service, server.loop.budgets),
    )
    is_measured = status.measured_rate is not None and status.measured_rate == status.rate
    return ServiceView(
        name=service.name,
        owner=service.owner,
        budget=server.loop.budgets.path(service.budget_id),
        pool=service.pool,
        command=current.launch.command if is_trusted else [],
        image=current.launch.image,
        gpus=service.gpus,
        capacity=service.capacity,
        min_replicas=service.min_replicas,
        max_replicas=service.max_replicas,
        max_swap=service.max_swap,
        weight=service.weight,
        ready_path=current.ready_path,
        query=service.query,
        time_zone=service.time_zone,
        rate=status.rate if is_measured else service.rate,
        rate_at=rfc3339_or_none(now if is_measured else service.rate_at),
        surges=[
            SurgeView(rfc3339(a), rfc3339(b), rate) for a, b, rate in service.surges if b > now
        ],
        wanted_replicas=wanted,
        replicas=sorted(replicas, key=lambda replica: replica.job_id),
        problem=_standstill(server, service)
        or planning.problem_of(service.id)
        or _shortfall(service, status, wanted - sum(r.state == "running" for r in replicas)),
        url=status.routes.address and f"http://{status.routes.address}",
        requires_token=service.access_digest is not None,
        guaranteed_replicas=guaranteed,
        version=service.version,
        versions=[_version_view(each, service, is_trusted) for each in versions],
        warnings=list(_warnings(service, status, versions, guaranteed)),
    )


def _standstill(server: LeaderServices, service: Service) -> str | None:
    if server.loop.budgets[service.budget_id].closed:
        return "Its budget is closed, so it gets no new replicas, and those it has are not renewed."
    if service.owner in server.loop.directory.disabled:
        return "An admin has disabled its owner, so it has no replicas."
    return None


def _shortfall(service: Service, status: ServiceStatus, missing: int) -> str | None:
    if missing > 0:
        limits = ["protected runs", "its budget's share or cap"]
        limits += ["its swap limit"] if service.max_swap else []
        return f"It is short of {counted(missing, 'replica')}, held back by {' or '.join(limits)}."
    if status.is_short:
        return "It gets more requests than its maximum of replicas can serve."
    return None


def _warnings(
    service: Service, status: ServiceStatus, versions: Sequence[ServiceVersion], guaranteed: int
) -> Iterator[str]:
    if service.deleted_at is not None:
        return
    if guaranteed < service.min_replicas:
        yield (
            f"Its budget's share and cap guarantee {guaranteed} of its minimum of "
            f"{counted(service.min_replicas, 'replica')}, after the budget's older services. "
            "It can lose the rest while others wait."
        )
    if fault := status.routes.fault:
        lost = "It has no stable address, and its traffic is not measured. "
        yield fault if status.routes.address else f"{lost}{fault}"
    if (newest := versions[-1]).failure:
        yield f"Version {newest.number} failed, and was taken back. {newest.failure}"
    if status.lacks_gpus:
        yield (
            f"Version {service.version} waits for GPUs for one more replica, ahead of the queue. "
            f"'fairslice service update {service.name} --in-place' stops the old replica first, "
            "and requests then wait for the new one."
        )


def _version_view(version: ServiceVersion, service: Service, is_trusted: bool) -> VersionView:
    if version.number == service.stable_version:
        state = "stable"
    elif version.number == service.version:
        state = "rolling out"
    else:
        state = "failed" if version.failure else "replaced"
    launch = version.launch
    return VersionView(
        version.number,
        state,
        rfc3339(version.created_at),
        launch.command if is_trusted else [],
        launch.directory if is_trusted else None,
        launch.image,
        launch.snapshot.digest if launch.snapshot else None,
    )


def _replica_view(
    server: LeaderServices, stored: jobs.StoredJob, status: ServiceStatus
) -> ReplicaView:
    job, engine, node, address = stored.job, server.engine, None, None
    if job.state is not JobState.WAITING:
        key, node = RunKey(job.id, job.run_count), min(stored.runs[-1].parts)
        host, port = ports_of(engine).host_of(key), stored.launch.ports[0]
        if not port and isinstance(engine, ChoosesPorts):
            port = engine.port_of(key) or 0
        address = join_address(host, port) if host and port else None
    ready = job.state is JobState.RUNNING and job.id in status.ready
    assert job.request.planned
    return ReplicaView(job.id, job.state.value, ready, node, address, job.request.planned.version)


def traffic_views(server: LeaderServices, service: Service) -> list[TrafficView]:
    """The last day and the next."""
    now, forecasts = wall_clock(), server.feature(Planning).forecaster
    this_hour = now - now % HOUR
    with server.database.reading() as connection:
        rates = dict(services.hourly_traffic(connection, service.id, this_hour - DAY))
    expected: dict[int, tuple[float, float]] = {}
    for each in (forecasts.as_of(service, now - DAY, 24), forecasts.of(service, now, DAY)):
        if each:
            hours = range(each.start, each.start + len(each.p50) * HOUR, HOUR)
            expected |= zip(hours, zip(each.p50, each.p90, strict=True), strict=True)
    return [
        TrafficView(rfc3339(hour), rates.get(hour), *expected.get(hour, (None, None)))
        for hour in range(this_hour - DAY, this_hour + DAY, HOUR)
    ]
