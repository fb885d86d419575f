"""Running a job again, holding it, and job arrays as a whole."""

from pathlib import Path

import pytest

from fairslice.client import Conflict, InvalidInput
from fairslice.client.jobs import OneTaskWarning
from fairslice.store.database import Database, sqlite_url
from fairslice.store.usage_spans import demand_between
from tests.support.projects import write_files
from tests.support.server import at, eventually, refusal

LAB = "budgets: {lab: {share: 100, members: [sam]}}"
COUNTS_RUNS = 'echo >>"$FAIRSLICE_CHECKPOINT_DIR/n"; wc -l <"$FAIRSLICE_CHECKPOINT_DIR/n"'


def test_a_requeued_job_keeps_its_checkpoints_and_takes_new_options(server):
    job = server.shell(f"{COUNTS_RUNS}; [ $FAIRSLICE_GPUS = 2 ]", timeout="1h", retries=1)
    assert server.client.wait(job.id).state == "failed"
    again = server.json("requeue", job.id, "--gpus", 2, "--timeout", "2h")
    assert (again["id"], again["checkpoint_dir"]) == (job.id, job.checkpoint_dir)
    done = server.finish(job)
    assert (done.state, done.min_runtime_seconds) == ("succeeded", 7200)
    assert server.output(job) == "1\n2\n3\n"
    assert server.cli("requeue", job.id, "--", "echo", "{array_index}").returncode == 0
    assert server.output(server.finish(job)).endswith("3\n{array_index}\n")

    waiting = server.shell("true", hold=True)
    assert "has not ended" in refusal(server.cli("requeue", waiting.id))
    assert "can never run" in refusal(server.cli("requeue", job.id, "--gpus", 99))
    assert server.client.job(job.id).state == "succeeded"


def test_values_from_env_come_back_but_secrets_are_asked_for_again(server, monkeypatch):
    monkeypatch.setenv("SEED", "1")
    secrets = {"HF_TOKEN": "hunter2", "DB": "postgres://a:hunter2@b"}
    job = server.shell("echo $LR $HF_TOKEN $SEED", env={"LR": "0.1", **secrets})
    server.finish(job)
    with pytest.raises(InvalidInput, match="HF_TOKEN, DB was deleted"):
        server.client.requeue(job.id)
    monkeypatch.setenv("SEED", "2")
    monkeypatch.setenv("HF_TOKEN", "new")
    (warning,) = server.client.requeue(job.id, env={"DB": "x"}).warnings
    assert warning.endswith("differ from last time: SEED.")
    assert server.output(server.finish(job)) == "0.1 hunter2 1\n0.1 new 2\n"


def test_fresh_code_replaces_the_old_and_what_the_job_wrote_stays(server, tmp_path):
    script = "echo $(cat v.yaml state.txt 2>&1) $(ls); echo mine >state.txt; touch saved"
    tmp_path /= "project"
    write_files(tmp_path, {"v.yaml": "old\n", "gone.py": "", "state.txt": "theirs"})
    job = server.client.submit(["sh", "-c", script], directory=tmp_path, snapshot=True)
    server.finish(job)
    write_files(tmp_path, {"v.yaml": "new\n"})
    (tmp_path / "gone.py").unlink()
    assert "same snapshot" in server.cli("requeue", job.id).stderr
    server.finish(job)
    server.client.requeue(job.id, snapshot=True)
    assert server.output(server.finish(job)).splitlines() == [
        "old theirs gone.py state.txt v.yaml",
        "old mine gone.py saved state.txt v.yaml",
        "new theirs saved state.txt state.txt.before-requeue v.yaml",
    ]
    assert Path(job.work_dir, "state.txt.before-requeue").read_text() == "mine\n"


