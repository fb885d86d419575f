"""The soak's users: they keep the queue full of mixed jobs, and cancel some."""

import os
import random
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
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
        self._cancels_due: list[tuple[float, dict[str, Any]]] = []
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
        kinds, keys = _kinds(self._rng), count()
        while not enough.wait(0.5):
            live = len(self._servers.call(lambda client: client.jobs()))
            for _ in range(2 * self._engine.gpus - live):
                self._submit(f"s{next(keys)}", next(kinds))
            while self._cancels_due and self._cancels_due[0][0] <= time.monotonic():
                self._cancel(self._cancels_due.pop(0)[1])

    def _submit(self, key: str, kind: str) -> None:
        rng, engine = self._rng, self._engine
        person, options = rng.choice(list(TEAMS)), _options(kind, rng, engine)
        is_long = "min_runtime" in options or kind == "timing out"
        seconds = (rng.uniform(2, 8) if is_long else rng.uniform(0.1, 3)) * engine.slowness
        code = 3 if kind == "failing" or (kind == "with retries" and rng.random() < 0.5) else 0
        saving = rng.choice([0, 0, 3, _NEVER_SAVES])
        after_notice = rng.choice([75, 0, 143]) if options.get("resumable") else 143
        arguments = [
            self._folder,
            key,
            round(seconds * _STEPS_A_SECOND),
            code,
            saving,
            after_notice,
        ]
        command = [engine.shell, *map(str, [self._folder / "job.sh", *arguments])]
        command = rng.choice([[], _WRAPPER]) + command
        earlier = [each for each in self.submissions[-9:] if "array" not in each["options"]]
        which, how = rng.random(), rng.choice(["after", "after_any"])
        if kind == "dependent" and (ids := [each["id"] for each in earlier if each["id"]]):
            options[how] = [ids[int(which * len(ids))]]
        record = {"key": key, "kind": kind, "budget": TEAMS[person], "options": options}
        record |= {"tasks": 4 if kind == "array" else 1, "sent": wall_clock(), "id": None}
        self.submissions.append(record)
        options = options | engine.job_options | {"budget": TEAMS[person], "name": key}
        self.submitting.set()
        try:
            record["id"] = self._servers.call(
                lambda client: client.submit(command, idempotency_key=key, **options),
                self._tokens[person],
            ).id
        except (Conflict, InvalidInput) as refusal:
            record["refusal"] = str(refusal)
        self.submitting.clear()
        is_cancelled, delay = rng.random() < 0.15, rng.uniform(0, 8) * engine.slowness
        if is_cancelled and record["id"] and kind != "array":
            self._cancels_due.append((time.monotonic() + delay, record))
            self._cancels_due.sort(key=lambda each: each[0])

    def _cancel(self, record: dict[str, Any]) -> None:
        record["cancel_sent"] = wall_clock()
        with suppress(Conflict):  # It has ended.
            self._servers.call(lambda client: client.cancel(record["id"]))
        record["cancel_answered"] = wall_clock()
