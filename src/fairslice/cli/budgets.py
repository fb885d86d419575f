"""`fairslice budgets`: the budget tree, and edits to it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fairslice.cli.options import combined
from fairslice.cli.output import PATH_TYPE, emit, json_option, note
from fairslice.client import BudgetSpec, Client, InvalidInput, LabView
from fairslice.formats.values import parse_count, parse_flag, parse_percent
from fairslice.model.errors import suggest
from fairslice.model.units import SECOND, parse_duration, parse_positive_duration
from fairslice.reports import budgets as reports


@click.group(invoke_without_command=True)
@click.option("--pool", metavar="NAME", help="Show shares and use in this pool alone.")
@json_option
@click.pass_context
def budgets(context: click.Context, pool: str | None, as_json: bool) -> None:
    """Show the budget tree, with each budget's use and balance, or change it."""
    if context.invoked_subcommand is None:
        found = Client().budgets(pool=pool)
        emit(found, as_json, lambda: reports.budgets_tree(found))


@budgets.command()
@click.argument("path", required=False)
@json_option
def export(path: str | None, as_json: bool) -> None:
    """Print the budgets, or those below PATH, as a file to edit and apply."""
    from fairslice.formats.lab_file import editable_text

    lab = Client().lab(path)
    emit(lab, as_json, lambda: editable_text(lab).rstrip("\n"))


_edit_options = combined(
    click.option(
        "--reason", default="", help="Why you make the change. It is kept in the change log."
    ),
    click.option("--dry-run", is_flag=True, help="Change nothing. Show the difference."),
    click.option("--yes", "-y", is_flag=True, help="Do not ask before applying."),
    json_option,
)