def test_a_pipeline_is_requeued_in_order_and_a_job_that_has_started_is_left_alone(server):
    first = server.shell("[ $FAIRSLICE_RUN = 2 ]", hold=True)
    second = server.shell("echo; sleep 600", after=[first.id])
    server.client.release(first.id)
    assert server.finish(second).reason_code == "dependency_failed"
    with pytest.raises(Conflict, match="Requeue that one first"):
        server.client.requeue(second.id)
    server.client.requeue(first.id, hold=True)
    server.client.requeue(second.id)
    assert server.client.job(second.id).reason_code == "dependency"
    server.client.release(first.id)
    server.ready(second)
    server.client.requeue(first.id)
    assert server.finish(first).state == "failed"
    assert server.client.job(second.id).state == "running"


def test_a_held_job_lets_others_pass_and_stays_held_through_a_restart(serve):
    server = serve(LAB)
    blocker, job, later = (server.shell(c, gpus=8) for c in ("sleep 600", "true", "true"))
    assert server.json("hold", job.id)["reason_code"] == "held"
    assert "not waiting" in refusal(server.cli("hold", blocker.id))
    server.kill()
    server.start()
    server.client.cancel(blocker.id)
    server.finish(later)
    assert server.client.job(job.id).held
    server.json("release", job.id)
    assert server.finish(job).state == "succeeded"


def test_a_job_asks_for_nothing_between_its_end_and_its_requeue(server):
    job = server.finish(server.as_person("sam").submit(["true"]))
    server.finish(server.shell("true"))
    server.as_person("sam").requeue(job.id)
    again = server.finish(job)
    with Database(sqlite_url(server.data / "fairslice.db")).reading() as connection:
        asked = [each[-2:] for each in demand_between(connection, 0, 2**50) if "sam" in each]
    (_, first_end), (second_begin, second_end) = sorted(asked)
    assert [first_end, second_end] == [round(at(each.ended) * 1000) for each in (job, again)]
    assert first_end < second_begin


def test_a_sweep_is_followed_summed_up_and_its_failures_are_run_again(server):
    script = "printf 'seed %s' $SEED; [ $SEED = 0 ] || [ $FAIRSLICE_RUN = 2 ] || exit 3"
    sweep = ("--array", "0-2%2", "--env", "SEED={array_index}", "--", "sh", "-c", script)
    followed = server.cli("submit", "--follow", *sweep)
    assert followed.returncode == 1
    assert sorted(followed.stdout.splitlines()) == [f"[{n}] seed {n}" for n in range(3)]
    assert "index 1-2 with exit code 3" in followed.stderr
    first = int(followed.stderr.split()[1])

    with pytest.warns(OneTaskWarning, match="wait_array"):
        assert server.client.wait(first).state == "succeeded"
    for command in ("wait", "show", "logs", "cancel"):
        said = server.cli(command, first).stderr
        assert f"1 succeeded, 2 failed. For all of it: fairslice {command} --array {first}" in said
    assert server.cli("wait", "--array", first).returncode == 1
    assert len(server.json("jobs", "--array", first)) == 3

    again = server.json("requeue", "--array", first, "--failed")
    assert [task["array_index"] for task in again] == [1, 2]
    assert server.json("wait", "--array", first + 1)["counts"] == {"succeeded": 3}
    assert server.cli("logs", "--array", first).stdout.endswith("[2] seed 2seed 2\n")
    assert "is failed or preempted" in refusal(server.cli("requeue", "--array", first, "--failed"))


def test_a_sweep_is_held_and_cancelled_as_a_whole_and_says_by_whom(server):
    first = server.as_person("sam").submit(["sleep", "600"], array="0-2", hold=True)
    assert server.cli("wait", "--array", first.id, "--timeout", "0.01").returncode == 124
    server.json("release", "--array", first.id)
    eventually(lambda: server.client.array(first.id).counts == {"running": 3})
    server.json("cancel", "--array", first.id + 2)
    assert server.client.wait_array(first.id).state == "cancelled"
    assert server.client.job(first.id).reason == f"It was cancelled by {server.client.me().name}."
