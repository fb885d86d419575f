"""The `fairslice` command: finds each subcommand, and turns errors into messages."""

import gc
import os
import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import click

from fairslice import __version__
from fairslice.cli.output import note
from fairslice.model.errors import FairsliceError, suggest
from fairslice.model.text import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_MODULES = {
    "submit": ["submit"],
    "jobs": ["jobs", "show", "logs", "snapshot", "wait"],
    "job_changes": ["update", "extend", "hold", "release", "requeue", "cancel"],
    "top": ["top"],
    "notify": ["notify"],
    "shell": ["shell"],
    "services": ["service"],
    "plan": ["plan"],
    "forecast": ["forecast"],
    "budgets": ["budgets"],
    "usage": ["usage"],
    "grants": ["grants", "requests"],
    "targets": ["targets"],
    "operations": ["nodes", "events", "changes", "backup", "restore", "reopen", "shadow"],
    "slurm": ["slurm"],
    "people": ["login", "whoami", "people", "tokens", "dashboard"],
    "serve": ["serve"],
    "simulate": ["simulate", "compare"],
    "history": ["import", "export", "generate"],
    "completion": ["completion"],
}
_COMMANDS = {command: module for module, commands in _MODULES.items() for command in commands}
_FLAGS_OF_FIELDS = {
    "max_gpus": "--gpus",
    "environment": "--env",
    "set_variables": "--env",
    "ports": "--port",
    "code": "--snapshot",
}


def _import_quickly(name: str) -> ModuleType:
    """What an import makes lives until the exit, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    """Only the command that is asked for is imported."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS and ctx.resilient_parsing:
            return None
        if cmd_name not in _COMMANDS:
            ctx.fail(f"No such command '{cmd_name}'. {suggest(cmd_name, _COMMANDS)}")
        members = vars(_import_quickly(f"fairslice.cli.{_COMMANDS[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Click's own would import every command, for its help."""
        from click.shell_completion import CompletionItem

        commands = [CompletionItem(name) for name in _COMMANDS if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="fairslice %(version)s")
def app() -> None:
    """Share a GPU cluster by budgets of GPU time.

    Commands find the server through FAIRSLICE_URL and FAIRSLICE_TOKEN, or 'fairslice login'.
    """


def _with_flag(message: str) -> str:
    """The server names a field of its API. Whoever typed a flag is told the flag."""
    field, colon, rest = message.partition(": ")
    command: click.Command = app
    for word in sys.argv[1:] if field.isidentifier() else ():
        if isinstance(command, click.Group) and word in command.list_commands(click.Context(app)):
            command = command.get_command(click.Context(app), word) or command
    spelling = _FLAGS_OF_FIELDS.get(field, f"--{field.replace('_', '-')}")
    for option in (each for each in command.params if isinstance(each, click.Option)):
        if spelling in option.opts or option.name == field:
            return f"{option.opts[0]}{colon}{rest}"
    return message


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    # The commands say this in their own words.
    warnings.filterwarnings("ignore", "Job [0-9]+ is only the first task")
    try:
        app(prog_name="fairslice")
    except FairsliceError as error:
        note("\n".join(map(printable, f"Error: {_with_flag(str(error))}".split("\n"))))
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)
