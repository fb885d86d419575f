"""Allocations (what jobs were given), and the hosts, caps and shares that they count in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fairslice.accounting.ledger import Meter
from fairslice.model.jobs import Job, JobState
from fairslice.model.nodes import Node
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.runs import Run, RunKey, StartConditions
from fairslice.model.units import NEVER, Millis


@dataclass(slots=True, eq=False)
class Cap:
    """A budget's `max_gpus`, counted over all pools, or what a pool's express reserve leaves."""

    budget_id: int | None
    limit: int
    held: int = 0
    """By runs, until their end is confirmed."""
    committed: int = 0
    """By runs that have had no notice, and by nominations."""
    allocations: dict[Allocation, None] = field(default_factory=dict)


class ShareNode:
    """A budget in the fair-share tree, or below a leaf a person who spends from it."""

    __slots__ = (
        *("name", "parent", "share", "children", "is_person", "shared_priority", "path", "caps"),
        *("meter", "express_meter", "loss_meter", "meters", "pool_share", "weight", "peers"),
        *("held", "long_gpus", "resumable", "allocations", "preemptible"),
        *("score", "scored_at", "changed_children", "preemptible_children"),
    )

    def __init__(
        self, name: str, parent: ShareNode | None = None, share: float = 1.0, cap: Cap | None = None
    ) -> None:
        self.name = name
        self.parent = parent
        self.share = share
        self.children: dict[str, ShareNode] = {}
        self.is_person = False
        self.shared_priority = False
        self.meter = Meter()
        self.express_meter = Meter()
        self.loss_meter = Meter()

        # From the top of the tree down to here, without the root.
        self.path: tuple[ShareNode, ...] = (*parent.path, self) if parent else ()
        self.meters = [share_node.meter for share_node in self.path]
        self.caps: tuple[Cap, ...] = (parent.caps if parent else ()) + ((cap,) if cap else ())
        self.pool_share: float = parent.pool_share * share if parent else 1.0
        self.weight: float = parent.weight if parent else 1.0
        """That of its pool."""
        self.peers: tuple[ShareNode, ...] = ()
        """The same budget or person in the other pools that are ranked together with this one."""
        if parent:
            parent.children[name] = self

        # These cover the whole subtree, and leave out runs that are stopping.
        self.held = 0
        self.long_gpus = 0
        self.resumable = 0
        """How many of its allocations are resumable."""
        self.allocations: dict[Allocation, None] = {}
        self.preemptible: dict[Allocation, None] = {}
        self.preemptible_children: dict[ShareNode, None] = {}
        """Those that have any."""

        self.score = 0.0
        self.scored_at: int | None = None
        self.changed_children: set[ShareNode] = set()
        """Those whose score has changed other than with time, since the ranking last looked."""

    def person(self, name: str) -> ShareNode:
        if name not in self.children:
            people = [ShareNode(name, budget) for budget in (self, *self.peers)]
            for person in people:
                person.is_person = True
                person.set_peers(people)
        return self.children[name]

    def set_peers(self, group: list[ShareNode]) -> None:
        self.peers = tuple(each for each in group if each is not self)
        self.forget_score()

    def forget_score(self) -> None:
        for share_node in (self, *self.peers):
            share_node.scored_at = None
            if share_node.parent:
                share_node.parent.changed_children.add(share_node)

    def spread_shares(self) -> None:
        for child in self.children.values():
            child.pool_share = self.pool_share * child.share
            child.forget_score()
            child.spread_shares()


Placement = dict["Host", Resources]


@dataclass(slots=True, eq=False)
class Allocation:
    """The GPUs of a run, or of a nominated job whose victims are still stopping."""

    job: Job
    person: ShareNode
    placement: Placement
    rate: int
    funded: bool
    conditions: StartConditions
    run: Run | None
    since: Millis
    """When it started, or else when it was given its GPUs."""

    gpus: int = field(init=False)
    grace: Millis = field(init=False)
    resumable: bool = field(init=False)
    runs_to_end: bool = field(init=False)
    caps: tuple[Cap, ...] = ()
    protected_until: Millis = NEVER
    """NEVER until every member runs."""
    stopping: bool = False
    unprotected: bool = False
    preemptible: bool = False
    """Unprotected, and not a resumed run inside its slice."""
    long: bool = False
    """More than `max_min_runtime` of its protection is left."""
    idle_too_long: bool = False
    """Unprotected, and idle for `idle_limit`: any funded job may stop it."""
    expected_end: Millis = NEVER
    """Only for a run that cannot resume."""
    review_at: Millis = NEVER

    def __post_init__(self) -> None:
        self.gpus = sum(part.gpus for part in self.placement.values())
        self.grace, self.resumable = self.job.request.grace, self.job.request.resumable
        self.runs_to_end = self.funded and not self.resumable and not self.job.is_replica

    @property
    def protection(self) -> Millis:
        return (self.run or self.job).protection

    @property
    def idle(self) -> bool:
        return self.run is not None and self.run.idle_since is not None

    @property
    def resumed(self) -> bool:
        return self.job.ran_for > 0

    def protection_end(self, now: Millis) -> Millis:
        """The earliest time, from now on, at which it is unprotected."""
        if self.protected_until != NEVER:
            return self.protected_until if self.protected_until > now else now
        return max(now, self.since) + max(1, self.protection)


def run_of(allocation: Allocation) -> Run:
    assert allocation.run is not None, "a nomination has no run yet"
    return allocation.run


class Host:
    """A node with its allocations."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.name = node.name
        self.allocations: dict[Allocation, Resources] = {}
        self.lost_runs: set[RunKey] = set()

        self.usable = False
        self.free = NOTHING
        """Held by no run."""
        self.soon = NOTHING
        """Promised to nobody once the stopping runs have gone."""
        self.idle = NOTHING
        """What a job can start on at once: free, and not kept for a nominated job."""
        self.cpu_only = NOTHING
        """Held by runs without GPUs, whose allocations count for nothing above."""
        self._clear_at: list[Millis] | None = None

    def recount(self) -> None:
        self._clear_at = None
        node = self.node
        self.usable = node.silent_since is None and not (self.lost_runs or node.set_aside_until)
        free = self.node.capacity - self.node.foreign
        leaving = promised = self.cpu_only = NOTHING
        for allocation, part in self.allocations.items():
            if allocation.run is None:
                promised += part
            elif not allocation.gpus:
                self.cpu_only += allocation.run.parts[self.name]
            else:
                free -= part
                if allocation.stopping:
                    leaving += part
        self.free = self.soon = self.idle = free
        if leaving is not NOTHING or promised is not NOTHING:
            self.soon = free + leaving - promised
            self.idle = free - self.kept_for_nominations()
            if any(
                each.run is None and each.job.state is not JobState.WAITING
                for each in self.allocations
            ):
                # A run that shrinks gives its GPUs to two nominations, so they were counted twice.
                self.idle = self.idle.up_to(self.soon)

    def spare_memory(self) -> int:
        """What is left if each GPU has half its portion, or all that its job has named."""
        capacity = self.node.capacity
        spare = capacity.memory_mib // 2 - self.cpu_only.memory_mib
        for allocation, part in self.allocations.items():
            if allocation.job.request.memory_mib is not None:
                spare -= part.memory_mib - capacity.portion(part.gpus).memory_mib // 2
        return spare

    def clear_at(self, now: Millis) -> Millis:
        """When all its runs should have ended, or can be stopped or moved."""
        ends = (
            each.expected_end if each.runs_to_end else each.protection_end(now)
            for each in self.allocations
        )
        return max(ends, default=now)

    def clear_at_best(self, gpus: int) -> Millis:
        """A time before which nobody can expect to have this many GPUs."""
        if self._clear_at is None:
            ends = [0] * max(0, self.soon.gpus)
            for allocation, part in self.allocations.items():
                if not allocation.stopping:
                    length = allocation.protection
                    ends += [min(allocation.since + length, allocation.expected_end)] * part.gpus
            self._clear_at = sorted(ends)
        return self._clear_at[gpus - 1] if gpus <= len(self._clear_at) else NEVER

    def kept_for_nominations(self, before: tuple[Millis, int] | None = None) -> Resources:
        """What nominated jobs need of the free resources, beside what their victims give up."""
        kept = NOTHING
        for allocation, part in self.allocations.items():
            if allocation.run is None and (
                before is None or (allocation.since, allocation.job.id) < before
            ):
                for other, coming in self.allocations.items():
                    if other.run and allocation.job.id in (other.run.stopped_for, other.job.id):
                        part = part.beyond(coming)
                kept += part
        return kept


