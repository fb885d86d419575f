"""Inflicting faults at seeded times. Those on different parts of the system overlap."""

import errno
import random
import sqlite3
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.soak.servers import Servers
from benchmarks.soak.witness import Witness
from fairslice.clock import wall_clock
from tests.support.postgres import Postgres
from tests.support.server import eventually


class Fault(NamedTuple):
    name: str
    part: str
    """One part has one fault at a time."""
    weight: int
    inflict: Callable[[random.Random], str | None]
    """It returns what it hit, once the fault is over, or None if it found nothing to hit."""


def schedule(faults: Sequence[Fault], total: int, seed: int) -> dict[str, list[tuple[int, Fault]]]:
    """By part: after how many runs each fault is due. Every kind comes at least once.

    Counting runs, not seconds, gives a slow machine as much work for each fault as a fast one.
    """
    rng, weights = random.Random(f"{seed} faults"), sum(each.weight for each in faults)
    due: dict[str, list[tuple[int, Fault]]] = {each.part: [] for each in faults}
    for fault in faults:
        times = -(-total * fault.weight // weights)
        due[fault.part] += [(rng.randint(1, total), fault) for _ in range(times)]
    return {part: sorted(each, key=lambda one: one[0]) for part, each in due.items()}


def inflict(
    due: Sequence[tuple[int, Fault]],
    rng: random.Random,
    witness: Witness,
    hits: list[dict[str, Any]],
    enough: threading.Event,
) -> None:
    """A fault is tried until it hits something while jobs run. Only then is it recorded."""
    for runs, fault in due:
        while not enough.wait(rng.uniform(0.1, 0.8)):
            start = wall_clock()
            if len(witness.seen) >= runs and witness.sees_runs and (hit := fault.inflict(rng)):
                hits.append({"kind": fault.name, "hit": hit, "start": start, "end": wall_clock()})
                break


def processes(pids: Iterable[int]) -> list[psutil.Process]:
    """Those that are still there."""
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(pid))
    return found


@contextmanager
def frozen(targets: Sequence[psutil.Process]) -> Iterator[list[psutil.Process]]:
    """Yields those that were still there."""
    stopped = []
    try:
        for process in targets:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.suspend()
                    stopped.append(process)
        yield stopped
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def freeze(targets: Sequence[psutil.Process], seconds: float) -> str | None:
    with frozen(targets) as stopped:
        time.sleep(seconds if stopped else 0)
    return _ids(stopped)


def kill(targets: Sequence[psutil.Process]) -> str | None:
    """The first of them that is still there."""
    for process in targets:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                return _ids([process])
    return None


def _ids(hit: Sequence[psutil.Process]) -> str | None:
    return " ".join(str(each.pid) for each in hit) or None


def of_servers(servers: Servers, submitting: threading.Event) -> list[Fault]:
    def aim(rng: random.Random) -> list[psutil.Process]:
        """Half of the faults wait for a submission, to fall near its commit and its launch."""
        leader = servers.leader()
        if leader and rng.random() < 0.5 and submitting.wait(1):
            time.sleep(rng.uniform(0, 0.1))
        return processes([leader.process.pid] if leader else [])

    def pause(rng: random.Random) -> str | None:
        return freeze(aim(rng), rng.uniform(0.2, 2))

    def depose(rng: random.Random) -> str | None:
        with frozen(aim(rng)) as stopped:
            if stopped:
                eventually(servers.leader, 300)
                time.sleep(rng.uniform(0, 1))
        return _ids(stopped)

    faults = [
        Fault("leader killed", "server", 17, lambda rng: kill(aim(rng))),
        Fault("leader frozen", "server", 11, pause),
    ]
    if len(servers.current) > 1:
        faults.append(Fault("leader frozen until replaced", "server", 2, depose))
    return faults


def of_postgres(postgres: Postgres) -> list[Fault]:
    # Only its processes crash, which loses no write. Recovery would sync every file first.
    postgres.execute("ALTER SYSTEM SET fsync = off")

    def connections() -> str | None:
        found = postgres.execute("SELECT pid FROM pg_stat_activity WHERE usename = 'fairslice'")
        return f"{len(found)} connections" if found else None

    def restart(rng: random.Random) -> str | None:
        if hit := connections():
            postgres.crash()
            time.sleep(rng.uniform(0, 1))
            postgres.start()
        return hit

    def pause(rng: random.Random) -> str | None:
        if hit := connections():
            main = psutil.Process(postgres.process.pid)
            freeze([main, *main.children()], short_or_long(rng))
        return hit

    return [
        Fault("database crashed and restarted", "database", 8, restart),
        Fault("database frozen", "database", 3, pause),
    ]


def of_sqlite(file: Path) -> list[Fault]:
    def lock(rng: random.Random) -> str | None:
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(file, timeout=1)) as link:
            link.execute("BEGIN IMMEDIATE")
            time.sleep(short_or_long(rng))
            return file.name
        return None

    return [Fault("database locked", "database", 6, lock)]


def short_or_long(rng: random.Random) -> float:
    """The long ones outlast the server's own timeouts."""
    return rng.uniform(5.5, 9) if rng.random() < 0.3 else rng.uniform(0.2, 2)


@contextmanager
def small_disk(folder: Path, mib: int) -> Iterator[Fault]:
    """Mount a file system there, and yield the fault that keeps it full for a while."""

    def fill(rng: random.Random) -> str | None:
        until, was_full = time.monotonic() + rng.uniform(0.5, 3), False
        with open(folder / "filler", "wb", 0) as filler:
            while time.monotonic() < until or not was_full:
                try:
                    filler.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    was_full = True
                    time.sleep(0.01)
        (folder / "filler").unlink()
        return folder.name

    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "none", folder], check=True)
    try:
        yield Fault("disk full", "disk", 10, fill)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
