"""What the pages say of two pools with a queue, a booked drain and a node that is down."""

import re
import sys
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from fairslice.model.views import BudgetSpec
from tests.browser.conftest import IN_A_WEEK
from tests.support import fork_server
from tests.support.pages import PHONE, answer_dialogs, next_refresh, press
from tests.support.server import Server, eventually

LAB = """
scheduling: {slice: 0, grace: 1s, express_max_gpus: 0}
budgets:
  olmo:
    share: 60
    managers: [maria]
    budgets:
      pretrain: {share: 70, members: [victor]}
      evals: {share: 30, managers: [eve]}
  robotics: {share: 40, members: [sam]}
"""
ONE_NODE_IS_SILENT = """
from dataclasses import replace
from fairslice.clock import wall_clock
from fairslice.engines.local.machine import LocalMachine
nodes, since = LocalMachine.nodes, wall_clock()
LocalMachine.nodes = lambda *given: [
    replace(node, silent_since=since) if node.name == "a100-3" else node for node in nodes(*given)
]
"""
NAMES = [f"pretraining-of-the-model-lr-{rate}-with-warmup-and-decay" for rate in ("1e-3", "1e-4")]
NOISY = r"""
import time
print("\x1b[1mloading\x1b(B\x1b[m \x1b]8;;https://example.org\x1b\\the run\x1b]8;;\x1b\\")
print(*(f"\r{step}/20000 [#####     ]" for step in range(20001)), sep="", end="", flush=True)
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Job 1 fills the pool h100, for which jobs 2 and 3 wait. Job 4 is held."""
    nodes, env = ("--virtual-nodes", "a100:3x4,h100:1x4"), {fork_server.PRELUDE: ONE_NODE_IS_SILENT}
    server = Server(tmp_path_factory.mktemp("busy"), LAB, nodes, env).start()
    victor, large = server.as_person("victor"), {"gpus": 4, "pool": "h100"}
    noisy = victor.submit([sys.executable, "-c", NOISY], min_runtime="2h", resumable=False, **large)
    for name in NAMES:
        victor.submit(["true"], name=name, min_runtime="1h", **large)
    victor.submit(["true"], hold=True)
    server.client.drain("a100-2", at=IN_A_WEEK, reason="firmware")
    server.ready(noisy)
    yield server
    server.close()
    assert "Traceback" not in server.log, server.log


def colours_of(locator):
    return locator.evaluate_all(
        "all => all.map(e => getComputedStyle(e).getPropertyValue('--team'))"
    )


def test_a_node_that_is_down_and_a_drain_that_is_booked_are_named_as_such(visit, server):
    page = visit("admin")
    expect(page.locator("#attention")).to_contain_text("1 node down: a100-3")
    expect(page.locator("#attention")).to_contain_text("A drain is booked for a100-2")
    expect(page.locator(".legend").first).to_contain_text("4 out of service")
    page.goto("/nodes")
    expect(page.locator(".node", has_text="a100-2")).to_contain_text("drain booked")
    page.get_by_role("link", name="a100-3").click()
    expect(page.locator("#node")).to_contain_text("It has not answered since")
    press(page, "Drain")
    expect(page.get_by_role("status")).to_contain_text("being drained")
    press(page, "Resume")
    expect(page.get_by_role("status")).to_contain_text("still out of service")

    page.goto("/nodes/a100-2")
    asked = answer_dialogs(page, [False])
    page.get_by_label("Empty by").fill("")
    with page.expect_event("dialog"):
        press(page, "Change the drain")
    assert asked == ["A drain of a100-2 is booked for later. Drain it now instead?"]
    assert server.client.nodes()[1].drain_at[:10] == f"{IN_A_WEEK:%F}"


def test_a_phone_shows_every_table_whole_and_long_names_in_full(visit):
    page = visit("maria", **PHONE)
    expect(page.locator("#attention")).to_be_in_viewport()
    expect(page.locator(".bars").last.locator(".yours")).to_have_count(2)
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
    pages = ("/budgets", "/budgets/edit?under=olmo", "/jobs/1", "/nodes/h100-1", "/", "/jobs")
    for path in pages:
        page.goto(path)
        assert page.locator("html, section").evaluate_all(too_wide) == [], path
    links = page.locator(".name a")
    expect(links).to_contain_text(NAMES)
    assert links.first.bounding_box()["width"] > 150


