"""How long the scheduler takes to decide after one event, on a full and busy cluster.

    python benchmarks/decisions.py [SCALE...]     # 1 is 1,024 GPUs, 200 budgets, 3,000 waiting

The cluster starts full of runs of every age, and each budget near its share. Each job that
finishes is replaced by a new one, so the queue keeps its length. An event is a submission, an
end, a start report or a wake-up; its CPU time covers the event and the pass that follows.
A larger cluster gets as many more events, so that each covers the same simulated time.
"""

import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count

from fairslice.execution.run_states import Ending
from fairslice.model.budgets import Budget, BudgetTree
from fairslice.model.decisions import Action, Snapshot
from fairslice.model.jobs import Job
from fairslice.model.lab import covering_protection, pool_nodes
from fairslice.model.requests import JobRequest
from fairslice.model.resources import Resources
from fairslice.model.runs import Charge, RunKey
from fairslice.model.settings import Settings
from fairslice.model.shares import effective_shares
from fairslice.model.units import DAY, HOUR, MINUTE, NEVER
from fairslice.scheduler import Scheduler

NODE = Resources(8, 128_000, 1 << 20)
SIZES = {1: 45, 2: 10, 4: 12, 8: 22, 16: 6, 32: 4, 64: 1}
WARM_UP_EVENTS, TIMED_EVENTS = 3000, 5000


class BusyCluster:
    def __init__(self, scale: int, flat: bool) -> None:
        self.rng = random.Random(1)
        self.ids = count(1)
        self.now = 30 * DAY
        self.wake_at = NEVER
        self.work: dict[int, int] = {}
        self.ends: list[tuple[int, RunKey]] = []
        self.end_of: dict[RunKey, int] = {}
        self.stopped: set[RunKey] = set()
        self.seconds: list[float] = []

        tree = self.budgets(200 * scale, flat)
        self.leaves = [leaf.id for leaf in tree.leaves()]
        nodes = pool_nodes("main", 128 * scale, NODE)
        shares = effective_shares(tree)
        week = 8 * len(nodes) * 90 * HOUR
        charges = [
            Charge(0, f"u{leaf}-0", leaf, "main", self.now, round(week * shares[leaf].of_pool * f))
            for leaf in self.leaves
            for f in [self.rng.uniform(0.7, 1.3)]
        ]
        self.scheduler = Scheduler(Snapshot(self.now, Settings(), tree, nodes, charges=charges))
        for node in nodes:
            gpus = self.rng.choice((1, 2, 4, 8, 8, 8))
            for _ in range(8 // gpus):
                job = self.job(gpus, 8 * HOUR * self.rng.lognormvariate(0, 1))
                since = self.now - self.rng.randrange(12 * HOUR)
                self.scheduler.adopt(job, {node.name: NODE.portion(gpus)}, since)
                self.expect_end(RunKey(job.id, 1), self.now + self.work[job.id])
        for _ in range(3000 * scale):
            self.scheduler.submit(self.new_job())
        gc.freeze()
        self.step(lambda: None)
        self.first_pass = self.seconds[0]

    def budgets(self, leaves: int, flat: bool) -> BudgetTree:
        groups = [] if flat else [Budget(-n, None, f"g{n}", 10) for n in range(1, 11)]
        teams = [
            Budget(n, None if flat else -(n % 10 + 1), f"t{n}", self.rng.uniform(1, 5))
            for n in range(1, leaves + 1)
        ]
        return BudgetTree(groups + teams)

    def job(self, gpus: int, work: float) -> Job:
        job_id, leaf = next(self.ids), self.rng.choice(self.leaves)
        self.work[job_id] = round(work)
        owner, protection = f"u{leaf}-{self.rng.randrange(3)}", covering_protection(round(work))
        return Job(job_id, owner, self.now, JobRequest(leaf, gpus, protection, 5 * MINUTE))

    def new_job(self) -> Job:
        gpus = self.rng.choices(list(SIZES), list(SIZES.values()))[0]
        return self.job(gpus, 1000 + HOUR * self.rng.lognormvariate(0, 1.8))

    def expect_end(self, key: RunKey, at: int) -> None:
        self.end_of[key] = at
        heappush(self.ends, (at, key))

    def step(self, event: Callable[[], None]) -> None:
        began = time.process_time()
        self.scheduler.advance(self.now)
        event()
        decisions = self.scheduler.decide()
        self.seconds.append(time.process_time() - began)
        self.wake_at = decisions.wake_at or NEVER
        started = [key for action, key in decisions.commands if action is Action.START]
        for action, key in decisions.commands:
            if action is Action.START:
                self.expect_end(key, self.now + self.work[key.job_id])
            else:
                self.stopped.add(key)
                self.work[key.job_id] = self.end_of[key] - self.now
                self.expect_end(key, self.now + MINUTE)
        if started:
            self.step(lambda: [self.scheduler.run_started(key, self.now) for key in started])

    def run(self, events: int) -> list[float]:
        self.seconds = []
        while len(self.seconds) < events:
            at, key = self.ends[0]
            if self.end_of.get(key) != at:
                heappop(self.ends)
            elif self.wake_at < at:
                self.now = self.wake_at
                self.step(lambda: None)
            else:
                self.now = self.end_of.pop(key)
                self.step(partial(self.scheduler.run_ended, key, Ending(at, 0)))
                if key not in self.stopped:
                    self.step(partial(self.scheduler.submit, self.new_job()))
        return sorted(self.seconds)


def main() -> None:
    for scale in map(int, sys.argv[1:] or ["1", "10"]):
        for flat in (False, True):
            cluster = BusyCluster(scale, flat)
            cluster.run(WARM_UP_EVENTS * scale)
            gc.freeze()
            seconds = cluster.run(TIMED_EVENTS * scale)
            print(
                f"{1024 * scale:,} GPUs, {200 * scale:,} budgets "
                f"{'side by side' if flat else 'in 10 groups'}, {3000 * scale:,} waiting: "
                f"first pass {cluster.first_pass:.2f} s, "
                f"median {statistics.median(seconds) * 1000:.2f} ms, "
                f"p99 {seconds[len(seconds) * 99 // 100] * 1000:.1f} ms, "
                f"worst {seconds[-1] * 1000:.0f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
