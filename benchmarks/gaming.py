"""Search for the strategy that gains one of three equal teams the most GPU time in four weeks.

    python benchmarks/gaming.py [STARTS]        # 1 by default
    python benchmarks/gaming.py size=32 resumable=False    # try one strategy

The other two teams always have a mix of resumable jobs waiting. From a long job a week, and from
STARTS seeded random strategies, the search changes one choice at a time for as long as that helps.
A gain is in points of the cluster's GPU time, over what the team gets if it behaves like the
others. The best of a noisy search is partly luck, so winners are measured again with other seeds.

A job that starts late in the four weeks is repaid after them. So each winner is also measured over
eight weeks, in the last four of which it behaves like the others.
"""

import random
import sys
from ast import literal_eval
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from statistics import fmean

from fairslice.accounting.usage import charged_gpu_ms
from fairslice.model.budgets import Budget, BudgetTree
from fairslice.model.decisions import Snapshot
from fairslice.model.errors import InvalidInput
from fairslice.model.jobs import Job, JobState
from fairslice.model.lab import pool_nodes
from fairslice.model.requests import JobRequest, request_with_defaults
from fairslice.model.resources import Resources
from fairslice.model.runs import Run, RunKey
from fairslice.model.settings import Settings
from fairslice.model.units import DAY, HOUR, MINUTE, WEEK, Millis, parse_duration
from fairslice.scheduler import Scheduler
from fairslice.simulator.engine import FiniteProgram, SimulatedEngine

GPUS, LENGTH, TEAM = 48, 4 * WEEK, 1
BUDGETS = BudgetTree([Budget(team, None, f"team{team}", 33) for team in (1, 2, 3)])
SETTINGS = Settings()
OTHER_SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Strategy:
    size: int = 0
    """0 is the others' mix of sizes, lengths and protections."""
    work: str = "8h"
    """Short jobs split the same work into more pieces."""
    protection: str = "8h"
    """The minimum runtime, or the time limit. `longest` is as long as the lab allows."""
    resumable: bool = True
    elastic: bool = False
    pools: str = "one"
    """`one`, or two of which it uses `both` or only the `first`."""
    period: str = "0"
    """It submits only in the first half of each such period."""
    cancels: str = "never"
    """It replaces each job that has been `stopped`, or each that has `waited` for two hours."""
    people: int = 1
    every: str = "0"
    """It behaves like the others, but for one such job at the start of each such period."""


CHOICES = {
    "work": ("14m", "2h", "8h", "30h", "6d"),
    "size": (1, 2, 8, 16, 24, 32, 48),
    "protection": ("15m", "1h", "8h", "longest"),
    "resumable": (True, False),
    "elastic": (False, True),
    "pools": ("one", "both", "first"),
    "period": ("0", "1d", "7d"),
    "cancels": ("never", "stopped", "waited"),
    "people": (1, 6),
    "every": ("0", "2d", "7d", "28d"),
}


def mixed_job(team: int, rng: random.Random) -> tuple[JobRequest, Millis]:
    work = rng.choice([2, 6, 20, 60]) * HOUR + rng.randrange(HOUR)
    gpus, protection = rng.choice([1, 2, 4, 4, 8, 8, 16]), rng.choice([1, 4, 8]) * HOUR
    request = request_with_defaults(SETTINGS, BUDGETS, team, gpus, min_runtime=protection)
    return replace(request, change_pool=True), work


def strategic_job(strategy: Strategy) -> tuple[JobRequest, Millis]:
    work = parse_duration(strategy.work)
    protection = (
        7 * DAY if strategy.protection == "longest" else parse_duration(strategy.protection)
    )
    request = request_with_defaults(
        SETTINGS,
        BUDGETS,
        TEAM,
        strategy.size,
        resumable=strategy.resumable,
        min_runtime=protection,
        clamp=True,
    )
    max_gpus = GPUS if strategy.elastic and strategy.resumable and strategy.size < GPUS else None
    pools = ("p0",) if strategy.pools == "first" else ()
    return replace(request, max_gpus=max_gpus, pools=pools, change_pool=True), work


def wants_to_cancel(strategy: Strategy, job: Job, now: Millis) -> bool:
    if job.state is not JobState.WAITING or strategy.cancels == "never":
        return False
    return job.run_count > 0 if strategy.cancels == "stopped" else now > job.submitted_at + 2 * HOUR


