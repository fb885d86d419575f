"""May this run be stopped, and from when? For a job, the express lane, a drain or a plan."""

from collections.abc import Iterator

from fairslice.model.reservations import Purpose, Reservation
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, ShareNode, run_of
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import diverging_branches
from fairslice.scheduler.state import State

_KEPT_FROM_WIDER, _KEPT_FROM_WHOLE_NODE, _KEPT_FROM_SMALL = 1 / 12, 3 / 4, 1.0
"""How long a run is kept from each kind of long job, in slices."""


def preemptible_at(state: State, challenger: Candidate, allocation: Allocation) -> Millis:
    """The earliest time at which the run can be given notice, if ranks stay as they are."""
    if not allocation.funded or allocation.idle_too_long:
        return state.now
    unprotected_at = allocation.protection_end(state.now)
    if allocation.runs_to_end:
        if allocation.person.parent is challenger.person.parent:
            return NEVER
    elif challenger.job.id in allocation.conditions.backfilled_before:
        return unprotected_at
    slice_end = 0 if allocation.idle else allocation.since + state.settings.slice
    if allocation.person is challenger.person:
        lead = challenger.job.request.priority - allocation.job.request.priority
        turn_end = 0 if lead else _own_turn_end(state, challenger, allocation)
        if lead < 0 or turn_end == NEVER:
            return NEVER
    else:
        mine, theirs = diverging_branches(challenger.person, allocation.person)
        lead = _priority_lead(challenger, allocation, mine)
        if lead < 0 or (not lead and not _outranks(state, challenger, allocation, mine, theirs)):
            return NEVER
        contested = max(challenger.gpus, allocation.gpus)
        is_in_slice = not lead and unprotected_at < slice_end
        turn_end = (
            slice_end if is_in_slice and state.ranking.are_level(mine, theirs, contested) else 0
        )
    kept_until = 0 if lead else _kept_until(state, challenger, allocation)
    return max(unprotected_at, turn_end, kept_until, slice_end if allocation.resumed else 0)


def _kept_until(state: State, challenger: Candidate, allocation: Allocation) -> Millis:
    """In a large pool, a long run that loses its protection is left to shorter jobs for a while.

    If any long job could replace it at once, the whole pool would always be protected. Of the
    long jobs, those that gather nodes come first, and those that break one up come last.
    """
    length, shape = state.settings.slice, challenger.shape
    if shape.span - challenger.job.request.grace <= length or allocation.protection <= length:
        return 0
    pool = state.pools[challenger.pool]
    if allocation.idle or not (allocation.resumable and pool.is_large):
        return 0
    if shape.node_count > 1 or shape.gpus > allocation.gpus:
        slices = _KEPT_FROM_WIDER
    else:
        slices = _KEPT_FROM_SMALL if shape.gpus < pool.hosts.widest else _KEPT_FROM_WHOLE_NODE
    return allocation.since + allocation.protection + int(slices * length)


def leaves_at(state: State, challenger: Candidate, allocation: Allocation) -> Millis:
    """When the challenger can expect it to be on its way out: given notice, or finished."""
    if allocation.expected_end <= allocation.protected_until != NEVER:
        return allocation.expected_end
    return min(preemptible_at(state, challenger, allocation), allocation.expected_end)


def preemptible_by_express(challenger: Candidate, allocation: Allocation) -> bool:
    if not allocation.funded or allocation.idle_too_long:
        return True
    if not (allocation.unprotected and allocation.resumable and len(allocation.placement) == 1):
        return False
    # The lane is no way for a job array to evict its owner's larger run.
    mine = (challenger.job.request.priority, challenger.gpus)
    return allocation.person is not challenger.person or (
        mine >= (allocation.job.request.priority, allocation.gpus)
    )


def is_movable(state: State, allocation: Allocation) -> bool:
    """Whether it may be restarted on other GPUs. An outside job would not restart at once."""
    if not (allocation.unprotected and allocation.resumable and len(allocation.placement) == 1):
        return False
    job, run = allocation.job, run_of(allocation)
    if (
        job.origin
        or job.request.planned
        or run.guarded
        or run.earlier_rates
        or not (job.funded and job.is_eligible)
    ):
        return False
    return not run.conditions.restarted or state.now >= allocation.since + state.settings.slice


def is_shrinkable(state: State, challenger: Candidate, allocation: Allocation) -> bool:
    """Protection covers only an elastic job's least size."""
    job, extra = allocation.job, allocation.gpus - allocation.job.request.gpus
    if extra <= 0 or allocation.protected_until == NEVER or not (job.funded and job.is_eligible):
        return False
    if allocation.person is challenger.person:
        return challenger.job.request.priority >= job.request.priority
    mine, theirs = diverging_branches(challenger.person, allocation.person)
    if lead := _priority_lead(challenger, allocation, mine):
        return lead > 0
    # The ranks of teams that are level cross all the time, and that is not worth a restart.
    given_up = state.ranking.score_per_gpu(theirs) * min(extra, challenger.gpus)
    return state.ranking.score(mine) < state.ranking.score(theirs) - given_up


