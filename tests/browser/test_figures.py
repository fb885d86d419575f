"""A word on a page stands for the same figure as on the command line."""

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import LAB

GPUS = 3600
"""So that a second of a job is a GPU-hour."""


@pytest.fixture
def server(serve):
    return serve(LAB, arguments=("--virtual-gpus", GPUS))


def test_received_counts_unfunded_time_and_used_does_not(visit, server):
    for protection in ("1h", 0):
        server.finish(server.shell("sleep 2", budget="robotics", gpus=GPUS, min_runtime=protection))
    (usage,) = server.client.usage(budget="robotics")
    page = visit("sam", "/budgets")
    row = page.locator("#tree tr", has_text="robotics")
    expect(row.locator("svg")).to_have_count(2)
    headings = page.locator("#tree thead tr").last.locator("th").all_text_contents()
    shown = dict(zip(headings, row.locator("th, td").all_text_contents(), strict=False))
    assert usage.unfunded >= 2
    assert [float(shown[name]) for name in ("Received", "Used")] == pytest.approx(
        [usage.received, usage.funded], abs=0.51
    )
