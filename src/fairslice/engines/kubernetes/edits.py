"""The changes that fairslice makes in the cluster, as data. `writer` carries them out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self
from urllib.parse import quote

from fairslice.engines.kubernetes import pods as names
from fairslice.engines.kubernetes.cluster import (
    CORDON_TAINT,
    DRAIN_NOTE,
    RESERVED_TAINT,
    WATCHED,
    Cluster,
)
from fairslice.engines.kubernetes.owners import SUSPENDED, Owner
from fairslice.engines.kubernetes.placement import SELECTED_NODE, Placement, place_anywhere
from fairslice.engines.kubernetes.pods import Pod
from fairslice.engines.kubernetes.selectors import is_gpu_taint
from fairslice.engines.kubernetes.settings import Json
from fairslice.execution.events import EngineEvent
from fairslice.execution.outside import WaitingReason
from fairslice.model.units import MINUTE, SECOND, Millis, rfc3339

SEND_CODE = "send code to"
_API_PATHS = WATCHED | {
    "resourceclaimtemplates": WATCHED["resourceclaims"],
    "deployments": "/apis/apps/v1",
}
_EVENT_LIFE = 30 * MINUTE
_REWORDING_INTERVAL = 5 * MINUTE
_NOT_FOR_LACK_OF_NODES = ("refused", "group")


class ApiCall(NamedTuple):
    method: str
    path: str
    body: Json


@dataclass(frozen=True, slots=True)
class Edit:
    """It is asked for again until the cluster shows its effect, and made only once in a while."""

    action: str
    subject: str
    """The name of the object, or of the run."""
    stages: Sequence[Sequence[ApiCall]]
    """The calls of one stage are made together, once those before them have succeeded."""
    variant: str = ""
    """What tells it from another edit with the same action and subject."""
    run: str = ""
    """The token of the run that must learn of a refusal."""
    notified: Sequence[Pod] = ()
    """Their programs get the notice through exec, right after the last stage."""
    upload: tuple[Pod, bytes] | None = None
    """A snapshot's archive, which goes into that pod before the first stage."""
    is_urgent: bool = True
    repeat_after: Millis = 10 * SECOND

    def followed_by(self, other: "Edit") -> "Edit":
        return replace(other, stages=[*self.stages, *other.stages])


@dataclass(slots=True)
class Comparison:
    """What a comparison of the cluster with the wanted state calls for."""

    events: list[EngineEvent] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    is_timed: bool = False
    """It waits for time to pass, so it must be compared again soon even if nothing changes."""

    def __iadd__(self, other: Self) -> Self:
        self.events += other.events
        self.edits += other.edits
        self.is_timed |= other.is_timed
        return self


def path_of(kind: str, namespace: str, name: str = "") -> str:
    """Names come from users, and must stay one segment of the path."""
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    base = _API_PATHS.get(kind, "/api/v1")
    return f"{base}{scope}/{kind}/{quote(name, safe='')}".rstrip("/")


def pod_path(pod: Pod) -> str:
    return path_of("pods", pod.namespace, pod.name)


def whole_seconds(length: Millis) -> int:
    """Never zero: Kubernetes would drop the pod's record while its processes live on."""
    return max(1, -(-length // SECOND))


def _pod_edit(action: str, pod: Pod, *calls: ApiCall, run: str = "") -> Edit:
    return Edit(action, pod.name, [[call] for call in calls], variant=pod.uid, run=run)


def _patch(pod: Pod, metadata: Json, part: str = "", **rest: Json) -> ApiCall:
    body = {"metadata": {"uid": pod.uid} | metadata} | rest
    return ApiCall("PATCH", pod_path(pod) + part, body)


# Starting pods


def release(
    pod: Pod, placement: Placement | None, cluster: Cluster, annotations: Mapping[str, str]
) -> Edit:
    """Let a waiting pod run on that machine. Without one, a pod that needs no GPU goes anywhere."""
    run, calls = annotations.get(names.RUN, ""), list[ApiCall]()
    annotations = {**annotations, names.RELEASED_BY: cluster.settings.scheduler_name}
    if pod.has_binder:
        spec: Json = {"schedulingGates": None}
        if placement:
            annotations[names.NODE] = placement.machine
            spec |= _pinned(pod, placement.machine, cluster)
        return _pod_edit(
            "ungate", pod, _patch(pod, {"annotations": annotations}, spec=spec), run=run
        )

    # No kube-scheduler has the name that this pod gives, so fairslice does its work.
    placement = placement or place_anywhere(cluster, pod)
    cluster.assume(pod, placement.machine)
    if pod.has_gate:
        calls.append(_patch(pod, {}, spec={"schedulingGates": None}))
    for claim, volume in placement.volumes:
        chosen: Json = {"metadata": {"annotations": {SELECTED_NODE: placement.machine}}}
        path = path_of("persistentvolumeclaims", pod.namespace, claim)
        calls.append(ApiCall("PATCH", path, {"spec": {"volumeName": volume}} if volume else chosen))
    binding = {
        "metadata": {"name": pod.name, "uid": pod.uid, "annotations": annotations},
        "target": {"kind": "Node", "name": placement.machine},
    }
    return _pod_edit(
        "bind", pod, *calls, ApiCall("POST", f"{pod_path(pod)}/binding", binding), run=run
    )


def _pinned(pod: Pod, name: str, cluster: Cluster) -> Json:
    """While a pod has a gate, its node affinity may be narrowed and its tolerations added to."""
    machine, only = cluster.machines[name], {"key": "metadata.name", "operator": "In"}
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), only | {"values": [name]}]}
        for term in (pod.rules.node_affinity or {"nodeSelectorTerms": [{}]})["nodeSelectorTerms"]
        if term or not pod.rules.node_affinity
    ]
    keys = [taint.key for taint in machine.taints if is_gpu_taint(taint, cluster.settings)]
    keys += [RESERVED_TAINT] + [CORDON_TAINT] * (machine.drain_note is not None)
    added = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys]
    return {
        "affinity": {"nodeAffinity": {names.REQUIRED: {"nodeSelectorTerms": terms}}},
        "tolerations": pod.rules.tolerations + [t for t in added if t not in pod.rules.tolerations],
    }


