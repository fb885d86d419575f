"""Monthly statements in words, tables and CSV."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from fairslice.formats.values import escape_formula
from fairslice.model.errors import abridge
from fairslice.model.text import printable
from fairslice.model.views import StatementLine, StatementView
from fairslice.reports.budgets import FIGURES, WHAT_FIGURES_MEAN
from fairslice.reports.terminal import table

NO_BUDGET = "no budget"
NOTHING_USED = "No GPU time was used or asked for."
_READ_AS_A_VALUE = re.compile(r"[ (.$]*\d[\d .,:/%()e+-]*|true|false", re.IGNORECASE)


def month_name(month: str) -> str:
    return f"{date.fromisoformat(f'{month}-01'):%B %Y}"


def standing(statement: StatementView) -> str:
    """Which time it covers, and whether it can still change."""
    zone = ZoneInfo(statement.time_zone)
    since, until = (
        f"{datetime.fromisoformat(at).astimezone(zone):%-d %b %H:%M}"
        for at in (statement.since, statement.until)
    )
    state = "closed, and will never change" if statement.closed else "open, and can still change"
    return f"From {since} to {until} ({zone.key}). This month is {state}."


def cells(statement: StatementView, line: StatementLine) -> list[str]:
    """Its figures as every table shows them, and its cost if the statement has any."""
    digits = 1 if max(statement.total.received, statement.total.owed) >= 10 else 3
    hours = [f"{getattr(line, figure):z,.{digits}f}" for figure in FIGURES.values()]
    cost = "-" if line.cost is None else f"{Decimal(line.cost):,}"
    return hours + [cost] * (statement.total.cost is not None)


def headings(statement: StatementView) -> list[str]:
    cost = f"Cost, {statement.currency}" if statement.currency else "Cost"
    return [*FIGURES, *[cost] * (statement.total.cost is not None)]


def notes(statement: StatementView) -> list[str]:
    found = [f"Time is in GPU-hours. {WHAT_FIGURES_MEAN[0]}", *WHAT_FIGURES_MEAN[1:]]
    unpriced = [str(line.pool) for line in statement.pools if line.price is None and line.funded]
    if statement.total.cost is None:
        hint = "To see costs, an admin sets a price for each pool in the lab file."
        return found if statement.closed else [*found, hint]
    found.append("Cost is funded time at its pool's price. Unfunded time is free.")
    return found + [f"The cost leaves out {abridge(unpriced)}, with no price."] * bool(unpriced)


def statement_text(statement: StatementView) -> str:
    figures, total = [each.upper() for each in headings(statement)], statement.total

    def section(labels: Sequence[str], rows: Sequence[tuple[list[str], StatementLine]]) -> str:
        lines = ([*names, *cells(statement, line)] for names, line in rows)
        return table([*labels, *figures], lines, right=figures) if rows else ""

    of = ", ".join(filter(None, (total.budget, total.person, total.pool))) or "all budgets"
    budgets = [([line.budget or NO_BUDGET], line) for line in statement.budgets]
    late = [
        ([str(each.corrects), each.budget or NO_BUDGET, str(each.person), str(each.pool)], each)
        for each in statement.lines
        if each.corrects
    ]
    corrections = section(["CORRECTS", "BUDGET", "PERSON", "POOL"], late)
    title = printable(f"Statement of {of} for {month_name(statement.month)}")
    if not statement.lines:
        return f"{title}\n{standing(statement)}\n\n{NOTHING_USED}"
    parts = (
        f"{title}\n{standing(statement)}",
        section(["BUDGET"], budgets + [(["total"], total)] * (total.budget is None)),
        section(["PERSON"], [([str(line.person)], line) for line in statement.people]),
        section(["POOL", "PRICE"], [([str(p.pool), p.price or "-"], p) for p in statement.pools]),
        corrections and f"The figures above include these late reports:\n{corrections}",
        "\n".join(map(printable, notes(statement))),
    )
    return "\n\n".join(filter(None, parts))


def statement_csv(statement: StatementView) -> str:
    """A row for each budget, person and pool, and no totals, so that every column can be summed."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    hours = [f"{figure}_gpu_hours" for figure in FIGURES.values()]
    labels = ["month", "closed", "corrects", "budget", "person", "pool"]
    writer.writerow([*labels, *hours, "price", "cost", "currency"])
    for line in statement.lines:
        writer.writerow(
            [
                *(statement.month, str(statement.closed).lower(), line.corrects),
                *(_as_text(name or "") for name in (line.budget, line.person, line.pool)),
                *(f"{getattr(line, figure):.6f}" for figure in FIGURES.values()),
                *(line.price, line.cost, _as_text(statement.currency)),
            ]
        )
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run =A1, and would make a number of 007 and a date of 3/1."""
    return f"'{name}" if _READ_AS_A_VALUE.fullmatch(name) else escape_formula(name)
