import shutil
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

IN_A_WEEK = datetime.now(UTC) + timedelta(7)
LAB = """
scheduling: {slice: 0, grace: 1s, express_max_gpus: 0}
budgets:
  olmo:
    share: 60
    managers: [maria]
    budgets:
      pretrain: {share: 70, members: [victor], max_min_runtime: 4h, max_runtime: 3d,
                 default_resumable: false}
      evals: {share: 30}
  robotics: {share: 40, members: [sam]}
"""
# The first takes far less CPU.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
# It is to reach nothing but the test's own server.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]


@pytest.fixture(scope="session")
def browser():
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    assert program, "These tests need the system's Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def server(serve):
    server = serve(LAB)
    yield server
    assert "Traceback" not in server.log, server.log


@pytest.fixture
def visit(browser, server):
    """Open a page as somebody. No script may fail, and nothing may be blocked or fetched afar."""
    contexts, faults = [], []

    def open_page(person=None, path="/", **options):
        contexts.append(browser.new_context(base_url=server.url, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        page.goto(path)
        if person:
            page.get_by_label("Token").fill(
                server.token if person == "admin" else server.token_of(person)
            )
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Sign out").wait_for()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