def create(kind: str, namespace: str, manifest: Json, run: str) -> Edit:
    call = ApiCall("POST", path_of(kind, namespace), manifest)
    return Edit(f"create {kind}", manifest["metadata"]["name"], [[call]], variant=run, run=run)


def send_code(pod: Pod, archive: bytes, run: str) -> Edit:
    mark = _patch(pod, {"annotations": {names.HAS_CODE: "true"}})
    return replace(_pod_edit(SEND_CODE, pod, mark, run=run), upload=(pod, archive))


def gate_again(pod: Pod, raw: Json, gate: str) -> Edit:
    """A bare pod that kube-scheduler would not bind is made again, as it was before `release`."""
    spec = deepcopy(raw["spec"]) | {"schedulingGates": [{"name": gate}]}
    affinity = spec["affinity"]["nodeAffinity"]
    for term in affinity[names.REQUIRED]["nodeSelectorTerms"]:
        term["matchFields"].pop()
    if not any(any(term.values()) for term in affinity[names.REQUIRED]["nodeSelectorTerms"]):
        del affinity[names.REQUIRED]
    spec["tolerations"] = [t for t in spec["tolerations"] if t.get("key") != CORDON_TAINT]
    ours = (names.RUN, names.NODE, names.STATUS, names.RELEASED_BY)
    metadata = {k: raw["metadata"].get(k) for k in ("name", "labels", "ownerReferences")} | {
        "annotations": {k: v for k, v in raw["metadata"]["annotations"].items() if k not in ours}
    }
    again = ApiCall("POST", path_of("pods", pod.namespace), {"metadata": metadata, "spec": spec})
    return _pod_edit("gate again", pod, delete_call(pod, 0), again)


# Ending pods. Always gracefully, since a forced delete leaves the processes running.


def delete_call(pod: Pod, grace: Millis) -> ApiCall:
    options = {"gracePeriodSeconds": whole_seconds(grace), "preconditions": {"uid": pod.uid}}
    return ApiCall("DELETE", pod_path(pod), options)


def mark_call(pod: Pod, why: str, is_counted: bool) -> ApiCall:
    """Unless `is_counted`, its Job takes its end for neither a failure nor a success.

    The call fails if the pod has changed, since it may have ended by itself meanwhile.
    """
    metadata: Json = {"resourceVersion": pod.version, "annotations": {names.STOPPED: why}}
    if not is_counted:
        metadata["finalizers"] = [each for each in pod.finalizers if each != names.JOB_TRACKING]
    return _patch(pod, metadata)


def disruption_call(pod: Pod, why: str, now: Millis) -> ApiCall:
    condition = _condition("DisruptionTarget", "True", names.DISRUPTION_REASON, why, now)
    return _patch(pod, {}, "/status", status={"conditions": [condition]})


def fail_call(pod: Pod) -> ApiCall:
    """Its kubelet gives it notice and its grace, and marks it as failed whatever its exit code."""
    return _patch(pod, {}, spec={"activeDeadlineSeconds": 1})


def suspend_call(owner: Owner, why: str | None) -> ApiCall:
    """Without a reason, resume it."""
    policy: Json = {"suspend": why is not None}
    metadata = {"uid": owner.uid, "annotations": {SUSPENDED: why}}
    spec = {owner.kind.policy_key: policy} if owner.kind.policy_key else policy
    path = path_of(owner.kind.plural, owner.namespace, owner.name)
    return ApiCall("PATCH", path, {"metadata": metadata, "spec": spec})


def suspend(owner: Owner, why: str | None) -> Edit:
    action, stages = "resume" if why is None else "suspend", [[suspend_call(owner, why)]]
    return Edit(action, owner.name, stages, variant=owner.uid, repeat_after=SECOND)


