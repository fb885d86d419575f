"""The batch script of a submitted job, with a stand-in for srun."""

import os
import subprocess

import pytest

from fairslice.engines.slurm.settings import SlurmSettings
from fairslice.engines.slurm.submissions import Submissions, batch_script
from fairslice.execution.run_states import Ending
from fairslice.model.runs import Cause, RunKey


@pytest.mark.parametrize(
    ("given", "srun", "cause"),
    [
        ({}, "exit 1", Cause.REFUSED),
        ({}, '[ "$2" = true ]', Cause.EXITED),
        ({"SLURM_GPUS_ON_NODE": "2"}, "exit 1", Cause.EXITED),
    ],
)
def test_a_run_is_refused_only_if_slurm_gave_it_no_gpus_and_no_step(tmp_path, given, srun, cause):
    (tmp_path / "runs").mkdir()
    (tmp_path / "srun").write_text(f"#!/bin/sh\n{srun}\n")
    (tmp_path / "srun").chmod(0o755)
    script = batch_script(tmp_path / "runs" / "1.1.sh", str(tmp_path), 1 << 20, slot=0)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_GPUS_PER_NODE": "2"}
    code = subprocess.run(["bash", "-c", script], env=variables | given).returncode
    submissions = Submissions(None, SlurmSettings(), tmp_path, 1 << 20)
    assert (code, submissions.with_mark(RunKey(1, 1), Ending(0, code)).cause) == (1, cause)
