"""Policy targets on a live server: the controller's step, and where each domain stands."""

from collections.abc import Sequence

from fastapi import APIRouter

from fairslice.model.journal import Subject
from fairslice.model.people import Person
from fairslice.model.plan_views import DomainView
from fairslice.model.units import NEVER, Millis
from fairslice.server.context import Server
from fairslice.server.control.transaction import Transaction
from fairslice.server.shares import ShareSnapshot
from fairslice.store import lab as stored_lab
from fairslice.store.usage import charged_by_budget
from fairslice.targets.controller import ControllerState, step, window_usage
from fairslice.targets.domains import Domain, by_domain, domains_in
from fairslice.targets.proportions import parts_of

_CONTROLLER = Person("the controller", "", False)
_MIN_LOGGED_CHANGE = 0.0001

router = APIRouter(tags=["budgets"])


def steer(transaction: Transaction) -> Millis:
    """Fit the shares to the budgets, take in a window if one is over, and say when the next is."""
    scheduler, connection = transaction.scheduler, transaction.connection
    if (targets := stored_lab.load_targets(connection)) is None:
        return NEVER
    before, states, lines = stored_lab.load_states(connection), {}, []
    for pool in scheduler.pool_sizes:
        domains = domains_in(targets, scheduler.budgets, pool)
        old = before.get(pool, ControllerState(transaction.now))
        window = None
        if old.at is not None and transaction.now >= old.at + targets.window:
            charged = charged_by_budget(connection, pool, old.at, transaction.now)
            window = window_usage(scheduler, pool, domains, old.at, charged)
        states[pool] = step(targets, domains, old, window)
        lines += _change_lines(pool, domains, old, states[pool])
    if before | states != before:
        stored_lab.save_states(connection, before | states)
    if (shares := stored_lab.load_steering(connection)) != scheduler.steering:
        scheduler.steer(shares)
        transaction.shares_changed = True
    if lines:
        reason = "preview: nothing was changed" if targets.preview else "toward the targets"
        transaction.log_change(_CONTROLLER, reason, Subject.TARGETS, lines)
    return (
        min((state.at or 0 for state in states.values()), default=transaction.now) + targets.window
    )


def _change_lines(
    pool: str, domains: Sequence[Domain], old: ControllerState, new: ControllerState
) -> list[str]:
    lines = []
    for domain in domains:
        was, share = old.shares.get(domain.id), new.shares[domain.id]
        if was is None or abs(share - was) >= _MIN_LOGGED_CHANGE:
            before = "" if was is None else f"{was:.2%} -> "
            lines.append(f"~ {domain.name} in {pool}: {before}{share:.2%}, for {domain.target:.2%}")
    return lines


@router.get("/targets")
def list_domains(server: Server) -> list[DomainView]:
    """Each domain in each pool. It is empty if the lab has no targets."""
    lab, views = server.loop.read(ShareSnapshot.of), []
    tree, now = lab.budgets, lab.now
    with server.database.reading() as connection:
        if (targets := stored_lab.load_targets(connection)) is None:
            return []
        states = stored_lab.load_states(connection)
        for pool in lab.pool_sizes:
            domains = domains_in(targets, tree, pool)
            charged = charged_by_budget(connection, pool, now - lab.settings.window, now)
            used = by_domain(charged, tree, domains)
            shares = step(targets, domains, states.get(pool, ControllerState())).shares
            declared = parts_of([tree[domain.id].share_in(pool) for domain in domains])
            total = sum(used.values())
            views += [
                DomainView(
                    pool=pool,
                    domain=domain.name,
                    budget=tree.path(domain.id),
                    target=_percent(domain.target),
                    received=_percent(used[domain.id] / total) if total else None,
                    gap=_percent(used[domain.id] / total - domain.target) if total else None,
                    declared_share=_percent(own),
                    share=_percent(shares[domain.id]),
                    min_share=_percent(domain.least),
                    max_share=_percent(domain.most),
                    preview=targets.preview,
                )
                for domain, own in zip(domains, declared, strict=True)
            ]
    return views


def _percent(fraction: float) -> float:
    return round(100 * fraction, 4)
