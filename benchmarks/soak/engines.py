"""What the soak needs of each engine: its flags, its faults, and which runs really exist."""

import json
import os
import random
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import urllib3

from benchmarks.soak.faults import Fault, freeze, kill, processes, short_or_long
from fairslice.engines.slurm.script import script_for
from fairslice.engines.slurm.settings import read_settings
from fairslice.execution.unix_users import own_user_name
from tests.support import fork_server, slurm
from tests.support import kubernetes as k8s


class Engine:
    name: str
    nodes: int
    gpus_per_node = 8
    shell = "bash"
    slowness = 1
    """Jobs last, and are protected, this many times as long as on the local engine."""
    rounding_ms = 0
    """How coarse the times are that the cluster reports."""
    kill_wait_ms = 0
    """How long a run that has used up its grace may outlive the end that the cluster reports."""
    names_devices = True
    """Whether a number in CUDA_VISIBLE_DEVICES means the same GPU to all jobs of a node."""
    seconds_between_looks = 1.0
    flags: list[object]
    job_options: dict[str, Any]
    faults: list[Fault]

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    def unix_user(self, person: str) -> str:
        return own_user_name()

    def live_runs(self) -> set[str] | None:
        """Each as JOB-RUN, seen without asking fairslice. None if the cluster does not answer."""
        raise NotImplementedError

    def accounted_runs(self) -> dict[str, tuple[int, int]] | None:
        """The start and end of each run in the cluster's own accounts, if it keeps any."""
        return None


class Local(Engine):
    name, nodes, gpus_per_node, seconds_between_looks = "local", 3, 4, 0.25

    def __init__(self, folder: Path) -> None:
        self._run_folder = re.compile(re.escape(str(folder)) + r"/.*/runs/(\d+-\d+)\0$")
        self.flags = ["--virtual-nodes", f"gpu:{self.nodes}x{self.gpus_per_node}"]
        self.job_options = {"directory": folder, "inherit_env": False}
        self.faults = [
            Fault("supervisor killed", "supervisor", 25, self._kill_supervisor),
            Fault("supervisors frozen", "engine", 18, self._freeze_supervisors),
        ]

    def _supervisors(self) -> list[tuple[str, int]]:
        found = []
        for pid in psutil.pids():
            with suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
                if match := self._run_folder.search(file.read()):
                    found.append((match[1], pid))
        return found

    def live_runs(self) -> set[str]:
        return {run for run, _ in self._supervisors()}

    def _kill_supervisor(self, rng: random.Random) -> str | None:
        if not (found := self._supervisors()):
            return None
        run, pid = rng.choice(found)
        return kill(processes([pid])) and run

    def _freeze_supervisors(self, rng: random.Random) -> str | None:
        """All of them, or about half. Their jobs run on."""
        part = rng.choice([0.5, 1])
        chosen = [pid for _, pid in self._supervisors() if rng.random() < part]
        return freeze(processes(chosen), rng.uniform(0.2, 3))


