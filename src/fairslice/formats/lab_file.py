"""Reading and writing the lab file: pools, settings, the budget tree and a simulation's grants."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml

from fairslice.formats.files import create_text
from fairslice.formats.settings import (
    duration_text,
    read_settings,
    read_statement_settings,
    settings_sections,
)
from fairslice.formats.targets import check_targets, read_targets, section_of
from fairslice.formats.values import (
    parse_count,
    parse_duration_value,
    parse_flag,
    parse_name,
    parse_number,
    parse_percent,
    parse_positive_duration_value,
)
from fairslice.formats.yaml_document import Value, read_document
from fairslice.model.budget_edits import oversubscription, specs_of
from fairslice.model.budgets import MAX_BUDGET_DEPTH, MAX_BUDGETS, Budget, BudgetTree
from fairslice.model.errors import FairsliceError, InvalidInput, suggest
from fairslice.model.grants import Grant
from fairslice.model.lab import Lab, pool_nodes
from fairslice.model.nodes import Node
from fairslice.model.resources import Resources
from fairslice.model.settings import SCHEDULING_SETTINGS, STATEMENT_SETTINGS, Settings
from fairslice.model.shares import effective_shares
from fairslice.model.units import (
    HOUR,
    SECOND,
    exact_duration,
)
from fairslice.model.views import BudgetSpec, LabView

MAX_NODES = 100_000
T = TypeVar("T")


_SETTINGS_OF_SECTION = {"scheduling": SCHEDULING_SETTINGS, "statements": STATEMENT_SETTINGS}
_SECTIONS = ("pools", *_SETTINGS_OF_SECTION, "simulation", "budgets", "targets", "version", "under")
_BUDGET_KEYS = (
    *("share", "pool_shares", "budgets", "managers", "members"),
    *("max_gpus", "max_min_runtime", "max_runtime", "default_resumable", "shared_priority", "was"),
)
_POOL_KEYS = ("nodes", "gpus_per_node", "nodes_per_rack")
_GRANT_KEYS = ("budget", "gpu_hours", "before")
_GRANT_EXAMPLE = "{budget: olmo, gpu_hours: 500, from: 2d, before: 5d}"
_MAX_GPU_HOURS = 1e9


@dataclass(frozen=True, slots=True)
class LabFileEdit:
    """What a lab file asks of a live server. What is None stays as it is."""

    budgets: list[BudgetSpec] | None
    settings: dict[str, Any] | None
    """All those of the sections that it has, with durations in seconds."""
    under: str | None
    version: int | None
    targets: dict[str, Any] | None
    """Empty removes them."""


def read_lab(path: Path) -> Lab:
    sections, lab = _sections(path), Lab()
    if "under" in sections:
        raise sections["under"].error("this is a part of a lab, for 'fairslice budgets apply'.")
    lab = replace(lab, settings=_settings(sections))
    if "pools" in sections:
        lab = replace(lab, nodes=_nodes(sections["pools"]))
    if "budgets" in sections and sections["budgets"].entries():
        lab = replace(lab, budgets=_tree(sections["budgets"])[0])
    if "simulation" in sections:
        lab = _read_simulation(sections["simulation"], lab)
    if "targets" in sections and (targets := read_targets(sections["targets"])):
        try:
            check_targets(targets, lab.budgets)
        except FairsliceError as error:
            raise sections["targets"].error(str(error)) from None
        lab = replace(lab, targets=targets)
    return lab


def read_lab_edit(path: Path) -> LabFileEdit:
    sections, specs = _sections(path), None
    for name in ("budgets", *_SETTINGS_OF_SECTION):
        # A bare heading, as when the lines below it are commented out, resets nothing.
        if name in sections and sections[name].is_empty:
            del sections[name]
    if not sections.keys() & {"budgets", *_SETTINGS_OF_SECTION, "targets"}:
        raise InvalidInput(
            f"{path} has no 'budgets', 'scheduling', 'statements' or 'targets', so nothing to "
            "apply."
        )
    under = sections["under"].parsed(lambda text: text.strip("/")) if "under" in sections else None
    if "budgets" in sections:
        tree, origins = _tree(sections["budgets"])
        specs = [
            replace(spec, path=f"{under}/{spec.path}" if under else spec.path, was=origins[b.id])
            for b, spec in zip(tree, specs_of(tree), strict=True)
        ]
    names = [name for key in sections for name in _SETTINGS_OF_SECTION.get(key, ())]
    settings = _settings(sections).in_seconds()
    return LabFileEdit(
        specs,
        {name: settings[name] for name in names} or None,
        under or None,
        sections["version"].parsed(_version) if "version" in sections else None,
        _targets_edit(sections["targets"]) if "targets" in sections else None,
    )


def _settings(sections: dict[str, Value]) -> Settings:
    settings = read_settings(sections["scheduling"]) if "scheduling" in sections else Settings()
    if "statements" in sections:
        settings = read_statement_settings(sections["statements"], settings)
    return settings


def _targets_edit(section: Value) -> dict[str, Any]:
    return section_of(targets) if (targets := read_targets(section)) else {}


def _version(text: str) -> int:
    return parse_count(text, maximum=2**31 - 1)


def _sections(path: Path) -> dict[str, Value]:
    if (document := read_document(path)).is_empty:
        raise InvalidInput(f"{path} is empty. A lab file has pools, scheduling or budgets in it.")
    return document.fields(_SECTIONS)


def _nodes(section: Value) -> tuple[Node, ...]:
    nodes: list[Node] = []
    for pool, value in section.entries().items():
        fields = value.fields(_POOL_KEYS)
        if "nodes" not in fields or "gpus_per_node" not in fields:
            raise value.error("a pool needs 'nodes' and 'gpus_per_node'.")
        count = partial(parse_count, minimum=1, maximum=MAX_NODES)
        sizes = {key: field.parsed(count) for key, field in fields.items()}
        if len(nodes) + sizes["nodes"] > MAX_NODES:
            raise value.error(f"the pools have more than the limit of {MAX_NODES:,} nodes.")
        capacity = Resources(sizes["gpus_per_node"])
        nodes += pool_nodes(pool, sizes["nodes"], capacity, sizes.get("nodes_per_rack", 0))
    return tuple(nodes)


def _tree(top: Value) -> tuple[BudgetTree, dict[int, str | None]]:
    """The tree, and the path that each budget says it had before."""
    budgets: list[Budget] = []
    origins: dict[int, str | None] = {}

    def add(section: Value, parent_id: int | None, depth: int) -> None:
        siblings = []
        for name, value in section.entries().items():
            if depth > MAX_BUDGET_DEPTH or len(budgets) >= MAX_BUDGETS:
                raise value.error(
                    f"the limits are {MAX_BUDGETS:,} budgets and {MAX_BUDGET_DEPTH} levels."
                )
            if value.is_scalar:
                raise value.error("a budget needs a share, such as {share: 25}.")
            fields = value.fields(_BUDGET_KEYS)
            budget = _budget(len(budgets) + 1, parent_id, name, value, fields)
            budgets.append(budget)
            siblings.append(budget)
            origins[budget.id] = _optional(fields.get("was"), str)
            if "budgets" in fields:
                add(fields["budgets"], budget.id, depth + 1)
        if problem := oversubscription(siblings):
            raise section.error(problem)

    add(top, None, 1)
    return BudgetTree(budgets), origins


def _optional(value: Value | None, parse: Callable[[str], T]) -> T | None:
    return None if value is None or value.is_empty else value.parsed(parse)


def _budget(
    budget_id: int, parent_id: int | None, name: str, value: Value, fields: dict[str, Value]
) -> Budget:
    if "share" not in fields:
        raise value.error("a budget needs a share, such as {share: 25}.")
    if "/" in name:
        raise value.error("a name cannot hold '/'. Nest the budget under 'budgets:' instead.")
    try:
        name = parse_name(name)
    except InvalidInput as error:
        raise value.error(str(error)) from None
    shared = fields.get("shared_priority")
    pool_shares = fields["pool_shares"].entries() if "pool_shares" in fields else {}
    if shared and "budgets" in fields:
        raise shared.error("only a budget that is not divided further can share priority.")
    return Budget(
        budget_id,
        parent_id,
        name,
        fields["share"].parsed(parse_percent),
        _optional(fields.get("max_gpus"), parse_count),
        _people(fields.get("managers")),
        _people(fields.get("members")),
        shared.parsed(parse_flag) if shared else False,
        {pool: share.parsed(parse_percent) for pool, share in pool_shares.items()},
        _optional(fields.get("max_min_runtime"), parse_duration_value),
        _optional(fields.get("max_runtime"), parse_positive_duration_value),
        _optional(fields.get("default_resumable"), parse_flag),
    )


def _people(value: Value | None) -> tuple[str, ...]:
    if value is None or value.is_empty:
        return ()
    if value.is_scalar:
        return value.parsed(lambda text: tuple(parse_name(n.strip()) for n in text.split(",")))
    return tuple(item.parsed(parse_name) for item in value.items())


def write_lab(path: Path, lab: Lab) -> None:
    sizes = Counter((node.pool, node.capacity.gpus) for node in lab.nodes)
    document = {
        "pools": {pool: {"nodes": n, "gpus_per_node": gpus} for (pool, gpus), n in sizes.items()},
        **settings_sections(lab.settings),
        "simulation": _simulation_section(lab),
        "budgets": _budgets(specs_of(lab.budgets), ""),
    }
    if lab.targets:
        document["targets"] = section_of(lab.targets)
    with create_text(path) as file:
        file.write(_dump(document))


def budgets_text(budgets: BudgetTree) -> str:
    return _dump({"budgets": _budgets(specs_of(budgets), "")})


def editable_text(view: LabView) -> str:
    """A live server's budgets, to be edited and applied."""
    document: dict[str, Any] = {"version": view.version}
    if view.under:
        document["under"] = view.under
    else:
        document |= settings_sections(Settings.from_seconds(view.settings))
    document["budgets"] = _budgets(view.budgets, view.under or "")
    return _dump(document | ({"targets": view.targets} if view.targets else {}))


