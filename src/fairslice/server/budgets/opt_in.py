"""What opting in would give: how much sooner a team's jobs would start if they could resume.

The recent history is replayed as it is, then for each team with that team's jobs resumable, and
with everybody's. That can take minutes, so callers get what is ready and ask again.
"""

import random
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from statistics import fmean

from cachetools import LRUCache
from fastapi import APIRouter

from fairslice.accounting.usage_report import FUNDED, GPU, UNFUNDED, Totals
from fairslice.model.budgets import Budget
from fairslice.model.jobs import Job
from fairslice.model.lab import as_resumable
from fairslice.model.settings import Settings
from fairslice.model.teams import teams_of
from fairslice.model.units import HOUR, SECOND, Millis, rfc3339
from fairslice.model.views import OptInView, TeamOptIn
from fairslice.server.background import WorkerPool
from fairslice.server.budgets.what_if import RecentHistory, recent_history
from fairslice.server.context import Filter, Server
from fairslice.simulator.replay import replay
from fairslice.store import usage_totals
from fairslice.store.database import Database
from fairslice.store.usage_spans import sum_unsaved_runs

router = APIRouter(tags=["budgets"])

MIN_JOBS = 20
"""A mean wait over fewer jobs says little."""
_MIN_TURNS = 3
"""Nor does a history too short for this many of the longest turns: a day by default."""
_REPLAYS_AS_IT_IS, _REPLAYS_OPTED_IN = 5, 3
"""A slightly shorter job can move a team's mean wait by a fifth, so one replay proves nothing.

All three lie on one side of all five by chance once in 28 times.
"""
_MAX_STUDIES = 100
_MAX_WAIT_SECONDS = 0.5


@router.get("/opt-in")
def get_opt_in(server: Server, budget: Filter = None) -> OptInView:
    """For the teams of the lab, or of one budget. Ask again until it is `ready`."""
    budgets = server.loop.budgets
    top_id = budgets.named(budget).id if budget else None
    terms = (list(budgets.with_closed()), server.loop.settings)
    return server.feature(OptInStudies).latest(top_id, terms)


@dataclass(slots=True)
class _Study:
    terms: tuple[list[Budget], Settings]
    view: OptInView
    fresh_until: float = 0
    is_outdated: bool = False
    done: Future[None] = field(default_factory=Future)


class OptInStudies:
    """One is worked on at a time, one replay at a time, which leaves a worker for previews."""

    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._studies = LRUCache[int | None, _Study](_MAX_STUDIES)

    def latest(self, top_id: int | None, terms: tuple[list[Budget], Settings]) -> OptInView:
        """A finished answer for the same budgets and settings stands while it is renewed."""
        with self._lock:
            study = self._studies.get(top_id)
            if study and study.done.done() and study.done.exception():
                self._studies.pop(top_id).done.result()
            for each in self._studies.values():
                each.is_outdated |= each.terms != terms
            study = None if study and study.is_outdated else study
            is_due = study is None or study.fresh_until < time.monotonic()
            if is_due and all(each.done.done() for each in self._studies.values()):
                study = self._studies[top_id] = _Study(terms, study.view if study else OptInView())
                thread = threading.Thread(None, self._work, "opt-in", (study, top_id), daemon=True)
                thread.start()
        if study and not study.view.ready:
            wait([study.done], _MAX_WAIT_SECONDS)
        return study.view if study else OptInView()

    def _work(self, study: _Study, top_id: int | None) -> None:
        try:
            recent = self._workers.run(recent_history)
            for view in study_opt_in(self._workers, recent, top_id):
                if study.is_outdated:
                    break
                if view.ready or not study.view.ready:
                    study.view = view
            # Until the history has grown by a part that could matter: three hours in a week.
            study.fresh_until = time.monotonic() + recent.span / 50 / SECOND
            study.done.set_result(None)
        except Exception as error:
            study.done.set_exception(error)