class Slurm(Engine):
    """Inside the cluster of tests/slurm/cluster.sh."""

    name, nodes, slowness, rounding_ms, kill_wait_ms = "slurm", 4, 3, 1000, 20_000
    _NAME = re.compile(r"fairslice-(\d+)\.(\d+)-")

    def __init__(self, folder: Path) -> None:
        (settings := folder / "slurm.yaml").write_text(
            f"partitions: [gpu]\nheartbeat: {folder}/heartbeat\ncommand_timeout: 5s\n"
        )
        slurm.install_script(script_for(read_settings(settings)))
        self._began = time.strftime("%FT%T")
        self.flags = ["--engine", "slurm", "--engine-config", settings]
        self.job_options = {"directory": folder, "inherit_env": False}
        self.faults = [
            Fault("slurmctld frozen", "engine", 12, self._freeze_controller),
            Fault("slurmctld restarted", "engine", 5, self._restart_controller),
            Fault("slurmd killed", "supervisor", 12, self._kill_node_daemon),
        ]

    def unix_user(self, person: str) -> str:
        return person

    def live_runs(self) -> set[str] | None:
        listed = slurm.attempt("squeue", "-h", "-o", "%j")
        runs = {"-".join(each) for each in self._NAME.findall(listed.stdout)}
        return None if listed.returncode else runs

    def accounted_runs(self) -> dict[str, tuple[int, int]]:
        slurm.eventually(lambda: "DBD Agent queue size: 0" in slurm.run("sdiag"))
        text = slurm.run("sacct", "-aDXnP", "-S", self._began, "-o", "JobName,Start,End,NodeList")
        return {
            "-".join(name.groups()): (int(start) * 1000, int(end) * 1000)
            for job, start, end, nodes in (line.split("|") for line in text.splitlines())
            if (name := self._NAME.match(job)) and start.isdigit() and nodes != "None assigned"
        }

    def _freeze_controller(self, rng: random.Random) -> str | None:
        return freeze([psutil.Process(slurm.controller_pid())], short_or_long(rng))

    def _restart_controller(self, rng: random.Random) -> str:
        slurm.stop_controller()
        time.sleep(rng.uniform(0, 3))
        slurm.start_controller()
        return "slurmctld"

    def _kill_node_daemon(self, rng: random.Random) -> str:
        node = f"n{rng.randint(1, self.nodes)}"
        file = slurm.state_folder() / "spool" / f"{node}.pid"
        (daemon := psutil.Process(int(file.read_text()))).kill()
        daemon.wait()
        subprocess.run(["slurmd", "-N", node], check=True)
        slurm.eventually(lambda: file.read_text().strip() not in ("", str(daemon.pid)))
        return node


class Kubernetes(Engine):
    """Inside the cluster of tests/kubernetes/cluster.sh."""

    name, nodes, shell, slowness, rounding_ms = "kubernetes", 2, "sh", 3, 1000
    names_devices = False

    def __init__(self, folder: Path) -> None:
        fork_server.SERVER_MODULES += ("fairslice.engines.kubernetes.engine",)
        jobs = os.fspath(folder / "jobs")
        node = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        spec = {
            "volumes": [{"name": "soak", "hostPath": {"path": jobs}}],
            "containers": [{"env": [node], "volumeMounts": [{"name": "soak", "mountPath": jobs}]}],
        }
        (settings := folder / "cluster.yaml").write_text(
            json.dumps({"templates": {"default": {"spec": spec}}})
        )
        self.flags = ["--engine", "kubernetes", "--engine-config", settings]
        self.job_options = {"image": k8s.IMAGE}
        self.faults = [
            Fault("API server frozen", "engine", 12, self._freeze_api_server),
            Fault("API server killed", "engine", 2, self._restart_api_server),
            Fault("kubelet frozen", "supervisor", 8, self._freeze_kubelet),
            Fault("kubelet killed", "supervisor", 6, self._kill_kubelet),
        ]

    def live_runs(self) -> set[str] | None:
        try:
            pods = k8s.get("pods", "default")
        except (AssertionError, urllib3.exceptions.HTTPError):
            return None
        live = (pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed"))
        return {"-".join(pod["metadata"]["name"].split("-")[1:3]) for pod in live}

    def _freeze_api_server(self, rng: random.Random) -> str | None:
        return freeze([k8s.process_of("apiserver")], short_or_long(rng))

    def _restart_api_server(self, rng: random.Random) -> str:
        k8s.cluster_script("apiserver")
        return "apiserver"

    def _kubelets(self, rng: random.Random) -> list[psutil.Process]:
        """That of one node, unless it is starting again."""
        node = k8s.process_of(f"node{rng.randint(1, self.nodes)}")
        found = []
        for process in node.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (process.name() == "kubelet")
        return found

    def _freeze_kubelet(self, rng: random.Random) -> str | None:
        return freeze(self._kubelets(rng), short_or_long(rng))

    def _kill_kubelet(self, rng: random.Random) -> str | None:
        return kill(self._kubelets(rng))


ENGINES = {each.name: each for each in (Local, Slurm, Kubernetes)}
