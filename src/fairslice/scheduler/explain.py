"""Why a job waits, worked out when somebody asks."""

from collections import Counter
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain
from typing import NamedTuple

from fairslice.model.errors import abridge
from fairslice.model.jobs import Job, JobState
from fairslice.model.planning import plan_owner
from fairslice.model.reservations import Purpose
from fairslice.model.resources import MILLI
from fairslice.model.units import NEVER, SECOND, Millis, counted, format_duration
from fairslice.scheduler.allocations import Allocation, Host, ShareNode
from fairslice.scheduler.consolidation import better_host_soon
from fairslice.scheduler.long_protection import headroom_for
from fairslice.scheduler.oversized import exceeded_portion, exceeds_share
from fairslice.scheduler.placement import Claims, place_on_idle
from fairslice.scheduler.pools import Pool
from fairslice.scheduler.preemption_policy import preemptible_at
from fairslice.scheduler.queues import Candidate, Queue, by_order
from fairslice.scheduler.reservations import current_claims
from fairslice.scheduler.state import State


class Reason(NamedTuple):
    code: str
    text: str


def explain(state: State, job: Job) -> Reason:
    pool = state.pools[job.pool]
    if job.held:
        return Reason("held", f"It is held. To let it start: fairslice release {job.id}")
    if job.blocked and not job.origin:
        return Reason("blocked", "An admin has disabled its owner. It waits until that is undone.")
    if job.obstacle:
        return Reason("blocked", job.obstacle)
    if job.blocked:
        return Reason("blocked", "It is waiting for something outside the scheduler.")
    if job.gated:
        return _dependency(state, job)
    if job.retry_at is not None:
        return _backoff(state, job)
    if job.request.planned:
        return Reason("planned", _planned(state, pool, job))
    if nomination := pool.nominations.get(job.id):
        return _nomination(state, nomination)
    if not (pools := state.pools_for(job)):
        whys = (each.obstacle(job) for each in state.accepted_pools(job) or [pool])
        return Reason("cannot_fit", f"It does not fit at present: {'; '.join(filter(None, whys))}.")
    if job.id in pool.reserved or len(pools) == 1:
        reason = _explain_in(state, pool if pool in pools else pools[0], job)
        return reason._replace(text=reason.text + _why_it_stays(state, job))
    reasons = {each.name: _explain_in(state, each, job) for each in pools}
    first = next(iter(reasons.values()))
    if len(set(reasons.values())) == 1:
        return first
    return Reason(first.code, " ".join(f"In pool {name}: {r.text}" for name, r in reasons.items()))


def _why_it_stays(state: State, job: Job) -> str:
    others = (pool for pool in state.accepted_pools(job) if pool.name != job.pool)
    if not job.stays_in_pool or all(pool.obstacle(job) for pool in others):
        return ""
    return (
        f" It resumes only in pool {job.pool}, where it began. If its checkpoint also loads on "
        "other GPUs, update it with --change-pool."
    )


def _explain_in(state: State, pool: Pool, job: Job) -> Reason:
    candidate = pool.queue_for(job).candidates[job.id]
    hosts = [host for host in pool.hosts if candidate.shape.allows(host.node) and state.is_up(host)]
    if not candidate.gpus:
        text = "Jobs without GPUs hold all the CPUs or memory that the nodes in service can spare."
        return _nodes_out(state, pool, candidate, hosts) or Reason("no_room", text)
    return (
        _capped(state, candidate)
        or _long_protection(state, pool, candidate)
        or _reserved_for_it(state, pool, candidate)
        or _oversized(state, pool, candidate)
        or _packing(state, pool, candidate)
        or _reserved_for_others(state, pool, candidate)
        or _nodes_out(state, pool, candidate, hosts)
        or _no_room(state, candidate, hosts)
    )


