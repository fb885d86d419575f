"""The express lane: small, short jobs go first, within a limit for each person and budget."""

from functools import partial

from fairslice.model.runs import ORDINARY, StartConditions
from fairslice.scheduler.allocations import ShareNode
from fairslice.scheduler.placement import Claims, place_on_idle
from fairslice.scheduler.pool_choice import PoolChoice
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import preemptible_by_express
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import RankOrder
from fairslice.scheduler.reservations import current_claims
from fairslice.scheduler.starts import Starter
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import Feasibility, Preemption, rule_out

_EXPRESS = StartConditions(express=True)


class ExpressLane(Starter):
    def __init__(self, state: State, pool: Pool) -> None:
        super().__init__(state, pool, Claims())

    def run(self, choice: PoolChoice) -> bool:
        """Return whether a run was stopped, or another pool is to go first."""
        state, pool = self.state, self.pool
        if not (pool.hosts.open_gpus or pool.unprotected):
            return False
        order = RankOrder(pool.express, state.ranking)
        claims_are_known = has_stopped_runs = False
        for candidate in order:
            budget = candidate.person.path[-2]
            room = state.settings.express_gpus_per_person - pool.express_gpus[candidate.job.owner]
            if candidate.gpus > room:
                continue
            if not self._has_allowance(budget):
                order.skip(budget)
                continue
            if not claims_are_known:
                self.claims, claims_are_known = current_claims(state, pool), True
            if state.is_pass_full or choice.prefers_another(candidate):
                return True
            if self._start_outside_lane(candidate) or self.start_on_idle(candidate, _EXPRESS):
                continue
            if choice.has_room_in_another(candidate):
                return True
            if preemption := self._preemption_for(candidate, order):
                self.preempt(candidate, preemption, _EXPRESS)
                has_stopped_runs = True
        return has_stopped_runs

    def _start_outside_lane(self, candidate: Candidate) -> bool:
        """GPUs that only express jobs can use leave the lane open for the owner's next ones."""
        state, pool = self.state, self.pool
        widest = max(pool.hosts.by_idle_gpus, default=0)
        if widest < candidate.gpus:
            return False
        others = pool.funded.shapes[pool.root] - pool.express.shapes[pool.root]
        return not any(
            shape.width <= widest and place_on_idle(shape, pool.hosts, self.claims, state.now)
            for shape in others
        ) and self.start_on_idle(pool.funded.candidates[candidate.job.id], ORDINARY)

    def _preemption_for(self, candidate: Candidate, order: RankOrder) -> Preemption | None:
        may_stop = partial(preemptible_by_express, candidate)
        if preemption := self.find_on_shortlist(candidate, may_stop):
            return preemption
        single_node = (each for each in self.pool.unprotected if len(each.placement) == 1)
        feasibility = Feasibility(self.pool, [single_node], ordinary=False)
        if hosts := feasibility.unclaimed_hosts_for(candidate.shape, self.claims, self.state.now):
            return self.find_preemption(candidate, hosts, may_stop)
        rule_out(order, candidate.shape)
        return None

    def _has_allowance(self, budget: ShareNode) -> bool:
        settings = self.state.settings
        share_gpu_ms = budget.pool_share * self.pool.hosts.gpus * settings.express_window
        used = self.state.express_ledger.usage(budget.express_meter)
        return used < share_gpu_ms * settings.express_share / 100


def update_reserve_cap(state: State, pool: Pool) -> None:
    """The kept GPUs must be among those in service, whatever has been drained or taken."""
    if (cap := pool.ordinary_cap) is None:
        return
    cap.limit = -state.settings.express_reserve[pool.name]
    for host in pool.hosts:
        if state.in_service(host):
            cap.limit += host.node.capacity.gpus - host.node.foreign.gpus
        else:
            cap.limit += sum(
                part.gpus for each, part in host.allocations.items() if each in cap.allocations
            )
