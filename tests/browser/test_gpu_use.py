"""A job's page on a server whose GPUs give readings."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import LAB

GPU = {"name": "NVIDIA L4"}


@pytest.fixture
def server(set_gpus, serve_gpus):
    set_gpus(GPU | {"busy": 80})
    return serve_gpus(lab=LAB)


def test_use_and_memory_are_drawn_and_outlast_a_restart_and_the_job(visit, server, set_gpus):
    job = server.shell("echo $$; until [ -e go ]; do sleep 0.2; done", budget="robotics")
    set_gpus(GPU | {"busy": 80, "pids": [int(server.ready(job))], "mib": 3072})
    page = visit("admin", f"/jobs/{job.id}")
    figures = re.compile(r"80% on average.*at most 3 ?G", re.S)
    expect(page.locator("#gpu-use")).to_contain_text(figures)
    server.kill()
    set_gpus(GPU)
    (server.folder / "go").touch()
    server.start()
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator("#gpu-use")).to_contain_text(re.compile("at most 3 ?G"))
    expect(page.locator("#gpu-use .trend")).to_have_count(2)
    expect(page.locator(".facts")).to_contain_text("peak GPU memory 3")
