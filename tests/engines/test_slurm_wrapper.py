"""notice.sh on real processes. It needs no Slurm."""

import os
import signal
import subprocess
import sys
from importlib.resources import files

import pytest

from tests.support.server import eventually, is_alive

TRAINER = """
import os, signal, sys, time
from pathlib import Path
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
Path("ready").touch()
while not signals:
    time.sleep(0.02)
time.sleep(0.2)
print("x" * 100_000, flush=True)
Path("saved").write_text(str(len(signals)))
if "finish" in sys.argv:
    Path("finished").write_text("fairslice: finished\\n")
"""
RELAY = "import subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.PIPE)"
SUPERVISOR = """
FAIRSLICE_NOTICE_FILE=notice FAIRSLICE_FINISHED_FILE=finished
warn() { :; }
(trap - INT QUIT; exec bash -c "$1") &
child=$!
supervise 0 60
exit $status
"""


def stop(folder, script):
    (folder / "train.py").write_text(TRAINER)
    notice = (files("fairslice.engines.slurm") / "notice.sh").read_text()
    variables = os.environ | {"PY": sys.executable, "RELAY": RELAY}
    command = ["bash", "-c", notice + SUPERVISOR, "supervisor", script]
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as job:
        eventually((folder / "ready").exists)
        job.send_signal(signal.SIGURG)
        return job.wait(90)


@pytest.mark.parametrize(
    "script",
    [
        "sh -c '$PY train.py; touch next'; touch next",
        "$PY train.py 2>&1 | tee log | gzip > log.gz; touch next",
        "exec > >(tee log); timeout 1h $PY train.py && touch next",
        "trap 'kill $!; wait $!; exit' TERM; $PY train.py & wait; touch next",
        "trap 'exit' TERM; $PY train.py & wait; touch next",
        "sleep 600 | $PY train.py; touch next",
        '$PY -c "$RELAY" $PY train.py; touch next',
    ],
)
def test_the_program_saves_on_one_signal_and_its_script_goes_no_further(tmp_path, script):
    stop(tmp_path, script)
    assert ((tmp_path / "saved").read_text(), (tmp_path / "next").exists()) == ("1", False)


def test_the_script_of_a_program_that_has_finished_goes_on(tmp_path):
    assert stop(tmp_path, "sleep 600 & $PY train.py finish | tee log && touch next") == 0
    assert (tmp_path / "next").exists()


STUBBORN = "trap 'touch told' TERM; echo $$ > pid.new; mv pid.new pid; while :; do sleep 0.1; done"


def test_a_program_whose_script_slurm_has_ended_is_still_killed_after_its_grace(tmp_path):
    notice = (files("fairslice.engines.slurm") / "notice.sh").read_text()
    supervisor = "pass_on() { :; }" + SUPERVISOR.replace("0 60", "0 2")
    command = ["bash", "-c", notice + supervisor, "supervisor", 'bash -c "$STUBBORN"; exit']
    variables = os.environ | {"STUBBORN": STUBBORN}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, process_group=0) as job:
        try:
            eventually((tmp_path / "pid").exists)
            pid = int((tmp_path / "pid").read_text())
            job.send_signal(signal.SIGURG)
            eventually(lambda: (tmp_path / "told").exists() or not is_alive(pid))
            for number in (signal.SIGCONT, signal.SIGTERM):  # As scancel does.
                os.killpg(job.pid, number)
            eventually(lambda: not is_alive(pid))
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def test_a_member_kills_what_it_leaves_behind_and_nothing_of_another_step(tmp_path):
    folder = files("fairslice.engines.slurm")
    own = 'lead_time=0 grace=60; launch() { export FAIRSLICE_JOB_ID=1; exec "$@"; }\n'
    script = (folder / "notice.sh").read_text() + own + (folder / "member.sh").read_text()
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURMD_NODENAME": "n1", "SLURM_NNODES": "1"}
    leaves = "setsid sh -c 'echo $$ > pid; exec sleep 60' & until [ -s pid ]; do sleep 0.02; done"
    others = os.environ | step | {"SLURM_STEP_ID": "1", "FAIRSLICE_JOB_ID": "1"}
    with subprocess.Popen(["sleep", "60"], env=others) as other:
        command = ["bash", "-c", script, "member", "sh", "-c", f"{leaves}; exit 3"]
        variables = os.environ | step | {"SLURM_STEP_ID": "0"}
        code = subprocess.run(command, cwd=tmp_path, env=variables).returncode
        eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))
        assert (code, other.poll()) == (3, None)
        other.kill()
