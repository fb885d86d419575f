"""`fairslice serve`: the options of the server, checked before it starts."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from fairslice.cli.options import POSITIVE_DURATION, parsed_by
from fairslice.cli.output import PATH_TYPE
from fairslice.client.login import DEFAULT_PORT, default_data_dir
from fairslice.model.errors import InvalidInput, suggest
from fairslice.model.journal import EventKind
from fairslice.model.units import parse_memory, parse_positive_duration

if TYPE_CHECKING:
    from fairslice.server.options import OidcOptions, ServeOptions


def _option(flag: str, metavar: str | None, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Each can also come from the environment, where a password is hidden from `ps`."""
    variable = f"FAIRSLICE_SERVE_{flag[2:].upper().replace('-', '_')}"
    shown = "default" in settings
    return click.option(
        flag, metavar=metavar, help=help, envvar=variable, show_default=shown, **settings
    )


def _mps(text: str) -> dict[int, int]:
    match = re.fullmatch(r"([0-9]{1,4}(?:,[0-9]{1,4})*):([0-9]{1,2})", text.replace(" ", ""))
    if not match or not 2 <= int(match[2]) <= 48:
        raise InvalidInput(f"'{text}' is not GPUS:SLOTS with 2 to 48 slots, such as 0,1:4.")
    return dict.fromkeys(map(int, match[1].split(",")), int(match[2]))


def _virtual_nodes(text: str) -> list[tuple[str, int]]:
    nodes = []
    for each in text.split(","):
        match = re.fullmatch(r"(?:([a-z0-9][a-z0-9.-]{0,39}):)?([0-9]{1,4})x([0-9]{1,4})", each)
        if not match or not (int(match[2]) and int(match[3])):
            raise InvalidInput(
                f"'{each}' is not POOL:NODESxGPUS in lower case, such as a100:2x8 for two nodes "
                "with 8 GPUs each."
            )
        nodes += [(match[1] or "virtual", int(match[3]))] * int(match[2])
    return nodes


def _public_url(text: str) -> str:
    host, path = r"([\w.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", r"(/[\w~-][\w.~-]*)*"
    if not (match := re.fullmatch(rf"(https?://{host})({path})/*", text, re.ASCII | re.I)):
        raise InvalidInput(f"'{text}' is not an address such as https://lab.example.org/fairslice.")
    return match[1].lower() + match[4]


def _event_kinds(text: str) -> list[EventKind]:
    words = [word.strip().lower() for word in text.split(",")]
    for word in set(words).difference(EventKind):
        raise InvalidInput(f"'{word}' is not a kind of event. {suggest(word, EventKind)}")
    return list(map(EventKind, words))


_UNSUPPORTED_FLAGS = {
    "local": ("engine_config", "shadow"),
    "kubernetes": ("virtual_gpus", "virtual_nodes", "mps", "keep_checkpoints", "checkpoint_dir"),
    "slurm": ("checkpoint_dir", "virtual_gpus", "virtual_nodes", "mps"),
}
_MAX_VIRTUAL_GPUS = 16384
_ENGINES = list(_UNSUPPORTED_FLAGS)
_RETENTION = parsed_by(
    lambda text: None if text.lower() == "forever" else parse_positive_duration(text)
)
data_dir_option = _option(
    "--data-dir",
    "DIR",
    "The folder for the database, logs and checkpoints. [default: ~/.local/share/fairslice,"
    " or /var/lib/fairslice for root]",
    type=PATH_TYPE,
)
database_option = _option(
    "--database",
    "URL",
    "A postgresql:// or sqlite:/// address. [default: SQLite in the data folder]",
)


