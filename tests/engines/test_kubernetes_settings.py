import pytest

from fairslice.engines.kubernetes.cluster import Taint
from fairslice.engines.kubernetes.selectors import tolerates
from fairslice.engines.kubernetes.settings import read_settings
from fairslice.model.errors import InvalidInput


def settings_of(tmp_path, text):
    (tmp_path / "cluster.yaml").write_text(text)
    return read_settings(tmp_path / "cluster.yaml")


def test_a_job_runs_in_the_namespace_of_its_nearest_budget(tmp_path):
    settings = settings_of(tmp_path, "namespaces: {wide: olmo, narrow: [olmo/evals]}")
    budgets = ["olmo/pretrain", "olmo/evals/daily", "olmo2", None]
    assert list(map(settings.namespace_for, budgets)) == ["wide", "narrow", "default", "default"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("namespace: Team_A", "no Kubernetes name"),
        ("resources: gpu", "no extended resource"),
        ("drain_on: [Hot=maybe]", "CONDITION=False"),
        ("scheduler_name: default-scheduler", "stock scheduler"),
        ("proxies: {image: haproxy}", "give the namespace"),
        ("proxies: {namespace: default}", "jobs run in that namespace"),
        ("namepsaces: {}", "namespaces"),
    ],
)
def test_bad_settings_are_refused_with_their_line(tmp_path, text, complaint):
    with pytest.raises(InvalidInput, match=complaint) as refusal:
        settings_of(tmp_path, text)
    assert "cluster.yaml" in str(refusal.value)


def test_a_toleration_must_match_key_value_and_effect():
    taint = Taint("team", "vision", "NoSchedule")
    assert tolerates([{"key": "team", "value": "vision"}], taint)
    assert tolerates([{"operator": "Exists"}], taint)
    assert not tolerates([{"key": "team", "value": "speech"}], taint)
    assert not tolerates([{"key": "team", "operator": "Exists", "effect": "NoExecute"}], taint)


def test_a_template_gives_submitted_pods_no_deadline(tmp_path, caplog):
    text = "templates: {default: {spec: {activeDeadlineSeconds: 60, hostIPC: true}}}"
    assert settings_of(tmp_path, text).template("any").spec == {"hostIPC": True}
    assert "activeDeadlineSeconds" in caplog.text
