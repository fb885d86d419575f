"""The budgets' page: the tree with its use, requests, grants and the change log."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import accumulate

from fastapi import APIRouter, Request, Response

from fairslice.model.budgets import Budget
from fairslice.model.grants import GrantState, RequestState
from fairslice.model.people import Person
from fairslice.model.views import GrantPreview, Page, RequestView, UsageView
from fairslice.reports.budgets import grant_preview
from fairslice.server.auth.access import may_spend
from fairslice.server.budgets import grants
from fairslice.server.budgets.grants import Approval, NewGrant, NewTimeRequest, WithReason
from fairslice.server.budgets.usage import get_usage, list_budgets
from fairslice.server.context import Caller, Cursor, LeaderServices, PathId, Server
from fairslice.server.journal import list_changes
from fairslice.web.cache import Cache
from fairslice.web.forms import Form, filled, require_confirmation
from fairslice.web.rendering import (
    back_to,
    render,
    zone_of,
)

router = APIRouter(prefix="/budgets")

DAYS = 14
_PAGE = 10


@dataclass(slots=True)
class DailyUsage:
    """GPU-hours on each day."""

    owed: list[float] = field(default_factory=lambda: [0.0] * DAYS)
    received: list[float] = field(default_factory=lambda: [0.0] * DAYS)

    @property
    def balance(self) -> list[float]:
        return list(accumulate(a - b for a, b in zip(self.owed, self.received, strict=True)))


def _by_day(rows: list[UsageView], days: list[str]) -> dict[str, DailyUsage]:
    found: dict[str, DailyUsage] = defaultdict(DailyUsage)
    for row in rows:
        path = row.budget
        while path and row.period in days:
            found[path].owed[days.index(row.period)] += row.owed
            found[path].received[days.index(row.period)] += row.received
            path = path.rpartition("/")[0]
    return found


@router.get("")
def tree(
    request: Request,
    server: Server,
    caller: Caller,
    cache: Cache,
    requests_before: Cursor = None,
    grants_before: Cursor = None,
    changes_before: Cursor = None,
) -> Response:
    zone, budgets = zone_of(request), server.loop.budgets
    midnight = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    since = midnight - timedelta(DAYS - 1)
    days = [(since + timedelta(n)).date().isoformat() for n in range(DAYS)]

    def history() -> dict[str, DailyUsage]:
        return _by_day(get_usage(server, since, period="day", time_zone=str(zone)), days)

    def paths(is_wanted: Callable[[Budget], bool]) -> list[str]:
        return [budgets.path(budget.id) for budget in budgets if is_wanted(budget)]

    def manages(budget_id: int | None) -> bool:
        return caller.admin or budgets.manages(caller.name, budget_id)

    sizes = server.loop.read(lambda scheduler: dict(scheduler.pool_sizes))
    active = grants.list_grants(server, GrantState.ACTIVE, limit=500).items
    past = [g for g in grants.list_grants(server, cursor=grants_before, limit=500).items if g.ended]
    return render(
        request,
        "budgets.html",
        budgets=list_budgets(server),
        history=cache.get(("usage", str(zone), since, budgets), 30, history),
        days=days,
        window=server.loop.settings.window / 1000,
        managed=set(paths(lambda budget: manages(budget.id))),
        grantable=paths(lambda budget: manages(budget.parent_id)),
        spendable=paths(lambda b: not budgets.children(b.id) and may_spend(caller, budgets, b.id)),
        pools=sorted(sizes, key=lambda pool: -sizes[pool]),
        requests=grants.list_requests(server, RequestState.OPEN, limit=500).items,
        decided=_decided(server, caller, requests_before),
        grants=active,
        ended=Page(past[:_PAGE], past[_PAGE - 1].id if past[_PAGE:] else None),
        changes=list_changes(server, caller, cursor=changes_before, limit=_PAGE),
        in_a_week=(midnight + timedelta(8)).strftime("%Y-%m-%dT%H:%M"),
    )


def _decided(server: LeaderServices, caller: Person, cursor: int | None) -> Page[RequestView]:
    """The viewer's own latest are always on the first page, however many others came later."""
    found = [
        r for r in grants.list_requests(server, cursor=cursor, limit=500).items if r.state != "open"
    ]
    own = [] if cursor else [r for r in found[_PAGE:] if r.author == caller.name][:_PAGE]
    return Page(found[:_PAGE] + own, found[_PAGE - 1].id if found[_PAGE:] else None)


def _confirm(form: dict[str, str], preview: GrantPreview) -> None:
    require_confirmation(form, f"{grant_preview(preview)}\n\nGrant it?")


@router.post("/requests")
def ask(request: Request, form: Form, server: Server, caller: Caller) -> Response:
    asked = NewTimeRequest.model_validate(filled(request, form, "before"))
    grants.create_request(asked, server, caller)
    return back_to("/budgets", "asked")


@router.post("/requests/{request_id}/approve")
def approve(
    request: Request, request_id: PathId, form: Form, server: Server, caller: Caller
) -> Response:
    approval = Approval.model_validate(filled(request, form, "before"))
    _confirm(form, grants.preview_approval(request_id, server, caller, approval))
    grants.approve_request(request_id, server, caller, approval)
    return back_to("/budgets", "approve")


@router.post("/requests/{request_id}/decline")
def decline(request_id: PathId, form: Form, server: Server, caller: Caller) -> Response:
    grants.decline_request(request_id, WithReason.model_validate(form), server, caller)
    return back_to("/budgets", "decline")


@router.post("/requests/{request_id}/withdraw")
def withdraw(request_id: PathId, _: Form, server: Server, caller: Caller) -> Response:
    grants.withdraw_request(request_id, server, caller)
    return back_to("/budgets", "withdraw")


@router.post("/grants")
def grant(request: Request, form: Form, server: Server, caller: Caller) -> Response:
    new = NewGrant.model_validate(filled(request, form, "before"))
    _confirm(form, grants.preview_grant(new, server, caller))
    grants.create_grant(new, server, caller)
    return back_to("/budgets", "granted")


@router.post("/grants/{grant_id}/revoke")
def revoke(grant_id: PathId, form: Form, server: Server, caller: Caller) -> Response:
    grants.revoke_grant(grant_id, WithReason.model_validate(form), server, caller)
    return back_to("/budgets", "revoked")
