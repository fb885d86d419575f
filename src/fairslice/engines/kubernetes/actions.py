"""The edits that start a run's pods, and those that stop them."""

from collections.abc import Container, Sequence

from fairslice.engines.kubernetes import edits, manifests
from fairslice.engines.kubernetes import pods as names
from fairslice.engines.kubernetes.cluster import Cluster
from fairslice.engines.kubernetes.edits import ApiCall, Comparison, Edit
from fairslice.engines.kubernetes.nodes import NodeTable, gpus_by_machine, machine_name
from fairslice.engines.kubernetes.owners import JOB, UNTIL_STOPPED, Owner
from fairslice.engines.kubernetes.placement import NoRoom, assign, depends_on_other_pods
from fairslice.engines.kubernetes.pods import Pod
from fairslice.engines.kubernetes.runs import Failure, KubernetesRun, cannot_start, delay
from fairslice.engines.kubernetes.selectors import matches_labels
from fairslice.execution.events import RunGuarded
from fairslice.execution.run_states import STOPS_BY_POLICY
from fairslice.model.runs import Cause
from fairslice.model.units import SECOND, Millis, format_duration

_ROOM_TIMEOUT = 3 * SECOND
"""The scheduler's picture of the cluster can be a moment ahead of ours."""
_BINDING_TIMEOUT = 12 * SECOND
"""kube-scheduler waits up to 10 seconds before it tries a pod again."""
_NOT_ITS_FAULT = (*STOPS_BY_POLICY, Cause.NODE_FAILED, Cause.REFUSED)
_STOP = "stop"


# Starting


def start(run: KubernetesRun, cluster: Cluster, table: NodeTable, now: Millis) -> Comparison:
    """No pod is released until all exist and all have room, so that no gang starts in part."""
    for words in run.refusals.values():
        cause = Cause.REFUSED if "exceeded quota" in words else Cause.NEVER_STARTED
        return run.fail(Failure(cause, f"Kubernetes refused its pod: {words}", node_at_fault=False))
    for pod in run.workers:
        if pod.status.unschedulable and run.waited("binding", now) > _BINDING_TIMEOUT:
            words = f"kube-scheduler would not bind its pod {pod.title}: {pod.status.unschedulable}"
            return run.fail(Failure(Cause.REFUSED, words))
    try:
        if run.assignment.job.origin:
            wanted = _place_own_pods(run, cluster)
        else:
            wanted = _make_pods(run, cluster, table)
    except NoRoom as lack:
        if run.waited("room", now) > _ROOM_TIMEOUT:
            # Two jobs of one cycle may want the same device. That is not held against the node.
            is_contest = any(depends_on_other_pods(pod, cluster) for pod in run.workers)
            return run.fail(Failure(Cause.REFUSED, str(lack), node_at_fault=not is_contest))
        return Comparison(is_timed=True)
    return Comparison(edits=wanted, is_timed=not run.is_placed)


def send_code(run: KubernetesRun) -> Comparison:
    """The command of a pod with a snapshot waits for it."""
    if words := run.refusals.get(edits.SEND_CODE):
        detail = f"Its snapshot could not be copied into its image ({words})."
        return run.fail(Failure(Cause.NEVER_STARTED, detail, node_at_fault=False))
    archive = run.assignment.launch.archive
    pods = [pod for pod in run.pods_without_code if pod.status.started_at and pod.is_live]
    return Comparison(edits=[edits.send_code(pod, archive, run.token) for pod in pods])


def release_members(run: KubernetesRun, cluster: Cluster) -> list[Edit]:
    """Workers go where they have been given room. Helpers follow once those are there."""
    job_id, number = run.key
    annotations = {names.RUN: run.token, names.STATUS: f"Job {job_id}, run {number}."}
    wanted = []
    for pod in [pod for pod in run.pods.values() if pod.is_waiting]:
        if pod.uid in run.placements or (run.is_placed and not pod.gpus):
            try:
                wanted.append(edits.release(pod, run.placements.get(pod.uid), cluster, annotations))
            except NoRoom:
                continue
    return wanted


