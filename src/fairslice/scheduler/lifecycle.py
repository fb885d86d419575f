"""What each transition of a run means for its hosts, its job, the ledger and the timers."""

from dataclasses import replace

from fairslice.execution import run_states
from fairslice.execution.run_states import Ending
from fairslice.model.decisions import Action, Command
from fairslice.model.jobs import Job, JobState
from fairslice.model.resources import NOTHING, Resources
from fairslice.model.runs import ORDINARY, Cause, Run, RunForecast, RunState, StartConditions
from fairslice.model.units import DAY, NEVER, Millis
from fairslice.scheduler import backoff, job_table
from fairslice.scheduler.allocations import Allocation, Host, Placement, run_of
from fairslice.scheduler.oversized import exceeded_portion, excess_over_rivals
from fairslice.scheduler.preemption_policy import may_grow_at
from fairslice.scheduler.state import State


def rate_of(placement: Placement) -> int:
    return sum(part.charge_on(host.node.full_capacity) for host, part in placement.items())


def start(
    state: State,
    job: Job,
    placement: Placement,
    conditions: StartConditions = ORDINARY,
    protection: Millis | None = None,
) -> None:
    allocation = assign(state, job, placement, state.now, conditions, protection)
    state.decisions.commands.append(Command(Action.START, run_of(allocation).key))


def assign(
    state: State,
    job: Job,
    placement: Placement,
    at: Millis,
    conditions: StartConditions = ORDINARY,
    protection: Millis | None = None,
) -> Allocation:
    """Give a job its GPUs, for the protection that it asks for or another. Charging starts here."""
    state.dequeue(job)
    job.state, job.pool = JobState.RUNNING, next(iter(placement)).node.pool
    job.run_count += 1
    job.withheld_gpu_ms, job.retry_at = 0, None
    protection = job.protection if protection is None else job.within_timeout(protection)
    if job.funded:
        pool = state.pool(job.pool)
        person = pool.person_of(job.owner, job.request.budget_id, funded=True)
        if job.runs_to_end and not conditions.forecast:
            conditions = conditions._replace(forecast=state.run_lengths.of(job, person))
        budget, gpus = person.path[-2], job.request.gpus
        if portion := exceeded_portion(state, pool, budget, gpus):
            excess = excess_over_rivals(state, pool, budget, portion, gpus, protection)
            conditions = conditions._replace(portion=portion, excess=excess)
    run = Run(
        job_id=job.id,
        number=job.run_count,
        owner=job.owner,
        budget_id=job.request.budget_id,
        pool=job.pool,
        parts={host.name: part for host, part in placement.items()},
        rate=rate_of(placement),
        funded=job.funded,
        protection=protection,
        grace=job.request.grace,
        assigned_at=at,
        conditions=conditions,
        deadline=state.now + state.settings.start_deadline,
    )
    job.last_run_gpus = run.gpus
    state.meter_run(run)
    _record(state, job, run)
    return register(state, job, run)


def register(state: State, job: Job, run: Run) -> Allocation:
    """Put a run, new or restored, on its hosts."""
    allocation = Allocation(
        job=job,
        person=state.pool(run.pool).person_of(run.owner, run.budget_id, run.funded),
        placement={
            state.hosts[name]: part if part.gpus else NOTHING for name, part in run.parts.items()
        },
        rate=run.rate,
        funded=run.funded,
        conditions=run.conditions,
        run=run,
        since=run.assigned_at,
    )
    state.add_allocation(allocation)
    if run.state is RunState.STOPPING:
        state.mark_stopping(allocation)
    update_timers(state, allocation)
    return allocation


def charge_from(state: State, allocation: Allocation, at: Millis) -> None:
    """Move the beginning of a run that is about to be confirmed, and its charge with it."""
    run = run_of(allocation)
    if run.started_at is None:
        state.change_rate(run, run.assigned_at, -run.rate)
        state.move_assignment(run, min(at, state.now))
        state.change_rate(run, run.assigned_at, run.rate)


def confirm_start(
    state: State, allocation: Allocation, at: Millis, warnings: tuple[str, ...] = ()
) -> None:
    """Every member runs. Protection starts here."""
    run = run_of(allocation)
    if not run_states.start(run, at, state.now, warnings):
        return
    backoff.note_start(state, allocation)
    _record(state, allocation.job, run)
    update_timers(state, allocation)


def shrink(state: State, allocation: Allocation, parts: dict[str, Resources], at: Millis) -> None:
    """Some members have finished. The run is charged for the rest from `at` on."""
    run, job = run_of(allocation), allocation.job
    is_subset = all(run.parts.get(name, NOTHING).covers(part) for name, part in parts.items())
    if run.started_at is None or not parts or parts == run.parts or not is_subset:
        return
    latest = run.earlier_rates[-1][0] if run.earlier_rates else run.started_at
    at = min(max(at, latest), state.now)
    rate = min(run.rate, rate_of({state.hosts[name]: part for name, part in parts.items()}))
    state.remove_allocation(allocation)
    state.change_rate(run, at, rate - run.rate)
    run.earlier_rates += ((at, run.rate),)
    run.parts, run.rate = parts, rate
    register(state, job, run)
    state.decisions.runs[run.key] = run


