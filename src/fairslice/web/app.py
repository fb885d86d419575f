"""The dashboard as one application: its pages, their sessions, and error pages."""

from pathlib import Path
from urllib.parse import quote, urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, RedirectResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from fairslice.clock import wall_clock
from fairslice.model.errors import FairsliceError, InvalidInput, NotFound, Unauthenticated
from fairslice.server.context import Call, Instance
from fairslice.server.middleware import RequestMiddleware, call_by, require_leader
from fairslice.store.people import digest_of
from fairslice.web import budget_editor, budgets, jobs, nodes, overview, plans, sign_in, statements
from fairslice.web.cache import BackgroundCache
from fairslice.web.forms import problems_of, status_for
from fairslice.web.prefix import under_prefix
from fairslice.web.rendering import render


def _section_of(path: str) -> str:
    return path.lstrip("/").partition("/")[0]


_MODULES = (sign_in, overview, budget_editor, budgets, jobs, nodes, plans, statements)
_ROUTES = [
    route for each in _MODULES for route in each.router.routes if isinstance(route, APIRoute)
]
_SECTIONS = {"static", *(_section_of(route.path) for route in _ROUTES)}
_API_SECTIONS = {"v1", "healthz", "readyz", "metrics", "oidc", "openapi.json"}


def check_prefix(prefix: str) -> None:
    """Otherwise there is no telling whether a proxy has stripped it."""
    if prefix and (first := _section_of(prefix)) in _SECTIONS | _API_SECTIONS:
        raise InvalidInput(
            f"--public-url: the server uses /{first} itself. Choose another path, such as "
            "/fairslice."
        )


class _SessionMiddleware(RequestMiddleware):
    def covers(self, path: str) -> bool:
        return not path.startswith("/static/")

    async def authenticate(self, scope: Scope) -> Call | None:
        leader = require_leader(self.instance)
        if _section_of(scope["path"]) == "sign-in":
            return None
        cookie = Request(scope).cookies.get(sign_in.cookie_name(self.instance), "")
        session = scope["session"] = leader.sessions.open(cookie, wall_clock())
        if digest_of(session.id) in leader.loop.directory.ended_sessions:
            raise Unauthenticated("You have signed out.")
        scope["csrf_token"] = leader.sessions.csrf_token(session)
        return call_by(leader, session.credential)

    def refuse(self, scope: Scope, refusal: FairsliceError) -> Response:
        if isinstance(refusal, Unauthenticated):
            address = f"{quote(scope['path'])}?{scope['query_string'].decode('latin-1')}"
            onward = urlencode({"next": address.rstrip("?") if scope["method"] == "GET" else "/"})
            return RedirectResponse(f"/sign-in?{onward}", 303)
        return _error_page(Request(scope), refusal)


def add_dashboard(api: ASGIApp, instance: Instance) -> ASGIApp:
    """Serves the pages, and passes every other request on to `api`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.instance = instance
    app.state.cache = BackgroundCache()
    for module in _MODULES:
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (FairsliceError, ValidationError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_page)
    pages = _SessionMiddleware(app, instance)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _section_of(scope["path"]) not in _SECTIONS:
            return await api(scope, receive, send)
        # A redirect would name this server's own scheme and host, and not the proxy's.
        scope["path"], scope["app"] = f"/{scope['path'].strip('/')}", app
        return await pages(scope, receive, send)

    return under_prefix(dispatch, instance.options.path_prefix)


def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = NotFound("There is no such page.")
    problems, status = problems_of(error), status_for(error)
    if request.headers.get("accept") == "application/json":
        return JSONResponse([problem._asdict() for problem in problems], status)
    return render(request, "error.html", status, message=" ".join(p.message for p in problems))
