"""Waiting jobs, indexed by budget, person and shape."""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from fairslice.model.jobs import Job
from fairslice.model.runs import RunForecast
from fairslice.model.settings import Settings
from fairslice.model.units import Millis
from fairslice.scheduler.allocations import Cap, ShareNode
from fairslice.scheduler.shapes import Shape

_DELAY_PER_LENGTH = 8
_MAX_COUNTED_LENGTH = 3
"""Times `max_min_runtime`: a day by default, which bounds the delay at eight."""


@dataclass(slots=True, eq=False)
class Candidate:
    """A waiting job in one pool's queue."""

    job: Job
    pool: str
    pools: tuple[str, ...]
    """All in which it waits, best first."""
    person: ShareNode
    shape: Shape
    fresh: bool
    """It has run for less than one slice."""
    order: tuple[int, int, bool, Millis, int]
    """Among one person's jobs, lowest first."""
    caps: tuple[Cap, ...]
    forecast: RunForecast | None
    gpus: int = field(init=False)

    def __post_init__(self) -> None:
        self.gpus = self.shape.gpus

    @property
    def likely_length(self) -> Millis:
        """How long it should keep its GPUs from others."""
        return self.forecast.high if self.forecast else self.job.protection


def candidate_for(
    job: Job,
    pool: str,
    pools: tuple[str, ...],
    person: ShareNode,
    shape: Shape,
    settings: Settings,
    caps: tuple[Cap, ...],
    forecast: RunForecast | None,
) -> Candidate:
    fresh = job.ran_for < max(1, settings.slice)
    # A job that should give its GPUs back sooner passes its owner's others, but only so far.
    length = job.protection
    if forecast:
        length = min(
            forecast.typical * shape.node_count, _MAX_COUNTED_LENGTH * settings.max_min_runtime
        )
    order = (
        -job.request.priority,
        -job.request.sub_priority,
        not fresh,
        job.submitted_at + _DELAY_PER_LENGTH * length,
        job.id,
    )
    if forecast or job.failed_on:
        span = forecast and (forecast.high if forecast.high < forecast.limit else shape.span)
        shape = shape._replace(forecast_span=span, avoided=job.failed_on)
    return Candidate(job, pool, pools, person, shape, fresh, order, caps, forecast)


by_order = attrgetter("order")


class Queue:
    """Only the first job of each person and shape can start, so a pass looks at no other."""

    def __init__(self, root: ShareNode) -> None:
        self.root = root
        self.candidates: dict[int, Candidate] = {}
        self.gpus = 0
        self.subqueues: dict[ShareNode, dict[Shape, list[Candidate]]] = {}
        """For each person."""
        self.shapes: dict[ShareNode, set[Shape]] = {}
        """For each share node, those of the jobs that wait below it."""
        self._subqueue_counts: dict[Shape, dict[ShareNode, int]] = {}
        self.resumable: Counter[ShareNode] = Counter()
        """For each share node: how many subqueues below it are of resumable jobs."""
        self.branches: dict[ShareNode, dict[ShareNode, None]] = {}
        """For each share node, its children that have a job waiting below them."""

    def __bool__(self) -> bool:
        return bool(self.candidates)

    def add(self, candidate: Candidate) -> None:
        self.candidates[candidate.job.id] = candidate
        self.gpus += candidate.gpus
        subqueue = self.subqueues.setdefault(candidate.person, {}).setdefault(candidate.shape, [])
        insort(subqueue, candidate, key=by_order)
        if len(subqueue) > 1:
            return
        counts = self._subqueue_counts.setdefault(candidate.shape, {})
        for share_node in (self.root, *candidate.person.path):
            self.shapes.setdefault(share_node, set()).add(candidate.shape)
            counts[share_node] = counts.get(share_node, 0) + 1
            self.resumable[share_node] += not candidate.forecast
            if share_node.parent:
                self.branches.setdefault(share_node.parent, {})[share_node] = None

    def remove(self, job_id: int) -> None:
        candidate = self.candidates.pop(job_id)
        self.gpus -= candidate.gpus
        subqueues = self.subqueues[candidate.person]
        subqueue = subqueues[candidate.shape]
        del subqueue[bisect_left(subqueue, candidate.order, key=by_order)]
        if subqueue:
            return
        del subqueues[candidate.shape]
        counts = self._subqueue_counts[candidate.shape]
        if counts[self.root] == 1:
            del self._subqueue_counts[candidate.shape]
        for share_node in (self.root, *candidate.person.path):
            shapes = self.shapes[share_node]
            counts[share_node] -= 1
            self.resumable[share_node] -= not candidate.forecast
            if not counts[share_node]:
                shapes.remove(candidate.shape)
            if not shapes and share_node.parent:
                del self.branches[share_node.parent][share_node]
