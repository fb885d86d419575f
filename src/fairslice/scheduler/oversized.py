"""Holding a budget's oversized jobs to its share over four windows.

A job is oversized if it takes more GPUs than its budget's fair portion. The ranking flatters such a
budget: it holds nothing between its jobs, and a long run fades from its usage before it is repaid.
"""

from fairslice.model.resources import MILLI
from fairslice.model.units import Millis
from fairslice.scheduler.allocations import ShareNode
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.queues import Candidate, Queue
from fairslice.scheduler.state import State


def exceeded_portion(state: State, pool: Pool, budget: ShareNode, gpus: int) -> int:
    """The budget's fair portion if a job of this size is oversized, and else 0."""
    if gpus <= budget.pool_share * pool.hosts.gpus:
        return 0
    portion = _fair_portion(budget, pool.funded, state.gpus_ranked_with(pool))
    return portion if portion < gpus * MILLI else 0


def excess_over_rivals(
    state: State, pool: Pool, budget: ShareNode, portion: int, gpus: int, protection: Millis
) -> int:
    """In thousandths of a GPU. What a job takes beyond its portion, the rivals lose as well."""
    whole, now = state.gpus_ranked_with(pool) * MILLI, state.now
    excess = (gpus * MILLI - portion) * whole // max(1, whole - portion)
    if protection <= state.settings.max_min_runtime:
        return excess
    # A long run cannot give way, so what the budget should repay meanwhile is put off.
    histories = (state.oversized[each] for each in (budget, *budget.peers))
    return excess + sum(
        each.repayment_rate(now, now + protection, state.settings) for each in histories
    )


def exceeds_share(state: State, pool: Pool, candidate: Candidate) -> bool:
    """Whether the job would take its budget's oversized runs beyond its portion."""
    budget, gpus, now = candidate.person.path[-2], candidate.gpus, state.now
    part = budget.pool_share * pool.hosts.gpus
    if not 0 < part < gpus:
        return False
    histories = [state.oversized[each] for each in (budget, *budget.peers)]
    window, length = state.settings.oversize_window, candidate.likely_length
    since = now - window
    if sum(each.cost_at_most(since, now) for each in histories) + length * gpus / part <= window:
        return False
    if not (portion := exceeded_portion(state, pool, budget, gpus)):
        return False
    # Limits overstate run times, so it is taken to be no longer than those before it.
    length = min(length, max(each.longest(since, now) for each in histories))
    cost = sum(each.cost(since + length, now) for each in histories)
    return cost > 0 and cost + length * gpus * MILLI / portion > window


def _fair_portion(budget: ShareNode, waiting: Queue, pool_gpus: int) -> int:
    """In thousandths of a GPU: its share, and its part of what satisfied budgets leave."""
    portion = float(pool_gpus * MILLI)
    for share_node in budget.path:
        assert share_node.parent is not None
        rivals = waiting.branches.get(share_node.parent, {})
        shares, left = share_node.share, portion
        for sibling in share_node.parent.children.values():
            if sibling is share_node:
                continue
            if sibling in rivals:
                shares += sibling.share
            else:
                left -= sibling.held + sum(peer.held for peer in sibling.peers)
        portion = share_node.share * max(portion, left / (shares or 1))
    return round(portion)
