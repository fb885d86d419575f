"""The HTTP API: the routes of every feature under /v1, and the routes that need no sign-in."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from fairslice import __version__
from fairslice.model.errors import FairsliceError, NotFound, Unavailable, status_of
from fairslice.server import backups, journal, people, shadow
from fairslice.server.budgets import edits, grants, opt_in, statements, usage
from fairslice.server.channels import router as channels
from fairslice.server.context import Instance
from fairslice.server.jobs.forecasts import router as forecasts
from fairslice.server.jobs.routes import router as jobs
from fairslice.server.jobs.shells import router as shells
from fairslice.server.metrics import Metrics
from fairslice.server.middleware import (
    RequestMiddleware,
    authenticate,
    describe_invalid,
    error_response,
    require_leader,
)
from fairslice.server.nodes import router as nodes
from fairslice.server.planning.plan import router as plan
from fairslice.server.services.routes import router as services
from fairslice.server.targets import router as targets
from fairslice.server.validation import Body, Label

ROUTERS = (
    jobs,
    shells,
    plan,
    services,
    forecasts,
    edits.router,
    usage.router,
    statements.router,
    opt_in.router,
    targets,
    grants.router,
    nodes,
    people.router,
    channels,
    journal.router,
    backups.router,
    shadow.router,
)
"""Served under /v1."""


_NO_OIDC = "This server has no OIDC provider. Ask an admin for a token."


class ErrorBody(BaseModel):
    """What is wrong and how to cure it, for a person to read."""

    message: str


class DeviceStep(Body):
    device_code: Label | None = None


def create_app(instance: Instance, metrics: Metrics, metrics_need_token: bool) -> ASGIApp:
    # The interactive pages are off because they load scripts from the internet.
    app = FastAPI(title="fairslice", version=__version__, docs_url=None, redoc_url=None)
    app.state.instance = instance
    problems: dict[int | str, Any] = {status: {"model": ErrorBody} for status in ("4XX", 503, 504)}
    version_1 = APIRouter(prefix="/v1", responses=problems)
    for router in ROUTERS:
        version_1.include_router(router)
    app.include_router(version_1)
    app.include_router(_public_routes(instance, metrics, metrics_need_token), responses=problems)
    _describe_sign_in(app)

    @app.exception_handler(FairsliceError)
    async def refused(_: Request, error: FairsliceError) -> JSONResponse:
        return error_response(status_of(error), str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(400, describe_invalid(error.errors()[0]))

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(
            error.status_code, f"{error.detail}. See /openapi.json.", error.headers
        )

    return RequestMiddleware(app, instance)


def _describe_sign_in(app: FastAPI) -> None:
    """The middleware checks tokens before any route is chosen, so FastAPI does not know of them."""
    generate = app.openapi

    def described() -> dict[str, Any]:
        document = generate()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, methods in document["paths"].items():
            for operation in methods.values() if path.startswith("/v1/") else ():
                operation["security"] = [{"token": []}]
        return document

    app.openapi = described  # type: ignore[method-assign]


def _public_routes(instance: Instance, metrics: Metrics, metrics_need_token: bool) -> APIRouter:
    """For monitors, load balancers and people who have not signed in."""
    routes = APIRouter(tags=["probes"])

    @routes.get("/healthz")
    async def health() -> dict[str, str]:
        """A standby is healthy too."""
        leader = instance.leader
        if not instance.election.connected:
            raise Unavailable("The server cannot write to its database.")
        if leader and not leader.loop.healthy:
            raise leader.loop.outage
        return {"status": "ok", "version": __version__, "role": "leader" if leader else "standby"}

    @routes.get("/readyz")
    async def readiness() -> dict[str, str]:
        """Only the leader is ready."""
        require_leader(instance)
        return await health()

    @routes.get("/oidc")
    async def where_to_sign_in() -> dict[str, str]:
        if instance.oidc is None:
            raise NotFound(_NO_OIDC)
        options = instance.oidc.options
        return {"issuer": options.issuer, "client_id": options.client_id}

    @routes.post("/oidc/device")
    def sign_in_a_device(step: DeviceStep | None = None) -> dict[str, Any]:
        """One step of the provider's device flow: ask for a code, then ask with it."""
        if instance.oidc is None:
            raise NotFound(_NO_OIDC)
        return instance.oidc.device_step(step.device_code if step else None)

    @routes.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def prometheus(request: Request) -> Response:
        """It needs a token unless the server listens on loopback."""
        leader = instance.leader if instance.election.connected else None
        if metrics_need_token and leader:
            await authenticate(instance, request.scope)
        text = await run_in_threadpool(metrics.text, leader, instance.submissions)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes
