"""The soak's users: they keep the queue full of mixed jobs, and cancel some."""

import os
import random
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.soak.engines import Engine
from benchmarks.soak.servers import Servers
from fairslice.client import Conflict, InvalidInput
from fairslice.clock import wall_clock

TEAMS = {"victor": "vision", "sam": "speech", "olga": "visitors"}
LAB = """
scheduling: {{slice: {slice}, grace: {grace}, lookahead: 20s, half_life: 1m,
             express_max_min_runtime: {express}}}
budgets:
  vision: {{share: 50, members: [victor]}}
  speech: {{share: 30, members: [sam]}}
  visitors: {{share: 20, members: [olga]}}
"""
KINDS = {
    "ordinary": 5,
    "resumable": 6,
    "elastic": 2,
    "multi-node": 1,
    "multi-node resumable": 1,
    "array": 1,
    "dependent": 2,
    "unfunded": 2,
    "past its protection": 2,
    "failing": 1,
    "with retries": 1,
    "timing out": 1,
}
_CALLS_AT_ONCE = 8
_STEPS_A_SECOND = 10
_NEVER_SAVES = 10_000
_WRAPPER = ["sh", "-c", '"$@"; exit', "sh"]
"""The program then outlives a killed supervisor, and something else must end it."""


def lab_for(engine: Engine) -> str:
    return LAB.format(slice=4 * engine.slowness, grace=engine.slowness, express=engine.slowness)


def _options(kind: str, rng: random.Random, engine: Engine) -> dict[str, Any]:
    """Durations are in seconds."""
    node, short = engine.gpus_per_node, rng.randint(1, 3) * engine.slowness
    small = {"gpus": rng.choice([1, 1, 2, 2, node // 2, node])}
    resumes, limit = {"resumable": True, "min_runtime": short}, {"timeout": 300}
    return {
        "ordinary": small | limit,
        "resumable": small | resumes,
        "elastic": {"gpus": rng.randint(1, 2), "max_gpus": rng.choice([1, 2]) * node} | resumes,
        "multi-node": {"gpus": 2 * node} | limit,
        "multi-node resumable": {"gpus": 2 * node} | resumes,
        "array": {"gpus": 1, "array": "0-3%2"} | rng.choice([limit, resumes]),
        "dependent": small | limit,
        "unfunded": small | {"min_runtime": 0, "resumable": rng.random() < 0.7},
        "past its protection": small | {"min_runtime": short, "resumable": False},
        "failing": small | limit,
        "with retries": small | limit | {"retries": 1},
        "timing out": small | {"timeout": short},
    }[kind]


def _kinds(rng: random.Random) -> Iterator[str]:
    """In shuffled rounds, so that a short soak has every kind."""
    while True:
        yield from rng.sample(list(KINDS), sum(KINDS.values()), counts=list(KINDS.values()))


class Work:
    def __init__(self, folder: Path, seed: int, engine: Engine, servers: Servers) -> None:
        self._folder, self._engine, self._servers = folder / "jobs", engine, servers
        self._rng = random.Random(f"{seed} work")
        self.submissions: list[dict[str, Any]] = []
        self.submitting = threading.Event()
        for name in ("journal", "saved"):
            (self._folder / name).mkdir(parents=True)
            (self._folder / name).chmod(0o777)
        os.mkfifo(self._folder / "silence")
        (self._folder / "silence").chmod(0o666)
        shutil.copy(Path(__file__).with_name("job.sh"), self._folder)
        self._tokens = {
            person: servers.call(
                lambda c, p=person: c.create_token(p, unix_user=engine.unix_user(p))
            ).token
            for person in TEAMS
        }

    def run(self, enough: threading.Event) -> None:
        """Keep twice as many jobs in the queue as the cluster has GPUs."""
        kinds = _kinds(self._rng)
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
            while not enough.wait(0.3):
                live = len(self._servers.call(lambda client: client.jobs()))
                new = [self._invent(next(kinds)) for _ in range(2 * self._engine.gpus - live)]
                calls = [threads.submit(self._cancel, each) for each in self._cancels_due()]
                if new:
                    self.submitting.set()
                calls += [threads.submit(self._submit, each) for each in new]
                for call in calls:
                    call.result()
                self.submitting.clear()

    def _invent(self, kind: str) -> dict[str, Any]:
        rng, engine, key = self._rng, self._engine, f"s{len(self.submissions)}"
        person, options = rng.choice(list(TEAMS)), _options(kind, rng, engine)
        is_long = "min_runtime" in options or kind == "timing out"
        seconds = (rng.uniform(2, 8) if is_long else rng.uniform(0.1, 3)) * engine.slowness
        code = 3 if kind == "failing" or (kind == "with retries" and rng.random() < 0.5) else 0
        steps, saving = round(seconds * _STEPS_A_SECOND), rng.choice([0, 0, 3, _NEVER_SAVES])
        after_notice = rng.choice([75, 0, 143]) if options.get("resumable") else 143
        script = [self._folder / "job.sh", self._folder, key, steps, code, saving, after_notice]
        parents = [each["id"] for each in self.submissions if each["id"] and each["tasks"] == 1]
        which, how = rng.randint(1, 9), rng.choice(["after", "after_any"])
        if kind == "dependent" and parents:
            options[how] = [parents[-min(which, len(parents))]]
        record = {
            "key": key,
            "kind": kind,
            "person": person,
            "budget": TEAMS[person],
            "command": [*rng.choice([[], _WRAPPER]), engine.shell, *map(str, script)],
            "options": options,
            "tasks": 4 if kind == "array" else 1,
            "sent": wall_clock(),
            "id": None,
        }
        if kind != "array" and rng.random() < 0.15:
            record["cancel_due"] = wall_clock() + rng.randint(0, 20_000) * engine.slowness
        self.submissions.append(record)
        return record

    def _submit(self, record: dict[str, Any]) -> None:
        options = record["options"] | self._engine.job_options | {"budget": record["budget"]}
        options |= {"name": record["key"], "idempotency_key": record["key"]}
        try:
            record["id"] = self._servers.call(
                lambda client: client.submit(record["command"], **options),
                self._tokens[record["person"]],
            ).id
        except (Conflict, InvalidInput) as refusal:
            record["refusal"] = str(refusal)

    def _cancels_due(self) -> list[dict[str, Any]]:
        now = wall_clock()
        due = (each for each in self.submissions if each.get("cancel_due", now) < now)
        return [each for each in due if each["id"] and "cancel_sent" not in each]

    def _cancel(self, record: dict[str, Any]) -> None:
        record["cancel_sent"] = wall_clock()
        with suppress(Conflict):  # It has ended.
            self._servers.call(lambda client: client.cancel(record["id"]))
        record["cancel_answered"] = wall_clock()
