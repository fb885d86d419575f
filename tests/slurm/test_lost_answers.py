"""Faults around the `sbatch` with which fairslice starts a run."""

from contextlib import suppress

from fairslice.client import Unavailable
from tests.support import fork_server, slurm
from tests.support.server import at
from tests.support.slurm import eventually, submit

FAULTS = """
import errno, os
from fairslice.engines.slurm.commands import Slurm, SlurmError
from fairslice.engines.slurm.submissions import Submissions

run, make_files, late = Slurm.run, Submissions._make_files, []

def with_faults(self, program, *arguments, **options):
    name = next((each for each in arguments if each.startswith("--job-name=")), "")
    if "-1.1-" in name and not late:
        late.append(True)
        raise SlurmError("sbatch timed out")
    answer = run(self, program, *arguments, **options)
    if "-1.1-" in name:
        run(self, program, *arguments, **options)  # The first call arrives after all.
    if "-3.1-" in name or "-4.1-" in name:
        os._exit(9)
    return answer

def on_a_full_disk(self, assignment, user):
    if assignment.run.key == (2, 1):
        raise OSError(errno.ENOSPC, "No space left on device")
    make_files(self, assignment, user)

Slurm.run, Submissions._make_files = with_faults, on_a_full_disk
"""
NOTES_ITS_START = "echo $FAIRSLICE_PROTECTED_UNTIL >> $FAIRSLICE_CHECKPOINT_DIR/starts"


def test_a_job_runs_once_after_a_late_sbatch_a_full_disk_or_a_crash(on_slurm):
    server = on_slurm()
    server.kill()
    server.extra_env = {fork_server.PRELUDE: FAULTS}
    server.start()
    for _ in range(2):
        assert server.finish(submit(server, "victor", NOTES_ITS_START)).state == "succeeded"
    # A job without GPUs is not held, and runs while no server does.
    for job_id, gpus in ((3, 2), (4, 0)):
        with suppress(Unavailable):  # The crash may come before the answer.
            submit(server, "victor", NOTES_ITS_START, gpus=gpus)
        eventually(lambda: server.process.poll() == 9)
        server.finish(server.start().client.job(job_id))
    eventually(lambda: not slurm.run("squeue", "-h"))

    jobs = server.client.jobs(include_ended=True)
    assert [job.state for job in jobs] == ["succeeded"] * 4
    for job in jobs:
        with open(f"{job.checkpoint_dir}/starts") as file:
            (promised,) = file.read().split()
        assert at(promised) <= at(job.runs[-1].protected_until)
