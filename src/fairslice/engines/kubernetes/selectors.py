"""Whether labels match a selector, and tolerations a taint, as Kubernetes decides it."""

from collections.abc import Iterable, Mapping, Sequence

from fairslice.engines.kubernetes.cluster import CORDON_TAINT, KubeMachine, Taint
from fairslice.engines.kubernetes.pods import Pod
from fairslice.engines.kubernetes.settings import ClusterSettings, Json


def _holds(expression: Json, facts: Mapping[str, str]) -> bool:
    value, values = facts.get(expression["key"]), expression.get("values") or []
    match expression.get("operator", "In"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0


def matches_labels(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """An empty selector matches everything, and a missing one nothing."""
    return (
        selector is not None
        and all(labels.get(key) == value for key, value in selector.get("matchLabels", {}).items())
        and all(_holds(each, labels) for each in selector.get("matchExpressions", ()))
    )


def matches_node(selector: Json | None, machine: KubeMachine) -> bool:
    def matches(term: Json) -> bool:
        tests = [(each, machine.labels) for each in term.get("matchExpressions", ())]
        tests += [(each, {"metadata.name": machine.name}) for each in term.get("matchFields", ())]
        return bool(tests) and all(_holds(*test) for test in tests)

    return not selector or any(map(matches, selector["nodeSelectorTerms"]))


def selects(pod: Pod, machine: KubeMachine) -> bool:
    return matches_labels({"matchLabels": pod.rules.selector}, machine.labels) and matches_node(
        pod.rules.node_affinity, machine
    )


def tolerates(tolerations: Iterable[Json], taint: Taint) -> bool:
    return any(
        each.get("effect", "") in ("", taint.effect)
        and each.get("key", "") in ("", taint.key)
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.value)
        for each in tolerations
    )


def is_gpu_taint(taint: Taint, settings: ClusterSettings) -> bool:
    """Clouds put one on GPU nodes, to keep off the pods that need no GPU."""
    return taint.effect == "NoSchedule" and settings.is_gpu(taint.key)


def closed_to(tolerations: Sequence[Json], machine: KubeMachine, settings: ClusterSettings) -> str:
    """Why a pod with GPUs and these tolerations may not start there. Empty if it may."""
    for taint in machine.taints:
        if not (is_gpu_taint(taint, settings) or tolerates(tolerations, taint)):
            return "it is cordoned" if taint.key == CORDON_TAINT else f"it has the taint {taint}"
    return ""
