"""Stored totals of usage, monthly statements, and indexes to find what overlaps a past time."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "usage_totals",
        sa.Column("at", sa.BigInteger, autoincrement=False),
        sa.Column("totals", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("at", name="pk_usage_totals"),
    )
    op.create_table(
        "statements",
        sa.Column("month", sa.Text),
        sa.Column("since", sa.BigInteger, nullable=False),
        sa.Column("until", sa.BigInteger, nullable=False),
        sa.Column("time_zone", sa.Text, nullable=False),
        sa.Column("currency", sa.Text, nullable=False),
        sa.Column("prices", sa.JSON, nullable=False),
        sa.Column("paths", sa.JSON, nullable=False),
        sa.Column("entries", sa.JSON, nullable=False),
        sa.Column("closed", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("month", name="pk_statements"),
    )
    op.create_index("ix_charges_at", "charges", ["at"])
    op.create_index("ix_past_demand_until", "past_demand", ["until"])
    for table, start, end in (
        ("jobs", "submitted_at", "ended_at"),
        ("runs", "assigned_at", "ended_at"),
        ("past_demand", "since", "until"),
    ):
        is_long = sa.text(f"{end} - {start} > 86400000")
        op.create_index(
            f"ix_{table}_long", table, [end, start], sqlite_where=is_long, postgresql_where=is_long
        )
