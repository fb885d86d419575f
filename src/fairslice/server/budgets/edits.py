"""Reads and edits the budgets and settings. An edit applies whole, and never over a newer one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import AfterValidator, Field
from sqlalchemy import Connection

from fairslice.formats.settings import changed_settings
from fairslice.formats.targets import check_targets, read_targets, section_of
from fairslice.formats.values import parse_name
from fairslice.formats.yaml_document import parse_document
from fairslice.model.budget_edits import changed_budgets, check, edited, specs_of
from fairslice.model.budgets import MAX_BUDGETS, BudgetTree
from fairslice.model.errors import Conflict, FairsliceError, InvalidInput, abridge
from fairslice.model.grants import GrantState
from fairslice.model.journal import Change, Subject
from fairslice.model.people import Person
from fairslice.model.settings import Settings
from fairslice.model.targets import TargetSettings
from fairslice.model.units import MAX_DURATION, SECOND, to_the_minute
from fairslice.model.views import BudgetSpec, EditView, LabView
from fairslice.server.auth import access
from fairslice.server.budgets import grants
from fairslice.server.budgets.edit_effects import (
    budget_differences,
    effects_of,
    effects_on_services,
    lowered_limits,
    overruled_shares,
    setting_differences,
    target_differences,
)
from fairslice.server.context import Caller, Filter, Server
from fairslice.server.control.transaction import Transaction
from fairslice.server.shares import ShareSnapshot
from fairslice.server.targets import steer
from fairslice.server.validation import Body, Id, Label
from fairslice.store import lab, records, services, statements
from fairslice.store.lab import load_targets, save_targets

router = APIRouter(tags=["budgets"])


def _checked_name(text: str) -> str:
    try:
        return parse_name(text.strip())
    except InvalidInput as error:
        raise ValueError(str(error).rstrip(".")) from None


def _checked_path(path: str) -> str:
    return "/".join(map(_checked_name, path.strip("/").split("/")))


_Name = Annotated[Label, AfterValidator(_checked_name)]
_Path = Annotated[Label, AfterValidator(_checked_path)]
_Percent = Annotated[float, Field(ge=0, le=100)]
_KEPT_IF_LEFT_OUT = {"max_runtime_seconds", "default_resumable"}
"""A program that does not know them must not wipe them. Null removes them."""


class BudgetFields(Body):
    path: _Path
    share: _Percent
    pool_shares: dict[_Name, _Percent] = Field({})
    max_gpus: int | None = Field(None, ge=0, le=1_000_000)
    max_min_runtime_seconds: float | None = Field(None, ge=0, le=MAX_DURATION / SECOND)
    managers: list[_Name] = Field([])
    members: list[_Name] = Field([])
    shared_priority: bool = False
    was: _Path | None = Field(None, description="The budget that this one continues.")
    max_runtime_seconds: float | None = Field(None, ge=0.001, le=MAX_DURATION / SECOND)
    default_resumable: bool | None = None


class LabEdit(Body):
    budgets: list[BudgetFields] | None = Field(
        None, max_length=MAX_BUDGETS, description="All below `under`. Those left out are closed."
    )
    under: _Path | None = None
    settings: dict[Label, Any] = Field({}, description="Only those that are to change.")
    targets: dict[Label, Any] | None = Field(None, description="As in a lab file; {} removes them.")
    version: Id | None = Field(None, description="Refuse if the budgets have changed since this.")
    reason: Label = ""
    dry_run: bool = False


@router.get("/settings")
def get_settings(server: Server) -> dict[str, Any]:
    """The lab file's `scheduling` and `statements` sections, with durations in seconds."""
    return server.loop.settings.in_seconds()


@router.get("/lab")
def get_lab(server: Server, under: Filter = None) -> LabView:
    """The budgets and settings as they are declared, in the form that an edit takes."""
    top = (under or "").strip("/") or None
    with server.database.reading() as connection:
        specs, settings = specs_of(lab.load_budgets(connection), top), lab.load_settings(connection)
        targets = None if top else load_targets(connection)
        section = section_of(targets) if targets else None
        return LabView(version(connection), top, specs, settings.in_seconds(), section)


@router.post("/lab")
def edit_lab(edit: LabEdit, server: Server, caller: Caller) -> EditView:
    """All of it is applied, or none."""
    return server.loop.change(apply, edit, caller)


def version(connection: Connection) -> int:
    latest = records.newest(connection, Change, subject=Subject.BUDGETS, limit=1)
    return latest[0].id if latest else 0


