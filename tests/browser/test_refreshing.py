"""A page that refreshes itself keeps the viewer's place, on a phone too."""

from playwright.sync_api import expect

from tests.support.pages import PHONE, next_refresh


def test_a_refresh_keeps_buttons_typing_selection_and_the_place_in_the_log(visit, server):
    script = "seq 200; until [ -e go ]; do sleep 0.1; done; echo later; exec sleep 600"
    job = server.shell(script, budget="robotics", resumable=False)
    page = visit("admin", f"/jobs/{job.id}", **PHONE)
    expect(page.locator("#log")).to_contain_text("200")
    page.get_by_label("Protect it from now for").fill("3h")
    page.evaluate("""() => {
        window.button = document.querySelector("#cancel button");
        getSelection().selectAllChildren(document.querySelector("dt"));
        document.getElementById("log").scrollTop = 50;
        document.styleSheets[0].insertRule("table { min-width: 600px }");
        document.querySelector("section:has(table)").scrollLeft = 40;
    }""")
    (server.folder / "go").touch()
    next_refresh(page)
    kept = page.evaluate("""[
        button.isConnected, getSelection().toString(), document.getElementById("log").scrollTop,
        document.querySelector("section:has(table)").scrollLeft]""")
    assert kept == [True, "Submitted", 50, 40]
    expect(page.get_by_label("Protect it from now for")).to_have_value("3h")
    page.evaluate("document.getElementById('log').scrollTop = 1e6; scrollTo(0, 1e6)")
    expect(page.locator("#log")).to_contain_text("later")
    server.kill()
    expect(page.locator("#stale")).to_be_in_viewport()
    server.start()


def test_the_filter_finds_a_job_in_any_state_and_a_phone_shows_the_key_columns(visit, server):
    victor, stem = server.as_person("victor"), "pretraining-of-the-large-model-with-rate-"
    ended = server.finish(victor.submit(["true"], name="Warmup"))
    for rate in ("1e-3", "1e-4"):
        victor.submit(["sleep", "600"], gpus=8, name=stem + rate)
    page = visit("victor", "/jobs?name=warmup+&owner=Victor", **PHONE)
    expect(page.locator("tbody a")).to_have_text(["1 Warmup"])
    page.get_by_label("Name or id").fill(str(ended.id + 2))
    page.keyboard.press("Enter")
    expect(page.locator("tbody a")).to_contain_text("1e-4")
    for path in ("/jobs", "/budgets", "/"):
        page.goto(path)
        table = page.locator("table").first.bounding_box()
        assert table["x"] + table["width"] <= 375, path
    expect(page.locator(".yours")).to_have_text(["olmo/pretrain"])
