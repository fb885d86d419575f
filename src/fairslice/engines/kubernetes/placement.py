"""Which machines a pod can go to, by the rules of kube-scheduler's filters.

kube-scheduler has the last word. fairslice must still know its answer beforehand: it stops other
runs to make room on a node, and a gate that has been lifted cannot be put back.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fairslice.engines.kubernetes.cluster import Cluster, KubeMachine
from fairslice.engines.kubernetes.pods import CPU, HOST_PORT, MEMORY, PODS, Pod, requested
from fairslice.engines.kubernetes.selectors import (
    closed_to,
    matches_labels,
    matches_node,
    selects,
    tolerates,
)
from fairslice.engines.kubernetes.settings import Json

SELECTED_NODE = "volume.kubernetes.io/selected-node"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_TRIES_FOR_EACH_POD = 200


class NoRoom(Exception):
    """The pods cannot be placed now. That may pass in a moment."""


class Placement(NamedTuple):
    machine: str
    volumes: tuple[tuple[str, str], ...] = ()
    """Each claim that waits for its first pod, and its volume. Empty if one must be made."""


def other_resources(pod: Pod) -> list[str]:
    """Those that fairslice's scheduler does not count, such as a network adapter."""
    return [name for name in pod.needs if name not in (CPU, MEMORY) and name not in pod.gpus]


def depends_on_other_pods(pod: Pod, cluster: Cluster) -> bool:
    """Whether its nodes can change with what else runs, for a reason other than GPUs."""
    rules = pod.rules
    if other_resources(pod) or pod.device_claims or (pod.is_submitted and not pod.gpus):
        return True
    if not all(_is_everywhere(cluster, pod.namespace, claim) for claim in pod.volume_claims):
        return True
    return bool(rules.affinity or rules.anti_affinity or rules.spread) or any(
        _term_selects(term, other, pod, cluster)
        for other in cluster.repelling.values()
        for term in other.rules.anti_affinity
    )


def _is_everywhere(cluster: Cluster, namespace: str, name: str) -> bool:
    """Whether the claim has a volume that any pod on any node can use, as one on NFS is."""
    claim = cluster.get("persistentvolumeclaims", namespace, name)
    if claim is None or "deletionTimestamp" in claim["metadata"]:
        return False
    volume = cluster.get("persistentvolumes", "", claim["spec"].get("volumeName", ""))
    is_for_one = "ReadWriteOncePod" in claim["spec"].get("accessModes", ())
    return volume is not None and "nodeAffinity" not in volume["spec"] and not is_for_one


def _term_selects(term: Json, author: Pod, other: Pod, cluster: Cluster) -> bool:
    """For a term of pod affinity, or a topology spread constraint."""
    named, by_labels = term.get("namespaces", ()), term.get("namespaceSelector")
    if named or by_labels is not None:
        namespace = cluster.get("namespaces", "", other.namespace) or {"metadata": {}}
        labels = namespace["metadata"].get("labels", {})
        if other.namespace not in named and not matches_labels(by_labels, labels):
            return False
    elif other.namespace != author.namespace:
        return False
    keys = [key for key in term.get("matchLabelKeys", ()) if key in author.labels]
    is_alike = all(other.labels.get(key) == author.labels[key] for key in keys)
    return is_alike and matches_labels(term.get("labelSelector"), other.labels)


