"""`fairslice shell`, on a real terminal."""

import os
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress

import pytest

from fairslice.client import Conflict, Forbidden
from tests.support.screen import Screen
from tests.support.server import TWO_TEAMS, at, eventually, free_port

LAB = TWO_TEAMS.replace("express_max_gpus: 0", "express_reserve: {virtual: 1}").replace("5s", "2s")


@pytest.fixture
def screen():
    opened = []

    def open_screen(*arguments):
        opened.append(Screen(*arguments))
        return opened[-1]

    yield open_screen
    for each in opened:
        each.process.kill()
        each.process.wait()


def test_a_shell_starts_on_a_full_machine_is_charged_and_leaves_no_record(serve, screen):
    server = serve(LAB)
    for _ in range(9):
        server.shell("sleep 600", budget="vision", min_runtime="8h")
    terminal = screen(server, "--budget", "speech")
    terminal.shows(r"protected and charged for 15m(.|\n)*It is running(.|\n)*[$#] ")
    terminal.run("echo gpu=$CUDA_VISIBLE_DEVICES; stty size", r"gpu=7\s+30 100")
    terminal.resize(40, 120)
    terminal.run("until stty size | grep ^40; do sleep 0.05; done", "40 120")
    terminal.run("sh -c 'echo sleeping$((1 + 1)); exec sleep 600'", "sleeping2")
    terminal.type("\x03")
    terminal.shows("[$#] ")
    terminal.run("seq 100000", r"\n99999\s+100000")
    terminal.run("exit 3", "It failed")
    assert terminal.process.wait(30) == 3
    job = server.client.job(10)
    assert (job.interactive, job.resumable, server.output(job)) == (True, False, "")
    assert server.client.budgets()[1].used_gpu_seconds > 0


def test_it_warns_is_extended_until_its_gpus_are_reserved_and_never_requeues(serve, screen):
    server = serve(LAB)
    terminal = screen(server, "--budget", "vision", "--gpus", 2, "--min-runtime", 4)
    terminal.shows("is protected for .* more. Ctrl-] then e|is not protected now")
    terminal.type("\x1de")
    terminal.shows("Job 1 is protected until")
    server.client.extend(1, 6)
    rival = server.shell("true", budget="speech", gpus=7)
    terminal.type("\x1de")
    with pytest.raises(Conflict, match=f"reserved for job {rival.id}"):
        server.client.extend(1, "1h")
    terminal.shows("preempted for job 2.*Save your work")
    terminal.shows("Job 1: ")
    job = server.client.job(1)
    assert (job.state, len(job.runs)) == ("preempted", 1)
    with pytest.raises(Conflict, match="is not running"):
        server.client.extend(rival.id)


def test_it_outlives_a_restart_and_a_detach_and_ends_at_once_when_cancelled(serve, screen):
    server = serve(LAB.replace("2s", "10m"))
    first = screen(server, "--budget", "vision")
    first.shows("[$#] ")
    first.run("word=kept; echo $word$word", "keptkept")
    server.kill()
    first.shows("reconnecting")
    server.start()
    first.shows("keptkept")
    first.run("echo still $word", "still kept")
    first.type("\x1dd")
    first.shows("fairslice shell --attach 1")
    second = screen(server, "--attach", 1)
    second.shows("still kept")
    server.client.cancel(1)
    second.shows("It was cancelled")


def test_a_detached_shell_keeps_its_extended_protection_and_then_gets_its_grace(serve, tmp_path):
    patch = "import fairslice.model.launch as launch; launch.MAX_TIME_DETACHED = 1500"
    (tmp_path / "sitecustomize.py").write_text(patch)
    server = serve(LAB, env={"PYTHONPATH": str(tmp_path)})
    attended = server.client.shell(["sleep", "600"], budget="vision", min_runtime="0.1s")
    with server.client.attach(attended.id):
        script = "(trap 'sleep 0.2; touch saved; exit' TERM; sleep 600 & wait); :"
        options = {"budget": "vision", "min_runtime": "5s", "directory": server.folder}
        job = server.client.shell(["sh", "-c", script], **options)
        server.client.attach(job.id).close()

        def extend_once_it_runs():
            with suppress(Conflict):
                return server.client.extend(job.id, "6s").runs[0].protected_until

        until = eventually(extend_once_it_runs)
        job = server.finish(job)
        assert "nobody had been attached" in job.reason
        assert at(job.runs[0].notice) >= at(until)
        assert (server.folder / "saved").exists()
        assert server.client.job(attended.id).state == "running"
        left_at = time.time()
    assert at(server.finish(attended).runs[0].notice) >= left_at + 1.499


def test_a_port_is_forwarded_for_the_owner_and_only_the_one_that_was_named(serve, screen):
    server, local, inner = serve(LAB), free_port(), free_port()
    (server.folder / "page").write_bytes(page := os.urandom(3 << 20))
    terminal = screen(server, "--budget", "vision", "--port", f"{local}:{inner}")
    terminal.shows(f"localhost:{local} leads to port {inner}")
    with pytest.raises(urllib.error.HTTPError) as early:
        urllib.request.urlopen(f"http://127.0.0.1:{local}/page")
    assert b"Nothing in the shell listens" in early.value.read()
    terminal.run(f"{sys.executable} -m http.server -b 127.0.0.1 $JUPYTER_PORT", "Serving HTTP")
    with urllib.request.urlopen(f"http://127.0.0.1:{local}/page") as answer:
        assert answer.read() == page
    with pytest.raises(Forbidden, match="was not started with"):
        server.client.open_port(1, int(server.port))


def test_it_works_in_a_pipe_and_a_revoked_token_loses_its_terminal(serve):
    server = serve(LAB)
    piped = server.cli("shell", "--budget", "vision", "--", "cat", stdin="through\n")
    assert (piped.returncode, "through" in piped.stdout) == (0, True)
    victor = server.as_person("victor")
    with victor.attach(victor.shell(["sleep", "600"]).id) as terminal:
        server.client.revoke_token(victor.tokens()[0].id)
        assert terminal.read(30) == b""
    eventually(lambda: server.client.job(2).state == "running")
