"""All that the scheduler knows, and the bookkeeping that keeps its indexes in step."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import TypeVar

from fairslice.accounting.ledger import Ledger
from fairslice.accounting.oversized_runs import OversizedRuns, repayment
from fairslice.accounting.usage import rate_periods
from fairslice.model.budgets import BudgetTree
from fairslice.model.decisions import Decisions
from fairslice.model.gpus import names_parts_of_gpus
from fairslice.model.grants import Grant
from fairslice.model.jobs import Job
from fairslice.model.nodes import Node, NodeState
from fairslice.model.planning import plan_owner
from fairslice.model.requests import ProtectionRules
from fairslice.model.reservations import Purpose, Reservation, ReservationKey
from fairslice.model.resources import MILLI
from fairslice.model.runs import Charge, Run, RunKey
from fairslice.model.settings import Settings
from fairslice.model.shares import Share, Steering, effective_shares, transfer_of
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, Cap, Host, ShareNode
from fairslice.scheduler.dependencies import Dependencies
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.queues import Candidate, candidate_for
from fairslice.scheduler.ranking import Ranking, ShareTree, rank_together
from fairslice.scheduler.run_lengths import RunLengths

T = TypeVar("T")


class State:
    def __init__(self, settings: Settings, budgets: BudgetTree, now: Millis) -> None:
        self.settings = settings
        self.budgets = budgets
        self.now = now
        self.ledger = Ledger(settings.window, settings.half_life, now)
        self.express_ledger = Ledger(settings.express_window, None, now)
        self.loss_ledger = Ledger(settings.slice // 2, None, now)
        """GPUs that other jobs took from each budget or person lately: a count, not a time."""
        self.ranking = Ranking(self.ledger, settings, now)
        self.run_lengths = RunLengths(settings.window)
        self.oversized: dict[ShareNode, OversizedRuns] = defaultdict(OversizedRuns)
        self.caps = {b.id: Cap(b.id, b.max_gpus) for b in budgets if b.max_gpus is not None}

        self.grants: dict[int, Grant] = {}
        """Those that are active."""
        self.steering: Steering = {}

        self.pools: dict[str, Pool] = {}
        self.hosts: dict[str, Host] = {}
        self.silent_hosts: set[Host] = set()
        self.hosts_set_aside: dict[Host, None] = {}
        self.backing_off: dict[int, Job] = {}
        self.jobs: dict[int, Job] = {}
        self.jobs_by_origin: dict[str, Job] = {}
        self.planned: dict[int, Job] = {}
        self.unplanned: dict[str, Mapping[int, str]] = {}
        """For each pool, why its last plan left blocks out. No decision depends on it."""
        self.jobs_by_owner: Counter[str] = Counter()
        self.dependencies = Dependencies()
        self.running: dict[int, Allocation] = {}
        """By job id."""
        self._assignment_times: list[Millis] = []
        self.lost_runs: dict[RunKey, Run] = {}
        self.decisions = Decisions()
        self.changes = 0
        """Counts what happens in one pool that can matter to another."""
        self.max_commands = NEVER
        self._reviews: list[tuple[Millis, int, int, Allocation]] = []
        self._serial = count()

    def advance(self, now: Millis) -> None:
        if now > self.now:
            self.now = now
            self.ranking.advance(now, self.ledger.advance(now))
            self.express_ledger.advance(now)
            self.loss_ledger.advance(now)
            for person in self.run_lengths.expire(now):
                self._forecast_again(person)

    @property
    def is_pass_full(self) -> bool:
        return len(self.decisions.commands) >= self.max_commands

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            tree = ShareTree(self.budgets, self.caps, self.settings.pool_weights.get(name, 1))
            tree.set_shares(self.shares(name))
            self.pools[name] = Pool(name, tree, self.settings)
            self.pools = dict(sorted(self.pools.items()))
            self.group_pools()
        return self.pools[name]

    def accepted_pools(self, job: Job) -> list[Pool]:
        """Those with nodes that its request allows, best first. It may not fit in them."""
        asked, pools = job.request, {name: pool for name, pool in self.pools.items() if pool.hosts}
        if asked.pools:
            return [pools[name] for name in asked.pools if name in pools]
        cheapest_first = sorted(pools.values(), key=lambda pool: pool.root.weight)
        # Nobody expects a part of a GPU who did not ask for one.
        whole = [pool for pool in cheapest_first if not pool.is_sliced or asked.nodes is not None]
        return whole or cheapest_first

    def pools_for(self, job: Job) -> list[Pool]:
        """Where the job may start, best first."""
        own = self.pool(job.pool)
        if (len(self.pools) == 1 and not job.request.gpu_memory_mib) or job.request.planned:
            return [own] if own.shape_of(job) else []
        fitting = [pool for pool in self.accepted_pools(job) if not pool.obstacle(job)]
        return [own] if job.stays_in_pool and own in fitting else fitting

    def put_node(self, node: Node) -> None:
        was_empty = not self.pool(node.pool).hosts
        host = self.hosts[node.name] = self.pools[node.pool].hosts.put(node)
        if was_empty:
            self.group_pools()
        if node.silent_since is None:
            self.silent_hosts.discard(host)
        else:
            self.silent_hosts.add(host)
        _mark(self.hosts_set_aside, host, node.set_aside_until is not None)

    def rules(self, budget_id: int | None) -> ProtectionRules:
        return ProtectionRules.of(self.settings, self.budgets, budget_id)

    def drain_of(self, host: Host) -> Reservation | None:
        """The operator's drain or the engine's, whichever begins first."""
        drains = self.pools[host.node.pool].drains_and_plans
        own = drains.get((Purpose.DRAIN, host.name))
        if not host.node.cordon or (own and own.start <= self.now):
            return own
        return drains.get(cordon_key(host.name))

    def is_up(self, host: Host) -> bool:
        """It is usable, and has no drain or one that is still to come."""
        drain = self.drain_of(host)
        return host.usable and (drain is None or drain.start > self.now)

    def in_service(self, host: Host) -> bool:
        return self.is_up(host) and not host.node.closed

    def node_state(self, host: Host) -> NodeState:
        if not host.usable:
            return NodeState.DOWN
        drain = self.drain_of(host)
        if host.node.closed:
            return NodeState.DRAINING if host.allocations else NodeState.DRAINED
        if drain is None:
            return NodeState.READY
        return (
            NodeState.DRAINING if host.allocations or drain.start > self.now else NodeState.DRAINED
        )

    # Shares

    def shares(self, pool: str) -> dict[int, Share]:
        grants = (grant for _, grant in sorted(self.grants.items()))
        return effective_shares(self.budgets, pool, grants, self.steering)

    def steer(self, steering: Steering) -> None:
        self.steering = steering
        for name, pool in self.pools.items():
            pool.tree.set_shares(self.shares(name))
        self.group_pools()

    def group_pools(self) -> None:
        """Pools with the same shares are ranked together. Parts of GPUs need a weight for that."""
        groups: dict[object, list[ShareTree]] = defaultdict(list)
        for name, pool in self.pools.items():
            # The usage of a pool that has lost its nodes still counts, and only its name is left.
            is_sliced = pool.is_sliced if pool.hosts else names_parts_of_gpus(name)
            is_comparable = not is_sliced or name in self.settings.pool_weights
            shares = tuple(round(each.share, 9) for each in pool.tree.budgets.values())
            groups[shares if is_comparable else name].append(pool.tree)
        for trees in groups.values():
            rank_together([tree.root for tree in trees])

    def gpus_ranked_with(self, pool: Pool) -> int:
        group = (
            each for each in self.pools.values() if each is pool or each.root in pool.root.peers
        )
        return sum(each.hosts.gpus for each in group)

    def put_grant(self, grant: Grant) -> None:
        tree = self.pool(grant.pool).tree
        if grant.ended_at is None:
            self.grants[grant.id] = grant
        else:
            self.grants.pop(grant.id, None)
            # At the old shares the time would be paid back, so it now counts as the siblings'.
            rate = grant.spent_gpu_ms * MILLI / max(1, grant.ended_at - grant.made_at)
            for budget_id, part in transfer_of(self.budgets, grant).items():
                meters, change = [tree.budgets[budget_id].meter], round(rate * part)
                self.ledger.change_rate(meters, grant.made_at, change)
                self.ledger.change_rate(meters, grant.ended_at, -change)
        tree.set_shares(self.shares(grant.pool))
        self.group_pools()

    # Queues

    def enqueue(self, job: Job) -> None:
        """A job that is blocked or planned, or that no nodes can hold today, waits in no queue."""
        pools = self.pools_for(job)
        if job.retry_at is not None:
            self.backing_off[job.id] = job
        if not job.is_eligible or job.request.planned:
            return
        names = tuple(pool.name for pool in pools)
        for pool in pools:
            candidate = self._candidate(job, pool, names)
            pool.queue_for(job).add(candidate)
            is_express = self.settings.suits_express(job.request.gpus, job.protection)
            if is_express and job.request.gpus and not job.ran_for:
                pool.express.add(replace(candidate, caps=candidate.person.caps))

    def _candidate(self, job: Job, pool: Pool, pools: tuple[str, ...]) -> Candidate:
        person = pool.person_of(job.owner, job.request.budget_id, job.funded)
        shape = pool.shape_of(job)
        assert shape is not None
        caps = pool.caps_on(person, job.funded, express=False)
        forecast = self.run_lengths.of(job, person)
        return candidate_for(job, pool.name, pools, person, shape, self.settings, caps, forecast)

    def dequeue(self, job: Job) -> None:
        for pool in self.pools.values():
            pool.dequeue(job.id)
        self.backing_off.pop(job.id, None)

    def learn_from(self, run: Run) -> None:
        person = self.pool(run.pool).person_of(run.owner, run.budget_id, run.funded)
        if self.run_lengths.learn(run, person, self.now):
            self._forecast_again(person)

    def _forecast_again(self, person: ShareNode) -> None:
        for pool in self.pools.values():
            subqueues = pool.funded.subqueues.get(person, {}).values()
            for job in [job for subqueue in subqueues for job in self._outdated(subqueue, person)]:
                self.dequeue(job)
                self.enqueue(job)

    def _outdated(self, subqueue: list[Candidate], person: ShareNode) -> list[Job]:
        """A subqueue's jobs share their size and limit, so one of them tells for all."""
        learnt = (each for each in subqueue if not each.job.request.expected)
        first = next(learnt, None) if subqueue[0].forecast else None
        if first is None or first.forecast == self.run_lengths.of(first.job, person):
            return []
        return [each.job for each in subqueue]

    def drop_plan(self, job: Job) -> None:
        key = (Purpose.PLAN, plan_owner(job.id))
        if self.pools[job.pool].drains_and_plans.pop(key, None):
            self.decisions.reservations[key] = None

    # Allocations

    @property
    def last_assigned_at(self) -> Millis:
        """Of the runs that hold GPUs now."""
        return self._assignment_times[-1] if self._assignment_times else 0

    def move_assignment(self, run: Run, at: Millis) -> None:
        del self._assignment_times[bisect_left(self._assignment_times, run.assigned_at)]
        run.assigned_at = at
        insort(self._assignment_times, at)

    def add_allocation(self, allocation: Allocation) -> None:
        pool = self.pools[allocation.job.pool]
        (self.running if allocation.run else pool.nominations)[allocation.job.id] = allocation
        allocation.caps = pool.caps_on(
            allocation.person, allocation.funded, allocation.conditions.express
        )
        allocation.long = (
            allocation.funded and allocation.protection > self.settings.max_min_runtime
        )
        self._count_commitment(allocation, +1)
        self._count_holding(allocation, +1)
        for host, part in allocation.placement.items():
            host.allocations[allocation] = part
            pool.hosts.refresh(host)

    def mark_stopping(self, allocation: Allocation) -> None:
        self.set_preemptible(allocation, unprotected=False, preemptible=False)
        self._count_commitment(allocation, -1)
        allocation.stopping = True
        for host in allocation.placement:
            self.pools[allocation.job.pool].hosts.refresh(host)

    def remove_allocation(self, allocation: Allocation) -> None:
        pool = self.pools[allocation.job.pool]
        del (self.running if allocation.run else pool.nominations)[allocation.job.id]
        if not allocation.stopping:
            self.set_preemptible(allocation, unprotected=False, preemptible=False)
            self._count_commitment(allocation, -1)
        self._count_holding(allocation, -1)
        allocation.review_at = NEVER
        pool.hosts.nominations_to_check.pop(allocation, None)
        for host in allocation.placement:
            del host.allocations[allocation]
            pool.hosts.refresh(host)

    def set_preemptible(
        self, allocation: Allocation, *, unprotected: bool, preemptible: bool
    ) -> None:
        pool = self.pools[allocation.job.pool]
        _mark(pool.idle_runs, allocation, unprotected and allocation.idle)
        if allocation.funded and unprotected != allocation.unprotected:
            _mark(pool.unprotected, allocation, unprotected)
            counts = pool.unprotected_by_size[allocation.gpus]
            for share_node in allocation.person.path:
                counts[share_node] = counts.get(share_node, 0) + (1 if unprotected else -1)
                if not counts[share_node]:
                    del counts[share_node]
        if allocation.funded and preemptible != allocation.preemptible:
            for share_node in allocation.person.path:
                assert share_node.parent is not None
                _mark(share_node.preemptible, allocation, preemptible)
                has_any = bool(share_node.preemptible)
                _mark(share_node.parent.preemptible_children, share_node, has_any)
        allocation.unprotected, allocation.preemptible = unprotected, preemptible

    def set_outlook(
        self, allocation: Allocation, long: bool, idle_too_long: bool, end: Millis
    ) -> None:
        before = (allocation.long, allocation.idle_too_long, allocation.expected_end)
        if (long, idle_too_long, end) == before:
            return
        for share_node in allocation.person.path:
            share_node.long_gpus += (long - allocation.long) * allocation.gpus
        allocation.long, allocation.idle_too_long = long, idle_too_long
        allocation.expected_end = end
        for host in allocation.placement:
            self.pools[allocation.job.pool].hosts.refresh(host)

    def mark_overrun(self, allocation: Allocation, overruns: bool) -> None:
        _mark(self.pools[allocation.job.pool].overruns, allocation, overruns)

    def drop_nomination(self, job: Job) -> None:
        if nomination := self.pools[job.pool].nominations.get(job.id):
            self.remove_allocation(nomination)
            self.decisions.reservations[Purpose.NOMINATION, str(job.id)] = None

    def _count_commitment(self, allocation: Allocation, sign: int) -> None:
        pool = self.pools[allocation.job.pool]
        self.changes += 1
        if allocation.job.request.max_gpus and allocation.run:
            _mark(pool.elastic, allocation, sign > 0)
        pool.runs_to_end += sign * allocation.runs_to_end
        self.mark_overrun(allocation, False)
        for share_node in allocation.person.path:
            share_node.long_gpus += sign * allocation.long * allocation.gpus
            share_node.resumable += sign * allocation.resumable
            share_node.held += sign * allocation.rate
            share_node.forget_score()
            _mark(share_node.allocations, allocation, sign > 0)
        for cap in allocation.caps:
            cap.committed += sign * allocation.gpus
            _mark(cap.allocations, allocation, sign > 0)
        if allocation.conditions.express:
            pool.express_gpus[allocation.job.owner] += sign * allocation.gpus

    def _count_holding(self, allocation: Allocation, sign: int) -> None:
        if not allocation.run:
            return
        for cap in allocation.caps:
            cap.held += sign * allocation.gpus
        if sign > 0:
            insort(self._assignment_times, allocation.run.assigned_at)
        else:
            times = self._assignment_times
            del times[bisect_left(times, allocation.run.assigned_at)]

    # The ledger

    def meter_run(self, run: Run) -> None:
        """Count a run from its assignment on, at each rate that it has had."""
        before = 0
        for rate, start, _ in rate_periods(run):
            self.change_rate(run, start, rate - before)
            before = rate
        if run.conditions.portion:
            person = self.pool(run.pool).person_of(run.owner, run.budget_id, run.funded)
            self.oversized[person.path[-2]].add(run)

    def meter_end(self, run: Run) -> None:
        assert run.ended_at is not None
        person = self.change_rate(run, run.ended_at, -run.rate)
        if run.conditions.excess:
            rate, length = repayment(run, self.settings)
            self.ledger.change_rate(person.meters, run.ended_at, rate)
            self.ledger.change_rate(person.meters, run.ended_at + length, -rate)
        if run.funded and run.stopped_for is not None:
            meters = [share_node.loss_meter for share_node in person.path]
            self.loss_ledger.charge(meters, run.ended_at, run.gpus)

    def change_rate(self, run: Run, at: Millis, change: int) -> ShareNode:
        """Return the person who pays."""
        person = self.pool(run.pool).person_of(run.owner, run.budget_id, run.funded)
        self.ledger.change_rate(person.meters, at, change)
        if run.conditions.express and person.parent:
            self.express_ledger.change_rate([person.parent.express_meter], at, change)
        _forget_scores(person)
        return person

    def charge(self, charge: Charge) -> None:
        self.meter_charge(charge)
        self.decisions.charges.append(charge)

    def meter_charge(self, charge: Charge) -> None:
        person = self.pool(charge.pool).person_of(charge.owner, charge.budget_id, funded=True)
        self.ledger.charge(person.meters, charge.at, charge.gpu_ms)
        _forget_scores(person)

    # Times at which a run needs looking at

    def schedule_review(self, allocation: Allocation, at: Millis) -> None:
        if at != allocation.review_at:
            allocation.review_at = at
            if at != NEVER:
                heappush(self._reviews, (at, allocation.job.id, next(self._serial), allocation))

    def next_review(self) -> Millis:
        while self._reviews and self._reviews[0][0] != self._reviews[0][-1].review_at:
            heappop(self._reviews)
        return self._reviews[0][0] if self._reviews else NEVER

    def pop_due_review(self) -> Allocation | None:
        if self.next_review() > self.now:
            return None
        allocation = heappop(self._reviews)[-1]
        allocation.review_at = NEVER
        return allocation


def cordon_key(node: str) -> ReservationKey:
    """Not the key of an operator's drain, so that neither undoes the other."""
    return (Purpose.DRAIN, f"cordon of {node}")


def _mark(index: dict[T, None], member: T, present: bool) -> None:
    if present:
        index[member] = None
    else:
        index.pop(member, None)


def _forget_scores(person: ShareNode) -> None:
    for share_node in person.path:
        share_node.forget_score()