def _edit(
    client: Client, change: dict[str, Any], reason: str, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Show the difference, and then apply exactly that."""
    plan = client.apply(**change, dry_run=True)
    if dry_run or not plan.differences:
        emit(plan, as_json, lambda: reports.edit(plan))
        return
    print(reports.edit(plan), file=sys.stderr if as_json else sys.stdout, flush=True)
    if not (yes and reason):
        if not sys.stdin.isatty():
            raise InvalidInput("Nothing was applied. Add --reason TEXT and --yes.")
        reason = reason or click.prompt("Reason", err=True)
        if not (yes or click.confirm("Apply this?", err=True)):
            note("Nothing was applied.")
            sys.exit(1)
    change["version"] = plan.version
    done = client.apply(**change, reason=reason)
    emit(done, as_json, lambda: f"Applied, as change {done.version}.")


@budgets.command()
@click.argument("file", type=PATH_TYPE)
@_edit_options
def apply(file: Path, **flags: Any) -> None:
    """Make the budgets and settings be those of a lab file. Budgets that it omits are closed."""
    from fairslice.formats.lab_file import read_lab_edit

    edit = read_lab_edit(file)
    change = {"budgets": edit.budgets, "under": edit.under, "version": edit.version}
    _edit(Client(), change | {"settings": edit.settings, "targets": edit.targets}, **flags)


def _rewrite(change: Callable[[LabView], list[BudgetSpec]], flags: dict[str, Any]) -> None:
    lab = (client := Client()).lab()
    _edit(client, {"budgets": change(lab), "version": lab.version}, **flags)


def _named(lab: LabView, path: str) -> BudgetSpec:
    specs = {spec.path: spec for spec in lab.budgets}
    if path not in specs:
        raise InvalidInput(f"There is no budget '{path}'. {suggest(path, specs)}")
    return specs[path]


def _is_within(spec: BudgetSpec, path: str) -> bool:
    return f"{spec.path}/".startswith(f"{path}/")


def _or_none(parse: Callable[[str], Any], text: str | None, otherwise: Any) -> Any:
    if text is None:
        return otherwise
    return None if text.lower() == "none" else parse(text)


@budgets.command("set")
@click.argument("path")
@click.option(
    "--share",
    metavar="PERCENT",
    help="Its share of its parent. With this, a PATH that does not exist is created.",
)
@click.option(
    "--pool-share",
    multiple=True,
    metavar="POOL=PERCENT",
    help="Its share in one pool, or POOL=none to remove that. Can be repeated.",
)
@click.option(
    "--max-gpus", metavar="N", help="The most GPUs that its jobs may hold at once, or none."
)
@click.option(
    "--max-min-runtime",
    metavar="DURATION",
    help="The longest minimum runtime that its resumable jobs may ask for, or none.",
)
@click.option(
    "--max-runtime",
    metavar="DURATION",
    help="The longest protection of its jobs that cannot resume, or none.",
)
@click.option(
    "--default-resumable",
    metavar="true|false|none",
    help="Whether its jobs are resumable unless they say otherwise. none: as its parent.",
)
@click.option(
    "--add-member", multiple=True, metavar="PERSON", help="Let this person charge jobs to it."
)
@click.option(
    "--remove-member", multiple=True, metavar="PERSON", help="Take this person off its members."
)
@click.option(
    "--add-manager",
    multiple=True,
    metavar="PERSON",
    help="Let this person manage it and the budgets below it.",
)
@click.option(
    "--remove-manager", multiple=True, metavar="PERSON", help="Take this person off its managers."
)
@_edit_options
def set_budget(
    path: str,
    share: str | None,
    pool_share: tuple[str, ...],
    max_gpus: str | None,
    max_min_runtime: str | None,
    max_runtime: str | None,
    default_resumable: str | None,
    **flags: Any,
) -> None:
    """Change one budget's share, limits or people, or create it."""
    path = path.strip("/")
    people = {
        f"{role}s": (flags.pop(f"add_{role}"), flags.pop(f"remove_{role}"))
        for role in ("member", "manager")
    }

    def change(lab: LabView) -> list[BudgetSpec]:
        is_new = share is not None and all(spec.path != path for spec in lab.budgets)
        spec = BudgetSpec(path, 0) if is_new else _named(lab, path)
        pools = dict(spec.pool_shares)
        for pool, _, text in (each.rpartition("=") for each in pool_share):
            if not pool:
                raise InvalidInput(f"--pool-share: write POOL=PERCENT, not '{text}'.")
            pools[pool] = _or_none(parse_percent, text, None)
        spec = replace(
            spec,
            share=spec.share if share is None else parse_percent(share),
            pool_shares={pool: each for pool, each in pools.items() if each is not None},
            max_gpus=_or_none(parse_count, max_gpus, spec.max_gpus),
            max_min_runtime_seconds=_or_none(
                lambda text: parse_duration(text) / SECOND,
                max_min_runtime,
                spec.max_min_runtime_seconds,
            ),
            max_runtime_seconds=_or_none(
                lambda text: parse_positive_duration(text) / SECOND,
                max_runtime,
                spec.max_runtime_seconds,
            ),
            default_resumable=_or_none(parse_flag, default_resumable, spec.default_resumable),
            members=_edited_names(spec.members, *people["members"]),
            managers=_edited_names(spec.managers, *people["managers"]),
        )
        return [*(other for other in lab.budgets if other.path != path), spec]

    _rewrite(change, flags)


def _edited_names(names: list[str], added: tuple[str, ...], removed: tuple[str, ...]) -> list[str]:
    for name in set(removed).difference(names):
        raise InvalidInput(f"'{name}' is not on that list. {suggest(name, names)}")
    return [name for name in dict.fromkeys([*names, *added]) if name not in removed]


@budgets.command()
@click.argument("path")
@click.argument("new_path")
@click.option(
    "--share", metavar="PERCENT", help="Its share of its new parent. [default: unchanged]"
)
@_edit_options
def move(path: str, new_path: str, share: str | None, **flags: Any) -> None:
    """Rename or move a budget. Its history, its jobs and the budgets below it go along."""
    path, new_path = path.strip("/"), new_path.strip("/")

    def change(lab: LabView) -> list[BudgetSpec]:
        top = _named(lab, path)
        if any(spec.path == new_path for spec in lab.budgets):
            raise InvalidInput(f"Budget '{new_path}' exists. To move into it: {new_path}/NAME.")
        new_share = top.share if share is None else parse_percent(share)
        return [
            replace(top, path=new_path, was=path, share=new_share)
            if spec is top
            else replace(
                spec,
                path=new_path + spec.path[len(path) :] if _is_within(spec, path) else spec.path,
            )
            for spec in lab.budgets
        ]

    _rewrite(change, flags)


@budgets.command()
@click.argument("path")
@_edit_options
def close(path: str, **flags: Any) -> None:
    """Close a budget and those below it. Its history stays, and its jobs become unfunded."""

    def change(lab: LabView) -> list[BudgetSpec]:
        top = _named(lab, path.strip("/"))
        return [spec for spec in lab.budgets if not _is_within(spec, top.path)]

    _rewrite(change, flags)
