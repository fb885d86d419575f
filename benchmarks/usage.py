"""What a year's usage report costs, and how that grows with ten times the jobs in the year.

    python benchmarks/usage.py [--released FAIRSLICE] [--postgres URL URL] [--jobs N]

FAIRSLICE is the program of an older release. It makes the database and is measured first. Today's
server then upgrades that database, and its reports must have the same figures. The two URLs are
empty databases. A time is from the request to the last byte. Today's are the best of nine.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from serving import FAIRSLICE, address, serving
from sqlalchemy import MetaData, insert

from fairslice.clock import wall_clock
from fairslice.model.units import DAY, HOUR, MINUTE, rfc3339
from fairslice.server.data_dir import database_url
from fairslice.store.database import Database
from fairslice.store.usage_totals import summed_until

TEAMS, PEOPLE_PER_TEAM = 8, 8
LAB = "budgets:\n" + "".join(f"  team{n}: {{share: 12.5}}\n" for n in range(1, TEAMS + 1))
FIGURES = ("owed", "received", "funded", "unfunded", "idle", "lost_to_restarts")
REPORTS = {
    "by budget": {"by": "budget"},
    "by person and month": {"by": "person", "period": "month", "time_zone": "Europe/Berlin"},
    "by budget and day": {"by": "budget", "period": "day", "time_zone": "America/Chicago"},
}
JOB = {
    **dict.fromkeys(("ran_for", "retries", "retries_used", "withheld_gpu_ms", "grace"), 0),
    **dict.fromkeys(("blocked", "gated"), False),
    "pool": "virtual",
    "priority": 1,
    "resumable": True,
    "state": "succeeded",
    "name": "train",
    "after": [],
    "after_any": [],
    "member_gpus": 1,
    "launch": {"command": ["train"]},
}
TERMS = {"express": False, "backfilled_before": [], "turn_began": None}
RUN = {
    "pool": "virtual",
    "protection": HOUR,
    "grace": MINUTE,
    "terms": TERMS,
    "state": "ended",
    "detail": "",
    "unconfirmed_nodes": [],
    "warnings": [],
}


def history(count: int, now: int) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Jobs with their runs. Some are unfunded, some are stopped once, and some sit idle."""
    rng = random.Random(1)
    for job_id, at in enumerate(sorted(now - rng.randrange(366 * DAY) for _ in range(count)), 1):
        team, gpus = rng.randint(1, TEAMS), rng.choice([1, 1, 2, 4, 8, 16])
        who = {"owner": f"user{team}{rng.randrange(PEOPLE_PER_TEAM)}", "budget_id": team}
        funded, end, turns, runs = rng.random() < 0.9, at, rng.choice([1] * 9 + [2]), []
        for number in range(1, turns + 1):
            start = min(now, end + round(rng.expovariate(1 / HOUR)))
            end = min(now, start + min(7 * DAY, round(HOUR * rng.lognormvariate(0.3, 1.5))))
            parts = {"node": {"gpus": gpus, "millicpus": 0, "memory_mib": 0}}
            runs.append(
                RUN
                | who
                | {"job_id": job_id, "number": number, "rate": 1000 * gpus, "parts": parts}
                | {"funded": funded, "assigned_at": start, "started_at": start, "ended_at": end}
                | {"cause": "preempted" if number < turns else "exited"}
                | {"notice_at": max(start, end - MINUTE) if number < turns else None}
                | {"idle_spells": [[(start + end) // 2, end]] if rng.random() < 0.05 else []}
            )
        job = {"id": job_id, "gpus": gpus, "min_runtime": HOUR * funded, "run_count": turns}
        yield JOB | who | job | {"submitted_at": at, "ended_at": end}, runs


def store(database: Database, count: int, now: int) -> None:
    """In the tables as the server that is measured first has made them."""
    with database.writing() as connection:
        (found := MetaData()).reflect(connection)
        jobs, runs = zip(*history(count, now), strict=True)
        connection.execute(insert(found.tables["jobs"]), jobs)
        connection.execute(insert(found.tables["runs"]), [run for own in runs for run in own])
        if database.is_shared:
            connection.exec_driver_sql("ANALYZE")


def timed(data: Path, query: dict[str, str], rounds: int) -> tuple[float, list[dict[str, Any]]]:
    url, token = address(data)
    request = Request(
        f"{url}/v1/usage?{urlencode(query)}", None, {"Authorization": f"Bearer {token}"}
    )
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        with urlopen(request) as answer:
            text = answer.read()
        times.append(time.perf_counter() - began)
    return min(times), json.loads(text)


def wait_for_totals(database: Database, now: int) -> None:
    while True:
        with database.reading() as connection:
            if summed_until(connection) > now - 2 * HOUR:
                return
        time.sleep(0.2)


def measure(count: int, released: str | None, url: str | None) -> dict[str, float]:
    now, seconds = wall_clock(), {}
    # Neither end lies on a whole hour.
    year = {"since": rfc3339(now - 365 * DAY), "until": rfc3339(now)}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        Path(folder, "lab.yaml").write_text(LAB)
        flags = ["--config", f"{folder}/lab.yaml", *(["--database", url] if url else [])]
        with serving(data, *flags, program=released or FAIRSLICE):
            database = Database(database_url(data, url), migrate=False)
            if released:
                timed(data, year, 1)  # This starts its worker process.
                store(database, count, now)
                seconds["released, by budget"], old = timed(data, year, 1)
        if not released:
            store(database, count, now)
        began = time.perf_counter()
        with closing(database), serving(data, *flags):
            wait_for_totals(database, now)
            seconds["upgrade and first totals, once"] = time.perf_counter() - began
            for name, query in REPORTS.items():
                seconds[f"today, {name}"], _ = timed(data, year | query, 9)
            if released:
                new = timed(data, year, 1)[1]
                pairs = ((a[key], b[key]) for a, b in zip(old, new, strict=True) for key in FIGURES)
                worst = max(abs(a - b) for a, b in pairs)
                print(f"{count:,} jobs: the two differ by at most {worst:.6f} GPU-hours.")
                assert worst < 1e-4
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--released")
    parser.add_argument("--postgres", nargs=2, default=[None, None])
    parser.add_argument("--jobs", type=int, default=20_000)
    given = parser.parse_args()
    counts = (given.jobs, 10 * given.jobs)
    few, many = (measure(n, given.released, u) for n, u in zip(counts, given.postgres, strict=True))
    print(f"{'Seconds':<32}{counts[0]:>9,}{counts[1]:>9,}  ratio")
    for name in few:
        print(f"{name:<32}{few[name]:>9.3f}{many[name]:>9.3f}{many[name] / few[name]:>7.1f}")


if __name__ == "__main__":
    main()
