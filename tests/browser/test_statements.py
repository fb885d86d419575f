"""The statements' pages show what the command line shows, on a phone too."""

import pytest
from playwright.sync_api import expect

from tests.support.history import store_a_past_month
from tests.support.server import eventually

# The server's workers give way to every other process, so a loaded machine starves them.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def month(tmp_path):
    return store_a_past_month(tmp_path / "data", prices={"main": "2.50"})


@pytest.fixture
def server(month, serve):
    return serve()


def test_a_manager_reads_and_downloads_a_closed_month(server, visit, month):
    eventually(lambda: server.client.months()[-1].closed, seconds=500)
    page = visit("sam")
    page.set_default_timeout(500_000)
    page.get_by_role("link", name="Statements").click()
    page.get_by_label("Month").select_option(month)
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_text("will never change")).to_be_visible()
    page.get_by_role("link", name="olmo").click()
    expect(page.get_by_role("heading", name="Statement of olmo")).to_be_visible()

    flags = ("usage", "--month", month, "--budget", "olmo")
    printed = [line.split()[1:] for line in server.cli(*flags).stdout.splitlines()]
    rows = page.locator("#by-budget tbody tr, #by-person tbody tr").all()
    shown = [row.locator("td").all_inner_texts() for row in rows]
    assert shown[0] == ["24.0", "50.0", "40.0", "10.0", "0.0", "0.0", "100.00"]
    assert [row for row in shown if row not in printed] == []
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert download.value.suggested_filename == f"statement-{month}-olmo.csv"
    assert download.value.path().read_text("utf-8-sig") == server.cli(*flags, "--csv").stdout

    page.set_viewport_size({"width": 360, "height": 700})
    expect(rows[0].locator("td").last).to_be_visible()
    overflows = "parts => parts.some(part => part.scrollWidth > part.clientWidth)"
    assert not page.locator("html, section").evaluate_all(overflows)

    page.get_by_role("link", name="What opting in would give").click()
    teams = page.locator("#opt-in tbody tr")
    expect(teams).to_have_count(3, timeout=500_000)
    expect(teams.last).to_contain_text("Too little history: 0 jobs")
    assert not page.locator("html, section").evaluate_all(overflows)
