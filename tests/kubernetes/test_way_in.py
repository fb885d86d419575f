"""Shadow mode, the admission policy, and what the chart's account may do."""

import json

import pytest
import yaml

from fairslice.client import Conflict
from tests.support import kubernetes as k8s
from tests.support.kubernetes import STOCK, UNTIL_TOLD, eventually

ACCOUNT = f"system:serviceaccount:{k8s.RELEASE_NAMESPACE}:fairslice"


def may(*action):
    return k8s.try_kubectl("auth", "can-i", "--as", ACCOUNT, *action).stdout.startswith("yes")


def test_the_account_can_read_no_secret_and_change_no_other_namespace(chart):
    assert may("create", "pods", "--subresource=binding", "-n", "vision")
    assert not may("get", "secrets", "-n", "vision")
    assert not may("create", "pods", "--subresource=exec", "-n", "unmapped")
    assert not may("delete", "pods", "-n", "unmapped")
    assert not may("create", "pods", "-n", k8s.RELEASE_NAMESPACE)
    assert not may("delete", "nodes")


def test_the_charts_own_pods_are_admitted_as_restricted(chart):
    label = "pod-security.kubernetes.io/warn=restricted"
    k8s.kubectl("label", "--overwrite", "namespace", k8s.RELEASE_NAMESPACE, label)
    others = {"data": {"accessMode": "ReadWriteMany"}, "service": {"tlsSecret": "tls"}}
    others["publicUrl"] = "https://lab.example/gpus"
    for values in ({}, others | {"notificationChannelsSecret": "channels"}):
        workloads = [o for o in k8s.render(values) if o["kind"] in ("Deployment", "StatefulSet")]
        for each in workloads:
            each["metadata"]["name"] += "-trial"
        text = yaml.safe_dump_all(workloads)
        result = k8s.try_kubectl("create", "--dry-run=server", "-f", "-", stdin=text)
        assert (result.returncode, result.stderr, len(workloads)) == (0, "", 3)
    assert "--public-url=https://lab.example/gpus" in text


def test_only_pods_that_need_kube_scheduler_are_handed_to_it(on_cluster):
    def binder_of(gpus=1, **spec):
        pod = k8s.pod("vision", "trial", "true", gpus, **spec)
        return k8s.call("POST", k8s.path_of("pods", "vision"), pod, dryRun="All")["spec"][
            "schedulerName"
        ]

    def volume(**source):
        return {"volumes": [{"name": "a"} | source]}

    on_cluster()
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}
    handed_over = [
        volume(persistentVolumeClaim={"claimName": "a"}),
        volume(csi={"driver": "a.example.com"}),
        volume(iscsi={"targetPortal": "disks.invalid", "iqn": "iqn.2001-04.com.example:a"}),
        {"resourceClaims": [{"name": "a", "resourceClaimName": "a"}]},
        {"topologySpreadConstraints": [spread]},
        {"affinity": {"podAffinity": apart}},
        {"affinity": {"podAntiAffinity": apart}},
        {"gpus": 0},
    ]
    plain = [{}, volume(emptyDir={}), volume(secret={"secretName": "a"}), k8s.ON_NODE1]
    assert [binder_of(**each) for each in handed_over] == ["fairslice-binder"] * len(handed_over)
    assert [binder_of(**each) for each in plain] == ["fairslice"] * len(plain)


def test_shadow_mode_accounts_and_reports_with_no_right_to_write(on_cluster, values):
    in_shadow = k8s.render(values | {"shadow": True})
    k8s.kubectl("delete", "clusterrole", "fairslice-govern")
    k8s.apply(in_shadow)
    try:
        server = on_cluster("--shadow", scheduling="lookahead: 0, default_min_runtime: 1s")
        k8s.create(
            k8s.pod("vision", "brief", "sleep 2", 8, **STOCK),
            k8s.pod("vision", "first", UNTIL_TOLD, 8, **STOCK),
        )
        brief = server.finish(server.named("brief"))
        assert (brief.state, brief.budget, brief.gpus) == ("succeeded", "vision", 8)
        k8s.create(k8s.pod("unmapped", "nobodys", UNTIL_TOLD, 8, **STOCK))
        eventually(lambda: server.named("nobodys").state == "running")
        k8s.create(k8s.pod("speech", "starved", "true", 8, **STOCK))
        starved = server.named("starved")
        steps = [(step.action, step.name, step.for_job) for step in server.client.shadow().steps]
        assert steps == [("stop", "nobodys", starved.id), ("start", "starved", None)]
        k8s.create(k8s.pod("speech", "picky", "true", 1, nodeSelector={"a": "b"}, **STOCK))
        assert "suits its nodeSelector" in server.named("picky").reason
        k8s.delete("pods", "speech", "picky")
        assert "nobodys" in server.cli("shadow").stdout
        assert {b.path: b.used_gpu_seconds for b in server.client.budgets()}["vision"] >= 32
        with pytest.raises(Conflict, match="shadow"):
            server.client.cancel(starved.id)
        with pytest.raises(Conflict, match="shadow"):
            server.submit("true")
        server.kill()
        k8s.kubectl("delete", "pod", "nobodys", "-n", "unmapped")
        server.start()
        assert server.finish(starved).state == "succeeded"
        assert server.named("nobodys").state == "cancelled"
        assert len(server.everything()) == 5
        assert server.cli("export", "--out", "history").returncode == 0
    finally:
        k8s.apply(k8s.render(values))

    server.kill()
    server.arguments.remove("--shadow")
    server.start()
    assert (server.client.jobs(), sum(n.gpus_foreign for n in server.client.nodes())) == ([], 8)
    assert k8s.get("pods", "vision", "first")["status"]["phase"] == "Running"


