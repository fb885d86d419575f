"""The editor of a subtree of budgets. It saves only the cells that the viewer has changed."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import sha256
from itertools import count, takewhile
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from fairslice.formats.values import parse_count, parse_flag, parse_name, parse_percent
from fairslice.model.budget_edits import edited
from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import FairsliceError, InvalidInput
from fairslice.model.units import SECOND, exact_duration, format_duration, parse_positive_duration
from fairslice.model.views import BudgetSpec
from fairslice.server.auth.access import require_manager
from fairslice.server.budgets import edits as api
from fairslice.server.budgets.edits import BudgetFields, LabEdit
from fairslice.server.budgets.what_if import BudgetOutcome, what_if
from fairslice.server.context import Caller, LeaderServices, Server
from fairslice.server.validation import Label
from fairslice.web.cache import Cache
from fairslice.web.forms import BadFields, Form, Problem
from fairslice.web.rendering import back_to, render

router = APIRouter(prefix="/budgets/edit")

_IN_POOL = "share in "
_Fields = dict[str, Any]
"""Those of a `BudgetSpec`. In the form, each is named CELL:PATH, or CELL:/NUMBER in a new row."""


class WhatIfTable(NamedTuple):
    rows: list[tuple[str, BudgetOutcome, BudgetOutcome]]
    note: str


@router.get("")
def editor(request: Request, server: Server, caller: Caller, under: Label = "") -> Response:
    under, budgets = under.strip("/"), server.loop.budgets
    top = budgets.named(under).id if under else None
    require_manager(caller, budgets, top, f"edit {under or 'the whole lab'}")
    specs = [each for each in api.get_lab(server).budgets if _is_in(each.path, under)]
    pools = _pools(server, specs)
    rows = {spec.path: _cells(spec, pools) for spec in specs}
    own = rows.pop(under, None)
    return render(request, "edit.html", under=under, own=own, rows=rows, pools=pools)


@router.post("")
def preview_or_save(
    request: Request, form: Form, server: Server, caller: Caller, cache: Cache, under: Label = ""
) -> Response:
    lab, problems = api.get_lab(server), list[Problem]()
    pools = _pools(server, lab.budgets)
    merged = _merged(form, lab.budgets, pools, problems)
    added = list(_added(form, under, lab.budgets, pools, problems))
    if problems:
        raise BadFields(*problems)
    closed = [path for path in merged if form.get(f"close:{path}")]
    kept = [row for row in merged.items() if not any(_is_in(row[0], path) for path in closed)]
    budgets = [_validated(row, fields) for row, fields in (*kept, *added)]
    is_preview, reason = form.get("action") != "save", form.get("reason", "")
    edit = {"budgets": budgets, "version": lab.version, "reason": reason, "dry_run": is_preview}
    outcome = api.edit_lab(LabEdit.model_validate(edit), server, caller)
    if outcome.applied:
        return back_to("/budgets", "saved")
    new = edited(server.loop.budgets, [BudgetSpec(**each.model_dump()) for each in budgets])
    key, found = sha256(repr([under, *new.with_closed()]).encode()).hexdigest(), None
    if outcome.differences:
        found = cache.get(key, 60, lambda: _simulate(server, new, under))
    return render(request, "preview.html", outcome=outcome, study=key, simulation=found)


@router.get("/simulations/{key}")
def simulation(request: Request, key: str, cache: Cache) -> Response:
    """The page asks until it is done: a busy week takes many seconds."""
    return render(request, "simulation.html", simulation=cache.latest(key))


def _is_in(path: str, top: str) -> bool:
    return not top or f"{path}/".startswith(f"{top}/")


def _pools(server: LeaderServices, specs: list[BudgetSpec]) -> list[str]:
    """Those that get a column."""
    live = server.loop.read(lambda scheduler: list(scheduler.pool_sizes))
    return sorted({*(live if live[1:] else ()), *(p for spec in specs for p in spec.pool_shares)})


def _cells(spec: BudgetSpec, pools: list[str]) -> dict[str, str]:
    longest, shares = spec.max_runtime_seconds, spec.pool_shares
    return {
        "share": f"{spec.share:.10g}",
        **{_IN_POOL + pool: f"{shares[pool]:.10g}" if pool in shares else "" for pool in pools},
        "max_gpus": "" if spec.max_gpus is None else str(spec.max_gpus),
        "max_runtime_seconds": exact_duration(round(longest * SECOND)) if longest else "",
        "default_resumable": {None: "", True: "true", False: "false"}[spec.default_resumable],
        "managers": ", ".join(spec.managers),
        "members": ", ".join(spec.members),
    }


def _merged(
    form: dict[str, str], specs: list[BudgetSpec], pools: list[str], problems: list[Problem]
) -> dict[str, _Fields]:
    """The budgets as they are now, with the viewer's changes where nobody else has made any."""
    changed = {name: text for name, text in form.items() if form.get(f"was:{name}", text) != text}
    merged = {spec.path: asdict(spec) for spec in specs}
    for spec in specs:
        for cell, now in _cells(spec, pools).items():
            if (typed := changed.pop(name := f"{cell}:{spec.path}", now)) == now:
                continue
            if now == form[f"was:{name}"]:
                problems += _put(merged[spec.path], cell, typed, name)
            else:
                text = f"Somebody else has changed this to {now or 'nothing'}. "
                text += "Save again to put yours in its place."
                problems.append(Problem(name, text, now))
    problems += (
        Problem(name, "Somebody else has closed or moved this budget.", form[name])
        for name in changed
    )
    return merged