def test_a_jobs_page_has_a_clean_log_its_hold_and_no_estimate_from_before_a_change(visit, server):
    page = visit("victor", "/jobs/1")
    expect(page.locator("#log")).to_have_text("loading the run\n20000/20000 [#####     ]")
    expect(page.locator("#gpu-use")).to_contain_text("Virtual GPUs and MPS slots give none")
    page.goto("/jobs/4")
    expect(page.locator("h1")).to_contain_text("held")
    expect(page.locator("#estimate")).to_contain_text("Not until it is released")
    page.goto("/jobs/3")
    estimate, behind_job_2 = page.locator("#estimate"), re.compile(r"in (3h|2h[1-5]\dm)")
    expect(estimate).to_contain_text(behind_job_2)
    server.client.hold(2)
    eventually(lambda: "It is next" in server.client.job(3).reason)
    page.reload()
    assert not behind_job_2.search(estimate.inner_text())
    expect(estimate).to_contain_text(re.compile(r"in (2h,|1h\d+m)"))
    server.client.release(2)


def test_an_expired_request_cannot_be_approved_and_a_declined_one_stays_in_view(visit, server):
    victor, sam = server.as_person("victor"), server.as_person("sam")
    declined = victor.request_time(5, IN_A_WEEK, "ablations", pool="h100")
    server.client.decline(declined.id, "no time")
    brief = victor.request_time(1, datetime.now(UTC) + timedelta(seconds=10), "soon")
    for _ in range(11):
        sam.withdraw(sam.request_time(1, IN_A_WEEK, "never mind").id)
    row = visit("victor", "/budgets", timezone_id="UTC").locator(f"#request-{declined.id}")
    expect(row).to_contain_text(re.compile(f"pool h100.*{IN_A_WEEK:%b %Y}.*no time", re.S))
    page = visit("maria", "/budgets")
    expect(page.locator(f"#request-{brief.id} .badge")).to_have_text("expired")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    page.goto("/")
    expect(page.locator("#attention")).not_to_contain_text("request")


def test_a_leafs_manager_edits_its_members(visit, server):
    page = visit("eve", "/budgets")
    page.get_by_role("link", name="Edit olmo/evals").click()
    page.get_by_label("Members of olmo/evals").fill("ann")
    page.get_by_label("Reason").fill("she has joined")
    press(page, "Save")
    expect(page.locator("#changes")).to_contain_text("eve: she has joined")
    assert "ann" in {spec.path: spec for spec in server.client.lab().budgets}["olmo/evals"].members


def test_a_short_block_has_its_name_on_the_plan(visit, server):
    block = server.shell("sleep 600", budget="robotics", block=True, work="10m", name="quantize")
    page = visit("sam", "/plan")
    expect(page.locator(".timetable text", has_text="quantize")).to_be_visible()
    server.client.cancel(block.id)


def test_colours_stay_when_budgets_come_and_nested_domains_each_have_one(visit, server):
    page = visit("admin", "/nodes")
    before = colours_of(page.locator(".teams .team"))
    lab = server.client.lab().budgets
    first = BudgetSpec("arts", 0)
    new = [BudgetSpec(f"robotics/part{n}", 9) for n in range(11)]
    domains = {
        spec.path.partition("/")[2]: {"priority": 1, "spending": 1, "usage": 1} for spec in new
    }
    server.client.apply([first, *lab], reason="a new team")
    page.reload()
    assert colours_of(page.locator(".teams .team:not(:has-text('arts'))")) == before

    targets = {"under": "robotics", "domains": domains}
    server.client.apply([first, *lab, *new], targets=targets, reason="many parts")
    page.goto("/targets")
    assert len(set(colours_of(page.locator(".bars").first.locator(".meter")))) == 11
    page.goto("/budgets")
    page.locator("#changes summary").first.click()
    next_refresh(page)
    expect(page.locator("#changes details pre").first).to_be_visible()
