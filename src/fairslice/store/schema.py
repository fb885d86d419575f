"""The database tables. Times are in milliseconds.

A change here needs a migration in migrations/versions, and a new VERSION.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    false,
    literal_column,
    text,
)

VERSION = "0013"
"""The latest migration."""
OLDEST_UPGRADABLE_VERSION = "0006"

metadata = MetaData(
    naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"}
)


LONG = literal_column("86400000", BigInteger)
"""A day. A query that is to use a partial index must have the number itself, and no parameter."""


def _id_column() -> Column[int]:
    return Column("id", Integer, primary_key=True, autoincrement=False)


def _index_of_long(table: str, start: str, end: str) -> Index:
    is_long = text(f"{end} - {start} > {LONG}")
    return Index(f"ix_{table}_long", end, start, sqlite_where=is_long, postgresql_where=is_long)


lease = Table(
    "lease",
    metadata,
    _id_column(),
    Column("epoch", BigInteger, nullable=False),
    Column("clock", BigInteger, nullable=False),
    Column("seeded_at", BigInteger),
)

leader = Table(
    "leader",
    metadata,
    _id_column(),
    Column("epoch", BigInteger, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("process", Text, nullable=False),
    Column("port", Integer, nullable=False),
)

alembic_version = Table(
    "alembic_version", MetaData(), Column("version_num", String(32), primary_key=True)
)

key_values = Table("facts", metadata, Column("name", Text, primary_key=True), Column("value", JSON))

settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON),
)

budgets = Table(
    "budgets",
    metadata,
    _id_column(),
    Column("parent_id", Integer, ForeignKey("budgets.id")),
    Column("name", Text, nullable=False),
    Column("share", Float, nullable=False),
    Column("max_gpus", Integer),
    Column("managers", JSON, nullable=False),
    Column("members", JSON, nullable=False),
    Column("shared_priority", Boolean, nullable=False),
    Column("pool_shares", JSON, nullable=False),
    Column("max_min_runtime", BigInteger),
    Column("max_runtime", BigInteger),
    Column("default_resumable", Boolean),
    Column("closed", Boolean, nullable=False),
)

people = Table(
    "people",
    metadata,
    Column("name", Text, primary_key=True),
    Column("unix_user", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("oidc_name", Text),
    Column("disabled", Boolean, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("person", Text, ForeignKey("people.name"), nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("revoked_at", BigInteger),
    Column("parent", Text),
)

ended_sessions = Table(
    "ended_sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),
)

nodes = Table(
    "nodes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("pool", Text, nullable=False),
    Column("capacity", JSON, nullable=False),
    Column("rack", Text, nullable=False),
    Column("foreign", JSON, nullable=False),
    Column("silent_since", BigInteger),
    Column("sliced", Boolean, nullable=False),
    Column("cordon", Text, nullable=False),
    Column("refused_jobs", JSON, nullable=False, server_default="[]"),
    Column("set_aside_until", BigInteger),
    Column("closed", Text, nullable=False, server_default=""),
    Column("foreign_until", BigInteger),
    Column("lent", JSON, nullable=False, server_default="{}"),
    Column("slices_combine", Boolean, nullable=False, server_default=false()),
)

jobs = Table(
    "jobs",
    metadata,
    _id_column(),
    Column("owner", Text, nullable=False),
    Column("budget_id", Integer, ForeignKey("budgets.id")),
    Column("gpus", Integer, nullable=False),
    Column("min_runtime", BigInteger, nullable=False),
    Column("grace", BigInteger, nullable=False),
    Column("submitted_at", BigInteger, nullable=False),
    Column("pool", Text, nullable=False),
    Column("millicpus", BigInteger),
    Column("memory_mib", BigInteger),
    Column("priority", Integer, nullable=False),
    Column("resumable", Boolean, nullable=False),
    Column("timeout", BigInteger),
    Column("retries", Integer, nullable=False),
    Column("only_nodes", JSON),
    Column("blocked", Boolean, nullable=False),
    Column("state", Text, nullable=False),
    Column("run_count", Integer, nullable=False),
    Column("ran_for", BigInteger, nullable=False),
    Column("retries_used", Integer, nullable=False),
    Column("withheld_gpu_ms", BigInteger, nullable=False),
    Column("ended_at", BigInteger),
    Column("cause", Text),
    Column("exit_code", Integer),
    Column("name", Text, nullable=False),
    Column("launch", JSON, nullable=False),
    Column("unique_key", Text),
    Column("request_digest", Text),
    Column("after", JSON, nullable=False),
    Column("after_any", JSON, nullable=False),
    Column("array_id", Integer),
    Column("array_index", Integer),
    Column("array_limit", Integer),
    Column("gated", Boolean, nullable=False),
    Column("released_at", BigInteger),
    Column("origin", Text),
    Column("member_gpus", Integer, nullable=False),
    Column("node_count", Integer),
    Column("planned", JSON),
    Column("expected", BigInteger),
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("failed_on", JSON),
    Column("pools", JSON, nullable=False, server_default="[]"),
    Column("last_run_gpus", Integer),
    Column("refused_at", BigInteger),
    Column("retry_at", BigInteger),
    # It grows with every change to the job or to one of its runs.
    Column("revision", BigInteger, nullable=False, server_default="0"),
    Column("sub_priority", Integer, nullable=False, server_default="0"),
    Column("roles", JSON, nullable=False, server_default="[]"),
    Column("obstacle", Text, nullable=False, server_default=""),
    Column("change_pool", Boolean, nullable=False, server_default=false()),
    Column("gpu_memory_mib", BigInteger),
    Column("max_gpus", Integer),
    Column("grown_at", BigInteger),
    Column("held", Boolean, nullable=False, server_default=false()),
    Column("cancelled_by", Text),
    Index("ix_jobs_state", "state", "id"),
    Index("ix_jobs_ended_at", "ended_at", "id"),
    Index("ix_jobs_owner", "owner", "id"),
    Index("ix_jobs_budget_id", "budget_id", "id"),
    Index("ix_jobs_array_id", "array_id", "id"),
    Index("ix_jobs_origin", "origin"),
    Index("ix_jobs_unique_key", "owner", "unique_key", unique=True),
    _index_of_long("jobs", "submitted_at", "ended_at"),
)

environments = Table(
    "environments",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True, autoincrement=False),
    Column("variables", JSON, nullable=False),
)

kept_variables = Table(
    "kept_variables",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True, autoincrement=False),
    Column("variables", JSON, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("used_at", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
)

# Apart from `snapshots`, so that to update a row there does not rewrite megabytes.
archives = Table(
    "archives",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

subscriptions = Table(
    "subscriptions",
    metadata,
    Column("person", Text, primary_key=True),
    Column("channel", Text, primary_key=True),
    Column("topics", JSON, nullable=False),
)

messages = Table(
    "messages",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("person", Text, nullable=False),
    Column("channel", Text, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("text", Text, nullable=False),
    Column("once", Text),
    Column("pending", Boolean, nullable=False),
    Index("ix_messages_pending", "pending", "channel"),
    Index("ix_messages_once", "once"),
)

job_tokens = Table(
    "job_tokens",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True, autoincrement=False),
    Column("digest", Text, nullable=False),
)

past_demand = Table(
    "past_demand",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True, autoincrement=False),
    Column("until", BigInteger, primary_key=True, autoincrement=False),
    Column("since", BigInteger, nullable=False),
    Column("pool", Text, nullable=False),
    Column("budget_id", Integer, ForeignKey("budgets.id")),
    Column("gpus", Integer, nullable=False),
    Index("ix_past_demand_until", "until"),
    _index_of_long("past_demand", "since", "until"),
)

workloads = Table(
    "workloads",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True, autoincrement=False),
    Column("terms", JSON, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("job_id", Integer, ForeignKey("jobs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("budget_id", Integer, ForeignKey("budgets.id")),
    Column("pool", Text, nullable=False),
    Column("parts", JSON, nullable=False),
    Column("rate", BigInteger, nullable=False),
    Column("funded", Boolean, nullable=False),
    Column("protection", BigInteger, nullable=False),
    Column("grace", BigInteger, nullable=False),
    Column("assigned_at", BigInteger, nullable=False),
    Column("terms", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("started_at", BigInteger),
    Column("notice_at", BigInteger),
    Column("ended_at", BigInteger),
    Column("deadline", BigInteger),
    Column("cause", Text),
    Column("stopped_for", Integer),
    Column("exit_code", Integer),
    Column("detail", Text, nullable=False),
    Column("unconfirmed_nodes", JSON, nullable=False),
    Column("idle_since", BigInteger),
    Column("idle_spells", JSON, nullable=False),
    Column("warnings", JSON, nullable=False),
    Column("warned_at", BigInteger),
    Column("earlier_rates", JSON, nullable=False, server_default="[]"),
    Column("guarded", Boolean, nullable=False, server_default=false()),
    Column("usage", JSON),
    Index("ix_runs_ended_at", "ended_at"),
    Index("ix_runs_state", "state"),
    _index_of_long("runs", "assigned_at", "ended_at"),
)

charges = Table(
    "charges",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", Integer, ForeignKey("jobs.id"), nullable=False),
    Column("owner", Text, nullable=False),
    Column("budget_id", Integer, ForeignKey("budgets.id"), nullable=False),
    Column("pool", Text, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("gpu_ms", BigInteger, nullable=False),
    Index("ix_charges_at", "at"),
)

usage_totals = Table(
    "usage_totals",
    metadata,
    Column("at", BigInteger, primary_key=True, autoincrement=False),
    Column("totals", LargeBinary, nullable=False),
)

statements = Table(
    "statements",
    metadata,
    Column("month", Text, primary_key=True),
    Column("since", BigInteger, nullable=False),
    Column("until", BigInteger, nullable=False),
    Column("time_zone", Text, nullable=False),
    Column("currency", Text, nullable=False),
    Column("prices", JSON, nullable=False),
    Column("paths", JSON, nullable=False),
    Column("entries", JSON, nullable=False),
    Column("closed", Boolean, nullable=False),
)

reservations = Table(
    "reservations",
    metadata,
    Column("purpose", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("pool", Text, nullable=False),
    Column("parts", JSON, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("made_at", BigInteger, nullable=False),
    Column("end", BigInteger),
    Column("force", Boolean, nullable=False),
    Column("note", Text, nullable=False),
    Column("fills", Boolean, nullable=False, server_default=false()),
    Column("kept", Boolean, nullable=False, server_default=false()),
    Column("promised", BigInteger),
    Column("withholding", Integer, nullable=False),
    Column("withholding_since", BigInteger, nullable=False),
    Column("terms", JSON, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("action", Text, nullable=False),
    Column("job_id", Integer, nullable=False),
    Column("number", Integer, nullable=False),
)

entitlements = Table(
    "entitlements",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("at", BigInteger, primary_key=True, autoincrement=False),
    Column("gpus", JSON, nullable=False),
)


def _grant_columns() -> list[Column[Any]]:
    return [
        _id_column(),
        Column("budget_id", Integer, ForeignKey("budgets.id"), nullable=False),
        Column("pool", Text, nullable=False),
        Column("gpu_ms", BigInteger, nullable=False),
        Column("made_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Column("author", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("state", Text, nullable=False),
    ]


grants = Table(
    "grants",
    metadata,
    *_grant_columns(),
    Column("boost", Float, nullable=False),
    Column("spent_gpu_ms", BigInteger, nullable=False),
    Column("counted_until", BigInteger, nullable=False),
    Column("ended_at", BigInteger),
)

requests = Table(
    "requests",
    metadata,
    *_grant_columns(),
    Column("decided_by", Text),
    Column("decided_at", BigInteger),
    Column("answer", Text, nullable=False),
    Column("grant_id", Integer),
)

changes = Table(
    "changes",
    metadata,
    _id_column(),
    Column("at", BigInteger, nullable=False),
    Column("author", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("lines", JSON, nullable=False),
    Column("budget_ids", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    _id_column(),
    Column("at", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("person", Text),
    Column("budget_id", Integer),
    Column("job_id", Integer),
)

repairs = Table(
    "repairs",
    metadata,
    _id_column(),
    Column("node", Text, nullable=False),
    Column("problem", Text, nullable=False),
    Column("opened_at", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("closed_at", BigInteger),
    Column("needed_person", Boolean, nullable=False),
    Column("detail", Text, nullable=False),
)

services = Table(
    "services",
    metadata,
    _id_column(),
    Column("name", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("budget_id", Integer, ForeignKey("budgets.id"), nullable=False),
    Column("pool", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("capacity", Float, nullable=False),
    Column("min_replicas", Integer, nullable=False),
    Column("max_replicas", Integer, nullable=False),
    Column("max_swap", Integer),
    Column("weight", Integer, nullable=False),
    Column("grace", BigInteger, nullable=False),
    Column("ready_within", BigInteger, nullable=False),
    Column("query", Text),
    Column("time_zone", Text, nullable=False),
    Column("surges", JSON, nullable=False),
    Column("rate", Float),
    Column("rate_at", BigInteger),
    Column("created_at", BigInteger, nullable=False),
    Column("deleted_at", BigInteger),
    Column("token_digest", Text),
    Column("measured_rate", Float),
    Column("version", Integer, nullable=False, server_default="1"),
    Column("stable_version", Integer),
    Column("in_place", Boolean, nullable=False, server_default=false()),
    Column("listen", Text),
    Column("access_digest", Text),
    # Empty since 0012. SQLite before 3.35 cannot drop a column.
    Column("launch", JSON),
    Column("port", Integer),
    Column("ready_path", Text),
)

service_versions = Table(
    "service_versions",
    metadata,
    Column("service_id", Integer, ForeignKey("services.id"), primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("launch", JSON, nullable=False),
    Column("port", Integer),
    Column("ready_path", Text),
    Column("created_at", BigInteger, nullable=False),
    Column("served_at", BigInteger),
    Column("failure", Text),
)

traffic = Table(
    "traffic",
    metadata,
    Column("service_id", Integer, ForeignKey("services.id"), primary_key=True, autoincrement=False),
    Column("hour", BigInteger, primary_key=True, autoincrement=False),
    Column("total", Float, nullable=False),
    Column("samples", Integer, nullable=False),
)