def attempt(manifest, verb="create", *flags):
    result = k8s.try_kubectl(
        verb, "--dry-run=server", *flags, "-f", "-", stdin=json.dumps(manifest)
    )
    assert not result.returncode or "ValidatingAdmissionPolicy" in result.stderr
    return "refused" if result.returncode else "warned" if result.stderr else "admitted"


def with_variables(name, **fields):
    manifest = k8s.pod("vision", name, "true", 0, **STOCK)
    manifest["spec"]["containers"][0] |= fields
    return manifest


def test_the_admission_policy_warns_and_then_refuses_pods_that_dodge(on_cluster, values):
    every_gpu, claims = {"NVIDIA_VISIBLE_DEVICES": "all"}, [{"name": "a", "resourceClaimName": "a"}]
    k8s.create(
        k8s.manifest("v1", "ConfigMap", "vision", "old", data=every_gpu),
        k8s.manifest("v1", "Secret", "vision", "old", stringData=every_gpu),
        k8s.manifest("v1", "ConfigMap", "vision", "plain", data={"DEVICES": "all"}),
    )
    plain = {"configMapRef": {"name": "plain"}}
    dodgers = [
        k8s.pod("vision", "stock", "true", 1, **STOCK),
        k8s.pod("vision", "seated", "true", 1, nodeName="node1"),
        k8s.pod("vision", "ungated", "true", 1, schedulerName="fairslice-binder"),
        k8s.pod("vision", "claims", "true", 0, resourceClaims=claims, **STOCK),
        k8s.batch_job("unmapped", "job", k8s.pod_template("true", 1, **STOCK)),
        with_variables("env", env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]),
        with_variables("map", envFrom=[{"configMapRef": {"name": "old"}}]),
        with_variables("secret", envFrom=[{"secretRef": {"name": "old"}}]),
        with_variables("prefix", envFrom=[plain | {"prefix": "NVIDIA_VISIBLE_"}]),
        k8s.manifest("v1", "Secret", "vision", "new", stringData=every_gpu),
    ]
    honest = [
        k8s.pod("vision", "ours", "true", 1),
        k8s.pod("vision", "gated", "true", 1, schedulingGates=[k8s.GATE], **STOCK),
        with_variables("no-gpu", envFrom=[plain]),
        k8s.pod("kube-system", "exempt", "true", 1, **STOCK),
        k8s.manifest(
            "v1", "Secret", "vision", "new", stringData={"NVIDIA_VISIBLE_DEVICES": "void"}
        ),
    ]

    def set_mode(mode):
        objects = k8s.render(values | {"admission": {"mode": mode}})
        k8s.apply([each for each in objects if each["kind"].startswith("Validating")])

    try:
        set_mode("warn")
        eventually(lambda: attempt(dodgers[0]) == "warned")
        set_mode("enforce")
        for each in dodgers:
            eventually(lambda each=each: attempt(each) == "refused")
        assert {*map(attempt, honest)} == {"admitted"}

        held = k8s.create(honest[1])
        k8s.kubectl("create", "rolebinding", "e", "-n", "vision", "--clusterrole=edit", "--user=vi")
        held["spec"]["schedulingGates"] = []
        assert attempt(held, "replace", "--as=vi") == "refused"
        server = on_cluster()
        assert server.finish(server.named("gated")).state == "succeeded"
        assert server.finish(server.submit("true", env={"A": "b"})).state == "succeeded"
    finally:
        k8s.kubectl("delete", "validatingadmissionpolicybindings", "--all")
        k8s.delete("secrets", "vision", "old")
        eventually(lambda: attempt(dodgers[0]) == "admitted")