def _place_own_pods(run: KubernetesRun, cluster: Cluster) -> list[Edit]:
    workers, left = run.workers, gpus_by_machine(run.parts)
    # If the job became smaller in the moment of its start, the rest is given back afterwards.
    is_short = sum(pod.gpu_count for pod in workers) < sum(left.values())
    if not workers or (
        is_short and not all(pod.is_waiting for pod in workers) and not run.placements
    ):
        raise NoRoom("Its pods are not all there.")
    if not run.placements and (waiting := [pod for pod in workers if pod.is_waiting]):
        for pod in workers:
            if (machine := cluster.machine_of.get(pod.uid)) in left:
                left[machine] -= pod.gpu_count
        _reserve(run, waiting, left, cluster)
    run.is_placed = all(pod.node for pod in workers)
    return release_members(run, cluster)


def _reserve(
    run: KubernetesRun, pods: Sequence[Pod], gpus: dict[str, int], cluster: Cluster
) -> None:
    placements = assign(cluster, pods, gpus)
    for pod in pods:
        run.placements[pod.uid] = placements[pod.uid]
        cluster.assume(pod, placements[pod.uid].machine)


def _make_pods(run: KubernetesRun, cluster: Cluster, table: NodeTable) -> list[Edit]:
    assignment, nodes = run.assignment, sorted(run.parts)
    by_name = {pod.name: pod for pod in run.pods.values()}
    found = [by_name.get(manifests.pod_name(assignment.run, rank)) for rank in range(len(nodes))]
    pods = [pod for pod in found if pod]
    namespace = pods[0].namespace if pods else cluster.settings.namespace_for(assignment.budget)
    if gone := [name for name in nodes if name not in table.nodes]:
        raise NoRoom(f"Node {gone[0]} is gone.")
    wanted = []
    for rank in [rank for rank, pod in enumerate(found) if pod is None]:
        resource, gpus = table.resources[nodes[rank]], run.parts[nodes[rank]].gpus
        if gpus and cluster.settings.is_claimed(resource):
            template = manifests.claim_template_for(resource, gpus)
            wanted.append(edits.create("resourceclaimtemplates", namespace, template, run.token))
        manifest = manifests.pod_for(assignment, rank, resource, namespace, cluster)
        wanted.append(edits.create("pods", namespace, manifest, run.token))
    if wanted or not all(map(cluster.has_all_claims, pods)):
        return wanted

    for pod, node in zip(pods, nodes, strict=True):
        if pod.is_waiting and pod.uid not in run.placements:
            _reserve(run, [pod], {machine_name(node): pod.gpu_count}, cluster)
    run.is_placed = all(pod.node for pod in pods)
    leader, *others = pods
    if leader.is_waiting:
        release = edits.release(leader, run.placements[leader.uid], cluster, {names.RUN: run.token})
        if assignment.launch.environment:
            secret = manifests.secret_for(assignment, pods)
            release = edits.create("secrets", namespace, secret, run.token).followed_by(release)
        return [release]
    annotations = {names.RUN: run.token, names.LEADER: leader.status.address}
    return [
        edits.release(pod, run.placements[pod.uid], cluster, annotations)
        for pod in others
        if pod.is_waiting and leader.status.address
    ]


# Stopping


def stop(run: KubernetesRun, cluster: Cluster, now: Millis) -> Comparison:
    job, cause = run.assignment.job, run.stop_cause
    if cause is Cause.NEVER_STARTED and not run.failure:
        late = [pod for pod in run.workers if not pod.status.started_at]
        if late:
            run.failure = cannot_start(late[0])
        elif run.pods_without_code:
            words = "Its snapshot could not be copied in. An admin must allow exec into its pods."
            run.failure = Failure(Cause.NEVER_STARTED, words)
    changes = Comparison(edits=_return_unstarted(run, cluster) if job.origin else [])
    # After a failure of its own or a deletion by its owner, what becomes of helpers is not ours.
    leaves_helpers = run.failure is not None and cause not in _NOT_ITS_FAULT
    pods = [
        pod for pod in (run.workers if leaves_helpers else run.pods.values()) if not pod.is_over
    ]
    pods = [pod for pod in pods if run.must_kill or not (pod.is_leaving or _is_failing(pod))]
    if not pods:
        return changes
    if reason := _held_back(run, pods, cluster, now):
        changes += delay(run, reason, now)
        return changes
    cluster.stopping.update(pod.uid for pod in pods)

    why = (run.failure and run.failure.detail) or f"({cause})".replace("_", " ")
    words = f"Job {job.id} is being stopped. {why}"
    changes.edits.append(_stop_pods(run, pods, words, cluster, now))
    if job.origin:
        changes.edits += [edits.post_event(pod, "Stopping", words, cluster, now) for pod in pods]
    return changes


