"""What a server in shadow mode would do with the cluster as it is."""

from fastapi import APIRouter

from fairslice.clock import wall_clock
from fairslice.model.decisions import Action
from fairslice.model.jobs import JobState
from fairslice.model.reservations import Purpose
from fairslice.model.views import ShadowStep, ShadowView
from fairslice.scheduler import Scheduler
from fairslice.server.context import Server
from fairslice.store import jobs, state
from fairslice.store.database import Database

router = APIRouter(tags=["operations"])


@router.get("/shadow")
def what_it_would_do(server: Server) -> ShadowView:
    """For shadow mode: what fairslice would start and stop this moment."""
    return server.workers.reports.run(would_do)


def would_do(database: Database) -> ShadowView:
    with database.reading() as connection:
        snapshot = state.load_snapshot(connection, wall_clock())
        waiting = sum(job.state is JobState.WAITING for job in snapshot.jobs)
        decisions = Scheduler(snapshot).decide()
        found = jobs.get_jobs(connection, list(decisions.jobs))
        moves = [
            ("start" if action is Action.START else "stop", key.job_id, run.parts, run.stopped_for)
            for action, key in decisions.commands
            if (run := decisions.runs[key])
        ]
        for reservation in decisions.reservations.values():
            if reservation and reservation.purpose is Purpose.NOMINATION:
                moves.append(("start", int(reservation.owner), reservation.parts, None))
                found |= jobs.get_jobs(connection, [int(reservation.owner)])
    steps = []
    for action, job_id, parts, for_job in moves:
        job, nodes = found[job_id].job, {name: part.gpus for name, part in parts.items()}
        budget = (
            None if job.request.budget_id is None else snapshot.budgets.path(job.request.budget_id)
        )
        steps.append(
            ShadowStep(action, job_id, found[job_id].name, job.owner, budget, nodes, for_job)
        )
    return ShadowView(len(snapshot.jobs) - waiting, waiting, steps)
