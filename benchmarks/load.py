"""Real servers under 150 people's listings, submissions and cancels, and their slowest answers.

    python benchmarks/load.py [--against CHECKOUT] [--finished 100000] [PART...]

CHECKOUT holds an earlier commit with its .venv. It writes the history, each version gets a copy,
and both are measured in turn. The part `postgres` needs PostgreSQL's programs, as the tests do.
"""

import argparse
import html
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlencode

import callers
import psutil
import uvloop
from callers import JOB, TEAMS, Outcome
from serving import address, serving, spread, started
from sqlalchemy import insert

from fairslice.clock import wall_clock
from fairslice.execution.unix_users import own_user_name
from fairslice.model.budgets import Budget, BudgetTree
from fairslice.model.jobs import Job, JobState
from fairslice.model.lab import Lab
from fairslice.model.launch import Launch
from fairslice.model.requests import JobRequest
from fairslice.model.resources import Resources
from fairslice.model.runs import Cause, Run, RunState
from fairslice.model.units import DAY, HOUR, MINUTE
from fairslice.store import jobs, lab, schema
from fairslice.store.codec import to_row
from fairslice.store.database import Database

ROOT = Path(__file__).resolve().parents[1]
FINISHED, PEOPLE, GPUS, WAITING, RATE = 100_000, 150, 64, 3000, 300
LISTING_SECONDS, FLOOD_SECONDS, CANCELS, TURNS = 24, 10, 200, 7


def store_history(database: Database) -> None:
    """A year of jobs, each with one run."""
    rng, now = random.Random(1), wall_clock()
    teams = [
        Budget(n + 1, None, f"team{n}", 6, members=tuple(f"p{p}" for p in range(n, PEOPLE, TEAMS)))
        for n in range(TEAMS)
    ]
    launch = Launch(["python", "train.py", "--config", "base.yaml"], "/home/lab", "nobody")
    with database.writing() as connection:
        if not lab.seed(connection, Lab(budgets=BudgetTree(teams)), now):
            return
        for first in range(1, FINISHED, 10_000):
            stored, runs = [], []
            for job_id in range(first, first + 10_000):
                person, start = (
                    rng.randrange(PEOPLE),
                    now - HOUR - 365 * DAY * (FINISHED - job_id) // FINISHED,
                )
                who, length = (f"p{person}", person % TEAMS + 1), rng.randrange(MINUTE, HOUR)
                ending = {"ended_at": start + length, "cause": Cause.EXITED, "exit_code": 0}
                job = Job(
                    job_id,
                    who[0],
                    start,
                    JobRequest(who[1], 1, HOUR, MINUTE),
                    pool="virtual",
                    run_count=1,
                    ran_for=length,
                    **ending,
                )
                job.state = JobState.SUCCEEDED
                stored.append(jobs.StoredJob(job, "train.py", launch))
                terms = ("virtual", {"node": Resources(1)}, 1000, True, HOUR, MINUTE, start)
                runs.append(
                    Run(job_id, 1, *who, *terms, state=RunState.ENDED, started_at=start, **ending)
                )
            jobs.add_jobs(connection, stored)
            connection.execute(insert(schema.runs), list(map(to_row, runs)))
        connection.execute(schema.environments.delete())
    if database.is_shared:
        # Over a year it would have done this by itself, and not in the middle of the benchmark.
        with database.reading() as connection:
            connection.rollback()
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(
                "VACUUM ANALYZE"
            )


@dataclass(frozen=True)
class Version:
    """Its own benchmarks write its data and stand in for its engine."""

    name: str
    checkout: Path
    programs: Path

    def command(self, code: str) -> list[str]:
        setup = (
            "import pathlib, sys, unittest.mock;"
            f"sys.path.insert(0, {str(self.checkout / 'benchmarks')!r});"
            # The dashboard's benchmark imports a browser, which is not used here.
            "sys.modules['playwright.sync_api'] = unittest.mock.Mock();"
            "from fairslice.client import Client;"
        )
        return [str(self.programs / "python"), "-B", "-c", setup + code]

    def run(self, code: str) -> str:
        return subprocess.check_output(self.command(code), text=True)

    def store_history(self, url: str, finished: int) -> None:
        self.run(
            f"import load; load.FINISHED={finished}; load.store_history(load.Database({url!r}))"
        )

    def report(self, text: str) -> None:
        print(f"  {self.name}: {text}", flush=True)


class Api:
    """It knows no version's fields."""

    def __init__(self, data: Path) -> None:
        self.url, self.token = address(data)

    def __call__(self, path: str, body: object = None, token: str = "") -> Any:
        headers = {"Authorization": f"Bearer {token or self.token}"}
        headers["Content-Type"] = "application/json"
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1{path}", content, headers)
        with urllib.request.urlopen(request) as answer:
            return json.load(answer)

    def jobs(self, cursor: int | None = 0, query: str = "") -> Iterator[dict[str, Any]]:
        while cursor is not None:
            page = self(f"/jobs?limit=500&cursor={cursor}&{query}")
            yield from page["jobs"]
            cursor = page["next_cursor"]