def _is_failing(pod: Pod) -> bool:
    return pod.is_stopped and pod.time_limit == SECOND


def _return_unstarted(run: KubernetesRun, cluster: Cluster) -> list[Edit]:
    """People's own pods that never reached a node can wait for the job's next run."""
    wanted = []
    for pod in list(run.pods.values()) if run.stop_cause in _NOT_ITS_FAULT else ():
        raw = cluster.get("pods", pod.namespace, pod.name) or {}
        if pod.is_waiting and pod.uid not in run.placements:
            del run.pods[pod.uid]
            cluster.set_run(pod, None)
        elif pod.is_live and "spec" in raw and names.NODE in pod.annotations:
            wanted.append(edits.gate_again(pod, raw, cluster.settings.gate))
            cluster.stopping.add(pod.uid)
    return wanted


def _held_back(run: KubernetesRun, pods: Sequence[Pod], cluster: Cluster, now: Millis) -> str:
    """A disruption budget delays the whole stop, but not for ever, or it could keep GPUs."""
    notice, timeout = run.notice, cluster.settings.disruption_timeout
    if not notice or run.failure or run.must_kill or notice.cause not in STOPS_BY_POLICY:
        return ""
    has_begun = any(pod.uid in cluster.stopping or pod.is_stopped for pod in run.pods.values())
    if has_begun or now >= (notice.notice_at or 0) + timeout:
        return ""
    if budget := _violated_budget(pods, cluster):
        return (
            f"The PodDisruptionBudget {budget} delays its stop by up to {format_duration(timeout)}."
        )
    return ""


def watch_budgets(run: KubernetesRun, cluster: Cluster) -> Comparison:
    """The scheduler takes other victims first while a disruption budget would hold this one."""
    is_guarded = bool(_violated_budget(list(run.pods.values()), cluster))
    if is_guarded == run.is_guarded:
        return Comparison()
    run.is_guarded = is_guarded
    return Comparison([RunGuarded(run.key, is_guarded)])


def _violated_budget(pods: Sequence[Pod], cluster: Cluster) -> str:
    """The name of a PodDisruptionBudget that would not allow all of these to go now."""
    namespace, uids = pods[0].namespace if pods else "", {pod.uid for pod in pods}
    for budget in cluster.in_namespace("poddisruptionbudgets", namespace):
        if not any(matches_labels(budget["spec"].get("selector"), pod.labels) for pod in pods):
            continue
        healthy = {
            pod.uid
            for pod in cluster.pods.values()
            if pod.namespace == namespace and pod.status.is_ready and pod.is_live
            if not (pod.is_stopped or pod.uid in cluster.stopping)
            and matches_labels(budget["spec"].get("selector"), pod.labels)
        }
        if healthy & uids and len(healthy - uids) < budget.get("status", {}).get(
            "desiredHealthy", 0
        ):
            return f"{namespace}/{budget['metadata']['name']}"
    return ""


