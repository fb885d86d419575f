"""People and their tokens: listing, changing, issuing and revoking."""

from dataclasses import asdict, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request
from pydantic import Field

from fairslice.clock import wall_clock
from fairslice.execution.unix_users import find_unix_user
from fairslice.model.budgets import EVERYONE, BudgetTree
from fairslice.model.errors import Conflict, Forbidden, InvalidInput, NotFound
from fairslice.model.journal import Subject
from fairslice.model.people import Person, Token
from fairslice.model.units import (
    DAY,
    NEVER,
    Millis,
    format_duration,
    parse_duration,
    rfc3339,
    rfc3339_or_none,
    to_the_minute,
)
from fairslice.model.views import Page, PersonView, TokenInfo, TokenView
from fairslice.server.auth.access import require_admin, spendable_paths
from fairslice.server.auth.directory import Directory
from fairslice.server.context import Caller, CurrentCall, Cursor, Filter, Limit, Server, slice_of
from fairslice.server.control.transaction import Transaction
from fairslice.server.validation import Body, Duration, Label, Name, parsed
from fairslice.store import people

_ADMIN_TOKEN_LIFETIME = 90 * DAY
_OWN_TOKEN_LIFETIME = 7 * DAY
"""Short, because it outlives the Unix or OIDC account that vouched for it."""


router = APIRouter(tags=["people"])


class TokenRequest(Body):
    person: Name | None = Field(None, description="By default, the caller.")
    unix_user: Name | None = Field(None, description="At first, the same as the person's name.")
    admin: bool = Field(False, description="Make the person an admin.")
    expires_in: Duration = Field(None, description="A duration, or 'never'.")


class PersonUpdate(Body):
    unix_user: Name | None = None
    admin: bool | None = None
    oidc_name: Name | Literal[""] | None = Field(None, description="Empty removes the link.")
    disabled: bool | None = None
    reason: Label = ""


@router.get("/me")
def who_am_i(server: Server, caller: Caller) -> PersonView:
    return person_view(caller, server.loop.budgets)


@router.get("/people")
def list_people(
    server: Server, caller: Caller, cursor: Cursor = None, limit: Limit = 50
) -> Page[PersonView]:
    """Everybody who has had a token, was changed by an admin, or is named in a budget."""
    require_admin(caller, "list people")
    budgets, directory = server.loop.budgets, server.loop.directory
    staff = {name for budget in budgets for name in (*budget.managers, *budget.members)}
    names = sorted((staff - {EVERYONE}) | directory.people.keys())
    return slice_of(names, cursor, limit, lambda name: person_view(directory.person(name), budgets))


@router.patch("/people/{name}")
def update_person(
    name: Annotated[Name, Path()], update: PersonUpdate, server: Server, caller: Caller
) -> PersonView:
    """Jobs that were accepted before keep the Unix user that they had."""
    person = server.loop.change(change_person, name, update, caller)
    return person_view(person, server.loop.budgets)


@router.get("/tokens")
def list_tokens(
    server: Server, caller: Caller, person: Filter = None, cursor: Cursor = None, limit: Limit = 50
) -> Page[TokenInfo]:
    """Oldest first. An admin sees everybody's."""
    if person not in (None, caller.name):
        require_admin(caller, "list somebody else's tokens")
    wanted = person if caller.admin else caller.name
    tokens = [
        each for each in server.loop.directory.tokens.values() if wanted in (None, each.person)
    ]
    return slice_of(tokens, cursor, limit, lambda token: token_info(token, wall_clock()))


@router.post("/tokens", status_code=201)
def create_token(request: TokenRequest, call: CurrentCall) -> TokenView:
    """The person's earlier tokens keep working. One that a token makes ends with that token."""
    call.refuse_if_from_job("a token")
    token = call.leader.loop.change(issue_token, request, call.person, call.token_digest)
    try:
        if call.leader.options.engine != "kubernetes":
            find_unix_user(token.unix_user)
    except Forbidden as obstacle:
        return replace(token, warnings=[f"{token.person} cannot run jobs yet. {obstacle}"])
    return token


@router.post("/dashboard-links", status_code=201)
def create_dashboard_link(request: Request, call: CurrentCall) -> dict[str, str]:
    """It signs a browser in as the caller, once, within ten minutes."""
    call.refuse_if_from_job("a link that signs in")
    code = call.leader.sessions.new_link(call.credential)
    server = call.leader.options.public_url or request.app.state.instance.url
    return {"server": server, "path": f"/sign-in?code={code}"}


@router.post("/tokens/{token_id}/revoke")
def revoke_token(token_id: str, server: Server, caller: Caller) -> TokenInfo:
    """With it, every token that was made with it."""
    token = server.loop.change(revoke_token_family, token_id, caller)
    return token_info(token, wall_clock())


