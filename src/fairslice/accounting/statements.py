"""Monthly statements: usage by pool, budget and person, with its cost.

Only entries are rounded. Every total is an exact sum of entries, so the totals add up.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

from fairslice.accounting.usage_report import (
    DEMAND,
    FUNDED,
    GPU,
    Spender,
    Totals,
    net_totals,
)
from fairslice.model.units import HOUR, Millis, rfc3339
from fairslice.model.views import StatementLine, StatementView

_MICRO = 10**6
_CENT = Decimal("0.01")


class Entry(NamedTuple):
    month: str
    """An earlier one than its statement's, if it corrects that."""
    spender: Spender
    figures: list[int]
    """Owed, funded, unfunded, idle and lost, in millionths of a GPU-hour."""
    price: str | None
    cost: str | None


class BudgetName(NamedTuple):
    id: int
    path: str
    closed: bool


@dataclass(frozen=True, slots=True)
class Statement:
    """Its prices and paths are those of the month's end."""

    month: str
    since: Millis
    until: Millis
    time_zone: str
    currency: str
    prices: dict[str, str]
    paths: list[BudgetName]
    """Each budget comes before its children."""
    entries: list[Entry] = field(default_factory=list)
    closed: bool = False


def entries_of(statement: Statement, totals: Totals) -> Iterator[Entry]:
    for spender, figures in _rounded(totals).items():
        price = statement.prices.get(spender[0])
        yield Entry(statement.month, spender, figures, price, _cost(figures, price))


def corrections(
    closed: Sequence[Statement], totals: Sequence[Totals], currency: str
) -> Iterator[Entry]:
    """What the closed months' `totals` now hold beyond what any statement has shown of them."""
    shown: dict[str, list[Totals]] = defaultdict(list)
    for statement in closed:
        for entry in statement.entries:
            shown[entry.month].append({entry.spender: entry.figures})
    for statement, true in zip(closed, totals, strict=True):
        prices = statement.prices if statement.currency == currency else {}
        for spender, figures in net_totals([_rounded(true)], shown[statement.month]).items():
            price = prices.get(spender[0])
            yield Entry(statement.month, spender, figures, price, _cost(figures, price))


def _rounded(totals: Totals) -> Totals:
    unit = GPU * HOUR // _MICRO
    micro = {who: [(n + unit // 2) // unit for n in own[:DEMAND]] for who, own in totals.items()}
    return {spender: figures for spender, figures in micro.items() if any(figures)}


def _cost(figures: Sequence[int], price: str | None) -> str | None:
    if price is None:
        return None
    cost = (Decimal(price) * figures[FUNDED] / _MICRO).quantize(_CENT, ROUND_HALF_UP)
    return f"{cost:z}"


def statement_view(
    statement: Statement,
    now: Millis,
    budget: str | None = None,
    person: str | None = None,
    pool: str | None = None,
) -> StatementView:
    """Of all, or of one budget with those below it, one person and one pool."""
    paths: dict[int | None, str] = {each.id: each.path for each in statement.paths}
    paths[None] = ""

    def is_within(path: str) -> bool:
        return budget is None or f"{path}/".startswith(f"{budget}/")

    entries = [
        entry
        for entry in statement.entries
        if pool in (None, entry.spender[0]) and person in (None, entry.spender[2])
        if is_within(paths[entry.spender[1]])
    ]

    def grouped(keys: Callable[[Entry], Iterable[str]]) -> dict[str, list[Entry]]:
        groups = defaultdict(list)
        for entry in entries:
            for key in keys(entry):
                groups[key].append(entry)
        return dict(sorted(groups.items()))

    def line(own: Sequence[Entry], **labels: str | None) -> StatementLine:
        return _line(own, bool(statement.prices), labels)

    def detail(entry: Entry) -> StatementLine:
        in_pool, budget_id, owner = entry.spender
        corrects = None if entry.month == statement.month else entry.month
        labels = {"budget": paths[budget_id], "person": owner, "pool": in_pool}
        return line([entry], **labels, corrects=corrects, price=entry.price)

    by_budget = grouped(lambda entry: _lineage(paths[entry.spender[1]]))
    listed = [each.path for each in statement.paths if not each.closed or each.path in by_budget]
    listed += [""] * ("" in by_budget)
    by_person = grouped(lambda entry: [entry.spender[2]])
    by_pool = grouped(lambda entry: [entry.spender[0]])
    return StatementView(
        month=statement.month,
        since=rfc3339(statement.since),
        until=rfc3339(statement.until if statement.closed else min(now, statement.until)),
        time_zone=statement.time_zone,
        closed=statement.closed,
        currency=statement.currency,
        total=line(entries, budget=budget, person=person, pool=pool),
        budgets=[
            line(by_budget.get(path, []), budget=path)
            for path in dict.fromkeys(filter(is_within, listed))
        ],
        people=[line(own, person=name) for name, own in by_person.items()],
        pools=[line(own, pool=k, price=statement.prices.get(k)) for k, own in by_pool.items()],
        lines=sorted(
            map(detail, entries), key=lambda x: (x.corrects or "", x.budget, x.person, x.pool)
        ),
    )


def _lineage(path: str) -> Iterator[str]:
    yield path
    while path := path.rpartition("/")[0]:
        yield path


def _line(
    entries: Sequence[Entry], has_prices: bool, labels: dict[str, str | None]
) -> StatementLine:
    owed, funded, unfunded, idle, lost = (
        sum(entry.figures[column] for entry in entries) for column in range(DEMAND)
    )
    costs = [Decimal(entry.cost) for entry in entries if entry.cost is not None]
    is_priced = bool(costs) if entries else has_prices
    return StatementLine(
        owed=owed / _MICRO,
        received=(funded + unfunded) / _MICRO,
        funded=funded / _MICRO,
        unfunded=unfunded / _MICRO,
        idle=idle / _MICRO,
        lost_to_restarts=lost / _MICRO,
        cost=f"{sum(costs, Decimal()):z.2f}" if is_priced else None,
        **labels,
    )
