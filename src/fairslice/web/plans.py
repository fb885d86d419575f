"""The pages of the next day's plan, and of the policy targets."""

from fastapi import APIRouter, Request, Response

from fairslice.model.journal import Subject
from fairslice.model.plan_views import ServiceView
from fairslice.reports.plans import timetable_of_pool
from fairslice.server.context import Caller, Server
from fairslice.server.journal import list_changes
from fairslice.server.planning.plan import get_plan
from fairslice.server.services import routes as api
from fairslice.server.targets import list_domains
from fairslice.web.cache import Cache
from fairslice.web.charts import TrafficChart, traffic_chart
from fairslice.web.rendering import render, zone_of

router = APIRouter()


@router.get("/plan")
def plan(request: Request, server: Server, caller: Caller, cache: Cache) -> Response:
    zone, views = zone_of(request), get_plan(server)
    services = api.list_services(server, caller)
    planned = [v for v in views if v.left_out or any(slot.kind != "job" for slot in v.stays)]

    def chart(service: ServiceView) -> TrafficChart | None:
        name = service.name
        hours = cache.get(("traffic", name), 30, lambda: api.get_traffic(name, server))
        return traffic_chart(hours, service.surges, zone) if hours else None

    pools = [(view, timetable_of_pool(view, zone, only_planned_nodes=True)) for view in planned]
    charts = [(service, chart(service)) for service in services]
    return render(request, "plan.html", pools=pools, services=charts)


@router.get("/targets")
def targets(request: Request, server: Server, caller: Caller) -> Response:
    return render(
        request,
        "targets.html",
        domains=list_domains(server),
        window=server.loop.settings.window / 1000,
        moves=list_changes(server, caller, Subject.TARGETS, limit=3).items,
    )
