"""Mixed work under many faults, and then a check of what the jobs wrote.

    python -m benchmarks.soak FOLDER [--database postgres] [--faults 1000] [--seed 1]
    tests/slurm/cluster.sh with python -m benchmarks.soak FOLDER --engine slurm
    tests/kubernetes/cluster.sh with python -m benchmarks.soak FOLDER --engine kubernetes

It needs root, to mount the small disk that it fills. FOLDER is made, and keeps the records and the
servers' logs. docs/contributors/soak.md says what is checked.
"""

import argparse
import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import text

from benchmarks.soak import faults
from benchmarks.soak.engines import ENGINES, Engine
from benchmarks.soak.servers import Servers
from benchmarks.soak.work import Work, lab_for
from fairslice.clock import wall_clock
from fairslice.server.data_dir import database_url
from fairslice.store.database import Database
from tests.support.postgres import Postgres

_SECONDS_A_FAULT = 1.2
_DISK_MIB = 128
_STUCK_SECONDS = 240


class Witness:
    """Looks again and again at which runs exist."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.looks: list[tuple[int, int, list[str]]] = []
        self.boot_times: set[int] = set()

    def run(self, done: threading.Event) -> None:
        while not done.wait(self._engine.seconds_between_looks):
            self.look()

    def look(self) -> None:
        before = wall_clock()
        if (runs := self._engine.live_runs()) is not None:
            self.looks.append((before, wall_clock(), sorted(runs)))
        # It moves only if the clock is set. A pause between the two readings makes it smaller.
        readings = (time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) for _ in range(5))
        self.boot_times.add(int(max(readings) * 1000))

    def sees_runs(self) -> bool:
        return bool(self.looks and self.looks[-1][2])


def _drain(servers: Servers) -> None:
    """Wait until no job is left, or none has ended for a long time."""
    fewest, since = sys.maxsize, 0.0
    while live := len(servers.call(lambda client: client.jobs())):
        if live < fewest:
            fewest, since = live, time.monotonic()
        elif time.monotonic() > since + _STUCK_SECONDS:
            return
        time.sleep(0.5)


def _books(servers: Servers, database: Any) -> dict[str, Any]:
    """What the server says has happened. No route lists the charges that belong to no run."""
    ids = [job.id for job in servers.call(lambda client: client.jobs(include_ended=True))]
    with closing(Database(database, migrate=False)) as opened, opened.reading() as connection:
        charges = connection.execute(text("SELECT job_id, at, gpu_ms FROM charges")).all()
    return {
        "jobs": [asdict(servers.call(lambda client, n=n: client.job(n))) for n in ids],
        "budgets": list(map(asdict, servers.call(lambda client: client.budgets()))),
        "usage": list(map(asdict, servers.call(lambda client: client.usage()))),
        "charges": [each._asdict() for each in charges],
    }


def soak(folder: Path, engine: Engine, on_postgres: bool, total: int, seed: int) -> dict[str, Any]:
    with ExitStack() as stack:
        kinds = [stack.enter_context(faults.small_disk(folder / "disk", _DISK_MIB)), *engine.faults]
        data, flags, url = folder / "disk" / "data", engine.flags, None
        if on_postgres:
            postgres = stack.enter_context(closing(Postgres()))
            flags = [*flags, "--database", url := postgres.new_database()]
            kinds += faults.of_postgres(postgres)
        else:
            kinds += faults.of_sqlite(data / "fairslice.db")
        servers = Servers(folder, data, lab_for(engine), flags, 2 if on_postgres else 1)
        stack.callback(servers.close)
        work, witness, hits = Work(folder, seed, engine, servers), Witness(engine), []
        kinds += faults.of_servers(servers, work.submitting)
        due = faults.schedule(kinds, total, total * _SECONDS_A_FAULT * engine.slowness, seed)

        began, enough, done = wall_clock(), threading.Event(), threading.Event()
        threads = stack.enter_context(ThreadPoolExecutor(len(due) + 2))
        stack.callback(done.set)
        stack.callback(enough.set)
        watching, working = threads.submit(witness.run, done), threads.submit(work.run, enough)
        parts = [
            threads.submit(
                faults.inflict, each, random.Random(f"{seed} {part}"), witness.sees_runs, hits, done
            )
            for part, each in due.items()
        ]
        while (state := wait(parts, 1, FIRST_EXCEPTION)).not_done:
            for future in [*state.done, *(each for each in (watching, working) if each.done())]:
                future.result()
        enough.set()
        for future in [*parts, working]:
            future.result()
        _drain(servers)
        done.set()
        watching.result()
        witness.look()
        return _books(servers, database_url(data, url)) | {
            "gpus_per_node": engine.gpus_per_node,
            "rounding_ms": engine.rounding_ms,
            "submissions": work.submissions,
            "faults": hits,
            "looks": witness.looks,
            "boot_times": sorted(witness.boot_times),
            "accounted": engine.accounted_runs(),
            "seconds": (wall_clock() - began) // 1000,
            "tracebacks": servers.tracebacks(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", choices=ENGINES, default="local")
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--faults", type=int, default=1000, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    if (folder := given.folder.resolve()).exists():
        parser.error(f"{folder} exists. Name a new folder.")
    folder.mkdir(parents=True)
    engine = ENGINES[given.engine](folder)
    records = soak(folder, engine, given.database == "postgres", given.faults, given.seed)
    (folder / "records.json").write_text(json.dumps(records))
    # -I and -S keep every installed package, and so fairslice, out of its reach.
    check = [sys.executable, "-I", "-S", Path(__file__).with_name("check.py"), folder]
    sys.exit(subprocess.run(check).returncode)


if __name__ == "__main__":
    main()
