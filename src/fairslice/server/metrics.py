"""Metrics for Prometheus. Labels hold no person's or job's name."""

import time
from collections import Counter as Counts
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fairslice.execution.engine import strangers_of
from fairslice.model.errors import Unavailable
from fairslice.model.nodes import NodeState, NodeStatus
from fairslice.model.planning import Service
from fairslice.model.runs import Run, RunState
from fairslice.scheduler import Scheduler
from fairslice.server.budgets.usage import budget_views
from fairslice.server.context import LeaderServices
from fairslice.server.control.transaction import Transaction
from fairslice.server.limits import SubmissionQueue
from fairslice.server.nodes import repair_counts
from fairslice.server.planning.plan import Planning
from fairslice.server.services.controller import ServiceStatus
from fairslice.server.services.controllers import ServiceControllers
from fairslice.server.shares import ShareSnapshot
from fairslice.store import records, services
from fairslice.store.usage import usage_by_budget

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "fairslice_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self._latency = Histogram(
            "fairslice_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self._transactions = Histogram(
            "fairslice_turn_seconds",
            "Time to decide, commit and act.",
            registry=registry,
            buckets=_SECONDS,
        )
        self._runs = Counter(
            "fairslice_runs_ended", "Runs that ended.", ["pool", "cause"], registry=registry
        )

    def observe_transaction(self, transaction: Transaction, seconds: float) -> None:
        self._transactions.observe(seconds)
        for run in (run for decisions in transaction.cycles for run in decisions.runs.values()):
            if run.state is RunState.ENDED:
                self._runs.labels(run.pool, run.cause).inc()

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            began = time.monotonic()

            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("route"), "name", "none")
                    self._requests.labels(route, message["status"]).inc()
                    self._latency.labels(route).observe(time.monotonic() - began)
                await send(message)

            await app(scope, receive, noting)

        return counted

    def text(self, leader: LeaderServices | None, submissions: SubmissionQueue) -> bytes:
        collector = _ClusterCollector(leader, submissions)
        return generate_latest(self._registry) + generate_latest(collector)


class _ClusterCollector(Collector):
    def __init__(self, leader: LeaderServices | None, submissions: SubmissionQueue) -> None:
        self._leader, self._submissions = leader, submissions

    def collect(self) -> Iterator[Metric]:
        leader = self._leader
        yield _gauge(
            "leader",
            "1 while this server leads and can write.",
            (),
            {(): bool(leader and leader.loop.healthy)},
        )
        queue = self._submissions
        yield _gauge("submissions_waiting", "Those not yet served.", (), {(): queue.waiting})
        yield CounterMetricFamily(
            "fairslice_submissions_refused", "Those refused for lack of capacity.", queue.refused
        )
        with suppress(Unavailable):
            if leader:
                yield from _node_metrics(leader)
                yield from _budget_metrics(leader)
                yield from _service_metrics(leader)


def _gauge(name: str, meaning: str, labels: Iterable[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"fairslice_{name}", meaning, labels=list(labels))
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


def _node_metrics(leader: LeaderServices) -> Iterator[Metric]:
    def look(scheduler: Scheduler) -> tuple[list[NodeStatus], Counts[tuple[str, str]], Counts[str]]:
        gpus, idle = Counts[tuple[str, str]](), Counts[str]()
        for run in filter(
            None, (scheduler.current_run(key.job_id) for key in scheduler.live_runs())
        ):
            gpus[run.pool, _use_of(run, scheduler.now)] += run.gpus
            idle[run.pool] += 0 if run.idle_since is None else run.gpus
        return scheduler.nodes(), gpus, idle

    statuses, gpus, idle = leader.loop.read(look)
    nodes = Counts({(each.node.pool, state.value): 0 for each in statuses for state in NodeState})
    for status in statuses:
        node = status.node
        nodes[node.pool, status.state.value] += 1
        unused = "free" if status.in_service else "out_of_service"
        gpus[node.pool, "foreign"] += node.foreign.gpus
        gpus[node.pool, unused] += max(0, node.capacity.gpus - node.foreign.gpus - status.held_gpus)
    yield _gauge("nodes", "Nodes.", ["pool", "state"], nodes)
    yield _gauge("gpus", "GPUs, by what holds them.", ["pool", "use"], gpus)
    yield _gauge("idle_gpus", "GPUs held by runs that are flagged as idle.", ["pool"], idle)
    strangers = len(strangers_of(leader.engine))
    yield _gauge("stranger_processes", "GPU processes that belong to no run.", (), {(): strangers})
    with leader.database.reading() as connection:
        counts = asdict(repair_counts(records.count_repairs(connection)))
    yield _gauge("repairs", "Repairs of nodes, over all time.", ["outcome"], counts)


def _use_of(run: Run, now: int) -> str:
    if not run.funded:
        return "unfunded"
    return "protected" if now < run.protected_until else "unprotected"


def _budget_metrics(leader: LeaderServices) -> Iterator[Metric]:
    snapshot = leader.loop.read(ShareSnapshot.of)
    with leader.database.reading() as connection:
        usage = usage_by_budget(connection, snapshot.now - snapshot.settings.window, snapshot.now)
    waiting = sum(each.jobs_waiting for each in usage.values())
    yield _gauge("jobs_waiting", "Jobs that wait.", (), {(): waiting})
    views = list(budget_views(snapshot, usage))
    for name, field, meaning in (
        ("share_percent", "share_of_pool", "Its part of all GPUs, with grants."),
        ("gpus_held", "gpus_held", "GPUs that its jobs hold."),
        ("jobs_waiting", "jobs_waiting", "Its jobs that wait."),
        ("used_gpu_seconds", "used_gpu_seconds", "Time charged to it over the window."),
        (
            "balance_gpu_seconds",
            "balance_gpu_seconds",
            "Its part of all time charged, less its use.",
        ),
    ):
        values = {view.path: getattr(view, field) for view in views}
        yield _gauge(f"budget_{name}", meaning, ["budget"], values)


def _service_metrics(leader: LeaderServices) -> Iterator[Metric]:
    with leader.database.reading() as connection:
        active = services.active(connection)
    planning, controllers = leader.feature(Planning), leader.feature(ServiceControllers)
    found = [(service, controllers.status(service.id)) for service in active]
    measures: dict[str, tuple[str, Callable[[Service, ServiceStatus], float]]] = {
        "ready_replicas": ("Replicas that get requests.", lambda _, now: len(now.ready)),
        "wanted_replicas": ("Replicas that it asks for.", lambda s, _: planning.wanted_replicas(s)),
        "min_replicas": ("Its minimum.", lambda s, _: s.min_replicas),
        "request_rate": ("Requests a second.", lambda _, now: now.rate or 0),
        "capacity": ("What its ready replicas serve.", lambda s, now: s.capacity * len(now.ready)),
        "requests_waiting": ("Requests with no replica.", lambda _, now: now.routes.waiting),
        "below_minimum": ("1 while it is below its minimum.", lambda _, now: now.is_below_minimum),
        "short": ("1 while it is short of its traffic.", lambda _, now: now.is_short),
        "proxy_up": ("1 while its proxy answers.", lambda _, now: bool(now.routes.states)),
    }
    for name, (meaning, measure) in measures.items():
        values = {service.name: measure(service, status) for service, status in found}
        yield _gauge(f"service_{name}", meaning, ["service"], values)