def apply(transaction: Transaction, edit: LabEdit, person: Person) -> EditView:
    scheduler, connection = transaction.scheduler, transaction.connection
    old = scheduler.budgets
    top = None if edit.under is None else old.named(edit.under).id
    if not (person.admin or any(person.name in budget.managers for budget in old)):
        access.require_manager(person, old, top, "change these budgets")
    if edit.version is not None:
        _refuse_if_changed(connection, edit.version, top)
    specs = _specs(edit.budgets or [], old)
    new = old if edit.budgets is None else edited(old, specs, edit.under)
    settings = changed_settings(scheduler.settings, edit.settings)
    if settings != scheduler.settings:
        access.require_admin(person, "change the scheduling settings or the prices")
    access.require_rights_to_edit(person, old, new, settings)
    check(new)
    snapshot = ShareSnapshot.of(scheduler)
    for pool in pools_named(new, settings) - pools_named(old, scheduler.settings):
        snapshot.require_pool(pool)

    old_targets = load_targets(connection)
    targets = _targets(edit, old_targets, new, person)

    differences = budget_differences(old, new) + setting_differences(scheduler.settings, settings)
    differences += target_differences(old_targets, targets)
    effects = [*effects_of(scheduler, new, settings), *overruled_shares(old, new, targets)]
    effects += effects_on_services(scheduler, new, services.active(connection))
    if edit.dry_run or not differences:
        return EditView(False, version(connection), differences, effects)
    if not edit.reason.strip():
        raise InvalidInput("reason: say why, in a few words. It is kept in the change log.")
    _store(transaction, new, settings, targets)
    lines, touched = [*differences, *effects], _touched(old, new)
    change = transaction.log_change(person, edit.reason, Subject.BUDGETS, lines, touched)
    return EditView(True, change.id, differences, effects)


def _specs(budgets: list[BudgetFields], old: BudgetTree) -> list[BudgetSpec]:
    stored = {spec.path: spec for spec in specs_of(old)}
    specs = []
    for fields in budgets:
        before = stored.get(fields.was or fields.path)
        omitted = _KEPT_IF_LEFT_OUT - fields.model_fields_set if before else ()
        specs.append(BudgetSpec(**fields.model_dump() | {k: getattr(before, k) for k in omitted}))
    return specs


def _targets(
    edit: LabEdit, old: TargetSettings | None, tree: BudgetTree, person: Person
) -> TargetSettings | None:
    targets = old
    if edit.targets is not None:
        text = json.dumps(edit.targets or None, ensure_ascii=False)
        targets = read_targets(parse_document(Path("targets"), text))
    if targets != old:
        access.require_admin(person, "change the targets")
    try:
        if targets:
            check_targets(targets, tree)
    except FairsliceError as error:
        raise InvalidInput(f"targets: {error} An admin can change both in one edit.") from None
    return targets


def _store(
    transaction: Transaction, new: BudgetTree, settings: Settings, targets: TargetSettings | None
) -> None:
    scheduler = transaction.scheduler
    statements.fix_ended_months(transaction.connection, transaction.now)
    grants.count_spending(transaction)
    for grant in scheduler.grants:
        if new[grant.budget_id].closed:
            grants.end(transaction, grant, GrantState.REVOKED)
    for job, longest in list(lowered_limits(scheduler, new, settings)):
        scheduler.limit_protection(job.id, longest)
    transaction.run_cycle()
    lab.save_budgets(transaction.connection, scheduler.budgets, new)
    lab.save_settings(transaction.connection, settings)
    save_targets(transaction.connection, targets)
    transaction.rebuild()
    transaction.scheduler.paused = scheduler.paused
    steer(transaction)
    grants.count_spending(transaction)


def _refuse_if_changed(connection: Connection, since: int, top: int | None) -> None:
    for change in records.changes_after(connection, since, Subject.BUDGETS):
        if top is None or top in change.budget_ids:
            raise Conflict(
                f"{change.author} changed the budgets at {to_the_minute(change.at)}, after the "
                f"version that you edited ({abridge(change.lines, 3)}). Nothing was applied. "
                "Export them again and repeat your edit."
            )


def pools_named(tree: BudgetTree, settings: Settings) -> set[str]:
    return {
        *settings.express_reserve,
        *settings.pool_weights,
        *settings.gpu_memory,
        *settings.prices,
        *(pool for budget in tree for pool in budget.pool_shares),
    }


def _touched(old: BudgetTree, new: BudgetTree) -> Iterator[int]:
    for before, after in changed_budgets(old, new):
        yield from (budget.id for budget in new.lineage(after.id))
        yield from (budget.id for budget in (old.lineage(before.id) if before else ()))
