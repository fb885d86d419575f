"""How a server is to run. Unlike the lab file, these are read at every start and never stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from fairslice.execution.job_files import FileKind
from fairslice.formats.channels import NotificationChannel
from fairslice.model.journal import EventKind
from fairslice.model.lab import Lab
from fairslice.model.units import Millis
from fairslice.server.hooks import HealthOptions


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    certificate: Path | None
    key: Path | None
    allow_plain_http: bool


@dataclass(frozen=True, slots=True)
class OidcClient:
    id: str
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class OidcOptions:
    issuer: str
    client_id: str
    claim: str | None
    client_secret: str | None = field(default=None, repr=False)
    domain: str | None = None
    """In lower case. With it, NAME@domain is the person NAME."""
    web_client: OidcClient | None = None
    """For browsers, where one client cannot have both flows."""


@dataclass(frozen=True, slots=True)
class ServeOptions:
    data_dir: Path
    checkpoint_dir: Path | None
    database_url: str | None
    lab: Lab | None
    address: Address
    oidc: OidcOptions | None

    engine: str
    engine_config: Path | None
    shadow: bool
    virtual_gpus: int | None
    mps_slots: Mapping[int, int]
    max_log_bytes: int
    keep: Mapping[FileKind, Millis]
    """For how long after a job's end. What is not named is kept for good."""

    health: HealthOptions
    webhooks: Sequence[str]
    webhook_events: Collection[EventKind]
    prometheus: str | None

    requests_per_second: int
    max_jobs_per_person: int

    prometheus_auth_file: Path | None = None
    notification_channels: Mapping[str, NotificationChannel] = field(default_factory=dict)
    virtual_nodes: Sequence[tuple[str, int]] = ()
    """The pool and the number of GPUs of each."""
    public_url: str = ""
    """Where people reach the server through a proxy, with no slash at its end."""

    @property
    def path_prefix(self) -> str:
        return urlsplit(self.public_url).path
