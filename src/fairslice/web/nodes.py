"""The nodes page: which team holds each GPU at this moment, and drains."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from fairslice.clock import wall_clock
from fairslice.model.errors import NotFound
from fairslice.model.jobs import Job, JobState
from fairslice.model.nodes import NodeStatus
from fairslice.model.runs import Run
from fairslice.model.units import Millis, rfc3339
from fairslice.scheduler import Scheduler
from fairslice.server import nodes as api
from fairslice.server.context import Caller, Server
from fairslice.server.nodes import DrainRequest
from fairslice.web.forms import Form, filled, require_confirmation
from fairslice.web.rendering import back_to, render

KINDS = ("protected", "unprotected", "unfunded", "others", "idle", "out")
"""`others` are held outside fairslice, and `out` are on nodes that are out of service."""
router = APIRouter(prefix="/nodes")


@dataclass(frozen=True, slots=True)
class Holding:
    job_id: int
    owner: str
    budget: str | None
    gpus: int
    kind: str
    is_stopping: bool
    notice_in: Millis
    """Until it can be told to stop."""
    back_at: Millis
    """With its grace."""


@dataclass(slots=True)
class PoolSummary:
    nodes: list[tuple[NodeStatus, list[Holding]]] = field(default_factory=list)
    gpus: Counter[str] = field(default_factory=Counter)
    """By kind."""
    held: Counter[str | None] = field(default_factory=Counter)
    waiting: Counter[str | None] = field(default_factory=Counter)
    """These two are GPUs by budget."""
    waiting_jobs: int = 0
    waiting_since: Millis | None = None
    """Of the oldest job that has never run and could."""
    idle_jobs: list[int] = field(default_factory=list)


def pool_summaries(scheduler: Scheduler) -> dict[str, PoolSummary]:
    pools: dict[str, PoolSummary] = defaultdict(PoolSummary)
    on_node, path = defaultdict(list), scheduler.budgets.path
    for job in scheduler.jobs.values():
        pool, budget = (
            pools[job.pool],
            None if job.request.budget_id is None else path(job.request.budget_id),
        )
        if run := scheduler.current_run(job.id):
            pool.held[budget] += run.gpus
            pool.idle_jobs += [job.id] * (run.idle_since is not None)
            for name, part in run.parts.items():
                on_node[name].append(_holding(job, run, budget, part.gpus, scheduler.now))
        elif job.state is JobState.WAITING:
            pool.waiting_jobs += 1
            pool.waiting[budget] += job.request.gpus
            if not (job.gated or job.blocked or job.run_count):
                since = job.released_at or job.submitted_at
                pool.waiting_since = min(since, pool.waiting_since or since)
    for status in scheduler.nodes():
        node, pool = status.node, pools[status.node.pool]
        holdings = sorted(on_node[node.name], key=lambda each: (each.budget or "~", each.job_id))
        pool.nodes.append((status, holdings))
        if node.silent_since:
            pool.gpus["out"] += node.capacity.gpus
            continue
        for holding in holdings:
            pool.gpus[holding.kind] += holding.gpus
        pool.gpus["others"] += node.foreign.gpus
        free = max(0, node.capacity.gpus - status.held_gpus - node.foreign.gpus)
        pool.gpus["idle" if status.in_service else "out"] += free
    return dict(sorted(pools.items()))


def is_booked(status: NodeStatus) -> bool:
    """Its drain has not begun, and jobs that fit can still start on it."""
    return status.drain is not None and status.drain.start > wall_clock()


def _holding(job: Job, run: Run, budget: str | None, gpus: int, now: Millis) -> Holding:
    notice_at = run.notice_at or max(now, run.protected_until)
    kind = "protected" if notice_at > now else "unprotected" if run.funded else "unfunded"
    times = max(0, notice_at - now), notice_at + run.grace
    return Holding(job.id, job.owner, budget, gpus, kind, run.notice_at is not None, *times)


@router.get("")
def all_nodes(request: Request, server: Server, state: str = "") -> Response:
    return render(request, "nodes.html", pools=server.loop.read(pool_summaries), state=state)


@router.get("/{name}")
def one_node(request: Request, name: str, server: Server) -> Response:
    nodes = (each for pool in server.loop.read(pool_summaries).values() for each in pool.nodes)
    if (found := next((each for each in nodes if each[0].node.name == name), None)) is None:
        raise NotFound(f"There is no node '{name}'.")
    status, holdings = found
    repairs = api.list_repairs(server, name, limit=5).items
    return render(
        request,
        "node.html",
        status_of_node=status,
        holdings=holdings,
        repairs=repairs,
        why_out=api.why_out_of_use(status.node),
    )


@router.post("/{name}/drain")
def drain(request: Request, name: str, form: Form, server: Server, caller: Caller) -> Response:
    asked = DrainRequest.model_validate(filled(request, form, "at"))
    questions = []
    # Somebody else may have booked it since this page was last refreshed.
    statuses = server.loop.read(lambda scheduler: scheduler.nodes())
    if not asked.at and any(each.node.name == name and is_booked(each) for each in statuses):
        questions.append(f"A drain of {name} is booked for later. Drain it now instead?")
    if asked.force:
        questions.append(
            f"Stop protected runs on {name} too? Those that cannot resume lose their work."
        )
    if questions:
        require_confirmation(form, "\n\n".join(questions))
    node = api.drain_node(name, server, caller, asked)
    is_later = (node.drain_at or "") > rfc3339(wall_clock())
    return back_to(f"/nodes/{quote(name, safe='')}", "booked" if is_later else "drain")


@router.post("/{name}/resume")
def resume(name: str, _: Form, server: Server, caller: Caller) -> Response:
    is_back = api.resume_node(name, server, caller).state == "ready"
    return back_to(f"/nodes/{quote(name, safe='')}", "resume" if is_back else "lifted")