@click.command()
@_option(
    "--config",
    "LAB",
    "A lab file with budgets and settings. It is used only if the database is empty.",
    type=PATH_TYPE,
)
@data_dir_option
@database_option
@_option(
    "--checkpoint-dir",
    "DIR",
    "The folder for new jobs' checkpoints, best on another disk. [default: in the data folder]",
    type=PATH_TYPE,
)
@_option(
    "--engine",
    None,
    "What runs the jobs: processes on this machine, Kubernetes or Slurm.",
    type=click.Choice(_ENGINES),
    default="local",
)
@_option(
    "--engine-config", "FILE", "A YAML file of settings for Kubernetes or Slurm.", type=PATH_TYPE
)
@_option(
    "--shadow",
    None,
    "Watch the cluster and record usage, but start and stop nothing.",
    is_flag=True,
)
@_option(
    "--virtual-gpus",
    "N",
    "Pretend to have N GPUs, to try fairslice on a machine with none.",
    type=click.IntRange(1, _MAX_VIRTUAL_GPUS),
)
@_option(
    "--virtual-nodes",
    "POOL:NxGPUS",
    "Pretend to be a cluster. a100:2x8,h100:1x4 is two nodes of 8 GPUs in the pool a100, and one"
    " of 4 in h100. Can be repeated.",
    multiple=True,
    callback=parsed_by(_virtual_nodes),
)
@_option(
    "--mps",
    "GPUS:N",
    "Split these GPUs into N MPS slots each, as in 0,1:4. Can be repeated.",
    multiple=True,
    callback=parsed_by(_mps),
)
@_option(
    "--host",
    "ADDRESS",
    "The address to listen on. Any but loopback needs TLS.",
    default="127.0.0.1",
)
@_option(
    "--port",
    "N",
    "The port to listen on. 0 picks a free one.",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
)
@_option("--tls-cert", "FILE", "The TLS certificate chain, in PEM.", type=PATH_TYPE)
@_option("--tls-key", "FILE", "The certificate's private key, in PEM.", type=PATH_TYPE)
@_option(
    "--allow-plain-http",
    None,
    "Listen beyond loopback with no TLS, as behind a proxy that encrypts.",
    is_flag=True,
)
@_option(
    "--public-url",
    "URL",
    "The address at which people reach the server through a proxy. It may have a path, as in"
    " https://lab.example.org/fairslice.",
    callback=parsed_by(_public_url),
)
@_option("--oidc-issuer", "URL", "Let people sign in with this OpenID Connect provider.")
@_option("--oidc-client-id", "ID", "This server's client id at the provider.")
@_option(
    "--oidc-client-secret",
    "SECRET",
    "Its client secret, if the provider needs one. Set it in the environment, where ps does"
    " not show it.",
)
@_option(
    "--oidc-web-client-id",
    "ID",
    "A second client for the dashboard, if the first can only have the device flow.",
)
@_option("--oidc-web-client-secret", "SECRET", "The second client's secret.")
@_option("--oidc-claim", "NAME", "The claim that names the person. [default: preferred_username]")
@_option(
    "--oidc-domain",
    "DOMAIN",
    "Treat NAME@DOMAIN as the person NAME. An admin must link other addresses.",
)
@_option(
    "--webhook",
    "URL",
    "Post events to this address, in Slack's format. Can be repeated.",
    multiple=True,
)
@_option(
    "--webhook-events",
    "KINDS",
    "The kinds of event to post.",
    default="preemption,expiring,failure,idle,request,node,service",
    callback=parsed_by(_event_kinds),
)
@_option(
    "--notification-channels",
    "FILE",
    "A YAML file of the channels through which people can choose to be told about their jobs.",
    type=PATH_TYPE,
)
@_option("--prometheus", "URL", "The Prometheus server to read services' traffic from.")
@_option(
    "--prometheus-auth-file",
    "FILE",
    "A file with a bearer token for Prometheus, or with USER:PASSWORD.",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
@_option(
    "--health-check",
    "COMMAND",
    "Check each node with this command, and drain the node if it fails.",
)
@_option(
    "--health-interval",
    "DURATION",
    "The time between health checks.",
    default="1m",
    callback=POSITIVE_DURATION,
)
@_option(
    "--health-timeout",
    "DURATION",
    "A health check that takes longer has failed.",
    default="1m",
    callback=POSITIVE_DURATION,
)
@_option("--repair-hook", "COMMAND", "Run this command once a node that failed its check is empty.")
@_option(
    "--repair-timeout",
    "DURATION",
    "Kill the repair hook after this long.",
    default="1h",
    callback=POSITIVE_DURATION,
)
@_option(
    "--max-self-drains",
    "N",
    "The most nodes that may be drained automatically at once. [default: a tenth of them, "
    "at least 1]",
    type=click.IntRange(0),
)
@_option(
    "--log-limit",
    "SIZE",
    "The most output that is kept of one run.",
    default="64M",
    callback=parsed_by(parse_memory),
)
@_option(
    "--keep-logs",
    "DURATION",
    "How long to keep a job's logs after it ends, or forever.",
    default="90d",
    callback=_RETENTION,
)
@_option(
    "--keep-checkpoints",
    "DURATION",
    "How long to keep a job's checkpoints after it ends, or forever.",
    default="forever",
    callback=_RETENTION,
)
@_option(
    "--log-format",
    None,
    "The format of the server's own log.",
    type=click.Choice(["text", "json"]),
    default="text",
)
@_option(
    "--rate-limit",
    "N",
    "The most requests a second from one person.",
    type=click.IntRange(1),
    default=500,
)
@_option(
    "--max-jobs-per-person",
    "N",
    "The most jobs that one person may have waiting or running.",
    type=click.IntRange(1),
    default=50_000,
)
def serve(config: Path | None, log_format: str, **flags: Any) -> None:
    """Run the scheduler and its API. Jobs go on while it is stopped.

    Each option can also be set in the environment: --tls-key as FAIRSLICE_SERVE_TLS_KEY.
    """
    from fairslice.formats.lab_file import read_lab

    flags["virtual_nodes"] = [node for each in flags["virtual_nodes"] for node in each]
    _check_engine_flags(flags)
    options = _serve_options(flags | {"lab": read_lab(config) if config else None})

    from fairslice.server import serve as server
    from fairslice.web.app import add_dashboard

    server.configure_logging(as_json=log_format == "json")
    server.serve(options, add_dashboard)


def _check_engine_flags(flags: dict[str, Any]) -> None:
    engine = flags["engine"]
    for name in _UNSUPPORTED_FLAGS[engine]:
        if flags[name]:
            raise InvalidInput(f"--{name.replace('_', '-')} does not go with --engine {engine}.")
    if flags["virtual_nodes"] and flags["virtual_gpus"]:
        raise InvalidInput("--virtual-nodes does not go with --virtual-gpus. Leave one out.")
    if sum(gpus for _, gpus in flags["virtual_nodes"]) > _MAX_VIRTUAL_GPUS:
        raise InvalidInput(f"--virtual-nodes: give at most {_MAX_VIRTUAL_GPUS} GPUs in all.")


def _usable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(0o711, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"--checkpoint-dir: cannot use {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InvalidInput(f"--checkpoint-dir: this user cannot write to {folder}.")
    return folder.resolve()


def _oidc_options(flags: dict[str, Any]) -> "OidcOptions | None":
    from fairslice.server.options import OidcClient, OidcOptions

    if not any(flags[name] for name in flags if name.startswith("oidc_") and name != "oidc_claim"):
        return None
    if not (flags["oidc_issuer"] and flags["oidc_client_id"]):
        raise InvalidInput("--oidc-issuer and --oidc-client-id go together, and OIDC needs both.")
    web = OidcClient(flags["oidc_web_client_id"], flags["oidc_web_client_secret"])
    if web.secret and not web.id:
        raise InvalidInput("--oidc-web-client-secret needs --oidc-web-client-id.")
    return OidcOptions(
        flags["oidc_issuer"],
        flags["oidc_client_id"],
        flags["oidc_claim"],
        flags["oidc_client_secret"],
        (flags["oidc_domain"] or "").lower().lstrip("@") or None,
        web if web.id else None,
    )


def _serve_options(flags: dict[str, Any]) -> "ServeOptions":
    from fairslice.execution.job_files import FileKind
    from fairslice.formats.channels import read_channels
    from fairslice.server.hooks import HealthOptions, Hook
    from fairslice.server.journal import check_url
    from fairslice.server.listeners import check_address
    from fairslice.server.options import Address, ServeOptions
    from fairslice.web.app import check_prefix

    def hook(name: str, timeout: str) -> Hook | None:
        return (
            Hook.of(f"--{name.replace('_', '-')}", flags[name], flags[timeout])
            if flags[name]
            else None
        )

    address = Address(
        *(flags[key] for key in ("host", "port", "tls_cert", "tls_key", "allow_plain_http"))
    )
    check_address(address)
    for url in flags["webhook"]:
        check_url("--webhook", url)
    channels = flags["notification_channels"]
    if flags["prometheus"]:
        check_url("--prometheus", flags["prometheus"])
    options = ServeOptions(
        data_dir=(flags["data_dir"] or default_data_dir()).resolve(),
        checkpoint_dir=_usable_folder(flags["checkpoint_dir"]) if flags["checkpoint_dir"] else None,
        database_url=flags["database"],
        lab=flags["lab"],
        address=address,
        oidc=_oidc_options(flags),
        engine=flags["engine"],
        engine_config=flags["engine_config"],
        shadow=flags["shadow"],
        virtual_gpus=flags["virtual_gpus"],
        virtual_nodes=flags["virtual_nodes"],
        mps_slots={index: slots for each in flags["mps"] for index, slots in each.items()},
        max_log_bytes=flags["log_limit"] << 20,
        keep={files: kept for files in get_args(FileKind) if (kept := flags[f"keep_{files}"])},
        health=HealthOptions(
            hook("health_check", "health_timeout"),
            hook("repair_hook", "repair_timeout"),
            flags["health_interval"],
            flags["max_self_drains"],
        ),
        webhooks=list(dict.fromkeys(flags["webhook"])),
        webhook_events=flags["webhook_events"],
        notification_channels=read_channels(channels) if channels else {},
        prometheus=flags["prometheus"],
        prometheus_auth_file=flags["prometheus_auth_file"],
        requests_per_second=flags["rate_limit"],
        max_jobs_per_person=flags["max_jobs_per_person"],
        public_url=flags["public_url"] or "",
    )
    check_prefix(options.path_prefix)
    return options