def reassign(
    state: State, allocation: Allocation, placement: Placement, conditions: StartConditions
) -> None:
    """Give other GPUs to a run whose start command has not left the scheduler."""
    run, rate = run_of(allocation), rate_of(placement)
    state.remove_allocation(allocation)
    state.change_rate(run, run.assigned_at, -run.rate)
    run.parts, run.rate = {host.name: part for host, part in placement.items()}, rate
    run.conditions, allocation.job.last_run_gpus = conditions, run.gpus
    state.change_rate(run, run.assigned_at, rate)
    register(state, allocation.job, run)


def restart_deadline(state: State, allocation: Allocation) -> None:
    """Give the engine its whole time again to confirm the run's start or stop."""
    run, settings = run_of(allocation), state.settings
    if run.deadline is not None:
        stop_wait = run.grace + settings.stop_deadline
        run.deadline = state.now + (stop_wait if allocation.stopping else settings.start_deadline)
        state.decisions.runs[run.key] = run
        update_timers(state, allocation)


def set_protection(state: State, allocation: Allocation, length: Millis) -> None:
    run = run_of(allocation)
    run.protection, run.warned_at = length, None
    state.decisions.runs[run.key] = run
    update_timers(state, allocation)


def give_notice(
    state: State, allocation: Allocation, cause: Cause, stopped_for: int | None = None
) -> None:
    run = run_of(allocation)
    if not run_states.give_notice(run, state.now, cause, state.settings.stop_deadline, stopped_for):
        return
    allocation.job.state = JobState.STOPPING
    state.mark_stopping(allocation)
    state.decisions.commands.append(Command(Action.GIVE_NOTICE, run.key))
    _record(state, allocation.job, run)
    update_timers(state, allocation)


def confirm_end(state: State, allocation: Allocation, ending: Ending) -> None:
    run = run_of(allocation)
    run_states.end(run, ending, state.now)
    if run.conditions.chain_began is not None and run.cause is Cause.EXITED:
        state.pools[run.pool].open_chains.append(allocation)
    _close(state, allocation, ending.node_at_fault)


def mark_lost(state: State, allocation: Allocation) -> None:
    """Stop waiting for a run. Its hosts are set aside until the engine confirms its end."""
    run = run_of(allocation)
    run_states.give_up(run, state.now)
    set_hosts_aside(state, run)
    state.decisions.commands.append(Command(Action.KILL, run.key))
    _close(state, allocation)


def set_hosts_aside(state: State, run: Run) -> None:
    state.lost_runs[run.key] = run
    for name in run.unconfirmed_nodes:
        state.hosts[name].lost_runs.add(run.key)
        state.pools[run.pool].hosts.refresh(state.hosts[name])


def clear_lost_run(state: State, run: Run, nodes: tuple[str, ...]) -> None:
    for name in set(nodes).intersection(run.unconfirmed_nodes):
        state.hosts[name].lost_runs.discard(run.key)
        state.pools[run.pool].hosts.refresh(state.hosts[name])
    run_states.clear_nodes(run, nodes)
    if run.state is RunState.ENDED:
        del state.lost_runs[run.key]
    state.decisions.runs[run.key] = run


def update_timers(state: State, allocation: Allocation) -> None:
    """Bring a run's protection up to date, and note when time alone next changes it."""
    run, now = run_of(allocation), state.now
    if run.started_at is not None:
        allocation.since = run.started_at
    if run.started_at is not None or not run.funded:
        allocation.protected_until = run.protected_until
    due = min(run.deadline or NEVER, timeout_at(allocation), warning_at(state, allocation))
    if not allocation.stopping:
        unprotected = allocation.protected_until <= now
        slice_end = allocation.since + state.settings.slice if allocation.funded else now
        keeps_slice = allocation.resumed and now < slice_end and not allocation.idle
        state.set_preemptible(
            allocation, unprotected=unprotected, preemptible=unprotected and not keeps_slice
        )
        short_at = run.protected_until - state.settings.max_min_runtime
        idle_limit_at, end = _idle_limit_at(state, allocation), _expected_end(allocation, now)
        state.set_outlook(
            allocation, allocation.funded and now < short_at, idle_limit_at <= now, end
        )
        if (forecast := run.conditions.forecast) and run.conditions.guessed:
            state.mark_overrun(allocation, now >= allocation.since + forecast.high)
        preemptible_at = slice_end if unprotected else allocation.protected_until
        changes = (preemptible_at, short_at, idle_limit_at, end, may_grow_at(state, allocation))
        due = min([due, *(at for at in changes if at > now)])
    state.schedule_review(allocation, due)


