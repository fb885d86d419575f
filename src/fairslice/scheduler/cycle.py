"""One scheduling cycle: a pool's waiting jobs, in the order in which they get GPUs."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain, islice
from operator import attrgetter

from fairslice.model.units import NEVER, Millis
from fairslice.scheduler import (
    backoff,
    drains_and_plans,
    elastic,
    express,
    lifecycle,
    nominations,
    reservations,
)
from fairslice.scheduler.allocations import Allocation, Host, ShareNode
from fairslice.scheduler.consolidation import better_host_soon, consolidate
from fairslice.scheduler.cpu_only import start_cpu_only_jobs
from fairslice.scheduler.drains_and_plans import drain_and_plan_claims
from fairslice.scheduler.express import ExpressLane
from fairslice.scheduler.long_protection import may_not_borrow, with_headroom
from fairslice.scheduler.oversized import exceeds_share
from fairslice.scheduler.placement import Claims, place_on_idle
from fairslice.scheduler.pool_choice import PoolChoice
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import outranked_branches, preemptible_at
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import RankOrder
from fairslice.scheduler.reservations import Slot, assured_at
from fairslice.scheduler.starts import Starter, continue_chains, start_conditions
from fairslice.scheduler.state import State
from fairslice.scheduler.victims import Feasibility, Preemption, rule_out


def schedule_pools(state: State) -> Millis:
    """Run cycles until none does anything. Return when a drain or a plan next needs a notice."""
    choice, next_notices = PoolChoice(state), {}
    for pool in choice:
        if pool.drains_and_plans:
            drains_and_plans.give_due_notices(state, pool)
        while run_cycle(state, pool, choice) and not (choice.is_postponed or state.is_pass_full):
            pass
        if pool.drains_and_plans:
            next_notices[pool] = drains_and_plans.give_due_notices(state, pool)
        if state.is_pass_full:
            break
    for pool in state.pools.values():
        reservations.measure_withheld(state, pool)
    return state.now if state.is_pass_full else min(next_notices.values(), default=NEVER)


def run_cycle(state: State, pool: Pool, choice: PoolChoice) -> bool:
    """Return whether anything changed that could let another cycle do more."""
    express.update_reserve_cap(state, pool)
    if state.planned:
        drains_and_plans.start_planned_jobs(state, pool)
    if pool.hosts.nominations_to_check:
        nominations.complete_ready(state, pool)
        # One that was withdrawn from a failed node had counted toward the limit.
        express.update_reserve_cap(state, pool)
    if pool.open_chains:
        continue_chains(state, pool)
    if pool.express and ExpressLane(state, pool).run(choice):
        return True
    if pool.elastic and pool.funded and elastic.grow(state, pool, elastic.Growth.BY_RANK):
        return True
    funded = FundedQueuePass(state, pool, choice)
    if funded.run():
        return True
    if (pool.cpu_only or pool.unfunded_cpu_only) and start_cpu_only_jobs(state, pool):
        return True
    if not pool.hosts.by_idle_gpus:
        return False
    if pool.funded and pool.unprotected and consolidate(state, pool, funded.claims):
        return True
    if pool.elastic and elastic.grow(state, pool, elastic.Growth.FUNDED):
        return True
    if pool.unfunded and _start_unfunded(state, pool, funded.claims, choice):
        return True
    return bool(pool.elastic) and elastic.grow(state, pool, elastic.Growth.UNFUNDED)


def _start_unfunded(state: State, pool: Pool, claims: Claims, choice: PoolChoice) -> bool:
    """Return whether a job started, or another pool is to go first."""
    order, changes = RankOrder(pool.unfunded, state.ranking), state.changes
    for candidate in order:
        if not (placement := place_on_idle(candidate.shape, pool.hosts, claims, state.now)):
            order.viable.discard(candidate.shape)
        elif choice.prefers_another(candidate):
            return True
        else:
            claims.admit(placement, (), state.now, candidate.shape)
            lifecycle.start(state, candidate.job, placement)
            if state.is_pass_full:
                break
    return state.changes != changes


_by_size = attrgetter("width", "node_count", "span")
_FAR_CHEAPER = 4
_FEW_HOSTS = 32
_MAX_RESERVATIONS = 3
_IDLE_PART_WORTH_KEEPING = 0.25


class FundedQueuePass(Starter):
    """A job's reservation binds only the jobs after it, so a better-ranked one can take it."""

    def __init__(self, state: State, pool: Pool, choice: PoolChoice) -> None:
        super().__init__(state, pool, drain_and_plan_claims(state, pool))
        self._choice = choice
        self._order = RankOrder(pool.funded, state.ranking)
        self._feasibilities: dict[ShareNode, Feasibility] = {}
        self._reserved: set[int] = set()
        self._may_reserve = True
        self._newly_kept = False
        self._passed_over = False
        """A better-ranked job than the one in hand is left waiting."""

    def run(self) -> bool:
        """Return whether anything changed that could let another cycle do more."""
        state, pool = self.state, self.pool
        reserved_before = dict(pool.reserved)
        if self._serve_kept_reservations():
            return True
        ranks_moved_under_others = False
        deferred: dict[ShareNode | None, list[Candidate]] = {}
        for candidate in self._order:
            budget = candidate.person.parent
            if candidate.job.id in self._reserved:
                self._passed_over = True
            elif exceeds_share(state, pool, candidate) or may_not_borrow(
                state, pool, candidate, budget in deferred
            ):
                deferred.setdefault(budget, []).append(candidate)
                self._passed_over = True
            elif better_host_soon(self.state, pool, candidate, self.claims):
                self._order.viable.discard(candidate.shape)
                self._passed_over = True
            elif self._choice.prefers_another(candidate) or elastic.start_large(self, candidate):
                return True
            elif self._start(candidate):
                if self.state.is_pass_full:
                    return True
                ranks_moved_under_others |= self._passed_over or bool(
                    pool.express or self._reserved
                )
            elif self._choice.has_room_in_another(candidate) or self._make_room(candidate):
                return True
            else:
                self._passed_over = True
        if not ranks_moved_under_others:
            ranks_moved_under_others = any(map(self._start, chain(*deferred.values())))
        for job_id in pool.reserved.keys() - self._reserved:
            reservations.release(self.state, self.state.jobs[job_id])
        return (
            ranks_moved_under_others
            or self._newly_kept
            or (bool(pool.express) and reserved_before != pool.reserved)
        )

    def _serve_kept_reservations(self) -> bool:
        """Return whether a job got its GPUs."""
        for job_id in sorted(job_id for job_id, held in self.pool.reserved.items() if held.kept):
            candidate, viable = self.pool.funded.candidates[job_id], set(self._order.viable)
            self._may_reserve = True
            if self._start(candidate) or self._make_room(candidate):
                return True
            # It came out of rank order, so its failure says nothing about the jobs after it.
            self._order.viable = viable
            if job_id not in self._reserved:
                reservations.release(self.state, candidate.job)
        self._may_reserve = True
        return False

    def _start(self, candidate: Candidate) -> bool:
        if max(self.pool.hosts.by_idle_gpus, default=0) < candidate.shape.width:
            return False
        if started := self.start_on_idle(candidate, start_conditions(self.state, candidate)):
            self._feasibilities.clear()
        return started

    def _make_room(self, candidate: Candidate) -> bool:
        """Return whether runs were stopped for the job."""
        shape, now = candidate.shape, self.state.now
        hosts = self._feasibility(candidate.person).unclaimed_hosts_for(shape, self.claims, now)
        if hosts and (preemption := self._preemption_within(candidate, hosts)):
            if slot := self._far_cheaper_soon(candidate, preemption):
                self._reserve(candidate, slot, is_new_plan=False)
                return False
            return self._preempt(candidate, preemption)
        if self.pool.elastic and hosts and elastic.shrink_for(self, candidate, hosts):
            return True
        if self._wait_for_cap(candidate):
            return False
        if self._may_reserve:
            if (padded := with_headroom(self.state, self.pool, candidate)) is None:
                return False
            slot, is_new_plan = self._slot(padded)
            if slot is None:
                # Whoever ranks lower cannot reserve this much either, unless it has already.
                is_typical = padded is candidate and shape.is_plain and not candidate.job.run_count
                if is_typical and not hosts:
                    self._rule_out_but_for_holders(candidate)
                return False
            if padded is not candidate and slot.start <= self.state.now:
                return False  # It lacks only headroom elsewhere, and would hold these idle.
            # Runs that were backfilled before it yield, even those that it does not outrank.
            if reservations.is_due(self.state, slot) and (
                preemption := self._preemption_within(candidate, slot.placement)
            ):
                return self._preempt(candidate, preemption)
            self._reserve(candidate, slot, is_new_plan)
        if not hosts and not self._may_reserve:
            rule_out(self._order, shape)
            self._rule_out_beyond(self._feasibility(candidate.person))
        return False

    def _preemption_within(
        self, candidate: Candidate, hosts: Collection[Host]
    ) -> Preemption | None:
        may_stop = self._preemptible_by(candidate, self.state.now)
        if len(hosts) > _FEW_HOSTS + candidate.shape.node_count and (
            preemption := self.find_on_shortlist(candidate, may_stop)
        ):
            return preemption
        return self.find_preemption(candidate, hosts, may_stop)

    def _preemptible_by(self, candidate: Candidate, limit: Millis) -> Callable[[Allocation], bool]:
        state = self.state
        return lambda allocation: (
            allocation.protected_until <= limit
            and preemptible_at(state, candidate, allocation) <= limit
        )

    def _preempt(self, candidate: Candidate, preemption: Preemption) -> bool:
        self.preempt(candidate, preemption, start_conditions(self.state, candidate, preemption))
        return True

    def _far_cheaper_soon(self, candidate: Candidate, preemption: Preemption) -> Slot | None:
        state = self.state
        if candidate.caps or not any(victim.funded for victim in preemption.victims):
            return None
        if any(victim.runs_to_end and not victim.idle for victim in preemption.victims):
            # Work would be lost, so it is worth waiting for a resumable run's slice to end.
            max_wait = max(state.settings.slice, state.settings.short_wait)
        elif all(victim.resumable for victim in preemption.victims) and (
            sum(victim.gpus for victim in preemption.victims) < _FAR_CHEAPER
        ):
            return None
        else:
            max_wait = state.settings.short_wait
        limit = state.now + state.settings.short_wait
        share_nodes = outranked_branches(state, candidate.person)
        soon = (
            [each for each in share_node.allocations if each.protected_until <= limit]
            for share_node in share_nodes
        )
        hosts = Feasibility(self.pool, soon).hosts_for(candidate.shape)
        is_preemptible = self._preemptible_by(candidate, state.now + max_wait)
        later = self.find_preemption(
            candidate,
            hosts,
            lambda allocation: allocation.protected_until <= limit and is_preemptible(allocation),
        )
        if later is None or later.cost * _FAR_CHEAPER > preemption.cost:
            return None
        notices = [(preemptible_at(state, candidate, v), v.grace) for v in later.victims]
        if all(at <= state.now for at, _ in notices):
            return None
        return Slot(later.placement, max(map(sum, notices)))

    def _wait_for_cap(self, candidate: Candidate) -> bool:
        """A job that its cap holds back reserves room under the cap, and no hosts."""
        caps = candidate.person.caps
        if not caps or all(cap.committed + candidate.gpus <= cap.limit for cap in caps):
            return False
        if not any(cap in self.claims.by_place for cap in caps):
            start = max(reservations.cap_ready_at(self.state, candidate, cap) for cap in caps)
            if start != NEVER:
                reservations.claim_slot(self.state, candidate, Slot({}, start), self.claims)
        return True

    def _slot(self, candidate: Candidate) -> tuple[Slot | None, bool]:
        """Its reservation, planned anew if it has slipped or is more than a moment old."""
        state, hosts = self.state, set[Host]()
        old = self.pool.reserved.get(candidate.job.id)
        same = old and reservations.slot_as_reserved(state, candidate, old, self.claims)
        if old and same and all(self._is_open_to(candidate, host) for host in same.placement):
            is_whole = candidate.shape.roles or len(same.placement) == candidate.shape.node_count
            is_recent = (
                same.start <= old.start and state.now <= old.made_at + state.settings.short_wait
            )
            if is_whole and is_recent:
                return same, False
            hosts.update(same.placement)
            is_late = same.is_estimate and not reservations.trusts_forecasts(state, candidate)
            if is_whole and is_late:
                # To move from one forecast to another could go on for ever.
                width = candidate.shape.width
                hosts.update(h for h in self.pool.hosts if assured_at(h, width) <= same.start)
                return self._best_slot(candidate, hosts), True
        runs = (each.allocations for each in outranked_branches(state, candidate.person))
        stoppable = list(islice(chain.from_iterable(runs), len(self.pool.hosts) + 1))
        if self.pool.runs_to_end or len(stoppable) > len(self.pool.hosts):
            hosts.update(self.pool.hosts)  # Narrowing them down would cost more than it saves.
        else:
            hosts.update(Feasibility(self.pool, [stoppable]).hosts_for(candidate.shape))
        return self._best_slot(candidate, hosts), True

    def _best_slot(self, candidate: Candidate, hosts: set[Host]) -> Slot | None:
        if self._reserved or candidate.job.refused_at:
            hosts = {host for host in hosts if self._is_open_to(candidate, host)}
        return reservations.best_slot(self.state, candidate, hosts, self.claims)

    def _is_open_to(self, candidate: Candidate, host: Host) -> bool:
        return (
            candidate.shape.allows(host.node)
            and not self.claims.is_reserved(host)
            and backoff.may_claim(self.state, candidate.job, host)
        )

    def _reserve(self, candidate: Candidate, slot: Slot, is_new_plan: bool) -> None:
        job_id = candidate.job.id
        if not self._choice.may_reserve(candidate, slot.start):
            return
        was_kept = job_id in self.pool.reserved and self.pool.reserved[job_id].kept
        kept = was_kept or self._is_worth_keeping(candidate, slot)
        self._newly_kept |= kept and not was_kept
        reservations.record(self.state, self.pool, job_id, slot, is_new_plan, kept)
        reservations.claim_slot(self.state, candidate, slot, self.claims)
        self._reserved.add(job_id)
        self._may_reserve &= slot.is_estimate and len(self._reserved) < _MAX_RESERVATIONS

    def _is_worth_keeping(self, candidate: Candidate, slot: Slot) -> bool:
        """Nodes that are gathered by waiting stand idle, and to give them up wastes that time."""
        if candidate.shape.node_count < 2 or not slot.is_estimate:
            return False
        if sum(held.kept for held in self.pool.reserved.values()) >= _MAX_RESERVATIONS:
            return False
        idle = sum(min(host.idle.gpus, part.gpus) for host, part in slot.placement.items())
        is_short = candidate.likely_length <= self.state.settings.express_max_min_runtime
        # Where runs take turns, nodes are gathered again quickly, and ranks should decide.
        if self._passed_over or any(each.resumable for each in self.pool.root.children.values()):
            return is_short
        return is_short or idle >= _IDLE_PART_WORTH_KEEPING * candidate.gpus

    def _rule_out_beyond(self, feasibility: Feasibility) -> None:
        """Spares the cycle a search through the tree for rare shapes that cannot fit anyway."""
        order, widest = self._order, feasibility.widest
        order.viable = {shape for shape in order.viable if shape.width <= widest}
        for shape in sorted(order.viable, key=_by_size):
            if shape in order.viable:
                if feasibility.unclaimed_hosts_for(shape, self.claims, self.state.now):
                    return
                rule_out(order, shape)

    def _rule_out_but_for_holders(self, candidate: Candidate) -> None:
        holders = (self.pool.funded.candidates[job_id].shape for job_id in self.pool.reserved)
        kept = self._order.viable.intersection(holders)
        rule_out(self._order, candidate.shape)
        self._order.viable |= kept

    def _feasibility(self, person: ShareNode) -> Feasibility:
        if person not in self._feasibilities:
            share_nodes = outranked_branches(self.state, person, preemptible_only=True)
            stoppable: list[Iterable[Allocation]] = [each.preemptible for each in share_nodes]
            if self.pool.elastic:
                stoppable.append(elastic.shrinkable_by(self.state, self.pool, person))
            self._feasibilities[person] = Feasibility(self.pool, stoppable)
        return self._feasibilities[person]
