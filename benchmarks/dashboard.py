"""How long each page takes to load in Chromium, at 1,024 GPUs and 3,000 waiting jobs.

    python benchmarks/dashboard.py [FOLDER_FOR_SCREENSHOTS]

The server, its database and the browser are real. Its two weeks of history come from replaying
generated jobs on 128 nodes, and its engine only says that those nodes and runs are there. It
needs what `make test-browser` does.
"""

import math
import multiprocessing
import random
import re
import shutil
import socket
import sys
import tempfile
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from fairslice.cli.main import app
from fairslice.client import Client
from fairslice.clock import wall_clock
from fairslice.execution.engine import Emit, EngineContext, ExpectedState, ObservedState
from fairslice.execution.events import EngineEvent, RunStarted
from fairslice.execution.job_files import JobFolders, LogChunk
from fairslice.execution.launch import Assignment
from fairslice.model.budgets import Budget, BudgetTree
from fairslice.model.decisions import Decisions
from fairslice.model.jobs import Job
from fairslice.model.lab import Lab, TraceJob, pool_nodes
from fairslice.model.launch import Launch
from fairslice.model.resources import Resources
from fairslice.model.runs import RunKey
from fairslice.model.targets import DomainPolicy, TargetSettings, Weights
from fairslice.model.units import DAY, HOUR
from fairslice.server import engine_choice
from fairslice.server.data_dir import database_url
from fairslice.server.services.local_proxies import LocalProxies
from fairslice.simulator.replay import replay
from fairslice.store import jobs, lab, state, usage
from fairslice.store.database import Database

WAITING, LOADS = 3000, 5
NODES = pool_nodes("h100", 128, Resources(8))
TEAMS = {
    ("language", 50): {"pretrain": 50, "post-training": 30, "evals": 20},
    ("perception", 30): {"vision": 45, "speech": 25, "robotics": 30},
    ("science", 20): {"climate": 55, "proteins": 45},
}
NAMES = ("train.py", "finetune.py", "eval.py", "sweep.py", "distill.py", "embed.py")
LOG = "".join(f"step {n:>5}  loss {4 / math.log(n + 3):.4f}\n" for n in range(20_000)).encode()


def make_lab() -> Lab:
    budgets = []
    for (name, share), teams in TEAMS.items():
        budgets.append(top := Budget(len(budgets) + 1, None, name, share))
        for team, part in teams.items():
            budgets.append(Budget(len(budgets) + 1, top.id, team, part))
    domains = tuple(DomainPolicy(name, priority=share) for name, share in TEAMS)
    targets = TargetSettings(domains, weights=Weights(0, 1, 0))
    return Lab(budgets=BudgetTree(budgets), nodes=tuple(NODES), targets=targets)


def generate(world: Lab, now: int) -> list[TraceJob]:
    rng, rows = random.Random(1), []
    teams = [world.budgets.path(leaf.id) for leaf in world.budgets.leaves()]
    for number in range(9000 + WAITING):
        is_sweep, team = number >= 9000, rng.choices(range(8), [6, 4, 2, 4, 1, 2, 3, 1])[0]
        gpus = rng.choice([1, 1, 2, 4] if is_sweep else [1, 1, 2, 4, 4, 8, 8, 16, 32])
        submit = now - rng.randrange(1, 5 * HOUR if is_sweep else 14 * DAY)
        length = round(min(4 * DAY, HOUR * rng.lognormvariate(0.8, 1.3)))
        protection = rng.choice([0, 1, 1, 2, 4, 4, 8, 8]) * HOUR
        owner = f"user{10 * team + rng.randrange(8)}"
        rows.append(TraceJob("", submit, teams[team], owner, gpus, length, protection))
    return sorted(rows, key=lambda row: row.submit)


def store_history(data: Path) -> None:
    world, now, seen, all_of_it = make_lab(), wall_clock(), [], Decisions()

    def observe(_: int, arrived: list[Job], decisions: Decisions) -> None:
        seen.extend(arrived)
        all_of_it.runs |= decisions.runs

    replay(world, generate(world, now), observe=observe, until=now)
    launch = Launch(["python", "train.py", "--config", "base.yaml"], "/", "nobody")
    stored = [jobs.StoredJob(job, NAMES[job.id % len(NAMES)], launch) for job in seen]
    all_of_it.nodes = {node.name: node for node in NODES}
    shares = {
        leaf.id: 0.1024 * leaf.share * world.budgets[leaf.parent_id].share
        for leaf in world.budgets.leaves()
    }
    with closing(Database(database_url(data, None))) as database, database.writing() as connection:
        lab.seed(connection, world, now)
        jobs.add_jobs(connection, stored)
        state.save_decisions(connection, all_of_it)
        usage.record_entitlement(connection, "h100", shares, now - 14 * DAY)


class OneLog(JobFolders):
    def read_log(self, key: RunKey, offset: int, max_bytes: int) -> LogChunk:
        return LogChunk(offset, LOG[offset : offset + max_bytes])

    def log_size(self, key: RunKey) -> int:
        return len(LOG)


