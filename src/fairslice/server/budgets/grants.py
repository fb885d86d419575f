"""Extra GPU time: grants, counting their use, and the requests that managers decide."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from fastapi import APIRouter
from pydantic import Field

from fairslice.accounting import grants as accounting
from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import Conflict, Forbidden, InvalidInput, abridge
from fairslice.model.grants import Grant, GrantState, RequestState, TimeRequest
from fairslice.model.journal import EventKind, Subject
from fairslice.model.people import Person
from fairslice.model.shares import effective_shares
from fairslice.model.units import (
    HOUR,
    SECOND,
    Millis,
    format_gpu_time,
    millis_of,
    rfc3339,
    rfc3339_or_none,
    to_the_minute,
)
from fairslice.model.views import GrantPreview, GrantView, Page, RequestView
from fairslice.server.auth.access import require_manager, require_member
from fairslice.server.context import Caller, Cursor, Filter, Limit, PathId, Server, page_of
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.jobs.submission import own_budgets
from fairslice.server.shares import ShareSnapshot
from fairslice.server.validation import Body, Label, Moment, Reason
from fairslice.store import records
from fairslice.store.usage import charged_by_budget

router = APIRouter(tags=["grants"])
_MAX_OPEN_REQUESTS = 20


class NewGrant(Body):
    budget: Label
    gpu_hours: float = Field(ge=1e-6, le=1e9, description="On top of the budget's own share.")
    before: Moment
    reason: Reason
    pool: Label | None = Field(None, description="By default, the largest.")


class WithReason(Body):
    reason: Reason


@router.get("/grants")
def list_grants(
    server: Server,
    state: GrantState | None = None,
    budget: Filter = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[GrantView]:
    below = None if budget is None else server.loop.budgets.ids_below(budget)
    with server.database.reading() as connection:
        found = records.newest(
            connection, Grant, before=cursor, limit=limit + 1, state=state, budget_id=below
        )
    snapshot = server.loop.read(ShareSnapshot.of)
    return page_of(found, limit, lambda grant: _grant_view(snapshot, grant))


@router.post("/grants", status_code=201)
def create_grant(body: NewGrant, server: Server, caller: Caller) -> GrantView:
    """For the managers above the budget."""
    grant = server.loop.change(make, body, caller)
    return _grant_view(server.loop.read(ShareSnapshot.of), grant)


@router.post("/grants/preview")
def preview_grant(body: NewGrant, server: Server, caller: Caller) -> GrantPreview:
    """What the grant could deliver, and who would lose it. Nothing changes."""
    snapshot = server.loop.read(ShareSnapshot.of)
    budgets, budget = snapshot.budgets, snapshot.budgets.named(body.budget)
    require_manager(caller, budgets, budget.parent_id, f"grant time to '{body.budget}'")
    grant = draft(snapshot, body, caller)
    hours = accounting.reachable(snapshot, grant) / HOUR
    shares = effective_shares(budgets, grant.pool, (), snapshot.steering)
    siblings = (each.id for each in budgets.children(budget.parent_id) if each.id != budget.id)
    parts = {budgets.path(each): shares[each].of_parent for each in siblings}
    losses = {path: hours * part / sum(parts.values()) for path, part in parts.items() if part}
    return GrantPreview(budgets.path(budget.id), grant.pool, body.gpu_hours, hours, losses)


@router.post("/grants/{grant_id}/revoke")
def revoke_grant(grant_id: PathId, body: WithReason, server: Server, caller: Caller) -> GrantView:
    grant = server.loop.change(revoke, grant_id, body.reason, caller)
    return _grant_view(server.loop.read(ShareSnapshot.of), grant)


def draft(snapshot: ShareSnapshot, body: NewGrant, author: Person) -> Grant:
    """Raises if no such grant could give anything."""
    budget, sizes = snapshot.budgets.named(body.budget), snapshot.pool_sizes
    pool = body.pool or max(sizes, key=sizes.__getitem__, default="")
    snapshot.require_pool(pool)
    if (expires_at := millis_of(body.before)) <= snapshot.now:
        raise InvalidInput(f"before: {to_the_minute(expires_at)} has passed.")
    gpu_ms = round(body.gpu_hours * HOUR)
    grant = Grant(0, budget.id, pool, gpu_ms, snapshot.now, expires_at, author.name, body.reason)
    return accounting.activate(snapshot, grant)


def make(transaction: Transaction, body: NewGrant, author: Person) -> Grant:
    budgets = transaction.scheduler.budgets
    budget = budgets.named(body.budget)
    require_manager(author, budgets, budget.parent_id, f"grant time to '{body.budget}'")
    grant = draft(ShareSnapshot.of(transaction.scheduler), body, author)
    count_spending(transaction)
    grant = records.add(transaction.connection, grant)
    transaction.put_grant(grant)
    transaction.shares_changed = True
    _log_change(transaction, author, body.reason, grant, "+")
    return grant


def revoke(transaction: Transaction, grant_id: int, reason: str, person: Person) -> Grant:
    grant, budgets = (
        records.get(transaction.connection, Grant, grant_id),
        transaction.scheduler.budgets,
    )
    require_manager(person, budgets, budgets[grant.budget_id].parent_id, "revoke this grant")
    if grant.state is not GrantState.ACTIVE:
        raise Conflict(f"Grant {grant_id} is already {grant.state}.")
    count_spending(transaction)
    if (grant := records.get(transaction.connection, Grant, grant_id)).state is GrantState.ACTIVE:
        grant = end(transaction, grant, GrantState.REVOKED)
        _log_change(transaction, person, reason, grant, "-")
    return grant


def end(transaction: Transaction, grant: Grant, state: GrantState) -> Grant:
    transaction.shares_changed = True
    return _save(transaction, accounting.ended(grant, state))


def count_spending(transaction: Transaction) -> None:
    charged = partial(charged_by_budget, transaction.connection)
    before = {grant.id: (grant.boost, grant.state) for grant in transaction.scheduler.grants}
    for grant in accounting.count_spending(transaction.scheduler, charged):
        transaction.shares_changed |= (grant.boost, grant.state) != before[grant.id]
        _save(transaction, grant)


def count_periodically(loop: ControlLoop) -> float:
    """A step of a periodic task. Returns the seconds until the next."""
    if loop.read(lambda scheduler: scheduler.grants):
        loop.change(count_spending)
    return loop.read(accounting.next_count_in) / SECOND


def describe(gpu_ms: int, pool: str, expires_at: Millis) -> str:
    return f"{format_gpu_time(gpu_ms)} in pool {pool} before {to_the_minute(expires_at)}"


def _save(transaction: Transaction, grant: Grant) -> Grant:
    transaction.put_grant(grant)
    return records.save(transaction.connection, grant)


def _log_change(
    transaction: Transaction, author: Person, reason: str, grant: Grant, sign: str
) -> None:
    budgets = transaction.scheduler.budgets
    amount = describe(grant.gpu_ms, grant.pool, grant.expires_at)
    line = f"{sign} {budgets.path(grant.budget_id)}: grant {grant.id}, {amount}"
    touched = (budget.id for budget in budgets.lineage(grant.budget_id))
    transaction.log_change(author, reason, Subject.GRANTS, [line], touched)


def _grant_view(snapshot: ShareSnapshot, grant: Grant) -> GrantView:
    return GrantView(
        id=grant.id,
        budget=snapshot.budgets.path(grant.budget_id),
        pool=grant.pool,
        gpu_hours=grant.gpu_ms / HOUR,
        spent_gpu_hours=grant.spent_gpu_ms / HOUR,
        reachable_gpu_hours=accounting.reachable(snapshot, grant) / HOUR,
        boost=round(100 * grant.boost, 4),
        state=grant.state.value,
        made=rfc3339(grant.made_at),
        expires=rfc3339(grant.expires_at),
        ended=rfc3339_or_none(grant.ended_at),
        author=grant.author,
        reason=grant.reason,
    )


class NewTimeRequest(Body):
    budget: Label | None = Field(None, description="By default, the caller's only budget.")
    gpu_hours: float = Field(ge=1e-6, le=1e9)
    before: Moment
    reason: Reason
    pool: Label | None = None


class Approval(Body):
    """The amount and the date are those asked for, unless they are given."""

    reason: Label = ""
    gpu_hours: float | None = Field(None, ge=1e-6, le=1e9)
    before: Moment | None = None


@router.get("/requests")
def list_requests(
    server: Server,
    state: RequestState | None = None,
    budget: Filter = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[RequestView]:
    below = None if budget is None else server.loop.budgets.ids_below(budget)
    with server.database.reading() as connection:
        found = records.newest(
            connection, TimeRequest, before=cursor, limit=limit + 1, state=state, budget_id=below
        )
    return page_of(found, limit, lambda request: _request_view(request, server.loop.budgets))


@router.post("/requests", status_code=201)
def create_request(body: NewTimeRequest, server: Server, caller: Caller) -> RequestView:
    request = server.loop.change(ask, body, caller)
    return _request_view(request, server.loop.budgets)


@router.post("/requests/{request_id}/approve")
def approve_request(
    request_id: PathId,
    server: Server,
    caller: Caller,
    approval: Approval | None = None,
) -> RequestView:
    """It makes the grant."""
    given = approval or Approval.model_validate({})
    request = server.loop.change(approve, request_id, given, caller)
    return _request_view(request, server.loop.budgets)


@router.post("/requests/{request_id}/preview")
def preview_approval(
    request_id: PathId, server: Server, caller: Caller, approval: Approval | None = None
) -> GrantPreview:
    """Of the grant that approving it would make."""
    with server.database.reading() as connection:
        request = records.get(connection, TimeRequest, request_id)
    _require_open(request)
    grant = _grant_for(request, approval or Approval.model_validate({}), server.loop.budgets)
    return preview_grant(grant, server, caller)


@router.post("/requests/{request_id}/decline")
def decline_request(
    request_id: PathId, body: WithReason, server: Server, caller: Caller
) -> RequestView:
    request = server.loop.change(decline, request_id, body.reason, caller)
    return _request_view(request, server.loop.budgets)


@router.post("/requests/{request_id}/withdraw")
def withdraw_request(request_id: PathId, server: Server, caller: Caller) -> RequestView:
    request = server.loop.change(withdraw, request_id, caller)
    return _request_view(request, server.loop.budgets)


def ask(transaction: Transaction, body: NewTimeRequest, person: Person) -> TimeRequest:
    budgets = transaction.scheduler.budgets
    own = [budgets.path(budget_id) for budget_id in own_budgets(person, budgets)]
    if body.budget is None and not own:
        raise Forbidden(f"{person.name} is in no budget. Ask a manager to add you to one.")
    if body.budget is None and len(own) > 1:
        raise InvalidInput(f"Say for which budget with --budget. Choose from: {abridge(own)}.")
    path = own[0] if body.budget is None else body.budget
    budget = budgets.named(path)
    require_member(person, budgets, budget.id)
    # An only child has no siblings to take the time from.
    while budget.parent_id is not None and len(budgets.children(budget.parent_id)) == 1:
        budget = budgets[budget.parent_id]
    path = budgets.path(budget.id)
    still_open = records.newest(
        transaction.connection, TimeRequest, author=person.name, state="open"
    )
    if sum(each.expires_at > transaction.now for each in still_open) >= _MAX_OPEN_REQUESTS:
        raise Conflict(f"You have {_MAX_OPEN_REQUESTS} open requests. Withdraw one first.")
    grant = draft(
        ShareSnapshot.of(transaction.scheduler),
        NewGrant.model_validate(body.model_dump() | {"budget": path}),
        person,
    )
    amount = (budget.id, grant.pool, grant.gpu_ms, transaction.now, grant.expires_at)
    request = records.add(transaction.connection, TimeRequest(0, *amount, person.name, body.reason))
    deciders = abridge(budgets.managers_of(budget.parent_id), 4) or "an admin"
    _announce(
        transaction,
        request,
        f"{person.name} asks for {describe(grant.gpu_ms, grant.pool, grant.expires_at)}: "
        f'"{body.reason}". For {deciders} to decide: fairslice requests approve {request.id}',
    )
    return request


def approve(
    transaction: Transaction, request_id: int, approval: Approval, person: Person
) -> TimeRequest:
    request, budgets = _to_decide(transaction, request_id, person), transaction.scheduler.budgets
    grant = make(transaction, _grant_for(request, approval, budgets), person)
    outcome = f"approved {describe(grant.gpu_ms, grant.pool, grant.expires_at)}"
    request = replace(request, state=RequestState.APPROVED, grant_id=grant.id)
    return _close(transaction, request, person, outcome, approval.reason)


def _grant_for(request: TimeRequest, approval: Approval, budgets: BudgetTree) -> NewGrant:
    if budgets[request.budget_id].closed:
        raise Conflict("Its budget has been closed, so it can only be declined.")
    return NewGrant.model_construct(
        budget=budgets.path(request.budget_id),
        gpu_hours=approval.gpu_hours or request.gpu_ms / HOUR,
        before=approval.before or datetime.fromisoformat(rfc3339(request.expires_at)),
        reason=f"Request {request.id} by {request.author}: {request.reason}",
        pool=request.pool,
    )


def decline(transaction: Transaction, request_id: int, reason: str, person: Person) -> TimeRequest:
    request = replace(_to_decide(transaction, request_id, person), state=RequestState.DECLINED)
    return _close(transaction, request, person, "declined it", reason)


def withdraw(transaction: Transaction, request_id: int, person: Person) -> TimeRequest:
    request = records.get(transaction.connection, TimeRequest, request_id)
    if request.author != person.name:
        raise Forbidden(f"Only {request.author}, who made the request, may withdraw it.")
    _require_open(request)
    return _close(
        transaction, replace(request, state=RequestState.WITHDRAWN), person, "withdrew it", ""
    )


def _to_decide(transaction: Transaction, request_id: int, person: Person) -> TimeRequest:
    request, budgets = (
        records.get(transaction.connection, TimeRequest, request_id),
        transaction.scheduler.budgets,
    )
    require_manager(person, budgets, budgets[request.budget_id].parent_id, "decide this request")
    _require_open(request)
    return request


def _require_open(request: TimeRequest) -> None:
    if request.state is not RequestState.OPEN:
        raise Conflict(f"Request {request.id} was already {request.state} by {request.decided_by}.")


def _close(
    transaction: Transaction, request: TimeRequest, person: Person, action: str, answer: str
) -> TimeRequest:
    request = replace(request, decided_by=person.name, decided_at=transaction.now, answer=answer)
    _announce(
        transaction, request, f"{person.name} {action}" + (f': "{answer}".' if answer else ".")
    )
    return records.save(transaction.connection, request)


def _announce(transaction: Transaction, request: TimeRequest, text: str) -> None:
    text = (
        f"Request {request.id} for {transaction.scheduler.budgets.path(request.budget_id)}: {text}"
    )
    transaction.announce(EventKind.REQUEST, text, request.author, request.budget_id)


def _request_view(request: TimeRequest, budgets: BudgetTree) -> RequestView:
    return RequestView(
        id=request.id,
        budget=budgets.path(request.budget_id),
        pool=request.pool,
        gpu_hours=request.gpu_ms / HOUR,
        before=rfc3339(request.expires_at),
        state=request.state.value,
        made=rfc3339(request.made_at),
        author=request.author,
        reason=request.reason,
        deciders=budgets.managers_of(budgets[request.budget_id].parent_id),
        decided_by=request.decided_by,
        answer=request.answer,
        grant_id=request.grant_id,
    )
