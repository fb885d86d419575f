"""Whether new jobs can change what a pass does. Most only queue behind others like them."""

from collections.abc import Iterable

from fairslice.model.jobs import Job
from fairslice.scheduler.core import Scheduler
from fairslice.scheduler.queues import Queue


def need_a_pass(scheduler: Scheduler, new_jobs: Iterable[Job]) -> bool:
    """For when nothing else has happened since the last pass."""
    state = scheduler._state
    for job in new_jobs:
        queues = (q for pool in state.pools.values() for q in (pool.queue_for(job), pool.express))
        firsts = [_is_first(queue, job) for queue in queues if job.id in queue.candidates]
        if not firsts or any(firsts):
            return True
    return state.decisions.changed_anything


def _is_first(queue: Queue, job: Job) -> bool:
    candidate = queue.candidates[job.id]
    return queue.subqueues[candidate.person][candidate.shape][0] is candidate
