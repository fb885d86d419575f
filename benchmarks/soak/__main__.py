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
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import text

from benchmarks.soak import faults
from benchmarks.soak.engines import ENGINES, Engine
from benchmarks.soak.servers import Servers
from benchmarks.soak.witness import Witness
from benchmarks.soak.work import Work, lab_for
from fairslice.clock import wall_clock
from fairslice.server.data_dir import database_url
from fairslice.store.database import Database
from tests.support.postgres import Postgres

_DISK_MIB = 128
_STUCK_SECONDS = 240


@contextmanager
def _event() -> Iterator[threading.Event]:
    """It is set at the end of the block."""
    try:
        yield (event := threading.Event())
    finally:
        event.set()


def _is_stuck(witness: Witness) -> bool:
    """The soak then ends, and the check finds the jobs that never did."""
    return time.monotonic() > witness.last_new_run + _STUCK_SECONDS


def _work_under_faults(
    work: Work, due: dict[str, list], seed: int, witness: Witness, hits: list[dict[str, Any]]
) -> None:
    with ThreadPoolExecutor(len(due) + 1) as threads, _event() as enough:
        working = threads.submit(work.run, enough)
        parts = [
            threads.submit(
                faults.inflict, each, random.Random(f"{seed} {part}"), witness, hits, enough
            )
            for part, each in due.items()
        ]
        while wait(parts, timeout=1).not_done and not _is_stuck(witness):
            for ended in filter(Future.done, [working, *parts]):
                ended.result()
    for ended in (working, *parts):
        ended.result()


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
        work, witness = Work(folder, seed, engine, servers), Witness(engine.live_runs)
        kinds += faults.of_servers(servers, work.submitting)
        began, hits = wall_clock(), []
        with ThreadPoolExecutor(1) as thread, _event() as done:
            watching = thread.submit(witness.watch, engine.seconds_between_looks, done)
            _work_under_faults(work, faults.schedule(kinds, total, seed), seed, witness, hits)
            while not _is_stuck(witness) and servers.call(lambda client: client.jobs(limit=1)):
                time.sleep(0.5)
        watching.result()
        witness.look()
        return _books(servers, database_url(data, url)) | {
            "gpus_per_node": engine.gpus_per_node,
            "rounding_ms": engine.rounding_ms,
            "kill_wait_ms": engine.kill_wait_ms,
            "names_devices": engine.names_devices,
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
    has_findings = subprocess.run(check).returncode != 0
    if len(records["faults"]) < given.faults:
        sys.exit(f"It ended early, because no run had started for {_STUCK_SECONDS} seconds.")
    sys.exit(has_findings)


if __name__ == "__main__":
    main()