@cache
def share_of(strategy: Strategy, seed: int, length: Millis = LENGTH) -> float:
    """The percentage of the cluster's GPU time that the team holds."""
    pool_count = 1 if strategy.pools == "one" else 2
    pools = (pool_nodes(f"p{n}", GPUS // 8 // pool_count, Resources(8)) for n in range(pool_count))
    scheduler = Scheduler(Snapshot(0, SETTINGS, BUDGETS, [node for pool in pools for node in pool]))
    programs: dict[int, FiniteProgram] = {}
    engine = SimulatedEngine(scheduler, programs.__getitem__)
    rngs = {team: random.Random(f"{seed} {team}") for team in (1, 2, 3)}
    runs: dict[RunKey, Run] = {}
    ids, now, period = count(1), 0, parse_duration(strategy.period)

    every, next_strategic_at = parse_duration(strategy.every), 0

    def keep_waiting(team: int) -> None:
        nonlocal next_strategic_at
        queued = (job.request for job in scheduler.jobs.values() if job.state == "waiting")
        waiting = [request.gpus for request in queued if request.budget_id == team]
        while True:
            is_strategic = team == TEAM and strategy.size and next_strategic_at <= now < LENGTH
            if is_strategic and every:
                next_strategic_at += every
            elif sum(waiting) >= GPUS and len(waiting) >= 4:
                return
            request, work = strategic_job(strategy) if is_strategic else mixed_job(team, rngs[team])
            job_id = next(ids)
            person = f"{team}-{job_id % strategy.people if is_strategic else 0}"
            programs[job_id] = FiniteProgram(work_left=work, restart_cost=2 * MINUTE)
            scheduler.submit(Job(job_id, person, now, request))
            waiting.append(request.gpus)

    while now < length:
        scheduler.advance(now)
        engine.advance(now)
        if now >= LENGTH:
            strategy, period = Strategy(), 0
        for job in list(scheduler.jobs.values()) if strategy.cancels != "never" else ():
            if job.request.budget_id == TEAM and wants_to_cancel(strategy, job, now):
                scheduler.cancel(job.id)
        try:
            for team in (2, 3) if period and now % period >= period // 2 else (1, 2, 3):
                keep_waiting(team)
        except InvalidInput:
            return 0
        decisions = scheduler.decide()
        runs |= decisions.runs
        now = min(engine.execute(decisions, now), engine.next_end(), now + HOUR)
    own = (run for run in runs.values() if run.budget_id == TEAM)
    return 100 * sum(charged_gpu_ms(run, 0, length) for run in own) / (GPUS * length)


def gain(strategy: Strategy, seeds: tuple[int, ...] = (0,), length: Millis = LENGTH) -> float:
    plain = Strategy(pools="one" if strategy.pools == "one" else "both")
    return fmean(share_of(strategy, seed, length) - share_of(plain, seed, length) for seed in seeds)


def climb(strategy: Strategy) -> Strategy:
    while True:
        before = strategy
        for name, values in CHOICES.items():
            others = (replace(strategy, **{name: value}) for value in values)
            strategy = max(strategy, *others, key=gain)
        if gain(strategy) <= gain(before):
            return strategy


def report(strategy: Strategy) -> float:
    confirmed = gain(strategy, OTHER_SEEDS)
    share = fmean(share_of(strategy, seed) for seed in OTHER_SEEDS)
    kept = 2 * gain(strategy, OTHER_SEEDS, 2 * LENGTH)
    print(
        f"{confirmed:+.2f} points, for {share:.1f}% of the cluster, "
        f"and {kept:+.2f} of them are left four weeks later: {strategy}",
        flush=True,
    )
    return confirmed


def main() -> None:
    if any("=" in word for word in sys.argv[1:]):
        pairs = (word.split("=") for word in sys.argv[1:])
        is_text = {name for name, values in CHOICES.items() if isinstance(values[0], str)}
        report(Strategy(**{k: v if k in is_text else literal_eval(v) for k, v in pairs}))
        return
    rng = random.Random(0)
    starts = [
        Strategy(**{name: rng.choice(values) for name, values in CHOICES.items()})
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1)
    ]
    weekly = Strategy(GPUS // 2, "6d", "longest", resumable=False, every="7d")
    best = max(report(climb(start)) for start in [weekly, *starts])
    print(f"The best gain is {best:+.2f} points, of {share_of.cache_info().currsize} replays.")


if __name__ == "__main__":
    main()