class Replica(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()


class StillEngine:
    """Its runs start at once, and never end."""

    is_shadow, isolation, network = False, "", ""

    def __init__(self, context: EngineContext) -> None:
        self.files = OneLog(context.home)
        self.files.prepare()
        self._emit: Emit = lambda _: None
        self._replicas = ThreadingHTTPServer(("127.0.0.1", 0), Replica)
        threading.Thread(target=self._replicas.serve_forever, daemon=True).start()

    def observe(self, expected: ExpectedState) -> ObservedState:
        return ObservedState(NODES, {each.run.key for each in expected.runs}, [])

    def watch(self, emit: Emit) -> None:
        self._emit = emit

    def start(self, assignment: Assignment) -> None:
        self._emit([RunStarted(assignment.run.key, wall_clock())])

    def checkpoint_dir(self, job: Job) -> str:
        return ""

    def open_port(self, key: RunKey, launch: Launch, port: int) -> socket.socket:
        return socket.create_connection(self._replicas.server_address)

    def host_of(self, key: RunKey) -> str:
        return "127.0.0.1"

    def _do_nothing(self, *_: object) -> list[EngineEvent]:
        return []

    existing_runs = check_launch = give_notice = kill = forget = close = _do_nothing


def serve(data: Path) -> None:
    engine_choice._local = lambda _: StillEngine
    sys.stderr = (data / "log").open("w", buffering=1)
    app(["serve", "--data-dir", str(data), "--port", "0"])


def add_the_present(client: Client) -> None:
    now, rng = datetime.now(), random.Random(2)
    for name, budget, gpus, peak in (
        ("chat", "language/evals", 2, 9),
        ("asr", "perception/speech", 1, 5),
    ):
        terms = {"budget": budget, "gpus": gpus, "capacity": 10, "max_replicas": 12}
        client.create_service(name, ["serve"], ready_within=0, **terms)
        hours = [now - timedelta(hours=n) for n in range(21 * 24)]
        shape = (1.3 + math.sin((at.hour - 9) * math.pi / 12) for at in hours)
        rates = [4 * peak * each * rng.uniform(0.85, 1.15) for each in shape]
        client.report_traffic(name, history=zip(hours, rates, strict=True))
    for budget, gpus, work in (("science/climate", 8, "70h"), ("language/pretrain", 16, "200h")):
        client.submit(["train"], budget=budget, block=True, gpus=gpus, work=work, name="anneal")
    client.drain("h100-017", reason="new fans")
    client.request_time(4000, now + timedelta(9), "a deadline", budget="perception/robotics")
    while (missing := WAITING - sum(b.jobs_waiting for b in client.budgets() if "/" in b.path)) > 0:
        client.submit(["sweep.py"], budget="perception/vision", array=f"1-{min(1000, missing)}")


def measure(client: Client, pictures: Path | None) -> None:
    live = client.jobs()
    waiting = next(job.id for job in live if job.state == "waiting" and job.funded)
    running = max((job for job in live if job.state == "running"), key=lambda job: len(job.runs))
    print(f"{sum(job.state == 'waiting' for job in live):,} jobs wait, of {len(live):,}.")
    paths = ["", "budgets", "budgets/edit?under=language", "jobs", "jobs?state=running"]
    paths += ["jobs?state=ended", f"jobs/{waiting}", f"jobs/{running.id}", "nodes"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 800})
        page.goto(client.dashboard_link())
        page.get_by_role("button", name="Sign in").click()
        for number, path in enumerate([*paths, "nodes/h100-017", "plan", "targets", "statements"]):
            times = []
            for _ in range(LOADS):
                began = time.monotonic()
                assert page.goto(f"{client.url}/{path}").ok
                times.append(time.monotonic() - began)
                page.get_by_text(re.compile("^Being ")).first.wait_for(
                    state="detached", timeout=120_000
                )
                times.append(time.monotonic() - began)
            print(
                f"/{path}: median {median(times[::2]):.2f} s, worst {max(times[::2]):.2f}; "
                f"all of it after {max(times[1::2]):.2f}",
                flush=True,
            )
            for scheme in ("light", "dark") if pictures else ():
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=pictures / f"{number}-{scheme}.png", full_page=number == 1)
        page.goto(f"{client.url}/budgets/edit?under=language")
        for team in ("pretrain", "evals"):
            page.get_by_label(f"Share of language/{team}").fill("35")
        began = time.monotonic()
        page.get_by_role("button", name="Preview").click()
        page.get_by_text("Both columns replay").wait_for(timeout=120_000)
        print(f"The preview of an edit: {time.monotonic() - began:.1f} s")
        if pictures:
            page.screenshot(path=pictures / "preview.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store_history(data := Path(folder))
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(data,))
        server.start()
        try:
            while server.is_alive() and not (data / "url").exists():
                time.sleep(0.1)
            url, token = ((data / name).read_text().strip() for name in ("url", "admin.token"))
            add_the_present(client := Client(url, token, timeout=120))
            measure(client, Path(sys.argv[1]) if sys.argv[1:] else None)
        except Exception:
            print((data / "log").read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            server.terminate()
            server.join()
            proxies = LocalProxies(data / "proxies")
            for service_id in proxies.proxied_services():
                proxies.stop_proxy(service_id)


if __name__ == "__main__":
    main()
