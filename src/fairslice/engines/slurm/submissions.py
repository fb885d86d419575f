"""Jobs from `fairslice submit`. Each run is a Slurm job of its own, submitted as its owner."""

import os
import re
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fairslice.engines.slurm.cluster import SlurmSnapshot
from fairslice.engines.slurm.commands import Slurm, parse_integer
from fairslice.engines.slurm.jobs import QueueReader, SlurmRequest
from fairslice.engines.slurm.placement import Placer
from fairslice.engines.slurm.settings import SlurmSettings
from fairslice.execution.job_files import JobFolders, read_mark, remove_tree, with_mark
from fairslice.execution.launch import RENDEZVOUS_PORTS, Assignment, describe
from fairslice.execution.logs import segment_size
from fairslice.execution.run_states import Ending
from fairslice.execution.unix_users import UnixUser, find_unix_user
from fairslice.model.budgets import OWN_JOBS
from fairslice.model.errors import InvalidInput
from fairslice.model.jobs import Job
from fairslice.model.launch import Launch
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause, RunKey
from fairslice.model.units import DAY, MINUTE, NEVER, SECOND, Millis

_SLURMS_OWN = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "CUDA_VISIBLE_DEVICES")
_NO_GPUS_MARK = "fairslice: no GPUs"
"""From submitted.sh, which has then run nothing."""
PORT_SLOTS = 1000
"""Runs on one host have different slots, and so choose their ports from different lists."""
_REPLICA_PORTS = range(20_000, 30_000)
_NOTICE, _MEMBER, _BATCH_SCRIPT = (
    Path(__file__).with_name(name) for name in ("notice.sh", "member.sh", "submitted.sh")
)


_ANNOUNCE_PORT = """[ "$SLURM_NODEID" != 0 ] || echo "$fairslice_port" >%s
set -- "${@//'{port}'/$fairslice_port}\""""
_WITHOUT_GPUS = "export CUDA_VISIBLE_DEVICES=; echo 1000 >/proc/self/oom_score_adj"


class _FromSlurm(NamedTuple):
    """A value that is known only on the node, from this variable."""

    variable: str


def check_launch(launch: Launch) -> None:
    if launch.interactive:
        raise InvalidInput("On Slurm, get a shell with 'salloc --gpus 1' or 'srun --pty'.")
    if launch.image:
        raise InvalidInput("On Slurm a job has no --image. Start the container in its command.")
    find_unix_user(launch.unix_user)


def job_name(assignment: Assignment) -> str:
    run = assignment.run
    return f"fairslice-{run.job_id}.{run.number}-{run.assigned_at}"


def request_for(job: Job, user: str, budget: str | None, snapshot: SlurmSnapshot) -> SlurmRequest:
    """What its next run will ask of Slurm. It takes any time limit that covers its protection."""
    asked, cluster = job.request, snapshot.cluster
    # So that Slurm's own reports agree, where the person may use the budget's account.
    mapped = [name for name, path in cluster.settings.accounts.items() if path == budget]
    named = [name.lower() for name in (budget or "").split("/") if name not in ("", OWN_JOBS)]
    accounts = snapshot.accounting.accounts_of(user)
    account = next((name for name in (*mapped, *named[::-1]) if name in accounts), "")
    is_elastic = asked.max_gpus and not asked.planned
    pools = Counter[str]()
    for node in cluster.nodes.values() if is_elastic else ():
        pools[cluster.pool_of(node)] += node.capacity.gpus
    most = min(asked.max_gpus or 0, max(pools.values(), default=0))
    return SlurmRequest(
        user,
        account or snapshot.accounting.default_accounts.get(user, ""),
        tuple(name for name in cluster.settings.partitions if name in cluster.site.partitions),
        Resources(
            asked.gpus if is_elastic else job.size, asked.millicpus or 0, asked.memory_mib or 0
        ),
        min_time=max(MINUTE, job.protection + asked.grace),
        node_count=asked.node_count or 1,
        most_gpus=most if most > asked.gpus else 0,
    )


