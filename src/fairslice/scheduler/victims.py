"""Choosing victims: only if the newcomer then fits, only what it needs, at least cost."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from fairslice.model.resources import Resources
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, Host, Placement, ShareNode
from fairslice.scheduler.placement import Claims, by_rack, has_memory_for, place_roles
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.queues import Candidate
from fairslice.scheduler.ranking import Ranking, RankOrder
from fairslice.scheduler.shapes import Shape

_COST_PER_GPU: list[int] = [10_000**tier for tier in range(10)]
_GUARDED_TIERS = 5
"""A run under a disruption budget costs more than any other."""
_FUNDED_RESUMABLE_TIER = 3


def cost_of(allocation: Allocation) -> int:
    """Idle before busy, unfunded before funded, resumable before not, small before large."""
    tier = 0 if allocation.idle else 1 + 2 * allocation.funded + (not allocation.resumable)
    if allocation.run and allocation.run.guarded:
        tier += _GUARDED_TIERS
    return allocation.gpus * _COST_PER_GPU[tier]


@dataclass(frozen=True, slots=True)
class Preemption:
    placement: Placement
    victims: list[Allocation]
    restarts: Mapping[Allocation, Placement] = field(default_factory=dict)
    """Where those victims go that are only moved or shrunk."""

    @property
    def cost(self) -> int:
        return sum(map(cost_of, self.victims))


class _HostOption(NamedTuple):
    """What it takes to put one part on one host. Lower is better."""

    cost: int
    standing: list[float]
    leftover_gpus: int
    name: str
    victims: list[Allocation]


class VictimSearch:
    """Looks for room for one job, from `start` on."""

    def __init__(
        self,
        candidate: Candidate,
        may_stop: Callable[[Allocation], bool],
        claims: Claims,
        ranking: Ranking,
        start: Millis,
    ) -> None:
        self._shape = candidate.shape
        self._pool = candidate.pool
        self._caps = candidate.caps
        self._may_stop = may_stop
        self._claims = claims
        self._ranking = ranking
        self._start = start

    def cheapest(self, hosts: Collection[Host]) -> Preemption | None:
        under_caps = self._relieve_caps()
        if under_caps is None:
            return None
        hosts = [host for host in hosts if host.usable and self._shape.allows(host.node)]
        if self._shape.roles:
            return self._for_roles(hosts, under_caps)
        anywhere = self._among(hosts, under_caps)
        if anywhere is None or len({host.node.rack for host in anywhere.placement}) == 1:
            return anywhere
        # Staying inside one rack is worth no extra victim.
        in_racks = [self._among(rack, under_caps) for rack in by_rack(hosts)]
        return min(filter(None, [*in_racks, anywhere]), key=lambda preemption: preemption.cost)

    def _for_roles(self, hosts: list[Host], under_caps: list[Allocation]) -> Preemption | None:
        """Take the cheapest victims until the gang fits, then spare each that it can do without."""

        def place(victims: Iterable[Allocation], on: Iterable[Host]) -> Placement | None:
            rooms = {host: host.soon for host in on}
            for victim in (*under_caps, *victims):
                for host in rooms.keys() & victim.placement:
                    rooms[host] += victim.placement[host]
            return place_roles(self._shape, rooms, self._claims, self._start)

        staying = {each for host in hosts for each in host.allocations if not each.stopping}
        ordered = sorted(filter(self._may_stop, staying - set(under_caps)), key=self._preference)
        counts = range(len(ordered) + 1)
        count = bisect_left(counts, True, key=lambda count: bool(place(ordered[:count], hosts)))
        if not (placement := place(ordered[:count], hosts)):
            return None
        victims = [each for each in ordered[:count] if placement.keys() & each.placement]
        for spared in victims[::-1]:
            rest = [victim for victim in victims if victim is not spared]
            if smaller := place(rest, placement):
                victims, placement = rest, smaller
        return Preemption(placement, [*under_caps, *victims])

    def _among(self, hosts: list[Host], under_caps: list[Allocation]) -> Preemption | None:
        preemption = self._greedy(hosts, under_caps, self._may_stop)
        if preemption is None or not self._may_overshoot(preemption, under_caps):
            return preemption
        for spared in sorted(preemption.victims, key=self._preference, reverse=True):
            rest = [victim for victim in preemption.victims if victim is not spared]
            if self._caps_allow(rest) and (fewer := self._greedy(hosts, rest, lambda _: False)):
                preemption = fewer
        return preemption

    def _may_overshoot(self, preemption: Preemption, under_caps: list[Allocation]) -> bool:
        """Whether a victim chosen for one place can have made another victim needless."""
        return len(preemption.victims) > 1 and (
            bool(under_caps)
            or len(set(self._shape.parts)) > 1
            or any(len(victim.placement) > 1 for victim in preemption.victims)
        )

    def _greedy(
        self, hosts: list[Host], chosen: list[Allocation], may_stop: Callable[[Allocation], bool]
    ) -> Preemption | None:
        victims = dict.fromkeys(chosen)
        placement: Placement = {}
        options: dict[Host, _HostOption] = {}
        stale: Iterable[Host] = ()
        previous_gpus = 0
        for gpus in self._shape.parts:
            if gpus != previous_gpus:
                options, stale, previous_gpus = {}, hosts, gpus
            for host in stale:
                if host not in placement and (
                    option := self._option(host, gpus, victims, may_stop)
                ):
                    options[host] = option
            if len(options) < (
                self._shape.node_count - len(placement) if gpus == self._shape.width else 1
            ):
                return None
            best = min(options, key=options.__getitem__)
            taken = options.pop(best).victims
            placement[best] = self._shape.need(best.node, gpus)
            victims.update(dict.fromkeys(taken))
            stale = [host for victim in taken for host in victim.placement if host in options]
        return Preemption(placement, list(victims))

    def _option(
        self,
        host: Host,
        gpus: int,
        chosen: Collection[Allocation],
        may_stop: Callable[[Allocation], bool],
    ) -> _HostOption | None:
        room, obtainable = host.soon, host.node.capacity.gpus
        stoppable = {}
        for allocation, part in host.allocations.items():
            if allocation in chosen:
                room += part
            elif not allocation.stopping:
                if may_stop(allocation):
                    stoppable[allocation] = part
                elif (obtainable := obtainable - part.gpus) < gpus:
                    return None
        need = self._shape.need(host.node, gpus)
        if self._claims.obstacle(host, need, self._start, self._shape) or not has_memory_for(
            self._shape, host, need
        ):
            return None
        victims = self._cheapest_cover(room, need, stoppable)
        if victims is None:
            return None
        leftover = room.gpus + sum(stoppable[victim].gpus for victim in victims) - gpus
        standing = max(map(self._standing, victims), default=[])
        return _HostOption(sum(map(cost_of, victims)), standing, leftover, host.name, victims)

    def _relieve_caps(self) -> list[Allocation] | None:
        victims: list[Allocation] = []
        for cap in reversed(self._caps):
            room = cap.limit - cap.committed + sum(v.gpus for v in victims if v in cap.allocations)
            if room >= self._shape.gpus:
                continue
            stoppable = {
                allocation: Resources(allocation.gpus)
                for allocation in cap.allocations
                if allocation not in victims
                and allocation.job.pool == self._pool
                and self._may_stop(allocation)
            }
            more = self._cheapest_cover(Resources(room), Resources(self._shape.gpus), stoppable)
            if more is None:
                return None
            victims += more
        return victims

    def _caps_allow(self, victims: list[Allocation]) -> bool:
        return all(
            cap.committed - sum(v.gpus for v in victims if v in cap.allocations) + self._shape.gpus
            <= cap.limit
            for cap in self._caps
        )

    def _cheapest_cover(
        self, room: Resources, need: Resources, stoppable: dict[Allocation, Resources]
    ) -> list[Allocation] | None:
        """A set that makes `room` cover `need`, from which no member can be spared."""
        if room.covers(need):
            return []
        if room.gpus + sum(part.gpus for part in stoppable.values()) < need.gpus:
            return None
        ordered = sorted(stoppable, key=self._preference)
        alone = next(
            (allocation for allocation in ordered if (room + stoppable[allocation]).covers(need)),
            None,
        )
        taken = []
        for allocation in ordered:
            taken.append(allocation)
            room += stoppable[allocation]
            if room.covers(need):
                break
        else:
            return None
        for allocation in taken[-2::-1]:
            if (room - stoppable[allocation]).covers(need):
                taken.remove(allocation)
                room -= stoppable[allocation]
        return [alone] if alone and cost_of(alone) <= sum(map(cost_of, taken)) else taken

    def _preference(self, allocation: Allocation) -> tuple[int, list[float], int, Millis, int]:
        job, standing = allocation.job, self._standing(allocation)
        return (cost_of(allocation), standing, job.request.priority, allocation.since, job.id)

    def _standing(self, allocation: Allocation) -> list[float]:
        """At equal cost the worst-ranked goes first."""
        return [-score for score in self._ranking.standing(allocation.person)]


def shortlists(
    pool: Pool, ranking: Ranking, shape: Shape, may_stop: Callable[[Allocation], bool]
) -> Iterator[tuple[list[Host], int]]:
    """A few likely hosts, with the cost that no other host can beat. Larger victims come later.

    They are the first that the worst-ranked runs would clear, and all with open GPUs or idle runs.
    """
    by_size = pool.unprotected_by_size
    always = {*pool.hosts.open_gpus, *(host for run in pool.idle_runs for host in run.placement)}
    for largest in sorted({max(shape.gpus, size) for size in by_size if by_size[size]}):
        branches = set[ShareNode]().union(*(by_size[size] for size in by_size if size <= largest))
        runs = (
            run
            for person in ranking.worst_first(pool.root, branches)
            for run in person.allocations
            if run.unprotected and run.gpus <= largest and may_stop(run)
        )
        cleared = _first_cleared(runs, pool.hosts.open_gpus.copy(), shape)
        if hosts := always | cleared:
            yield list(hosts), largest * _COST_PER_GPU[_FUNDED_RESUMABLE_TIER]


def _first_cleared(runs: Iterable[Allocation], room: dict[Host, int], shape: Shape) -> set[Host]:
    cleared: set[Host] = set()
    for _, of_one_person in groupby(runs, key=lambda run: run.person):
        if len(cleared) >= shape.node_count:
            break
        for run in of_one_person:
            for host, part in run.placement.items():
                room[host] = room.get(host, 0) + part.gpus
                if room[host] >= shape.width:
                    cleared.add(host)
    return cleared


class Feasibility:
    """An upper bound on the GPUs that a job could get, which spares most exact searches.

    It counts, on each host, those that are open to anyone or held by the `stoppable` runs.
    """

    def __init__(
        self, pool: Pool, stoppable: Iterable[Iterable[Allocation]], ordinary: bool = True
    ) -> None:
        self._gpus = gpus = pool.hosts.open_gpus.copy()
        cap = pool.ordinary_cap if ordinary else None
        self._max_gpus = cap.limit - cap.committed if cap else NEVER
        for allocations in stoppable:
            for allocation in allocations:
                if cap and allocation in cap.allocations:
                    self._max_gpus += allocation.gpus
                for host, part in allocation.placement.items():
                    gpus[host] = gpus.get(host, 0) + part.gpus

    @property
    def widest(self) -> int:
        return max(self._gpus.values(), default=0)

    def hosts_for(self, shape: Shape) -> list[Host]:
        """The hosts that might take a part of this shape, or none if they are too few."""
        if shape.gpus > self._max_gpus:
            return []
        width = shape.width
        hosts = [host for host, gpus in self._gpus.items() if gpus >= width]
        return hosts if len(hosts) >= shape.node_count else []

    def unclaimed_hosts_for(self, shape: Shape, claims: Claims, now: Millis) -> list[Host]:
        hosts = self.hosts_for(shape)
        if hosts and (claimed := claims.by_place):
            hosts = [
                host
                for host in hosts
                if host not in claimed or claims.spare_gpus(host, now, shape) >= shape.width
            ]
        return hosts if len(hosts) >= shape.node_count else []


def rule_out(order: RankOrder, hopeless: Shape) -> None:
    """Later jobs may stop no more runs, so nothing as large and as long can fit either."""
    width, node_count, span = hopeless.width, hopeless.node_count, hopeless.span
    likely = hopeless.likely_span
    order.viable = {
        shape
        for shape in order.viable
        if shape.width < width
        or shape.span < span
        or shape.node_count < node_count
        or shape.likely_span < likely
    }
