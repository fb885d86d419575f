"""How a funded job gets GPUs: idle ones, by preemption, or after its owner's last short job."""

from collections.abc import Callable, Collection
from dataclasses import replace

from fairslice.model.resources import Resources
from fairslice.model.runs import ORDINARY, Cause, StartConditions
from fairslice.model.units import Millis
from fairslice.scheduler import backoff, lifecycle, nominations, reservations
from fairslice.scheduler.allocations import Allocation, Host, Placement
from fairslice.scheduler.long_protection import headroom_for
from fairslice.scheduler.placement import Claims, by_rack, place_on_idle
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.queues import Candidate, by_order
from fairslice.scheduler.reservations import current_claims
from fairslice.scheduler.restarts import place_restarts, restart, shrunk_sizes
from fairslice.scheduler.shapes import Shape
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import (
    Preemption,
    VictimSearch,
    shortlists,
)

_FEW_RUNS = 64


class Starter:
    def __init__(self, state: State, pool: Pool, claims: Claims) -> None:
        self.state = state
        self.pool = pool
        self.claims = claims

    def allowed_shape(self, candidate: Candidate) -> Shape | None:
        """Its shape, as far as the limit on long protection lets it start now."""
        if (room := headroom_for(self.state, self.pool, candidate)) is None:
            return candidate.shape
        return room.restricted(candidate.shape) if room.has_enough_for(candidate.gpus) else None

    def start_on_idle(self, candidate: Candidate, conditions: StartConditions) -> bool:
        now, job = self.state.now, candidate.job
        for cap in candidate.caps:
            if max(cap.held, cap.committed) + candidate.gpus > cap.limit:
                return False
        if (shape := self.allowed_shape(candidate)) is None:
            return False
        placement = place_on_idle(shape, self.pool.hosts, self.claims, now)
        if placement is None or self._cap_is_claimed(candidate, now):
            return False
        lifecycle.start(
            self.state, job, placement, self._admit(candidate, placement, now, conditions)
        )
        return True

    def find_preemption(
        self, candidate: Candidate, hosts: Collection[Host], may_stop: Callable[[Allocation], bool]
    ) -> Preemption | None:
        if (shape := self.allowed_shape(candidate)) is None:
            return None
        candidate = candidate if shape is candidate.shape else replace(candidate, shape=shape)
        if candidate.job.refused_at:
            hosts = [host for host in hosts if backoff.may_claim(self.state, candidate.job, host)]
        # The start depends on the victims' grace, and the claims in the way depend on the start.
        start = self.state.now
        while True:
            search = VictimSearch(candidate, may_stop, self.claims, self.state.ranking, start)
            preemption = search.cheapest(hosts)
            if preemption is None or not self.claims.by_place:
                return preemption
            start = max(start, nominations.ready_at(self.state, preemption))
            if self._cap_is_claimed(candidate, start):
                return None
            if not any(
                self.claims.obstacle(*part, start, shape) for part in preemption.placement.items()
            ):
                return preemption

    def find_on_shortlist(
        self, candidate: Candidate, may_stop: Callable[[Allocation], bool]
    ) -> Preemption | None:
        """Where many runs could be stopped, spare most jobs a search through all of them."""
        if len(self.pool.unprotected) <= _FEW_RUNS or candidate.caps:
            return None
        lists = shortlists(self.pool, self.state.ranking, candidate.shape, may_stop)
        for hosts, least_cost in lists:
            if preemption := self.find_preemption(candidate, hosts, may_stop):
                if len(by_rack(preemption.placement)) > 1:
                    return None
                if preemption.cost <= least_cost:
                    return preemption
        return None

    def preempt(
        self, candidate: Candidate, preemption: Preemption, conditions: StartConditions
    ) -> None:
        """Elastic victims keep what is left, unless the caller has said where victims go."""
        state, job = self.state, candidate.job
        start = nominations.ready_at(state, preemption)
        conditions = self._admit(candidate, preemption.placement, start, conditions)
        restarts = preemption.restarts
        if not restarts and self.pool.elastic:
            restarts = place_restarts(state, self.claims, candidate, preemption, shrunk_sizes)
        for victim in sorted(preemption.victims, key=lambda victim: victim.job.id):
            if victim in restarts:
                restart(state, self.claims, victim, restarts[victim], start, job)
            else:
                cause = Cause.IDLE if victim.idle_too_long else Cause.PREEMPTED
                lifecycle.give_notice(state, victim, cause, stopped_for=job.id)
        nominations.begin(state, job, preemption.placement, start, conditions)

    def _admit(
        self, candidate: Candidate, placement: Placement, start: Millis, conditions: StartConditions
    ) -> StartConditions:
        reservations.release(self.state, candidate.job)
        backfilled_before, guessed = self.claims.admit(
            placement, candidate.caps, start, candidate.shape
        )
        if not (backfilled_before or candidate.forecast):
            return conditions
        return conditions._replace(
            backfilled_before=backfilled_before, forecast=candidate.forecast, guessed=guessed
        )

    def _cap_is_claimed(self, candidate: Candidate, start: Millis) -> bool:
        gpus, shape = Resources(candidate.gpus), candidate.shape
        return any(self.claims.obstacle(cap, gpus, start, shape) for cap in candidate.caps)


def start_conditions(
    state: State, candidate: Candidate, preemption: Preemption | None = None
) -> StartConditions:
    """A short job begins a chain if it spans nodes, or if a whole node was hard to get."""
    shape = candidate.shape
    if candidate.likely_length > state.settings.express_max_min_runtime:
        return ORDINARY
    if candidate.forecast:
        was_hard_to_get = 1 < state.pools[candidate.pool].hosts.widest <= shape.gpus
    else:
        was_hard_to_get = (
            preemption is not None
            and all(shape.gpus == host.node.capacity.gpus > 1 for host in preemption.placement)
            and any(victim.funded for victim in preemption.victims)
        )
    return (
        StartConditions(chain_began=state.now)
        if was_hard_to_get or shape.node_count > 1
        else ORDINARY
    )


def continue_chains(state: State, pool: Pool) -> None:
    finished, pool.open_chains = pool.open_chains, []
    for allocation in sorted(finished, key=lambda allocation: allocation.job.id):
        if successors := _successors(state, pool, allocation):
            claims = current_claims(state, pool)
            claims.drop_job_claims(
                allocation.placement, but_for=allocation.conditions.backfilled_before
            )
            starter = Starter(state, pool, claims)
            conditions = StartConditions(chain_began=allocation.conditions.chain_began)
            room = allocation.gpus
            while room > 0 and (
                successor := next(
                    (h for h in successors if starter.start_on_idle(h, conditions)), None
                )
            ):
                room -= successor.gpus
                successors = _successors(state, pool, allocation)


def _successors(state: State, pool: Pool, allocation: Allocation) -> list[Candidate]:
    """The owner's short jobs of at least a node whose protection would end within the chain."""
    assert allocation.conditions.chain_began is not None
    length = min(2 * state.settings.slice, state.settings.max_min_runtime)
    left = allocation.conditions.chain_began + length - state.now
    longest = min(left, state.settings.express_max_min_runtime)
    node_gpus = min(host.node.capacity.gpus for host in allocation.placement)
    heads = [subqueue[0] for subqueue in pool.funded.subqueues.get(allocation.person, {}).values()]
    highest = max((head.job.request.priority for head in heads), default=0)
    fitting = (
        head
        for head in heads
        if head.likely_length <= longest
        and head.gpus >= node_gpus
        and head.job.request.priority == highest
    )
    return sorted(fitting, key=by_order)