class Submissions:
    """The folder is shared with the nodes, and with a standby server."""

    def __init__(
        self, slurm: Slurm, settings: SlurmSettings, home: Path, max_log_bytes: int
    ) -> None:
        self._slurm, self._max_log_bytes = slurm, max_log_bytes
        self.files = JobFolders(settings.job_folder or home)
        self._runs = self.files.data_dir / "runs"
        self.keys: dict[str, RunKey] = {}
        """By Slurm's id. They outlast their runs, or those would be taken for sbatch jobs."""
        self.slots: dict[RunKey, int] = {}
        self.unanswered: dict[tuple[str, str], RunKey] = {}
        """By job name and user: a crash or a timeout may have hidden a job that sbatch made."""

    def load(self, live: set[RunKey], known_until: Millis) -> None:
        self.keys, self.unanswered = {}, {}
        for key, path in [*self._files("id").items(), *self._files("sent").items()]:
            if key not in live and path.stat().st_mtime * SECOND < known_until - DAY:
                path.unlink(missing_ok=True)
            elif (text := path.read_text()) and path.suffix == ".id":
                self.keys[text] = key
            elif text:
                name, _, user = text.partition(" ")
                self.unanswered[name, user] = key
        marks = {key: read_mark(self._file(key, "slot")) for key in live}
        self.slots = {key: int(mark) for key, mark in marks.items() if mark}

    def existing_runs(self) -> dict[RunKey, bool]:
        """Whether each is still in Slurm's queue. It changes nothing."""
        live = {job.id for job in QueueReader(self._slurm).read().values() if job.phase != "over"}
        return {key: path.read_text() in live for key, path in self._files("id").items()}

    def _files(self, kind: str) -> dict[RunKey, Path]:
        paths = self._runs.glob(f"*.*.{kind}")
        return {RunKey(*map(parse_integer, path.name.split(".")[:2])): path for path in paths}

    def submit(
        self,
        assignment: Assignment,
        each: Resources,
        slot: int,
        snapshot: SlurmSnapshot,
        placer: Placer,
    ) -> str:
        """Return Slurm's id. `each` is the least that it is to have on a node."""
        key, user = assignment.run.key, find_unix_user(assignment.launch.unix_user)
        request = request_for(assignment.job, user.name, assignment.budget, snapshot)
        if request.most_gpus:
            request = request._replace(most_gpus=assignment.run.gpus).at_largest
        partition, limit = _partition_for(assignment, request, snapshot, placer)
        # Protection will count from Slurm's start, which is a whole second.
        began = assignment.run.assigned_at // SECOND * SECOND
        protection = min(assignment.run.protection, limit)
        run = replace(assignment.run, assigned_at=began, protection=protection)
        self._make_files(replace(assignment, run=run), user)
        flags = _flags(assignment, each, partition, limit)
        flags += [f"--account={request.account}"] if request.account else []
        flags += [f"--output={self.files.log_folder(key)}/slurm.out"]
        self._file(key, "slot").write_text(str(slot))
        self.slots[key] = slot
        script = batch_script(
            self._file(key, "sh"), self.files.log_folder(key), self._max_log_bytes, slot
        )
        call = (job_name(assignment), user.name)
        if is_first := call not in self.unanswered:
            self._file(key, "sent").write_text(" ".join(call))
            self.unanswered[call] = key
        job_id = str(parse_integer(self._slurm.run("sbatch", *flags, stdin=script, user=user)))
        if self.store_id(key, job_id) and is_first:
            del self.unanswered[call]
            self._file(key, "sent").unlink()
        return job_id

    def store_id(self, key: RunKey, job_id: str) -> bool:
        """Return False if the disk is full. The next server then finds the job by its name."""
        self.keys[job_id] = key
        try:
            self._file(key, "id").write_text(job_id)
        except OSError:
            return False
        return True

    def port_of(self, key: RunKey) -> int | None:
        """The file is the job's own, so it must not be able to name any other port."""
        slot, said = self.slots.get(key), read_mark(self._file(key, "port")).strip()
        ports = () if slot is None else _REPLICA_PORTS[slot::PORT_SLOTS]
        return next((port for port in ports if str(port) == said), None)

    def give_notice(self, key: RunKey) -> None:
        if self._runs.is_dir() and not self.is_wrapped(key):
            self._file(key, "notice").touch()

    def is_wrapped(self, key: RunKey) -> bool:
        """Whether it runs under notice.sh. One that an older server started does not."""
        return self._file(key, "finished").exists()

    def with_mark(self, key: RunKey, ending: Ending) -> Ending:
        mark = read_mark(self._file(key, "finished"))
        if mark.strip() == _NO_GPUS_MARK:
            detail = "Slurm started it without its GPUs."
            return replace(ending, cause=Cause.REFUSED, detail=detail, node_at_fault=False)
        return with_mark(ending, mark)

    def forget(self, key: RunKey) -> None:
        self.slots.pop(key, None)
        for kind in ("sh", "notice", "finished", "slot", "port"):
            self._file(key, kind).unlink(missing_ok=True)
        if self._file(key, "own").exists():
            remove_tree(self._file(key, "own"))
        if self._file(key, "id").exists():
            self._file(key, "id").touch()

    def _file(self, key: RunKey, kind: str) -> Path:
        return self._runs / f"{key.job_id}.{key.number}.{kind}"

    def _make_files(self, assignment: Assignment, user: UnixUser) -> None:
        key = assignment.run.key
        logs = Path(self.files.log_folder(key))
        self.files.data_dir.mkdir(0o711, parents=True, exist_ok=True)
        for folder in (self._runs, self._runs.with_name("checkpoints"), *logs.parents[1::-1]):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711)
        for folder in (logs, self._file(key, "own")):
            folder.mkdir(0o700, exist_ok=True)
            os.chown(folder, user.uid, -1, follow_symlinks=False)
        # This folder is not the owner's, so no file can be swapped for a link.
        _write_for(user, self._file(key, "finished"), "")
        if assignment.launch.ports[:1] == [0]:
            _write_for(user, self._file(key, "port"), "")
        _write_for(user, self._file(key, "sh"), self._member_script(assignment, user))

    def _member_script(self, assignment: Assignment, user: UnixUser) -> str:
        key = assignment.run.key
        notice, finished = self._file(key, "own") / "notice", self._file(key, "finished")
        paths = self.files.prepare_run(assignment, user, str(notice), str(finished))
        launch = describe(assignment, paths, rendezvous_port=0)
        from_slurm = ("SLURM_NODEID", "{SLURM_GPUS_ON_NODE:-1}", "SLURM_LAUNCH_NODE_IPADDR")
        variables = launch.environment_for(user) | launch.torchrun_variables(
            *map(_FromSlurm, from_slurm)
        )
        for name in ("MASTER_PORT", "PET_MASTER_PORT"):
            if variables[name] == "0":
                variables[name] = _FromSlurm("fairslice_rendezvous")
        if picks_port := assignment.launch.ports[:1] == [0]:
            variables["PORT"] = _FromSlurm("fairslice_port")
        exports = (
            f'{name}="${value.variable}"'
            if isinstance(value, _FromSlurm)
            else shlex.quote(f"{name}={value}")
            for name, value in variables.items()
            if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not name.startswith(_SLURMS_OWN)
        )
        lead_time, grace = launch.notice.in_seconds()
        lines = [
            f"warning={launch.notice.warn_signal or ''} lead_time={lead_time} grace={grace}",
            f"FAIRSLICE_NOTICE_FILE={shlex.quote(paths.notice_file)}",
            f"FAIRSLICE_FINISHED_FILE={shlex.quote(paths.finished_file)}",
            "fairslice_rendezvous=$1 fairslice_port=$2",
            f"set -- {shlex.join(launch.command)}",
            "launch() {",
            *([_ANNOUNCE_PORT % shlex.quote(str(self._file(key, "port")))] if picks_port else []),
            *([] if assignment.run.gpus else [_WITHOUT_GPUS]),
            # A shell has read-only variables, and `command` survives those.
            *(f"command export {each} 2>/dev/null" for each in exports),
            f"umask {launch.umask:03o}",
            f"cd {shlex.quote(launch.directory)} || exit 127",
            'exec -- "$@"',
            "}",
        ]
        return "\n".join([_NOTICE.read_text(), *lines, _MEMBER.read_text()])


