import re
import sys
from datetime import datetime, timedelta

from playwright.sync_api import expect

from tests.support.pages import press
from tests.support.server import eventually


def test_an_empty_lab_says_what_to_do_on_every_page_and_a_keyboard_reaches_them(visit):
    page = visit("admin")
    hints = {"Budgets": "Nobody has asked", "Jobs": "fairslice submit", "Nodes": "8 GPUs idle"}
    hints |= {"Plan": "submit --block", "Targets": "budgets apply", "Overview": "Nothing is wrong"}
    for name, hint in hints.items():
        for _ in range(10):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                break
        page.keyboard.press("Enter")
        expect(page).to_have_title(f"{name} · fairslice")
        expect(page.locator("main")).to_contain_text(hint)


def test_it_follows_the_systems_theme_until_told_otherwise(visit):
    page = visit("admin", color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    press(page, "Light or dark")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 246)")


def test_a_manager_previews_an_edit_on_past_jobs_and_saves_it_with_a_reason(visit, server):
    for budget in ("olmo/pretrain", "olmo/evals"):
        server.finish(server.shell("sleep 0.3", budget=budget, gpus=8))
    page = visit("maria", "/budgets")
    expect(page.locator("#tree svg").first).to_be_visible()
    expect(page.get_by_role("link", name="Edit robotics")).to_have_count(0)
    page.get_by_role("link", name="Edit olmo", exact=True).click()
    page.get_by_label("Share of olmo/pretrain").fill("50")
    page.get_by_label("Longest protection in olmo/evals").fill("2d")
    page.get_by_label("Name of a new budget").fill("data")
    page.get_by_label("Share of the new budget").first.fill("20")
    press(page, "Preview")
    expect(page.locator("#preview")).to_contain_text("replay the 2 jobs")
    expect(page.locator("#preview tbody")).to_contain_text("olmo/evals")
    assert len(server.client.budgets()) == 4
    page.get_by_label("Members of olmo/evals").fill("ann")
    expect(page.locator("#preview")).to_be_hidden()
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Say why")
    page.get_by_label("Reason").fill("a new team")
    page.get_by_role("button", name="Save").evaluate("button => { button.click(); button.click() }")
    expect(page.locator("#changes")).to_contain_text("maria: a new team")
    saved = {spec.path: spec for spec in server.client.lab("olmo").budgets}
    assert [saved[f"olmo/{name}"].share for name in ("pretrain", "evals", "data")] == [50, 30, 20]
    assert saved["olmo/pretrain"].max_min_runtime_seconds == 4 * 3600
    assert [(spec.max_runtime_seconds, spec.default_resumable) for spec in saved.values()] == [
        (3 * 86400, False),
        (2 * 86400, None),
        (None, None),
    ]


def test_an_edit_that_is_too_large_or_not_ones_own_is_refused_and_kept(visit, server):
    page = visit("maria")
    page.goto("/budgets/edit?under=olmo")
    page.get_by_label("Share of olmo/evals").fill("45")
    page.get_by_label("Reason").fill("more")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("115")
    expect(page.get_by_label("Share of olmo/evals")).to_have_value("45")
    page.get_by_label("Share of olmo/evals").fill("25")
    page.get_by_label("Name of a new budget").fill("data")
    page.get_by_label("Share of the new budget").first.fill("0")
    page.evaluate("document.querySelector('main form').action = '/budgets/edit?under=robotics'")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Only")
    assert page.goto("/budgets/edit").status == 403
    assert server.client.changes(subject="budgets") == []


def test_a_request_is_approved_by_the_manager_and_the_asker_sees_it_without_reloading(
    visit, server
):
    asker = visit("victor", "/budgets", timezone_id="Asia/Tokyo")
    day = (datetime.now() + timedelta(5)).date()
    asker.get_by_label("GPU-hours").fill("20")
    asker.get_by_label("Before").fill(f"{day}T18:00")
    asker.get_by_label("Reason").fill("a deadline")
    press(asker, "Request time")
    expect(asker.locator("#requests")).to_contain_text("For maria to decide")
    manager = visit("maria")
    manager.get_by_role("link", name="1 request for you to decide").click()
    manager.once("dialog", lambda dialog: dialog.accept())
    press(manager, "Approve")
    expect(asker.locator("#requests")).to_contain_text("Approved by maria")
    (grant,) = server.client.grants()
    assert (grant.gpu_hours, grant.expires) == (20, f"{day}T09:00:00.000Z")