def _stop_pods(
    run: KubernetesRun, pods: Sequence[Pod], words: str, cluster: Cluster, now: Millis
) -> Edit:
    """A quota or a policy can forbid parts of this. After a refusal, the pods are only deleted."""
    cause, is_plain = run.stop_cause, _STOP in run.refusals
    is_for_good = _is_for_good(run)
    owners = [] if is_plain else _owners_to_suspend(run, cluster)
    # A job that cannot start must use up its retries, or its Job would try for ever.
    is_counted = cause is Cause.NEVER_STARTED or (is_for_good and cause is not Cause.CANCELLED)
    is_counted = (is_counted and not owners) or (run.failure is not None and cause is Cause.EXITED)
    marks, conditions, ends = list[ApiCall](), list[ApiCall](), list[ApiCall]()
    for pod in pods:
        raw = cluster.get("pods", pod.namespace, pod.name) or {}
        if "spec" in raw and names.NODE in pod.annotations and cause in _NOT_ITS_FAULT:
            continue  # It is being made again.
        if not (pod.is_stopped or pod.is_leaving):
            marks.append(edits.mark_call(pod, words, is_counted))
        if pod.node and cause in STOPS_BY_POLICY and not pod.status.disruption and not is_plain:
            conditions.append(edits.disruption_call(pod, words, now))
        if is_for_good and not (owners or is_plain) and _can_fail_in_place(run, pod):
            ends.append(edits.fail_call(pod))
        else:
            grace = 0 if run.must_kill else min(pod.grace, run.assignment.run.grace)
            ends.append(edits.delete_call(pod, grace))
    why = (
        f"Job {run.key.job_id} was stopped, and is not run again." if is_for_good else UNTIL_STOPPED
    )
    if cause is Cause.CANCELLED:
        why = f"Job {run.key.job_id} was cancelled."
    suspensions = [edits.suspend_call(owner, why) for owner in owners]
    # Whoever wrote a preStop hook has arranged for the notice already.
    notified = [p for p in pods if p.status.started_at and not (p.has_stop_hook or run.must_kill)]
    stages = [marks, conditions, suspensions, ends]
    variant = f"{run.must_kill} {is_plain} {cause is Cause.CANCELLED}"
    return Edit(_STOP, run.token, stages, variant, run.token, notified)


def _is_for_good(run: KubernetesRun) -> bool:
    """Whether the work that is being stopped must not start again by itself."""
    job, cause = run.assignment.job, run.stop_cause
    # On a silent node, it may have begun without our knowing.
    has_begun = run.has_begun or cause is Cause.NODE_FAILED
    is_stopped = cause in (*STOPS_BY_POLICY, Cause.NODE_FAILED, Cause.CANCELLED)
    return bool(job.origin) and not job.request.resumable and has_begun and is_stopped


def _can_fail_in_place(run: KubernetesRun, pod: Pod) -> bool:
    """Its controller would replace a deleted pod. After a failure, its own policy decides."""
    owner = pod.controller
    if not (owner and pod.node) or owner.keeps_replicas:
        return False
    # One on a silent node would never hear of the failure.
    return not (owner.is_batch_job and (run.must_kill or run.stop_cause is Cause.CANCELLED))


def _owners_to_suspend(run: KubernetesRun, cluster: Cluster) -> list[Owner]:
    """An operator would take a pod that exits with 0 on notice for finished work.

    It is the topmost owner, since a JobSet would resume its Jobs. A plain Job is only suspended
    when it is cancelled: it can be told not to count a pod, and keeps those that have succeeded.
    """
    cause = run.stop_cause
    is_cancelled = cause is Cause.CANCELLED and not run.failure
    if not (is_cancelled or cause in _NOT_ITS_FAULT):
        return []
    owners = {o.uid: o for pod in run.pods.values() if (o := cluster.top_owner(pod))}
    found = []
    for owner in [each for each in owners.values() if each.kind.can_suspend and not each.has_ended]:
        is_alone = owner.kind is not JOB and not has_other_work(owner, run.pods, cluster)
        if owner.kind.is_elastic:
            is_wanted = is_alone and (is_cancelled or _is_for_good(run))
        else:
            is_wanted = is_alone or is_cancelled
        found += [owner] * is_wanted
    return found


def has_other_work(owner: Owner, uids: Container[str], cluster: Cluster) -> bool:
    """Whether it has pods with GPUs in a run, beside these. To suspend it would stop them too."""
    others = (cluster.pods.get(uid) for uid in cluster.run_of if uid not in uids)
    return any(
        pod and pod.gpus and pod.is_live and not pod.is_stopped and cluster.top_owner(pod) is owner
        for pod in others
    )