def _expected_end(allocation: Allocation, now: Millis) -> Millis:
    if not allocation.runs_to_end:
        return NEVER
    run, age = run_of(allocation), now - allocation.since
    forecast = run.conditions.forecast or RunForecast(
        run.protection, run.protection, run.protection
    )
    length = forecast.length_after(age)
    if age < run.protection and (length >= run.protection or forecast.typical >= forecast.limit):
        length = run.protection
    return allocation.since + length


def warning_at(state: State, allocation: Allocation) -> Millis:
    """When to tell its owner that a run which cannot resume will soon be unprotected."""
    run = run_of(allocation)
    if not allocation.runs_to_end or allocation.stopping or run.started_at is None:
        return NEVER
    if run.warned_at is not None or run.protected_until <= state.now:
        return NEVER
    return run.protected_until - min(DAY, run.protection // 5)


def warn(state: State, allocation: Allocation) -> None:
    run = run_of(allocation)
    run.warned_at, state.decisions.runs[run.key] = state.now, run
    state.decisions.expiring.append(run.key)


def timeout_at(allocation: Allocation) -> Millis:
    run, job = run_of(allocation), allocation.job
    if job.request.timeout is None or run.started_at is None or allocation.stopping:
        return NEVER
    return run.started_at + job.request.timeout - job.ran_for


def note_idleness(state: State, allocation: Allocation, since: Millis | None) -> None:
    """`since` is None once its GPUs are in use again."""
    run = run_of(allocation)
    if run.started_at is None or (since is None) == (run.idle_since is None):
        return
    if allocation.job.is_replica:
        # Waiting for requests is its work.
        return
    if since is None:
        _end_idle_spell(run, state.now)
    else:
        earliest = run.idle_spells[-1][1] if run.idle_spells else run.started_at
        run.idle_since = min(max(since, earliest), state.now)
    state.decisions.runs[run.key] = run
    update_timers(state, allocation)


def _end_idle_spell(run: Run, at: Millis) -> None:
    if run.idle_since is not None and run.idle_since < at:
        run.idle_spells = run.spells_of_idleness(at)
    run.idle_since = None


def _idle_limit_at(state: State, allocation: Allocation) -> Millis:
    run, limit = run_of(allocation), state.settings.idle_limit
    if run.idle_since is None or limit is None:
        return NEVER
    return max(run.idle_since + limit, run.protected_until)


def _close(state: State, allocation: Allocation, node_at_fault: bool = True) -> None:
    run, job = run_of(allocation), allocation.job
    assert run.ended_at is not None
    _end_idle_spell(run, run.ended_at)
    state.remove_allocation(allocation)
    state.meter_end(run)
    state.learn_from(run)
    retries_used = job.retries_used
    run_states.apply_to_job(job, run)
    backoff.note_end(state, job, run, job.retries_used > retries_used, node_at_fault)
    if job.state is JobState.WAITING:
        outlasted_its_plan = run.started_at and run.ended_at >= run.protected_until
        if job.request.planned and job.request.resumable and outlasted_its_plan:
            job_table.make_ordinary(state, job)
        if run.cause not in (Cause.MOVED, Cause.RESIZED) or not job.is_eligible:
            state.drop_nomination(job)
        if job.id not in state.pools[job.pool].nominations:
            state.enqueue(job)
    else:
        state.drop_nomination(job)
        job_table.remove_job(state, job)
    _record(state, job, run)


def _record(state: State, job: Job, run: Run) -> None:
    state.decisions.jobs[job.id] = job
    state.decisions.runs[run.key] = run


def enforce_deadlines(state: State) -> None:
    while allocation := state.pop_due_review():
        deadline = run_of(allocation).deadline
        overdue = deadline is not None and deadline <= state.now
        if overdue and allocation.stopping:
            mark_lost(state, allocation)
        elif overdue:
            give_notice(state, allocation, Cause.NEVER_STARTED)
        elif timeout_at(allocation) <= state.now:
            give_notice(state, allocation, Cause.TIMED_OUT)
        else:
            if warning_at(state, allocation) <= state.now:
                warn(state, allocation)
            update_timers(state, allocation)
    state.decisions.expiring.sort()
    for host in sorted(state.silent_hosts, key=lambda host: host.name):
        if _failed_at(state, host) <= state.now:
            for allocation in sorted(host.allocations, key=lambda allocation: allocation.job.id):
                if allocation.run:
                    mark_lost(state, allocation)
    backoff.end_waits(state)


def extend_deadlines(state: State) -> None:
    for node in [replace(host.node, silent_since=state.now) for host in state.silent_hosts]:
        state.put_node(node)
        state.decisions.nodes[node.name] = node
    for allocation in state.running.values():
        # Nobody was watching, so it may have worked meanwhile.
        note_idleness(state, allocation, None)
        restart_deadline(state, allocation)


def next_deadline(state: State) -> Millis:
    due = min(state.next_review(), backoff.next_end(state))
    for host in state.silent_hosts:
        if host.allocations:
            due = min(due, _failed_at(state, host))
    return due


def _failed_at(state: State, host: Host) -> Millis:
    since = host.node.silent_since
    return NEVER if since is None else since + state.settings.silence_limit
