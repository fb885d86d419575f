"""Machines as the scheduler's nodes, and which of those nodes a job's pods may use."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fairslice.engines.kubernetes.cluster import Cluster, KubeMachine
from fairslice.engines.kubernetes.placement import NoRoom, count_room, depends_on_other_pods
from fairslice.engines.kubernetes.pods import CPU, MEMORY, PlacementRules, Pod
from fairslice.engines.kubernetes.selectors import closed_to, selects
from fairslice.execution.events import EngineEvent, NodeGone
from fairslice.model.nodes import Node
from fairslice.model.requests import Role
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.units import MINUTE, Millis, counted

_STEPS = 64
"""What pods without GPUs take is rounded up to a 64th, so that capacities seldom change."""
_WHOLE_GPU_IN_MIG_UNITS = 7
_FAULT_AFTER = MINUTE
_PERMANENT_OWNERS = ("DaemonSet", "Node")


class NodeChoice(NamedTuple):
    """What the scheduler must know to choose nodes for some pods."""

    pool: str
    """Empty if there are several."""
    only_nodes: frozenset[str] | None
    roles: tuple[Role, ...]
    blocked: str
    """Why too few nodes can take them now."""


class _Candidates(NamedTuple):
    selected: frozenset[str]
    """By the pod's selector and node affinity."""
    open: frozenset[str]
    """Those of them whose taints it tolerates."""
    pools: frozenset[str]
    is_unrestricted: bool
    """The scheduler would choose among the same nodes if it were told nothing."""


def machine_name(node: str) -> str:
    return node.partition(":")[0]


def gpus_by_machine(parts: Mapping[str, Resources]) -> dict[str, int]:
    return {machine_name(name): parts[name].gpus for name in sorted(parts)}


def resources_of(pod: Pod, resource: str) -> Resources:
    return Resources(pod.gpus[resource], pod.needs[CPU], pod.needs[MEMORY])


def roles_in(pods: Iterable[Pod]) -> list[list[Pod]]:
    """Pods that ask for the same are interchangeable."""
    roles: dict[object, list[Pod]] = {}
    for pod in pods:
        roles.setdefault((pod.rules, frozenset(pod.needs.items()), pod.volume_claims), []).append(
            pod
        )
    return list(roles.values())