def study_opt_in(
    workers: WorkerPool, recent: RecentHistory, top_id: int | None
) -> Iterator[OptInView]:
    """Each answer has more than the one before it, and the last is ready."""
    tree, until = recent.lab.budgets, recent.since + recent.span
    received, unsaved = workers.run(_gpu_time, recent.since, until)
    needed = _MIN_TURNS * max(recent.lab.settings.max_min_runtime, recent.lab.settings.slice)
    teams: list[TeamOptIn] = []
    members: dict[int, list[int]] = {}
    """For each team that is replayed, where its jobs are in the history."""
    for team in teams_of(tree, top_id):
        ids = set(tree.subtree(team.id))
        own = [n for n, job in enumerate(recent.jobs) if job.request.budget_id in ids]
        counted = _funded(recent, own)
        row = TeamOptIn(
            tree.path(team.id), _hours(received, ids), _hours(unsaved, ids), len(counted), "pending"
        )
        if counted and not any(_could_opt_in(recent.jobs[n]) for n in counted):
            row = replace(row, state="all_resume")
        elif len(counted) < MIN_JOBS or recent.span < needed:
            row = replace(row, state="too_little_history")
        else:
            members[len(teams)] = own
        teams.append(row)

    def view() -> OptInView:
        is_ready = all(team.state != "pending" for team in teams)
        span = (rfc3339(recent.since), rfc3339(until))
        return OptInView(is_ready, *span, MIN_JOBS, needed / SECOND, list(teams))

    yield view()
    if not members:
        return

    def replays(opted_in: Collection[int], count: int) -> list[list[Millis]]:
        return [workers.run(_waits, recent, opted_in, seed) for seed in range(count)]

    as_it_is = replays((), _REPLAYS_AS_IT_IS)
    if_all = replays(range(len(recent.jobs)), _REPLAYS_OPTED_IN)
    for index, own in members.items():
        counted = _funded(recent, own)
        before, after, after_all = (
            [fmean(waits[n] for n in counted) / SECOND for waits in each]
            for each in (as_it_is, replays(set(own), _REPLAYS_OPTED_IN), if_all)
        )
        is_clear = max(after) < min(before) or min(after) > max(before)
        teams[index] = replace(
            teams[index],
            state="clear" if is_clear else "unclear",
            wait_seconds=fmean(before),
            wait_if_resumable_seconds=fmean(after),
            wait_if_all_resumable_seconds=fmean(after_all),
        )
        yield view()


def _could_opt_in(job: Job) -> bool:
    return not (job.request.resumable or job.is_replica)


def _funded(recent: RecentHistory, indexes: list[int]) -> list[int]:
    """Unfunded jobs wait for what is left over, and replicas for their plan."""
    return [n for n in indexes if recent.jobs[n].funded and not recent.jobs[n].is_replica]


def _hours(totals: Totals, budget_ids: Collection[int]) -> float:
    own = (each for (_, budget_id, _), each in totals.items() if budget_id in budget_ids)
    return round(sum(each[FUNDED] + each[UNFUNDED] for each in own) / (GPU * HOUR), 6)


def _gpu_time(database: Database, since: Millis, until: Millis) -> tuple[Totals, Totals]:
    """All that was received, and the part of it that could not resume."""
    with database.reading() as connection:
        (received,) = usage_totals.read(connection, [since, until])
        return received, sum_unsaved_runs(connection, since, until)


def _waits(
    _: Database, recent: RecentHistory, opted_in: Collection[int], seed: int
) -> list[Millis]:
    """To each job's first start. One that has not started by the end has waited until then."""
    rows = [
        as_resumable(row, recent.lab) if n in opted_in and _could_opt_in(job) else row
        for n, (job, row) in enumerate(zip(recent.jobs, recent.rows(recent.lab), strict=True))
    ]
    if seed:
        rng = random.Random(seed)
        rows = [replace(row, duration=round(row.duration * rng.uniform(0.97, 1))) for row in rows]
    histories = replay(recent.lab, rows, until=recent.span).histories
    starts = (each.runs[0].assigned_at if each.runs else recent.span for each in histories)
    return [0 if h.refusal else at - h.ready_at for h, at in zip(histories, starts, strict=True)]