class Trial:
    """The cluster as it would be with some more pods placed."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._added: list[tuple[Pod, KubeMachine, Placement]] = []
        self._added_on: dict[str, list[Pod]] = {}
        self._matches: dict[tuple[int, str], tuple[Callable[[Pod], bool], Counter[str]]] = {}
        """For each term and namespace, how many pods it selects on each machine."""

    def add(self, pod: Pod, machine: KubeMachine) -> Placement:
        placement = Placement(machine.name, self._bind_volumes(pod, machine))
        self._added.append((pod, machine, placement))
        self._added_on.setdefault(machine.name, []).append(pod)
        for is_selected, counts in self._matches.values():
            counts[machine.name] += is_selected(pod)
        return placement

    def undo(self) -> None:
        pod, machine, _ = self._added.pop()
        self._added_on[machine.name].pop()
        for is_selected, counts in self._matches.values():
            counts[machine.name] -= is_selected(pod)

    def obstacle(self, pod: Pod, machine: KubeMachine) -> str:
        """Why the pod cannot go there at this moment. Empty if it can."""
        if not selects(pod, machine):
            return "its nodeSelector or affinity rules it out"
        if machine.silent_since or (machine.bad_condition and pod.gpus):
            return "it is out of service"
        if closed := closed_to(pod.rules.tolerations, machine, self._cluster.settings):
            return closed
        pods = [*self._others_on(machine, pod), *self._added_on.get(machine.name, ())]
        if not _has_pod_slot(pod, machine, pods):
            return "it has too many pods"
        for name, amount in pod.needs.items():
            if sum(each.needs[name] for each in pods) + amount > _supply(machine, name):
                return f"it has too little free {name}"
        return self._volume_obstacle(pod, machine) or self._pod_obstacle(pod, machine, ())

    def lasting_obstacle(self, pod: Pod, machine: KubeMachine) -> str:
        """Why it could not go there even once the scheduler has freed enough GPUs.

        The scheduler may stop any of the runs there, so this assumes the worst of which stay.
        """
        if not pod.gpus:
            return self.obstacle(pod, machine)
        (resource,) = pod.gpus
        added = [*self._added_on.get(machine.name, ()), pod]
        spare = max(0, machine.allocatable[resource] - sum(each.gpu_count for each in added))
        present = self._others_on(machine, pod)
        ours = [p for p in present if resource in p.gpus and p.uid in self._cluster.run_of]
        for name in other_resources(pod):
            taken = sum(each.needs[name] for each in (*present, *added))
            taken -= sum(each.needs[name] for each in ours) - _most_held(ours, name, spare)
            if taken > _supply(machine, name):
                return f"it has too little free {name}"
        leaving = [each for each in ours if each.gpu_count > spare]
        return self._volume_obstacle(pod, machine) or self._pod_obstacle(pod, machine, leaving)

    def _others_on(self, machine: KubeMachine, pod: Pod) -> list[Pod]:
        return [p for p in self._cluster.pods_on[machine.name].values() if p.uid != pod.uid]

    # Affinity, anti-affinity and topology spread

    def _pod_obstacle(self, pod: Pod, machine: KubeMachine, leaving: Sequence[Pod]) -> str:
        cluster = self._cluster
        for term in pod.rules.anti_affinity:
            gone = sum(_term_selects(term, pod, each, cluster) for each in leaving)
            if self._by_domain(term, pod)[machine.labels.get(term["topologyKey"], "")] > gone:
                return "its podAntiAffinity rules it out"
        placed = [
            (each, cluster.machines.get(cluster.machine_of[each.uid]))
            for each in cluster.repelling.values()
            if each.uid != pod.uid and each not in leaving
        ]
        for other, there in [*placed, *((each, at) for each, at, _ in self._added)]:
            for term in other.rules.anti_affinity:
                domain = machine.labels.get(key := term["topologyKey"])
                is_near = there and domain and there.labels.get(key) == domain
                if is_near and _term_selects(term, other, pod, cluster):
                    return "another pod's podAntiAffinity rules it out"
        for term in pod.rules.affinity:
            counts, domain = self._by_domain(term, pod), machine.labels.get(term["topologyKey"])
            is_first = not counts.total() and _term_selects(term, pod, pod, cluster)
            if domain is None or not (counts[domain] or is_first):
                return "its podAffinity rules it out"
        if not all(self._is_spread(each, pod, machine, leaving) for each in pod.rules.spread):
            return "its topologySpreadConstraints rule it out"
        return ""

    def _is_spread(
        self, rule: Json, pod: Pod, machine: KubeMachine, leaving: Sequence[Pod]
    ) -> bool:
        cluster, key = self._cluster, rule["topologyKey"]
        if key not in machine.labels:
            return False
        counted, by_domain = self._by_machine(rule, pod), Counter[str]()
        for each in cluster.machines.values():
            is_selected = rule.get("nodeAffinityPolicy") == "Ignore" or selects(pod, each)
            is_tainted = rule.get("nodeTaintsPolicy") == "Honor" and closed_to(
                pod.rules.tolerations, each, cluster.settings
            )
            if key in each.labels and is_selected and not is_tainted:
                by_domain[each.labels[key]] += counted[each.name]
        domain = machine.labels[key]
        by_domain[domain] -= sum(_term_selects(rule, pod, each, cluster) for each in leaving)
        fewest = min(by_domain.values()) if len(by_domain) >= rule.get("minDomains", 1) else 0
        skew = by_domain[domain] + _term_selects(rule, pod, pod, cluster) - fewest
        return bool(skew <= rule["maxSkew"])

    def _by_machine(self, term: Json, pod: Pod) -> Counter[str]:
        cluster, key = self._cluster, (id(term), pod.namespace)
        if key not in self._matches:
            counts = Counter(
                machine
                for uid, machine in cluster.machine_of.items()
                if uid != pod.uid and _term_selects(term, pod, cluster.pods[uid], cluster)
            )
            counts.update(m.name for p, m, _ in self._added if _term_selects(term, pod, p, cluster))
            self._matches[key] = (lambda other: _term_selects(term, pod, other, cluster), counts)
        return self._matches[key][1]

    def _by_domain(self, term: Json, pod: Pod) -> Counter[str]:
        counts = Counter[str]()
        for name, count in self._by_machine(term, pod).items():
            machine = self._cluster.machines.get(name)
            if machine and (domain := machine.labels.get(term["topologyKey"])):
                counts[domain] += count
        return counts

    # Volumes and resource claims

    def _volume_obstacle(self, pod: Pod, machine: KubeMachine) -> str:
        for name in pod.device_claims:
            claim = self._cluster.get("resourceclaims", pod.namespace, name) or {}
            allocation = claim.get("status", {}).get("allocation", {})
            if not matches_node(allocation.get("nodeSelector"), machine):
                return f"its claim {name} is allocated elsewhere"
        try:
            self._bind_volumes(pod, machine)
        except NoRoom as lack:
            return str(lack)
        return ""

    def _bind_volumes(self, pod: Pod, machine: KubeMachine) -> tuple[tuple[str, str], ...]:
        if not pod.volume_claims or "persistentvolumeclaims" in self._cluster.unavailable:
            return ()
        chosen = {
            claim: (volume, placement.machine)
            for _, _, placement in self._added
            for claim, volume in placement.volumes
        }
        bindings: dict[str, str] = {}
        for name in pod.volume_claims:
            claim = self._cluster.get("persistentvolumeclaims", pod.namespace, name)
            if claim is None or "deletionTimestamp" in claim["metadata"]:
                raise NoRoom(f"its claim {name} does not exist")
            if "ReadWriteOncePod" in claim["spec"].get("accessModes", ()):
                self._check_unused(name, pod)
            selected = claim["metadata"].get("annotations", {}).get(SELECTED_NODE, "")
            volume, node = chosen.get(name, (claim["spec"].get("volumeName", ""), selected))
            if volume:
                is_there = _reaches(self._cluster.get("persistentvolumes", "", volume), machine)
            elif node:
                is_there = node == machine.name
            else:
                taken = {each for each, _ in chosen.values()} | set(bindings.values())
                bindings[name], is_there = self._find_volume(claim, machine, taken), True
            if not is_there:
                raise NoRoom(f"the volume of its claim {name} is elsewhere")
        return tuple(bindings.items())

    def _check_unused(self, claim: str, pod: Pod) -> None:
        for other in (self._cluster.pods[uid] for uid in self._cluster.machine_of):
            is_user = other.namespace == pod.namespace and claim in other.volume_claims
            if is_user and other.uid != pod.uid:
                raise NoRoom(f"pod {other.name} is using its claim {claim}")

    def _find_volume(self, claim: Json, machine: KubeMachine, taken: set[str]) -> str:
        """The smallest that will do, or an empty name if one can be made there."""
        cluster, name = self._cluster, claim["metadata"]["name"]
        kind = cluster.get("storageclasses", "", claim["spec"].get("storageClassName", "")) or {}
        if kind.get("volumeBindingMode") != "WaitForFirstConsumer":
            raise NoRoom(f"its claim {name} is not bound yet")
        claims = cluster.objects["persistentvolumeclaims"].values()
        taken = taken | {each["spec"].get("volumeName") for each in claims}
        volumes = [
            (requested(each["spec"]["capacity"])["storage"], each["metadata"]["name"])
            for each in cluster.objects["persistentvolumes"].values()
            if each["metadata"]["name"] not in taken
            and _satisfies(each, claim)
            and _reaches(each, machine)
        ]
        if volumes:
            return str(min(volumes)[1])
        topologies = [
            {"matchExpressions": each["matchLabelExpressions"]}
            for each in kind.get("allowedTopologies", ())
        ]
        is_allowed = not topologies or matches_node({"nodeSelectorTerms": topologies}, machine)
        if kind["provisioner"] == _NO_PROVISIONER or not is_allowed:
            raise NoRoom(f"it has no volume for its claim {name}")
        return ""


def _has_pod_slot(pod: Pod, machine: KubeMachine, present: Sequence[Pod]) -> bool:
    """A submitted job without GPUs leaves a slot for each GPU."""
    if pod.is_submitted and not pod.gpus:
        taken = sum(not each.gpus for each in present) + sum(machine.installed_gpus.values())
        return taken < machine.allocatable[PODS]
    return len(present) < machine.allocatable[PODS]


def _supply(machine: KubeMachine, resource: str) -> int:
    return 1 if resource.startswith(HOST_PORT) else machine.allocatable[resource]


def _most_held(pods: Sequence[Pod], resource: str, gpus: int) -> int:
    """The most of the resource that some of these pods hold, with at most this many GPUs."""
    best = [0] * (gpus + 1)
    for pod in pods:
        for room in range(gpus, pod.gpu_count - 1, -1):
            best[room] = max(best[room], best[room - pod.gpu_count] + pod.needs[resource])
    return best[gpus]


def _reaches(volume: Json | None, machine: KubeMachine) -> bool:
    affinity = (volume or {"spec": {}})["spec"].get("nodeAffinity", {})
    return matches_node(affinity.get("required"), machine)


def _satisfies(volume: Json, claim: Json) -> bool:
    has, wants, metadata = volume["spec"], claim["spec"], claim["metadata"]
    reserved_for = has.get("claimRef", metadata)
    return (
        volume.get("status", {}).get("phase") == "Available"
        and all(reserved_for.get(key) == metadata[key] for key in ("namespace", "name"))
        and all(has.get(key) == wants.get(key) for key in ("storageClassName", "volumeMode"))
        and set(wants.get("accessModes", ())) <= set(has.get("accessModes", ()))
        and requested(has["capacity"]) >= requested(wants["resources"]["requests"])
        and matches_labels(wants.get("selector", {}), volume["metadata"].get("labels", {}))
    )


# Whole groups


def assign(cluster: Cluster, pods: Sequence[Pod], gpus: Mapping[str, int]) -> dict[str, Placement]:
    """Share out a run's GPUs on each machine among its pods. Neighbours by name stay together."""
    if gone := gpus.keys() - cluster.machines.keys():
        raise NoRoom(f"Node {min(gone)} is gone.")
    trial, left, problems = Trial(cluster), dict(gpus), []
    machines = [cluster.machines[name] for name in gpus]

    def candidates(pod: Pod) -> Iterator[KubeMachine]:
        for machine in machines:
            if left[machine.name] >= pod.gpu_count:
                if obstacle := trial.obstacle(pod, machine):
                    problems.append(f"Pod {pod.title} cannot go to {machine.name}: {obstacle}.")
                else:
                    yield machine

    choices = {pod.rules: sum(selects(pod, each) for each in machines) for pod in pods}
    order = sorted(pods, key=lambda p: (choices[p.rules], -p.gpu_count, len(p.name), p.name))
    placed: list[Placement] = []
    searches = [candidates(order[0])]
    for _ in range(_TRIES_FOR_EACH_POD * len(order)):
        if machine := next(searches[-1], None):
            left[machine.name] -= order[len(placed)].gpu_count
            placed.append(trial.add(order[len(placed)], machine))
            if len(placed) == len(order):
                return {pod.uid: each for pod, each in zip(order, placed, strict=True)}
            searches.append(candidates(order[len(placed)]))
        elif placed:
            searches.pop()
            trial.undo()
            left[placed.pop().machine] += order[len(placed)].gpu_count
        else:
            break
    raise NoRoom(problems[0] if problems else "Its pods ask for more GPUs than it was given.")