class Hosts:
    """The hosts of one pool."""

    def __init__(self) -> None:
        self.by_name: dict[str, Host] = {}
        self.by_idle_gpus: dict[int, set[Host]] = defaultdict(set)
        self.open_gpus: dict[Host, int] = {}
        """GPUs that any funded job may have: free, being freed, unfunded or forfeited."""
        self.without_long: dict[Host, int] = {}
        """GPUs that are not under long protection."""
        self.closed: set[Host] = set()
        self.nominations_to_check: dict[Allocation, None] = {}
        """All but those that wait for a host which has not changed since they were last checked."""
        self.gpus = 0
        self.widest = 0
        self.has_racks = False

    def __iter__(self) -> Iterator[Host]:
        return iter(self.by_name.values())

    def __contains__(self, host: object) -> bool:
        return isinstance(host, Host) and self.by_name.get(host.name) is host

    def __len__(self) -> int:
        return len(self.by_name)

    def put(self, node: Node) -> Host:
        host = self.by_name.get(node.name)
        self.gpus += node.capacity.gpus - (host.node.capacity.gpus if host else 0)
        if host is None:
            host = self.by_name[node.name] = Host(node)
        before, host.node = host.node.capacity.gpus, node
        self._measure(before if before > node.capacity.gpus else 0, node.capacity.gpus)
        self.has_racks = self.has_racks or bool(node.rack)
        self.refresh(host)
        return host

    def remove(self, host: Host) -> None:
        self._unlist(host)
        self.gpus -= host.node.capacity.gpus
        del self.by_name[host.name]
        self._measure(host.node.capacity.gpus, 0)

    def _measure(self, gone: int, come: int) -> None:
        if gone == self.widest:
            self.widest = max((host.node.capacity.gpus for host in self), default=0)
        self.widest = max(self.widest, come)

    def refresh(self, host: Host) -> None:
        """Call after any change to the host or its allocations."""
        self._unlist(host)
        host.recount()
        for allocation in host.allocations:
            if allocation.run is None:
                self.nominations_to_check[allocation] = None
        if host.node.closed:
            self.closed.add(host)
        if not host.usable:
            return
        if host.idle.gpus > 0:
            self.by_idle_gpus[host.idle.gpus].add(host)
        open_gpus, without_long = host.soon.gpus, host.node.capacity.gpus - host.node.foreign.gpus
        for allocation, part in host.allocations.items():
            if allocation.stopping:
                continue
            if not allocation.funded or allocation.idle_too_long:
                open_gpus += part.gpus
            elif allocation.long:
                without_long -= part.gpus
        if open_gpus > 0:
            self.open_gpus[host] = open_gpus
        if without_long > 0:
            self.without_long[host] = without_long

    def _unlist(self, host: Host) -> None:
        self.closed.discard(host)
        self.open_gpus.pop(host, None)
        self.without_long.pop(host, None)
        if (same := self.by_idle_gpus.get(host.idle.gpus)) is not None:
            same.discard(host)
            if not same:
                del self.by_idle_gpus[host.idle.gpus]