def delete(pod: Pod, why: str = "") -> Edit:
    """With a reason, its Job does not count it."""
    marks = [mark_call(pod, why, is_counted=False)] if why and pod.controller else []
    return _pod_edit("delete", pod, *marks, delete_call(pod, pod.grace))


def remove_finalizer(pod: Pod) -> Edit:
    left = [each for each in pod.finalizers if each != names.FINALIZER]
    call = _patch(pod, {"resourceVersion": pod.version, "finalizers": left})
    return _pod_edit("remove finalizer", pod, call)


def end_unstarted(pod: Pod, phase: str, why: str) -> Edit:
    """The pod never runs, and its controller counts it like any other that ended so."""
    status = {"phase": phase, "reason": "NotRunAgain", "message": why}
    return _pod_edit(f"mark {phase}", pod, _patch(pod, {}, "/status", status=status))


# Telling people


def _stamp(now: Millis) -> str:
    return rfc3339(now)[:19] + "Z"


def _condition(kind: str, status: str, reason: str, message: str, now: Millis) -> Json:
    fields = {"type": kind, "status": status, "reason": reason, "message": message[:1000]}
    return fields | {"lastTransitionTime": _stamp(now)}


def post_event(pod: Pod, reason: str, message: str, cluster: Cluster, now: Millis) -> Edit:
    subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    body = {
        "metadata": {"generateName": f"{pod.name[:200].rstrip('.')}-"},
        "involvedObject": subject | {"apiVersion": "v1"},
        "type": "Normal" if reason == "Waiting" else "Warning",
        "reason": reason,
        "message": message[:1000],
        "source": {"component": cluster.settings.scheduler_name},
        "firstTimestamp": _stamp(now),
        "lastTimestamp": _stamp(now),
        "count": 1,
    }
    stages = [[ApiCall("POST", path_of("events", pod.namespace), body)]]
    variant = pod.uid + _wording(message)
    return Edit("event", pod.name, stages, variant, is_urgent=False, repeat_after=_EVENT_LIFE)


def _wording(text: str) -> str:
    """The counts and times in a reason change all the while."""
    return re.sub(r"\d+(\.\d+)?[a-z]?", "", text)


def explain(pods: Iterable[Pod], why: WaitingReason, cluster: Cluster, now: Millis) -> list[Edit]:
    """Say why they wait, where `kubectl describe` and autoscalers look."""
    is_refusal, edits = why.code == "refused", []
    text = f"fairslice will not run it. {why.text}" if is_refusal else why.text
    reason = "Waiting" if why.code in _NOT_FOR_LACK_OF_NODES else "Unschedulable"
    for pod in pods:
        shown, _, stamp = pod.annotations.get(names.STATUS, "").rpartition(" (")
        is_new = _wording(shown) != _wording(text)
        is_due = why.code in _NOT_FOR_LACK_OF_NODES or stamp < _stamp(now - _REWORDING_INTERVAL)
        if is_new:
            kind = "FailedScheduling" if is_refusal else "Waiting"
            edits.append(post_event(pod, kind, text, cluster, now))
        if shown != text and (is_new or is_due) and cluster.settings.governs(pod.namespace):
            # With the version, this cannot land on top of what the release says.
            annotations = {names.STATUS: f"{text} ({_stamp(now)[:16]}Z)"}
            metadata = {"resourceVersion": pod.version, "annotations": annotations}
            message = names.CONDITION_PREFIX + text
            status = {"conditions": [_condition("PodScheduled", "False", reason, message, now)]}
            stages = [[_patch(pod, metadata, "/status", status=status)]]
            edits.append(Edit("explain", pod.name, stages, pod.uid + pod.version, is_urgent=False))
    return edits


def warn(pod: Pod, text: str, cluster: Cluster, now: Millis) -> list[Edit]:
    note = _pod_edit("warn", pod, _patch(pod, {"annotations": {names.STATUS: text}}))
    return [note, post_event(pod, "ProtectionEnding", text, cluster, now)]


# Nodes


def cordon(machine: str, note: str | None) -> Edit:
    """Without a note, uncordon it."""
    body = {
        "metadata": {"annotations": {DRAIN_NOTE: note}},
        "spec": {"unschedulable": note is not None},
    }
    stages = [[ApiCall("PATCH", path_of("nodes", "", machine), body)]]
    return Edit("uncordon" if note is None else "cordon", machine, stages, repeat_after=SECOND)


def reserve(node: Json, is_reserved: bool) -> Edit:
    """Keep other schedulers' pods off a node, or let them back."""
    name, version = node["metadata"]["name"], node["metadata"]["resourceVersion"]
    taints = [each for each in node["spec"].get("taints", ()) if each["key"] != RESERVED_TAINT]
    taints += [{"key": RESERVED_TAINT, "effect": "NoSchedule"}] * is_reserved
    body = {"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}
    stages = [[ApiCall("PATCH", path_of("nodes", "", name), body)]]
    return Edit("taint" if is_reserved else "untaint", name, stages, version)
