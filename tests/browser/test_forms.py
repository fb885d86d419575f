"""A form does what its viewer meant, once, and loses no typing."""

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import IN_A_WEEK, LAB
from tests.support.pages import answer_dialogs, press, problem_beside
from tests.support.server import eventually


@pytest.fixture
def server(serve):
    server = serve(LAB, arguments=("--virtual-nodes", "a100:2x4,h100:1x4"))
    yield server
    assert "Traceback" not in server.log, server.log


def specs(server):
    return {spec.path: spec for spec in server.client.lab().budgets}


def save(page):
    page.get_by_label("Reason").fill("why")
    press(page, "Save")


def test_enter_declines_and_an_approval_first_says_what_it_delivers_and_who_loses(visit, server):
    victor = server.as_person("victor")
    for hours in (5000, 1):
        victor.request_time(hours, IN_A_WEEK, "a deadline")
    page, accept = visit("maria", "/budgets"), [False]
    asked = answer_dialogs(page, accept)
    page.locator("#request-2").get_by_label("Why not").fill("No: we have no time to spare")
    page.keyboard.press("Enter")
    expect(page.locator("#request-2")).to_contain_text("Declined by maria: No: we have")
    with page.expect_event("dialog"):
        press(page, "Approve")
    assert asked[0].startswith("Only about")
    assert "taken from olmo/evals" in asked[0]
    assert server.client.grants() == []
    accept[0] = True
    page.get_by_label("Amount").fill("20")
    press(page, "Approve")
    expect(page.locator("#grants")).to_contain_text("of 20 GPU-hours in pool a100")


def test_a_double_click_grants_once_and_old_entries_can_be_reached(visit, server):
    for number in range(11):
        made = server.client.grant("robotics", 1, IN_A_WEEK, f"old {number}.")
        server.client.revoke_grant(made.id, "unused")
    page = visit("maria", "/budgets")
    answer_dialogs(page, [True])
    form = page.locator("form[action='/budgets/grants']")
    form.get_by_label("GPU-hours").fill("3")
    form.get_by_label("Reason").fill("once")
    form.evaluate("form => { form.requestSubmit(); form.requestSubmit() }")
    expect(page.locator("main")).to_contain_text("The grant was made")
    assert len(server.client.grants(state="active")) == 1
    page.locator("#grants").get_by_role("link", name="Older").click()
    expect(page.locator("#grants")).to_contain_text("old 0.")
    expect(page.locator("#changes")).not_to_contain_text("old 4.")
    page.locator("#changes").get_by_role("link", name="Older").click()
    expect(page.locator("#changes")).to_contain_text("old 4.")


def test_edits_merge_and_one_that_collides_shows_both_values(visit, server):
    page = visit("maria", "/budgets/edit?under=olmo")
    share = page.get_by_label("Share of olmo/evals")
    share.fill("25")
    page.get_by_label("Share in h100 of olmo/pretrain").fill("60")
    page.get_by_label("Members of olmo/evals").fill("bo gus; hal")
    server.json("budgets set", "olmo/evals", "--share", 10, "--max-gpus", 3, "--reason", "x", "-y")
    save(page)
    expect(problem_beside(share)).to_contain_text("changed this to 10")
    expect(share).to_have_value("25")
    press(page, "Save")
    expect(page.locator("main")).to_contain_text("The change was saved")
    evals = specs(server)["olmo/evals"]
    assert (evals.share, evals.max_gpus, evals.members) == (25, 3, ["bo", "gus", "hal"])
    assert specs(server)["olmo/pretrain"].pool_shares == {"h100": 60}


def test_each_problem_is_beside_its_cell_and_typing_outlasts_a_sign_in(visit, server):
    page = visit("maria", "/budgets/edit?under=olmo")
    names = page.get_by_label("Name of a new budget")
    page.get_by_label("Members of the new budget").fill("ann")
    names.nth(1).fill("evals")
    page.get_by_label("Close olmo/evals").check()
    page.get_by_label("Most GPUs of olmo/pretrain").fill("many")
    save(page)
    expect(problem_beside(names.first)).to_have_text("Give it a name.")
    expect(problem_beside(names.nth(1))).to_contain_text("That name is taken")
    expect(problem_beside(page.get_by_label("Most GPUs of olmo/pretrain"))).to_be_visible()

    page.reload()
    page.get_by_label("Members of olmo", exact=True).fill("ann")
    page.context.clear_cookies()
    save(page)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Sign in again").click()
    opened.value.get_by_label("Token").fill(server.token_of("maria"))
    opened.value.keyboard.press("Enter")
    expect(opened.value.get_by_role("button", name="Sign out")).to_be_visible()
    press(page, "Save")
    expect(page.locator("main")).to_contain_text("The change was saved")
    assert specs(server)["olmo"].members == ["ann"]


def test_a_booked_drain_keeps_its_date_and_reason_and_force_asks_first(visit, server):
    page = visit("admin", "/nodes/a100-1", timezone_id="UTC")
    asked, date = answer_dialogs(page, [True]), page.get_by_label("Empty by")
    date.fill("2020-01-01T10:00")
    page.get_by_label("Reason").fill("new fan")
    press(page, "Drain")
    expect(problem_beside(date)).to_have_text("That time has passed.")
    date.fill(f"{IN_A_WEEK:%Y-%m-%d}T10:00")
    press(page, "Drain")
    expect(page.locator("main")).to_contain_text("The drain is booked")
    page.get_by_label("Stop protected runs too").check()
    with page.expect_navigation():
        press(page, "Change the drain")
    assert len(asked) == 1
    node = server.client.nodes()[0]
    assert (node.drain_at[:16], node.drain_reason) == (f"{IN_A_WEEK:%Y-%m-%d}T10:00", "new fan")
    assert server.client.drain(node.name).drain_reason == "new fan"


def test_cancel_says_so_if_the_job_had_ended(visit, server):
    job = server.shell("until [ -e go ]; do sleep 0.1; done", budget="robotics")
    page = visit("admin", f"/jobs/{job.id}")

    def finish_first(dialog):
        (server.folder / "go").touch()
        eventually(lambda: server.client.job(job.id).has_ended)
        dialog.accept()

    page.once("dialog", finish_first)
    press(page, "Cancel job")
    expect(page.locator("main")).to_contain_text("had already ended")