class NodeTable:
    def __init__(self, cluster: Cluster, charges_all: bool = False) -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._charges_all = charges_all
        self.nodes: dict[str, Node] = {}
        self.resources: dict[str, str] = {}
        """The resource that each node's GPUs are."""
        self.by_pool: dict[str, list[str]] = {}
        self._names: dict[str, list[str]] = {}
        self._traits: dict[str, object] = {}
        self._candidates: dict[tuple[PlacementRules, str], _Candidates] = {}
        self._unhealthy: dict[str, tuple[Millis, str]] = {}
        self.version = 0
        """It grows whenever labels, taints or GPUs change."""

    def names_on(self, machine: str) -> list[str]:
        return self._names.get(machine, [])

    def fault(self, node: str, now: Millis) -> str | None:
        """A device plugin that restarts withdraws its GPUs for a moment too."""
        since, words = self._unhealthy.get(node, (now, ""))
        return words if now - since >= _FAULT_AFTER else None

    # From machines to nodes

    def update(self, machines: Iterable[str], now: Millis) -> list[EngineEvent]:
        version = self.version
        events = [event for name in sorted(machines) for event in self._update(name, now)]
        if self.version != version:
            self._candidates.clear()
            self.by_pool = {}
            for name, node in self.nodes.items():
                self.by_pool.setdefault(node.pool, []).append(name)
        return events

    def _update(self, name: str, now: Millis) -> Iterator[EngineEvent]:
        machine = self._cluster.machines.get(name)
        found = dict(self._nodes_of(machine, now)) if machine else {}
        new_names = [node.name for node in found.values()]
        for gone in set(self._names.pop(name, ())).difference(new_names):
            del self.nodes[gone], self.resources[gone]
            self._unhealthy.pop(gone, None)
            yield NodeGone(gone)
        if found:
            self._names[name] = new_names
        for resource, node in found.items():
            self.resources[node.name] = resource
            if self.nodes.get(node.name) != node:
                self.nodes[node.name] = node
                yield node
        traits = machine and (machine.labels, machine.taints, machine.allocatable, new_names)
        if self._traits.get(name) != traits:
            self._traits[name] = traits
            self.version += 1

    def _nodes_of(self, machine: KubeMachine, now: Millis) -> Iterator[tuple[str, Node]]:
        pods = self._cluster.pods_on[machine.name].values()
        kinds = _gpu_resources(machine, {resource for pod in pods for resource in pod.gpus})
        others = [pod for pod in pods if not pod.gpus]
        permanent = [p for p in others if p.controller and p.controller.kind in _PERMANENT_OWNERS]
        room_now, room_at_best = _room(machine, others), _room(machine, permanent)
        weights = {kind: _weight(kind) * machine.installed_gpus[kind] for kind in kinds}
        strangers = [p for p in pods if not (self._charges_all or p.uid in self._cluster.run_of)]
        racks = filter(None, map(machine.labels.get, self._settings.rack_labels))
        rack, total_weight = next(racks, ""), sum(weights.values()) or 1
        for kind in kinds:
            capacity, at_best = (
                Resources(
                    machine.allocatable[kind], *(n * weights[kind] // total_weight for n in r)
                )
                for r in (room_now, room_at_best)
            )
            suffix = "" if kind == kinds[0] and not _is_sliced(kind) else kind.rpartition("/")[2]
            name = f"{machine.name}:{suffix}".rstrip(":")
            pool = f"{self._pool_of(machine)}-{suffix}" if suffix else self._pool_of(machine)
            self._note_health(name, machine.installed_gpus[kind], capacity.gpus, now)
            held = (resources_of(pod, kind) for pod in strangers if kind in pod.gpus)
            known = self.nodes.get(name)
            silent_since = machine.silent_since and min(machine.silent_since, now)
            node = Node(
                name,
                pool,
                capacity,
                rack=rack,
                foreign=sum(held, NOTHING),
                lent=at_best - capacity,
                silent_since=silent_since and ((known and known.silent_since) or silent_since),
                sliced=_is_sliced(kind),
                slices_combine="/mig" in kind,
                cordon=machine.bad_condition,
                closed=closed_to(
                    self._settings.template(pool).tolerations, machine, self._settings
                ),
            )
            yield kind, node

    def _pool_of(self, machine: KubeMachine) -> str:
        for label in self._settings.pool_labels:
            if value := machine.labels.get(label):
                is_product = label.endswith(".product")
                return value.lower().removeprefix("nvidia-") if is_product else value
        return "default"

    def _note_health(self, node: str, installed: int, healthy: int, now: Millis) -> None:
        if healthy >= installed:
            self._unhealthy.pop(node, None)
        else:
            since = self._unhealthy.get(node, (now, ""))[0]
            self._unhealthy[node] = (since, f"only {healthy} of its {installed} GPUs are healthy")

    # From pods to the nodes that they may use

    def pools_for(self, pod: Pod) -> frozenset[str]:
        return self._candidates_for(pod).pools

    def max_copies(self, pod: Pod) -> int:
        """How many such pods the largest of its pools could run at once, if it were empty."""
        copies = Counter[str]()
        for name in self._candidates_for(pod).selected:
            copies[self.nodes[name].pool] += self.nodes[name].capacity.gpus // pod.gpu_count
        return max(copies.values(), default=0)

    def choice_for(self, pods: Sequence[Pod]) -> NodeChoice:
        """For pods with GPUs that start together, and that have a pool in common."""
        roles = roles_in(pods)
        found = [self._candidates_for(role[0]) for role in roles]
        if not (pools := frozenset.intersection(*(each.pools for each in found))):
            resource = min(pods[0].gpus)
            raise NoRoom(f"No node with {resource} suits its nodeSelector and affinity.")
        pool = min(pools) if len(pools) == 1 else ""
        is_dynamic = any(depends_on_other_pods(role[0], self._cluster) for role in roles)
        if not is_dynamic and all(each.is_unrestricted and each.pools == pools for each in found):
            return NodeChoice(pool, None, _roles(roles, [None] * len(roles)), "")

        limits, obstacles = self.room_for(roles, [each.open for each in found])
        for name in frozenset().union(*(each.selected - each.open for each in found)):
            machine = self._cluster.machines[machine_name(name)]
            obstacles[closed_to(pods[0].rules.tolerations, machine, self._settings)] += 1
        if (usable := self._pools_with_room(roles, limits) & pools) or not obstacles:
            allowed = frozenset(n for each in limits for n in each if self.nodes[n].pool in usable)
            allowed = allowed or frozenset().union(*(each.selected for each in found))
            return NodeChoice(
                min(usable) if len(usable) == 1 else pool, allowed, _roles(roles, limits), ""
            )
        selected = frozenset().union(*(each.selected for each in found))
        return NodeChoice(pool, selected, _roles(roles, [None] * len(roles)), no_room(obstacles))

    def room_for(
        self, roles: Sequence[Sequence[Pod]], nodes: Sequence[Iterable[str]]
    ) -> tuple[list[dict[str, int]], Counter[str]]:
        """By node, how many pods of each role it can take. And the obstacles that were met."""
        cluster = self._cluster

        def gpus_in_use(node: str) -> int:
            return sum(pod.gpu_count for pod in cluster.pods_on[machine_name(node)].values())

        ordered = [sorted(each, key=lambda name: (gpus_in_use(name), name)) for each in nodes]
        machines = [[cluster.machines[machine_name(name)] for name in each] for each in ordered]
        counts, obstacles = count_room(cluster, roles, machines)
        return [
            {name: count[machine_name(name)] for name in names if count[machine_name(name)]}
            for names, count in zip(ordered, counts, strict=True)
        ], obstacles

    def _pools_with_room(
        self, roles: Sequence[Sequence[Pod]], limits: Sequence[Mapping[str, int]]
    ) -> set[str]:
        pools = set(self.by_pool)
        for role, limit in zip(roles, limits, strict=True):
            room = Counter[str]()
            for name, count in limit.items():
                room[self.nodes[name].pool] += count
            pools = {pool for pool in pools if room[pool] >= len(role)}
        return pools

    def _candidates_for(self, pod: Pod) -> _Candidates:
        key = (pod.rules, max(pod.gpus, key=pod.gpus.__getitem__))
        if key not in self._candidates:
            machines = {
                name: machine
                for name, resource in self.resources.items()
                if resource == key[1]
                and (machine := self._cluster.machines.get(machine_name(name)))
                and selects(pod, machine)
            }
            is_open = frozenset(
                name
                for name, machine in machines.items()
                if not closed_to(pod.rules.tolerations, machine, self._settings)
            )
            pools = frozenset(self.nodes[name].pool for name in machines)
            by_default = {
                name: node
                for name, node in self.nodes.items()
                if (node.pool in pools if len(pools) == 1 else not node.sliced)
            }
            is_unrestricted = machines.keys() == by_default.keys() and is_open == {
                name for name, node in by_default.items() if not node.closed
            }
            self._candidates[key] = _Candidates(
                frozenset(machines), is_open, pools, is_unrestricted
            )
        return self._candidates[key]


def no_room(obstacles: Counter[str]) -> str:
    reasons = [f"{counted(n, 'node')}: {why}" for why, n in obstacles.most_common(3) if why]
    return f"Too few nodes can take its pods now ({'; '.join(reasons)})."


def _roles(
    roles: Sequence[Sequence[Pod]], limits: Sequence[Mapping[str, int] | None]
) -> tuple[Role, ...]:
    if sum(map(len, roles)) == 1:
        return ()
    return tuple(
        Role(
            len(pods),
            pods[0].gpu_count,
            pods[0].needs[CPU] or None,
            pods[0].needs[MEMORY] or None,
            tuple(sorted(limit.items())) if limit else None,
        )
        for pods, limit in zip(roles, limits, strict=True)
    )


def _is_sliced(resource: str) -> bool:
    return "/mig" in resource or resource.endswith(".shared")


def _gpu_resources(machine: KubeMachine, in_use: set[str]) -> list[str]:
    """A machine that reboots shows no GPUs for a while, and must not lose its drain over that."""
    present = [kind for kind, count in machine.installed_gpus.items() if count or kind in in_use]
    return sorted(present or machine.installed_gpus, key=_is_sliced)


def _weight(resource: str) -> int:
    units = re.search(r"/mig-(\d+)g", resource)
    return int(units[1]) if units else 1 if "/mig" in resource else _WHOLE_GPU_IN_MIG_UNITS


def _room(machine: KubeMachine, pods: Sequence[Pod]) -> list[int]:
    """The CPUs and memory that these pods leave."""
    room = []
    for resource in (CPU, MEMORY):
        allocatable, taken = machine.allocatable[resource], sum(p.needs[resource] for p in pods)
        step = max(1, allocatable // _STEPS)
        room.append(max(0, allocatable - max(1, -(-taken // step)) * step))
    return room