def may_grow_at(state: State, allocation: Allocation) -> Millis:
    """When an elastic job's run may be restarted on more GPUs."""
    job, length = allocation.job, state.settings.slice
    if allocation.gpus >= (job.request.max_gpus or 0) or run_of(allocation).started_at is None:
        return NEVER
    settled = allocation.since + max(
        min(length, allocation.protection), state.settings.short_wait, 1
    )
    return settled if job.grown_at is None else max(settled, job.grown_at + length)


def is_safe_from_plans(allocation: Allocation) -> bool:
    """No plan ends a run that cannot resume. The next plan goes around it."""
    return allocation.run is not None and allocation.runs_to_end and not allocation.idle_too_long


def preemptible_under_cap(allocation: Allocation) -> bool:
    """To make room for a planned job of the same capped budget."""
    return (
        bool(allocation.run and allocation.gpus) and allocation.unprotected and allocation.resumable
    )


def leaves_for_drain_or_plan_at(
    state: State, reservation: Reservation, allocation: Allocation
) -> Millis:
    if reservation.purpose is Purpose.PLAN and is_safe_from_plans(allocation):
        return allocation.expected_end
    return allocation.protection_end(state.now)


def notice_for_drain_or_plan_at(
    state: State, reservation: Reservation, allocation: Allocation
) -> Millis:
    """One grace before the start, and never inside protection unless an operator forces it."""
    start = reservation.start if allocation.runs_to_end else effective_start(state, reservation)
    wanted = max(start - allocation.grace, state.now)
    if reservation.force and allocation.run:
        return wanted
    return max(wanted, allocation.protection_end(state.now))


def effective_start(state: State, reservation: Reservation) -> Millis:
    """A drain that has to wait for a job that cannot resume needs its node no sooner."""
    start = max(reservation.start, state.now)
    if not reservation.fills:
        return start
    (node,) = reservation.parts
    running = (
        each
        for each in state.hosts[node].allocations
        if each.run and each.runs_to_end and not each.stopping
    )
    return max([start, *(each.protection_end(state.now) + each.grace for each in running)])


def outranked_branches(
    state: State, person: ShareNode, preemptible_only: bool = False
) -> Iterator[ShareNode]:
    """Disjoint subtrees that hold every funded run which this person's rank could stop."""
    score = state.ranking.score
    for share_node in person.path:
        parent = share_node.parent
        assert parent is not None
        siblings = parent.preemptible_children if preemptible_only else parent.children.values()
        mine = score(share_node) if siblings else 0
        for sibling in siblings:
            if sibling.allocations and sibling is not share_node and score(sibling) > mine:
                yield sibling
        if share_node.shared_priority:
            yield share_node
            return
    yield person


def _outranks(
    state: State, challenger: Candidate, allocation: Allocation, mine: ShareNode, theirs: ShareNode
) -> bool:
    """A job that has run before needs a lead, so that stops do not breed more stops."""
    lead = state.ranking.score(theirs) - state.ranking.score(mine)
    job = challenger.job
    if lead <= 0 or not job.ran_for:
        return lead > 0
    pool, gpus = state.pools[challenger.pool], job.request.gpus
    is_small = gpus < pool.hosts.widest and any(
        gpus < host.node.capacity.gpus for host in allocation.placement
    )
    if mine.share and is_small:
        # A small job may not break up nodes on a rank that is only due to GPUs just lost.
        lost_gpus = state.loss_ledger.usage(mine.loss_meter)
        lead -= state.settings.lookahead * lost_gpus / mine.share
    if job.id not in pool.reserved and gpus > mine.pool_share * pool.hosts.gpus:
        lead -= state.ranking.oversize_handicap(mine, gpus, state.gpus_ranked_with(pool))
    return lead > 0


def _priority_lead(challenger: Candidate, allocation: Allocation, branch: ShareNode) -> int:
    """Priority counts between people only inside a budget that shares it."""
    if branch.parent and branch.parent.shared_priority:
        return challenger.job.request.priority - allocation.job.request.priority
    return 0


def _own_turn_end(state: State, challenger: Candidate, allocation: Allocation) -> Millis:
    mine, running = challenger.job, allocation.job
    if not challenger.fresh or challenger.gpus < allocation.gpus:
        return NEVER
    if mine.protection < allocation.protection:
        return 0
    return allocation.since + state.settings.slice - running.ran_for