@contextmanager
def busy_server(version: Version, data: Path, *flags: str) -> Iterator[tuple[Api, list[str]]]:
    """With every GPU in use, a queue, and a token for each person."""
    with serving(data, *flags, gpus=GPUS, program=str(version.programs / "fairslice")) as server:
        api, user = Api(data), own_user_name()
        people = ({"person": f"p{number}", "unix_user": user} for number in range(PEOPLE))
        tokens = [api("/tokens", person)["token"] for person in people]
        for token in tokens:
            api("/jobs", JOB | {"array": f"1-{WAITING // PEOPLE}", "environment": {}}, token)
        settle(server.pid)
        yield api, tokens


def settle(pid: int) -> None:
    """Wait until the jobs have started, and what follows an upgrade is done."""
    server = psutil.Process(pid)

    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (server, *server.children()))

    for _ in range(20):
        with suppress(psutil.NoSuchProcess):
            before = cpu_seconds()
            time.sleep(1.5)
            if cpu_seconds() - before < 0.2:
                return


def _run(load: Callable[..., Coroutine[None, None, Outcome]], *arguments: object) -> Outcome:
    return uvloop.run(load(*arguments))


def at_once(*loads: tuple[Any, ...]) -> list[Outcome]:
    """Each in a process of its own, so that none delays another's clock."""
    with ProcessPoolExecutor(len(loads)) as pool:
        return [future.result() for future in [pool.submit(_run, *load) for load in loads]]


