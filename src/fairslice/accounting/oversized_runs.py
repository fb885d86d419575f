"""What a budget's oversized runs have cost it lately."""

from dataclasses import dataclass, field

from fairslice.model.resources import MILLI
from fairslice.model.runs import Run
from fairslice.model.settings import Settings
from fairslice.model.units import Millis

_LAG = 1.2
"""The ranking takes days to feel all of a new rate."""
_OFFSET_PER_WINDOW = 1 / 7
"""Jobs that cannot resume wait long for their nodes, which offsets this much of a run."""


def repayment(run: Run, settings: Settings) -> tuple[int, Millis]:
    """The rate that an ended run goes on adding to its budget's usage, and for how long.

    A budget repays a lead by holding less than its portion, and the ranking misses two parts of
    it: what fades meanwhile, and what the lookahead hides while the budget holds nothing.
    """
    assert run.ended_at is not None
    portion, memory = run.conditions.portion, settings.window / 2
    length = min(run.ended_at - run.assigned_at, run.protection)
    hidden = settings.lookahead / (settings.lookahead + memory)
    if run.conditions.forecast:
        length = max(0, length - round(settings.window * _OFFSET_PER_WINDOW))
    lead = run.conditions.excess * length
    missed = int(lead * (_LAG * lead / (lead + portion * memory) + hidden))
    rate = max(1, portion // 2, missed // settings.longest_repayment + 1)
    return rate, missed // rate


@dataclass(slots=True)
class OversizedRuns:
    """One budget's, in one pool. Each costs the time in which its portion would have done it."""

    _runs: list[Run] = field(default_factory=list)
    _measured: tuple[Millis, Millis, float] | None = None
    """When, the cost then, and how fast it was rising."""

    def add(self, run: Run) -> None:
        self._runs.append(run)
        self._measured = None

    def cost(self, since: Millis, now: Millis) -> Millis:
        return sum(
            max(0, (run.ended_at or now) - max(run.assigned_at, since))
            * run.gpus
            * MILLI
            // run.conditions.portion
            for run in self._runs
        )

    def cost_at_most(self, since: Millis, now: Millis) -> float:
        """Spares most passes the sum over all runs."""
        if self._measured is None or self._measured[0] < since:
            self._runs = [run for run in self._runs if (run.ended_at or now) > since]
            live = (run for run in self._runs if run.ended_at is None)
            rate = sum(run.gpus * MILLI / run.conditions.portion for run in live)
            self._measured = now, self.cost(since, now) + len(self._runs), rate
        at, cost, rate = self._measured
        return cost + rate * (now - at)

    def repayment_rate(self, since: Millis, until: Millis, settings: Settings) -> int:
        """What the ended runs add to the budget's usage, on average over that time."""
        added = 0
        for run in self._runs:
            if run.ended_at is not None:
                rate, length = repayment(run, settings)
                added += rate * max(0, min(until, run.ended_at + length) - since)
        return added // (until - since)

    def longest(self, since: Millis, now: Millis) -> Millis:
        spans = ((run.assigned_at, run.ended_at or now) for run in self._runs)
        return max((end - start for start, end in spans if end > since), default=0)