def _dump(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _limit_text(seconds: float | None) -> str | None:
    return None if seconds is None else duration_text(round(seconds * SECOND))


def _percent(share: float) -> float:
    return int(share) if share == int(share) else share


def _budgets(specs: list[BudgetSpec], top: str) -> dict[str, Any]:
    """Each spec comes before those below it."""
    sections: dict[str, dict[str, Any]] = {top: {"budgets": {}}}
    for spec in specs:
        entry = {
            "share": _percent(spec.share),
            "pool_shares": {pool: _percent(each) for pool, each in spec.pool_shares.items()}
            or None,
            "max_gpus": spec.max_gpus,
            "max_min_runtime": _limit_text(spec.max_min_runtime_seconds),
            "max_runtime": _limit_text(spec.max_runtime_seconds),
            "default_resumable": spec.default_resumable,
            "shared_priority": spec.shared_priority or None,
            "managers": spec.managers or None,
            "members": spec.members or None,
        }
        sections[spec.path] = {key: value for key, value in entry.items() if value is not None}
        parent, _, name = spec.path.rpartition("/")
        sections[parent].setdefault("budgets", {})[name] = sections[spec.path]
    return dict(sections[top]["budgets"])


def _read_simulation(section: Value, lab: Lab) -> Lab:
    """`lab` must have its pools and budgets already."""
    fields = section.fields(("restart_cost", "scaling_efficiency", "grants"))
    if "scaling_efficiency" in fields:
        lab = replace(lab, scaling_efficiency=fields["scaling_efficiency"].parsed(_efficiency))
    if "restart_cost" in fields:
        lab = replace(lab, restart_cost=fields["restart_cost"].parsed(parse_duration_value))
    listed = fields["grants"].items() if "grants" in fields else []
    return replace(lab, grants=tuple(_grant(n, value, lab) for n, value in enumerate(listed, 1)))


def _simulation_section(lab: Lab) -> dict[str, Any]:
    grants = [
        {
            "budget": lab.budgets.path(grant.budget_id),
            "gpu_hours": grant.gpu_ms / HOUR,
            "from": exact_duration(grant.made_at),
            "before": exact_duration(grant.expires_at),
            "pool": grant.pool,
        }
        for grant in lab.grants
    ]
    section: dict[str, Any] = {"restart_cost": exact_duration(lab.restart_cost)}
    if lab.scaling_efficiency != Lab().scaling_efficiency:
        section["scaling_efficiency"] = lab.scaling_efficiency
    return section | ({"grants": grants} if grants else {})


def _efficiency(text: str) -> float:
    if not 0.5 <= (efficiency := parse_number(text)) <= 1:
        raise InvalidInput("it must be from 0.5, where more GPUs are no faster, to 1.")
    return efficiency


def _grant(number: int, value: Value, lab: Lab) -> Grant:
    fields = {} if value.is_scalar else value.fields((*_GRANT_KEYS, "from", "pool"))
    if missing := [key for key in _GRANT_KEYS if key not in fields]:
        raise value.error(f"a grant needs '{missing[0]}', as in {_GRANT_EXAMPLE}.")
    try:
        budget = lab.budgets.named(fields["budget"].text().strip().strip("/"))
    except FairsliceError as error:
        raise fields["budget"].error(str(error)) from None
    start = fields["from"].parsed(parse_duration_value) if "from" in fields else 0
    if (end := fields["before"].parsed(parse_duration_value)) <= start:
        raise fields["before"].error("it must be later than 'from'. Both count as 'submit' does.")
    pool = _pool_of_grant(fields.get("pool"), lab)
    shares = effective_shares(lab.budgets, pool)
    siblings = (each for each in lab.budgets.children(budget.parent_id) if each.id != budget.id)
    if not any(shares[each.id].of_pool for each in siblings):
        raise fields["budget"].error(
            "a grant takes from a budget's siblings, and this one's have nothing. "
            "Name a budget above it."
        )
    return Grant(number, budget.id, pool, fields["gpu_hours"].parsed(_gpu_ms), start, end)


def _pool_of_grant(value: Value | None, lab: Lab) -> str:
    """By default the largest, as on a server."""
    sizes = Counter[str]()
    for node in lab.nodes:
        sizes[node.pool] += node.capacity.gpus
    if value is None:
        return max(sizes, key=sizes.__getitem__, default="")
    if (pool := value.parsed(str)) not in sizes:
        raise value.error(f"there is no pool '{pool}' in 'pools'. {suggest(pool, sizes)}")
    return pool


def _gpu_ms(text: str) -> int:
    if not 0 < (gpu_hours := parse_number(text)) <= _MAX_GPU_HOURS:
        raise InvalidInput(f"it must be above 0, and at most {_MAX_GPU_HOURS:,.0f}.")
    return max(1, round(gpu_hours * HOUR))