class Reasons:
    """Like jobs of one person wait for the same reason, which holds for up to a second."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._known: dict[object, Reason] = {}
        self._second = 0

    def forget(self) -> None:
        self._known.clear()

    def of(self, job: Job) -> Reason:
        state = self._state
        if state.now // SECOND != self._second:
            self._known, self._second = {}, state.now // SECOND
        pool = state.pools[job.pool]
        candidate = pool.queue_for(job).candidates.get(job.id)
        if candidate is None or job.id in pool.reserved:
            return explain(state, job)
        likeness = (
            candidate.person,
            candidate.shape,
            candidate.pools,
            job.request.priority,
            job.request.grace,
            job.ran_for,
            job.refused_at,
            job.stays_in_pool and job.request.pools,
        )
        if likeness not in self._known:
            self._known[likeness] = explain(state, job)
        return self._known[likeness]


def _within(state: State, at: Millis) -> str:
    wait = max(SECOND, at - state.now)
    return format_duration(wait + -wait % SECOND)


def _jobs(ids: list[int]) -> str:
    return f"job{'s' if len(ids) > 1 else ''} {abridge(sorted(ids), 5)}"


def _dependency(state: State, job: Job) -> Reason:
    if awaited := state.dependencies.awaited_by(job):
        return Reason("dependency", f"It runs after {_jobs(awaited)}.")
    return Reason(
        "array_limit",
        f"Its job array lets {counted(job.request.array_limit or 0, 'task')} run at a time.",
    )


def _backoff(state: State, job: Job) -> Reason:
    what = (
        "could not be started"
        if job.refused_at
        else "failed"
        if job.failed_on
        else "exited within a minute"
    )
    return Reason(
        "backoff",
        f"Its last run {what}. It is queued again in {_within(state, job.retry_at or 0)}.",
    )


def _long_protection(state: State, pool: Pool, candidate: Candidate) -> Reason | None:
    """Only if nothing else stands between it and idle GPUs."""
    if (room := headroom_for(state, pool, candidate)) is None:
        return None
    job, longest = candidate.job, state.settings.max_min_runtime
    claims = current_claims(state, pool)
    claims.drop_job_claims(pool.hosts, but_for=pool.reserved.keys() - {job.id})
    short = candidate.shape._replace(span=longest + job.request.grace, forecast_span=None)
    placement = place_on_idle(short, pool.hosts, claims, state.now)
    if placement is None or room.allows(placement):
        return None
    assert job.request.budget_id is not None
    budget = state.budgets.path(job.request.budget_id)
    limit = format_duration(longest)
    cure = f"With --resumable it would start now, or with --timeout {limit}, which ends it then."
    if job.request.resumable:
        cure = f"With a minimum runtime of {limit} it would start now."
    elif job.origin:
        cure = f"As a resumable job it would start now, or with a time limit of {limit}."
    return Reason(
        "long_protection",
        f"Budget '{budget}' would hold more than its share under long "
        f"protection (over {limit}), and the pool keeps {counted(room.wanted, 'GPU')} free of that "
        f"for other budgets' short work. {cure}",
    )


def _oversized(state: State, pool: Pool, candidate: Candidate) -> Reason | None:
    if not (candidate.job.funded and exceeds_share(state, pool, candidate)):
        return None
    portion = exceeded_portion(state, pool, candidate.person.path[-2], candidate.gpus) // MILLI
    cure = f" Jobs of up to {counted(portion, 'GPU')} are not held back." if portion else ""
    return Reason(
        "oversized",
        "It needs more GPUs than its budget's share, and such jobs have had that share of the last "
        f"{format_duration(state.settings.oversize_window)}. For now it gets only GPUs that no "
        f"other job takes.{cure}",
    )


def _packing(state: State, pool: Pool, candidate: Candidate) -> Reason | None:
    if not (candidate.job.funded and pool.hosts.by_idle_gpus):
        return None
    if not (host := better_host_soon(state, pool, candidate, current_claims(state, pool))):
        return None
    return Reason(
        "packing",
        f"It waits for short jobs on {host.name} to end, because on the free GPUs it would keep a "
        "node from larger jobs for hours. With a minimum runtime of "
        f"{format_duration(state.settings.slice)} it would not wait.",
    )


def _planned(state: State, pool: Pool, job: Job) -> str:
    if (place := pool.drains_and_plans.get((Purpose.PLAN, plan_owner(job.id)))) is None:
        return state.unplanned.get(pool.name, {}).get(job.id, "It is being planned.")
    gpus = counted(place.gpus, "GPU")
    text = f"It is planned for {gpus} on {abridge(sorted(place.parts), 3)}"
    if place.start <= state.now:
        return f"{text}, and starts as soon as the runs there have stopped."
    return f"{text}, in {_within(state, place.start)}. A new plan may move it."


def _nomination(state: State, nomination: Allocation) -> Reason:
    leaving = {
        each.job.id for host in nomination.placement for each in host.allocations if each.stopping
    }
    what = _jobs(list(leaving)) if leaving else "the runs that it replaces"
    return Reason(
        "handover",
        f"Its GPUs are being freed: it starts within {_within(state, nomination.since)}, "
        f"as soon as {what} {'has' if len(leaving) == 1 else 'have'} stopped.",
    )


def _capped(state: State, candidate: Candidate) -> Reason | None:
    for cap in reversed(candidate.person.caps):
        if cap.budget_id is not None and cap.committed + candidate.gpus > cap.limit:
            holders = _jobs([allocation.job.id for allocation in cap.allocations])
            return Reason(
                "cap",
                f"Budget '{state.budgets.path(cap.budget_id)}' is capped at "
                f"{counted(cap.limit, 'GPU')} (max_gpus), "
                + (
                    f"with {cap.committed} held by {holders}."
                    if cap.allocations
                    else "fewer than it needs."
                ),
            )
    return None


def _reserved_for_it(state: State, pool: Pool, candidate: Candidate) -> Reason | None:
    if (reservation := pool.reserved.get(candidate.job.id)) is None:
        return None
    hosts = (state.hosts[name] for name in reservation.parts)
    wait = _within(state, reservation.start)
    when = f"starts within {wait} unless another job gets ahead of it"
    if awaited := {each.job.id for host in hosts for each in host.allocations if each.runs_to_end}:
        when = f"waits for {_jobs(list(awaited))} there, which cannot resume and may take {wait}"
    nodes = abridge(sorted(reservation.parts), 3)
    if reservation.gpus > candidate.gpus:
        nodes += ", with the room that it must leave for short jobs,"
    return Reason("reserved", f"It is next: GPUs on {nodes} are reserved for it, and it {when}.")


def _reserved_for_others(state: State, pool: Pool, candidate: Candidate) -> Reason | None:
    """Idle GPUs would hold it, but it cannot promise to give them back in time."""
    now, job, shape = state.now, candidate.job, candidate.shape
    if any(cap.committed + job.request.gpus > cap.limit for cap in candidate.caps):
        return None
    if not place_on_idle(shape, pool.hosts, Claims(), now):
        return None
    claims = current_claims(state, pool)
    upcoming = [claim for held in claims.by_place.values() for claim in held if claim.start > now]
    for claim in sorted(upcoming, key=lambda claim: -claim.start):
        gap = claim.start - now
        if gap < shape.span and place_on_idle(
            shape._replace(span=gap, forecast_span=None), pool.hosts, claims, now
        ):
            whom = "a drain or a plan" if claim.job_id is None else f"job {claim.job_id}"
            text = f"Enough GPUs are free, but they are reserved for {whom} in "
            text += f"{_within(state, claim.start)}."
            if (longest := (gap - job.request.grace) // SECOND * SECOND) > 0:
                text += (
                    f" With at most {format_duration(longest)} of protection it would start now."
                )
            return Reason("backfill", text)
    return None


def _nodes_out(state: State, pool: Pool, candidate: Candidate, ready: list[Host]) -> Reason | None:
    if len(ready) >= candidate.shape.node_count:
        return None
    out = [
        f"{host.name} is {_condition(state, host)}"
        for host in sorted(pool.hosts, key=lambda host: host.name)
        if (host.node.closed or candidate.shape.allows(host.node)) and host not in ready
    ]
    return Reason("nodes_out", f"Too few nodes are in service: {abridge(out, 5)}.")


def _condition(state: State, host: Host) -> str:
    if until := host.node.set_aside_until:
        return f"set aside for {_within(state, until)}, after failing to start several jobs"
    if host.usable and host.node.closed:
        return f"closed to new jobs ({host.node.closed})"
    return state.node_state(host)


def _no_room(state: State, candidate: Candidate, hosts: list[Host]) -> Reason:
    job = candidate.job
    gpus: Counter[str] = Counter()
    for host in hosts:
        gpus["free"] += max(0, host.idle.gpus)
        gpus["used by processes outside fairslice"] += host.node.foreign.gpus
        gpus["kept for a job about to start"] += host.free.gpus - host.idle.gpus
        for allocation, part in host.allocations.items():
            if allocation.run:
                gpus[_why_held(state, candidate, allocation)] += part.gpus
    text = f"It needs {counted(job.request.gpus, 'GPU')}. Of those in service: "
    text += ", ".join(f"{count} {what}" for what, count in sorted(gpus.items()) if count) + "."
    cap = state.pools[candidate.pool].ordinary_cap
    if cap and job.funded and cap.committed + job.request.gpus > cap.limit:
        kept = state.settings.express_reserve[candidate.pool]
        text += f" The pool keeps {kept} for express and unfunded work."
    elif gpus["free"] >= job.request.gpus:
        text += " The free ones are reserved, scattered over nodes, or short of CPUs or memory."
    if job.refused_at:
        text += (
            " Its last run could not be started, so no run is stopped for it where that may recur."
        )
    if not job.funded:
        return Reason("unfunded", f"It is unfunded, so it gets only GPUs that others leave. {text}")
    return Reason("no_room", text)


def _why_held(state: State, candidate: Candidate, allocation: Allocation) -> str:
    if allocation.stopping:
        return "being freed"
    if not candidate.job.funded:
        return "in use"
    at = preemptible_at(state, candidate, allocation)
    if allocation.runs_to_end and at > state.now:
        return "held by jobs that run to their end"
    if at == NEVER:
        own = allocation.person is candidate.person
        return "held by its owner's other jobs" if own else "held by jobs that rank ahead of it"
    if at <= state.now:
        return "preemptible but too few, or promised to a higher-ranked job"
    return (
        "held by runs in their time slice" if allocation.unprotected else "held by protected runs"
    )


class Standing(NamedTuple):
    name: str
    is_person: bool
    share: float
    """A fraction of the parent, as is `used`."""
    used: float
    used_gpu_ms: float
    gpus_held: float
    place: int
    rivals: int
    """It and its siblings that run or wait."""


def standings(state: State, job: Job) -> list[Standing]:
    """From the top of the tree down to the owner. Levels with no rival are left out."""
    pool, found = state.pools[job.pool], []
    queue = pool.queue_for(job)
    path = pool.person_of(job.owner, job.request.budget_id, job.funded).path
    for depth, share_node in enumerate(path, 1):
        assert share_node.parent is not None
        siblings = share_node.parent.children.values()
        waiting = queue.branches.get(share_node.parent, {})
        rivals = [each for each in siblings if each.held or each in waiting or each is share_node]
        if len(rivals) < 2:
            continue
        used = max(0.0, state.ranking.usage(share_node))
        found.append(
            Standing(
                share_node.name if share_node.is_person else _path_of(path[:depth]),
                share_node.is_person,
                1 / len(rivals) if share_node.is_person else share_node.share,
                used / (sum(max(0.0, state.ranking.usage(each)) for each in siblings) or 1),
                used,
                share_node.held / MILLI,
                sorted(rivals, key=state.ranking.rank).index(share_node) + 1,
                len(rivals),
            )
        )
    return found


def _path_of(share_nodes: tuple[ShareNode, ...]) -> str:
    return "/".join(share_node.name for share_node in share_nodes).rstrip("/")


def line_up(state: State) -> dict[int, int | None]:
    """Each waiting job's best place in any pool, best first. One in no queue has none."""
    places: dict[int, int] = {}
    for pool in state.pools.values():
        nominated = (allocation.job for _, allocation in sorted(pool.nominations.items()))
        line = [job for job in nominated if job.state is JobState.WAITING]
        for queue in (pool.funded, pool.unfunded, pool.cpu_only, pool.unfunded_cpu_only):
            line += _ranked_below(state, queue, queue.root)
        for place, job in enumerate(line, 1):
            places[job.id] = min(place, places.get(job.id, place))
    waiting = (job.id for job in state.jobs.values() if job.state is JobState.WAITING)
    return {n: places.get(n) for n in chain(sorted(places, key=places.__getitem__), waiting)}


def _ranked_below(state: State, queue: Queue, share_node: ShareNode) -> Iterator[Job]:
    if share_node in queue.subqueues:
        own = (
            candidate for subqueue in queue.subqueues[share_node].values() for candidate in subqueue
        )
        return (candidate.job for candidate in sorted(own, key=by_order))
    merged = _merged_by_rank(state, queue, share_node)
    return (
        iter(sorted(merged, key=lambda job: -job.request.priority))
        if share_node.shared_priority
        else merged
    )


def _merged_by_rank(state: State, queue: Queue, share_node: ShareNode) -> Iterator[Job]:
    """Each job counts against its branch as it would once it had started."""
    branches = {
        child: _ranked_below(state, queue, child) for child in queue.branches.get(share_node, ())
    }
    heap = state.ranking.ranks(branches)
    heapify(heap)
    while heap:
        score, tie, name, child = heap[0]
        if (job := next(branches[child], None)) is None:
            heappop(heap)
            continue
        yield job
        score += state.settings.lookahead * job.request.gpus / (child.share or 1)
        heapreplace(heap, (score, tie, name, child))