def p99(outcome: Outcome) -> float:
    return sorted(outcome.times)[len(outcome.times) * 99 // 100]


def described(sent: Outcome) -> str:
    text = f"{sent.statuses.total() / sent.seconds:.0f}/s sent, {sent.rate:.0f}/s accepted"
    text += f" ({spread(sent.times)}), statuses {dict(sent.statuses)}"
    return text + (f", refusals in {spread(sent.refusal_times)}" if sent.refusal_times else "")


def listing(version: Version, data: Path) -> None:
    with busy_server(version, data) as (api, tokens):
        everybody = (api.url, tokens, LISTING_SECONDS)
        at_once((callers.poll, api.url, tokens, callers.POLL_SECONDS))  # Warms the caches.
        (alone,) = at_once((callers.poll, *everybody))
        both, sent = at_once((callers.poll, *everybody), (callers.submit_at, *everybody, RATE))
    version.report(f"listing alone: {spread(alone.times)}")
    version.report(f"listing under both: {spread(both.times)}")
    version.report(f"p99 under both is {p99(both) / p99(alone):.1f} times p99 alone")
    version.report(f"submissions meanwhile: {described(sent)}")


def overload(version: Version, data: Path) -> None:
    with busy_server(version, data) as (api, tokens):
        # The jobs to cancel are of one of those who flood.
        first = api("/jobs", JOB | {"array": f"1-{2 * CANCELS}"}, tokens[0])["id"]
        early, late = (list(range(n, n + CANCELS)) for n in (first, first + CANCELS))
        (quiet,) = at_once((callers.cancel, api.url, tokens[0], early, FLOOD_SECONDS / 2))
        (most,) = at_once((callers.submit_flat_out, api.url, tokens[:32], 5))
        busy, sent = at_once(
            (callers.cancel, api.url, tokens[0], late, FLOOD_SECONDS),
            (callers.submit_at, api.url, tokens, FLOOD_SECONDS, 3 * most.rate),
        )
    # That server was killed, so only what it had committed is left.
    with serving(data, gpus=GPUS, program=str(version.programs / "fairslice")):
        stored = {job["id"] for job in Api(data).jobs(late[-1])}
    accepted = {*most.job_ids, *sent.job_ids}
    version.report(f"it can take {most.rate:.0f}/s; at three times that: {described(sent)}")
    version.report(f"a cancel when quiet: {spread(quiet.times)}")
    version.report(f"a cancel meanwhile: {spread(busy.times)}, statuses {dict(busy.statuses)}")
    medians = [sorted(each.times)[len(each.times) // 2] for each in (busy, quiet)]
    version.report(
        f"that is {medians[0] / medians[1]:.1f} times at the median, "
        f"and {p99(busy) / p99(quiet):.1f} times at p99"
    )
    version.report(
        f"of {len(accepted):,} accepted jobs, {len(accepted - stored)} lost after kill -9; "
        f"{len(stored - accepted)} stored that were not accepted"
    )


_ONE_CLIENT = """
import time
client, count, until = Client({url!r}, {token!r}), 0, time.monotonic() + {seconds}
while time.monotonic() < until:
    client.submit(["sleep", "3600"], directory="/", env={variables!r}, inherit_env=False)
    count += 1
print(round(count / {seconds}))
"""


def one_client(servers: dict[Version, tuple[Api, list[str]]]) -> None:
    """The versions take short turns, because a machine's speed drifts by more than they differ."""
    rates: dict[Version, list[int]] = {version: [] for version in servers}
    for _ in range(TURNS):
        for version, (api, tokens) in servers.items():
            terms = {"url": api.url, "token": tokens[0], "variables": callers.VARIABLES}
            rates[version].append(int(version.run(_ONE_CLIENT.format(seconds=3, **terms))))
    for version, each in rates.items():
        version.report(f"{fmean(each):.0f} submissions/s ({min(each)} to {max(each)})")


def slow_answers(version: Version, data: Path) -> None:
    """Each is the first of its kind, so it includes the start of any worker that it needs."""
    serve = f"import dashboard; dashboard.serve(pathlib.Path({str(data)!r}))"
    with started(version.command(serve), data) as server:
        client = f"Client(*{address(data)!r}, timeout=120)"
        version.run(f"import dashboard; dashboard.add_the_present({client})")
        settle(server.pid)
        api = Api(data)
        job_id = next(job["id"] for job in api.jobs(query="state=waiting") if job["funded"])
        began = time.monotonic()
        found = api(f"/jobs/{job_id}/estimate?advice=true")
        version.report(
            f"an estimate, with advice: {time.monotonic() - began:.1f} s "
            f"({found['jobs_ahead']:,} jobs ahead, start {found['start']})"
        )
        version.report(f"an edit's preview: {preview_seconds(api):.1f} s")


def preview_seconds(api: Api) -> float:
    """Fills in the editor's form, and waits from Preview until the replays are shown."""
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())

    def page(path: str, form: dict[str, str] | None = None) -> str:
        with browser.open(api.url + path, form and urlencode(form).encode()) as answer:
            return answer.read().decode()

    def fields(text: str) -> dict[str, str]:
        tags = re.findall(r'<(?:input|select)\b[^>]*\bname="[^>]*>', text)
        pairs = (dict(re.findall(r'(\w+)="([^"]*)"', tag)) for tag in tags if "checkbox" not in tag)
        return {html.unescape(each["name"]): html.unescape(each.get("value", "")) for each in pairs}

    page("/sign-in", fields(page(api("/dashboard-links", {})["path"])))
    form = fields(page(editor := "/budgets/edit?under=language"))
    first, _, third, *_ = (name for name in form if name.startswith("share"))
    began = time.monotonic()
    shown = page(editor, form | {first: "35", third: "35", "action": "preview"})
    source = re.search(r"/budgets/edit/simulations/\w+", shown)[0]
    while "Being simulated" in shown:
        time.sleep(0.1)
        shown = page(source)
    assert "Both columns replay" in shown, shown
    return time.monotonic() - began


PARTS = {
    "listing": f"{PEOPLE} people list 100 jobs every 2 s, alone and beside {RATE} submissions/s",
    "overload": "A cancel, at three times the submissions that the server can take",
    "postgres": "One client submits one job after another, on PostgreSQL",
    "slow": "The slowest answers, at 1,024 GPUs and 3,000 waiting jobs",
}


def measure(part: str, versions: list[Version], scratch: Path, finished: int) -> None:
    oldest, seed = versions[0], scratch / ("lab" if part == "slow" else "history")
    if part == "postgres":
        sys.path.insert(0, str(ROOT))
        from tests.support.postgres import Postgres

        with closing(Postgres()) as postgres, ExitStack() as running:
            oldest.store_history(url := postgres.new_database(), finished)
            servers = {}
            for number, version in enumerate(versions):
                postgres.execute(f"CREATE DATABASE copy{number} TEMPLATE lab0 OWNER fairslice")
                postgres.execute("CHECKPOINT")
                flags = ("--database", url.replace("/lab0?", f"/copy{number}?"))
                server = busy_server(version, scratch / f"{part}{number}", *flags)
                servers[version] = running.enter_context(server)
            one_client(servers)
        return
    if not seed.exists():
        seed.mkdir()
        if part == "slow":
            oldest.run(f"import dashboard; dashboard.store_history(pathlib.Path({str(seed)!r}))")
        else:
            oldest.store_history(f"sqlite:///{seed}/fairslice.db", finished)
    for number, version in enumerate(versions):
        data = shutil.copytree(seed, scratch / f"{part}{number}")
        {"listing": listing, "overload": overload, "slow": slow_answers}[part](version, data)
        shutil.rmtree(data, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--against", type=Path)
    parser.add_argument("--finished", type=int, default=FINISHED, help="a multiple of 10,000")
    options = parser.parse_args()
    versions = [Version("now", ROOT, Path(sys.executable).parent)]
    if other := options.against and options.against.resolve():
        versions.insert(0, Version("before", other, other / ".venv/bin"))
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            print(PARTS[part], flush=True)
            measure(part, versions, Path(scratch), options.finished)


if __name__ == "__main__":
    main()