def test_the_queue_is_in_rank_order_and_a_job_shows_why_it_waits_and_can_be_cancelled(
    visit, server
):
    victor = server.as_person("victor")
    script = "echo first; until [ -e go ]; do sleep 0.1; done; echo second; exec sleep 600"
    running = victor.submit(["sh", "-c", script], gpus=8, directory=server.folder)
    later = victor.submit(["true"], gpus=8, name="later")
    server.as_person("sam").submit(["true"], gpus=8, name="sooner")
    page = visit("victor", "/jobs")
    expect(page.locator("tbody a")).to_have_text(["3 sooner", "2 later"])
    page.get_by_role("link", name="Only mine").click()
    page.get_by_role("link", name="later").click()
    expect(page.locator(".facts")).to_contain_text(re.compile(r"Why it waits.*About \d", re.S))
    page.goto(f"/jobs/{running.id}")
    expect(page.locator("#log")).to_contain_text("first")
    (server.folder / "go").touch()
    expect(page.locator("#log")).to_contain_text("second")
    outsider = visit("sam", f"/jobs/{running.id}")
    expect(outsider.locator("#log")).to_contain_text("Only its owner")
    expect(outsider.locator("main")).not_to_contain_text("echo first")
    expect(outsider.get_by_role("button", name=re.compile("Cancel job|Extend"))).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel job")
    expect(page.locator("h1")).to_contain_text("cancelled")
    assert server.finish(later).state == "succeeded"


def test_a_job_that_runs_out_of_time_is_pointed_out_and_can_be_extended(visit, server):
    victor = server.as_person("victor")
    job = victor.submit(["sleep", "600"], min_runtime="2s", resumable=False)
    page = visit("victor")
    page.get_by_role("link", name="Your job 1 is running out of time").click()
    expect(page.locator(".note.warn")).to_contain_text("fairslice extend 1")
    page.get_by_label("Protect it from now for").fill("3h")
    press(page, "Extend")
    expect(page.locator("main")).to_contain_text("The job was extended")
    expect(page.locator(".note.warn")).to_have_count(0)
    assert victor.job(job.id).runs[0].protection_seconds > 3 * 3600


def test_a_drain_shows_its_ready_time_and_only_an_admin_has_it(visit, server):
    server.ready(
        server.shell("echo up; exec sleep 600", budget="robotics", gpus=2, min_runtime="2h")
    )
    node = server.client.nodes()[0].name
    expect(visit("sam", f"/nodes/{node}").get_by_role("button", name="Drain")).to_have_count(0)
    page = visit("admin", "/nodes")
    expect(page.locator(".gpus .protected")).to_have_text(["2h", "2h"])
    page.get_by_role("link", name=node, exact=True).click()
    page.get_by_label("Reason").fill("new fan")
    press(page, "Drain")
    expect(page.locator("#node")).to_contain_text(
        re.compile(r"empty by .* in (2h|1h5\dm).*new fan", re.S)
    )
    assert server.client.nodes()[0].state == "draining"
    press(page, "Resume")
    expect(page.locator("h1")).to_contain_text("ready")


def test_a_service_and_targets_are_drawn_in_their_teams_colour(visit, server):
    web = [sys.executable, "-m", "http.server", "{port}", "--bind", "127.0.0.1"]
    server.client.create_service("chat", web, budget="robotics", capacity=9, max_replicas=4)
    past = [(datetime.now() - timedelta(hours=n), 5 + n % 24) for n in range(72)]
    server.client.report_traffic("chat", history=past)
    server.client.expect_traffic("chat", 30, datetime.now() + timedelta(hours=3))
    domains = dict.fromkeys(
        ("olmo", "robotics"), dict.fromkeys(("spending", "priority", "usage"), 1)
    )
    server.client.apply(targets={"domains": domains}, reason="policy")
    eventually(lambda: server.client.targets()[1].received)
    page = visit("sam", "/plan")
    expect(page.locator(".traffic .band, .traffic .real")).to_have_count(2)
    expect(page.locator(".traffic .surge")).to_have_count(1)
    expect(page.locator("main")).to_contain_text("Announced: 30 requests a second")
    colour = page.locator(".bar.replica rect").first.evaluate("e => getComputedStyle(e).fill")
    page.goto("/targets")
    expect(page.locator("tr", has_text="robotics").locator(".fill")).to_have_css("fill", colour)
    expect(page.locator("tr", has_text="robotics")).to_contain_text("+50.0")