def place_anywhere(cluster: Cluster, pod: Pod) -> Placement:
    """For a pod without GPUs, such as a launcher. It keeps away from GPUs if it can."""
    trial = Trial(cluster)
    for machine in sorted(
        cluster.machines.values(), key=lambda m: (bool(m.installed_gpus), m.name)
    ):
        is_tolerated = all(tolerates(pod.rules.tolerations, taint) for taint in machine.taints)
        if is_tolerated and machine.drain_note is None and not trial.obstacle(pod, machine):
            return trial.add(pod, machine)
    raise NoRoom(f"No node has room for pod {pod.name}.")


def count_room(
    cluster: Cluster, roles: Sequence[Sequence[Pod]], machines: Sequence[Sequence[KubeMachine]]
) -> tuple[list[Counter[str]], Counter[str]]:
    """How many pods of each role each of its machines can take, and the obstacles that were met.

    It adds pods until no more fit, so any of these places can be used together.
    """
    trial, obstacles = Trial(cluster), Counter[str]()
    is_alone = sum(map(len, roles)) == 1
    counts = [Counter[str]() for _ in roles]
    queues = [deque(each) for each in machines]
    while any(queues):
        for pods, queue, count in zip(roles, queues, counts, strict=True):
            pod = pods[count.total() % len(pods)]
            if pod.rules.spread and not is_alone and count.total() == len(pods):
                queue.clear()  # Only the whole of a spread is sure to be even.
            for _ in range(len(queue)):
                machine = queue.popleft()
                gpus = sum(machine.allocatable[name] for name in pod.gpus)
                if (count[machine.name] + 1) * pod.gpu_count > gpus:
                    continue
                if obstacle := trial.lasting_obstacle(pod, machine):
                    obstacles[obstacle] += 1
                    queue.extend([machine] if pod.rules.spread and not is_alone else ())
                    continue
                count[machine.name] += 1
                if not is_alone:
                    trial.add(pod, machine)
                    queue.append(machine)
                    break
            else:
                queue.clear()
    return counts, obstacles