def issue_token(
    transaction: Transaction, request: TokenRequest, caller: Person, parent: str | None
) -> TokenView:
    """`parent` is the digest of the token that the caller came with."""
    directory, name = Directory.load(transaction.connection), request.person or caller.name
    if name != caller.name or request.unix_user or request.admin:
        require_admin(caller, "create tokens for others, or change a person")
    if parent and not caller.admin:
        # A stolen token could otherwise renew itself for ever.
        raise Forbidden(
            "A token cannot make another. Use the server's socket or OIDC, or ask an admin."
        )
    default = _ADMIN_TOKEN_LIFETIME if caller.admin else _OWN_TOKEN_LIFETIME
    lifetime = default if request.expires_in is None else parsed(request, "expires_in", _lifetime)
    if not caller.admin and (lifetime is None or lifetime > default):
        raise Forbidden(
            f"Only an admin may make a token that lasts over {format_duration(default)}."
        )
    expires_at = None if lifetime is None else transaction.now + lifetime
    if parent:
        # It may have been revoked while this request waited for the control loop.
        directory.holder_of(parent, transaction.now)
        if (last := directory.tokens[parent].expires_at) and (expires_at or NEVER) > last:
            if request.expires_in is not None:
                raise Forbidden(
                    f"A token cannot outlast the one that makes it, and yours expires on "
                    f"{to_the_minute(last)}. Use the server's socket or its admin.token."
                )
            expires_at = last
    known = directory.person(name)
    person = replace(
        known, unix_user=request.unix_user or known.unix_user, admin=request.admin or known.admin
    )
    people.save_person(transaction.connection, person)
    secret, token = people.issue_token(
        transaction.connection, name, transaction.now, expires_at, parent
    )
    until = "never expires" if expires_at is None else f"expires {to_the_minute(expires_at)}"
    _log_change(
        transaction,
        caller,
        "",
        [*_differences(known, person), f"+ {name}: token {token.id}, {until}"],
    )
    return TokenView(
        secret, name, person.unix_user, person.admin, token.id, rfc3339_or_none(expires_at)
    )


def _lifetime(value: str | float) -> Millis | None:
    if str(value).strip().lower() == "never":
        return None
    if not (length := parse_duration(value)):
        raise InvalidInput("it must be longer than zero, or 'never'.")
    return length


def revoke_token_family(transaction: Transaction, token_id: str, caller: Person) -> Token:
    tokens = people.all_tokens(transaction.connection)
    token = next((t for t in tokens if t.id == token_id), None)
    if token is None:
        raise NotFound("There is no token with that id. 'fairslice tokens' lists them.")
    if token.person != caller.name:
        require_admin(caller, "revoke somebody else's token")
    if token.revoked_at is not None:
        return token
    family = [token]
    for maker in family:
        family += [each for each in tokens if each.parent == maker.digest]
    revoke_tokens(transaction, family, caller)
    return replace(token, revoked_at=transaction.now)


def revoke_tokens(transaction: Transaction, tokens: list[Token], caller: Person) -> None:
    if live := [token for token in tokens if token.revoked_at is None]:
        for token in live:
            people.revoke_token(transaction.connection, token, transaction.now)
        _log_change(
            transaction,
            caller,
            "",
            [f"- {token.person}: token {token.id} revoked" for token in live],
        )


def end_session(transaction: Transaction, session_id: str, expires_at: Millis) -> None:
    people.end_session(transaction.connection, session_id, expires_at, transaction.now)
    transaction.people_changed = True


def change_person(
    transaction: Transaction, name: str, update: PersonUpdate, caller: Person
) -> Person:
    require_admin(caller, "change people")
    directory = Directory.load(transaction.connection)
    known = directory.person(name)
    person = replace(known, **update.model_dump(exclude={"reason"}, exclude_none=True))
    person = replace(person, oidc_name=person.oidc_name or None)
    if name == caller.name and (person.disabled or not person.admin):
        raise Conflict("You cannot take your own rights away. Another admin can.")
    if person.oidc_name and (other := directory.linked_to(person.oidc_name)) and other != known:
        raise Conflict(f"The OIDC name '{person.oidc_name}' is linked to {other.name}.")
    people.save_person(transaction.connection, person)
    transaction.people_changed = True
    if person.disabled != known.disabled:
        transaction.plan_is_stale = True
        for job in [job for job in transaction.scheduler.jobs.values() if job.owner == name]:
            if person.disabled and job.is_replica:
                transaction.scheduler.cancel(job.id)
            elif person.disabled or not job.origin:
                transaction.scheduler.set_blocked(job.id, person.disabled or job.held)
    if lines := _differences(known, person):
        _log_change(transaction, caller, update.reason, lines)
    return person


def _differences(before: Person, after: Person) -> list[str]:
    was = asdict(before)
    changes = [
        f"{key} {was[key]} -> {now}" for key, now in asdict(after).items() if now != was[key]
    ]
    return [f"~ {after.name}: {', '.join(changes)}"] if changes else []


def _log_change(transaction: Transaction, author: Person, reason: str, lines: list[str]) -> None:
    transaction.people_changed = True
    transaction.log_change(author, reason, Subject.PEOPLE, lines)


def person_view(person: Person, budgets: BudgetTree) -> PersonView:
    return PersonView(
        name=person.name,
        unix_user=person.unix_user,
        admin=person.admin,
        budgets=spendable_paths(person, budgets),
        manages=[budgets.path(budget.id) for budget in budgets if person.name in budget.managers],
        oidc_name=person.oidc_name,
        disabled=person.disabled,
    )


def token_info(token: Token, now: Millis) -> TokenInfo:
    created, expires = rfc3339(token.created_at), rfc3339_or_none(token.expires_at)
    return TokenInfo(token.id, token.person, token.state(now), created, expires)