def _added(
    form: dict[str, str],
    under: str,
    specs: list[BudgetSpec],
    pools: list[str],
    problems: list[Problem],
) -> Iterator[tuple[str, _Fields]]:
    taken = {spec.path for spec in specs}
    for row in takewhile(lambda row: f"path:{row}" in form, map("/{}".format, count())):
        spec = BudgetSpec(f"{under}/{form[f'path:{row}']}".strip("/"), 0)
        typed = {cell: form.get(f"{cell}:{row}", "") for cell in _cells(spec, pools)}
        if not form[f"path:{row}"]:
            problems += [Problem(f"path:{row}", "Give it a name.")] * any(typed.values())
        elif spec.path in taken:
            text = "That name is taken, even if you close its budget now. Change that row instead."
            problems.append(Problem(f"path:{row}", text))
        else:
            fields = asdict(spec)
            for cell, text in typed.items():
                problems += _put(fields, cell, text, f"{cell}:{row}")
            yield row, fields


def _put(fields: _Fields, cell: str, text: str, name: str) -> list[Problem]:
    try:
        if cell.startswith(_IN_POOL):
            pool = cell.removeprefix(_IN_POOL)
            fields["pool_shares"].pop(pool, None)
            fields["pool_shares"] |= {pool: parse_percent(text)} if text else {}
        elif cell in ("managers", "members"):
            fields[cell] = _people(text, known=fields[cell])
        elif cell == "share":
            fields[cell] = parse_percent(text)
        elif cell == "max_runtime_seconds":
            fields[cell] = parse_positive_duration(text) / SECOND if text else None
        else:
            fields[cell] = (
                (parse_count if cell == "max_gpus" else parse_flag)(text) if text else None
            )
    except InvalidInput as error:
        return [Problem(name, str(error)[:1].upper() + str(error)[1:] if text else "Give a share.")]
    return []


def _people(text: str, known: list[str]) -> list[str]:
    """A space parts two names too, except inside one that the budget already has."""
    parts = (part.strip() for part in re.split("[,;]", text))
    names = (name for part in parts for name in ([part] if part in known else part.split()))
    return list(dict.fromkeys(map(parse_name, names)))


def _validated(row: str, fields: _Fields) -> BudgetFields:
    try:
        return BudgetFields.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        text = first["msg"].removeprefix("Value error, ")
        raise BadFields(Problem(f"{first['loc'][0]}:{row}", f"{text}.")) from None


def _simulate(server: LeaderServices, new: BudgetTree, under: str) -> WhatIfTable:
    try:
        found = what_if(server.workers.replays, new)
    except FairsliceError as error:
        return WhatIfTable([], f"It could not be simulated. {error}")
    rows = [
        (new.path(budget.id), found.before[budget.id], found.after[budget.id])
        for budget in new.with_closed()
        if budget.id in found.before.keys() & found.after.keys()
        if _is_in(new.path(budget.id), under)
    ]
    if not rows:
        return WhatIfTable(
            [], "These budgets had no jobs last week, so there is nothing to replay."
        )
    return WhatIfTable(
        rows,
        f"Both columns replay the {found.jobs:,} jobs of the last {format_duration(found.span)} "
        "through the scheduler, from an empty cluster. Drains are left out, and replicas count "
        "as ordinary jobs.",
    )