def batch_script(member_script: Path, log_folder: str, max_log_bytes: int, slot: int) -> str:
    values = {
        "member": member_script,
        "logs": log_folder,
        "segment": segment_size(max_log_bytes),
        "rendezvous_ports": " ".join(map(str, RENDEZVOUS_PORTS[slot::PORT_SLOTS])),
        "replica_ports": " ".join(map(str, _REPLICA_PORTS[slot::PORT_SLOTS])),
    }
    lines = (f"{name}={shlex.quote(str(value))}" for name, value in values.items())
    return "\n".join(["#!/bin/bash", *lines, _BATCH_SCRIPT.read_text()])


def _partition_for(
    assignment: Assignment, request: SlurmRequest, snapshot: SlurmSnapshot, placer: Placer
) -> tuple[str, Millis]:
    """The first that allows a long enough time limit, or else the longest. Also that limit."""
    asked, nodes, cluster = assignment.job.request, list(assignment.run.parts), snapshot.cluster
    need = asked.timeout + asked.grace if asked.timeout else NEVER

    def suitability(name: str) -> tuple[bool, bool, Millis]:
        has_nodes = all(name in cluster.nodes[node].partitions for node in nodes)
        rule = placer.rule_against(request, cluster.site.partitions[name], len(nodes))
        return has_nodes, not rule, min(placer.longest_time(request, name), need)

    partition = max(request.partitions, key=suitability)
    limits = (placer.longest_time(request, partition), placer.time_until_reserved(request, nodes))
    return partition, min(limits)


def _flags(assignment: Assignment, each: Resources, partition: str, limit: Millis) -> list[str]:
    run = assignment.run
    is_even = each.gpus * len(run.parts) == run.gpus
    return [
        *("--parsable", "--no-requeue", "--chdir=/", "--ntasks-per-node=1"),
        f"--job-name={job_name(assignment)}",
        f"--partition={partition}",
        f"--nodes={len(run.parts)}",
        f"--nodelist={','.join(run.parts)}",
        *([f"--gpus-per-node={each.gpus}"] if each.gpus else []),
        *([] if is_even else [f"--gpus={run.gpus}"]),
        f"--cpus-per-task={max(1, each.millicpus // 1000)}",
        *([f"--mem={each.memory_mib}M"] if each.memory_mib else []),
        f"--time={'UNLIMITED' if limit == NEVER else limit // MINUTE}",
    ]


def _write_for(user: UnixUser, path: Path, text: str) -> None:
    with open(
        path,
        "w",
        encoding="utf-8",
        errors="surrogateescape",
        opener=lambda p, f: os.open(p, f, 0o600),
    ) as file:
        if user.uid != os.geteuid():
            os.fchown(file.fileno(), user.uid, user.gid)
        file.write(text)
