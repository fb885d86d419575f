"""Schedule quality, time and memory on a trace.

    python benchmarks/traces.py FOLDER [VARIANT...]     # FOLDER holds lab.yaml and jobs.csv

Variants: `plain` (the default); `longest` and `half-longest`, in which every job, or every
job of every second person, asks for the longest protection; `x10`, the trace ten times over;
and `jitter1`, `jitter2`, ..., which delay each submission by up to 3 s to show the noise.
`means` is `plain` and four of those, with the mean of each figure. `elastic` is `means` with every
third job of several GPUs free to take up to twice as many.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from fairslice.formats.job_table import read_jobs, write_jobs
from fairslice.formats.lab_file import read_lab
from fairslice.model.lab import Lab, TraceJob
from fairslice.model.units import SECOND
from fairslice.simulator.metrics import mean_slowdown, wait_percentile
from fairslice.simulator.replay import replay

SHOWN = "occupancy delivered delivered_worst slowdown_mean slowdown_large wait_debug_p90 overhead"
SEEDED = ["plain", "jitter1", "jitter2", "jitter3", "jitter4"]


def vary(lab: Lab, jobs: list[TraceJob], variant: str) -> list[TraceJob]:
    if variant == "longest":
        return [replace(job, min_runtime=lab.settings.max_min_runtime) for job in jobs]
    if variant == "x10":
        span = max(job.submit for job in jobs) + SECOND
        return [
            replace(job, name=f"{job.name}-{copy}", submit=job.submit + copy * span)
            for copy in range(10)
            for job in jobs
        ]
    if variant.startswith("jitter"):
        rng = random.Random(variant)
        return [replace(job, submit=job.submit + rng.randrange(3 * SECOND)) for job in jobs]
    if variant != "plain":
        sys.exit(__doc__)
    return jobs


def measure(folder: Path, variant: str, jobs: list[TraceJob]) -> dict[str, float | None]:
    """Through the real command, so that reading and measuring are timed too."""
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "jobs.csv")
        write_jobs(table, jobs)
        command = [sys.executable, "-m", "fairslice", "simulate", folder / "lab.yaml", table]
        process = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE)
        figures = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    quality = ", ".join(f"{key} {figures[key]}" for key in SHOWN.split())
    print(f"{variant}: {usage.ru_utime:.0f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB, {quality}")
    return {key: figures[key] for key in [*SHOWN.split(), "unfinished"]}


def means(folder: Path, lab: Lab, jobs: list[TraceJob]) -> None:
    replays = [measure(folder, variant, vary(lab, jobs, variant)) for variant in SEEDED]
    for key, first in replays[0].items():
        if first is not None:
            values = [figures[key] for figures in replays]
            print(f"mean {key}: {fmean(values):.4g} ({min(values)} to {max(values)})")


def with_elastic_third(jobs: list[TraceJob]) -> list[TraceJob]:
    chosen = {job.name for job in [job for job in jobs if job.gpus > 1][::3]}
    return [replace(job, max_gpus=2 * job.gpus) if job.name in chosen else job for job in jobs]


def price_of_asking_for_more(lab: Lab, jobs: list[TraceJob]) -> None:
    """Follow the same people's short jobs with and without the trick."""
    greedy = set(sorted({job.user for job in jobs})[::2])
    longest = lab.settings.max_min_runtime
    padded = [replace(job, min_runtime=longest) if job.user in greedy else job for job in jobs]
    theirs = [i for i, job in enumerate(jobs) if job.user in greedy and job.min_runtime < longest]
    for label, table in (("as needed", jobs), ("the longest", padded)):
        histories = replay(lab, table).histories
        own = [histories[index] for index in theirs]
        print(
            f"half-longest: {len(own):,} jobs asking for {label}: slowdown {mean_slowdown(own)}, "
            f"wait p50 {wait_percentile(own, 50)} s, p90 {wait_percentile(own, 90)} s"
        )


def main() -> None:
    folder = Path(sys.argv[1])
    lab = read_lab(folder / "lab.yaml")
    jobs = read_jobs(folder / "jobs.csv", lab)
    for variant in sys.argv[2:] or ["plain"]:
        if variant == "half-longest":
            price_of_asking_for_more(lab, jobs)
        elif variant == "means":
            means(folder, lab, jobs)
        elif variant == "elastic":
            means(folder, lab, with_elastic_third(jobs))
        else:
            measure(folder, variant, vary(lab, jobs, variant))


if __name__ == "__main__":
    main()
