"""A month closes by itself, and no later change alters its statement. What opting in would give."""

import csv
import io

import pytest

from tests.support.history import store_a_past_month, store_two_busy_days
from tests.support.server import eventually, refusal

# The server's workers give way to every other process, so a loaded machine starves them.
pytestmark = pytest.mark.timeout(600)

EDIT = """
statements: {time_zone: Asia/Tokyo, currency: EUR, prices: {virtual: 9}}
scheduling: {pool_weights: {virtual: 3}}
budgets:
  language: {share: 10, was: olmo, members: [sam], budgets: {pretrain: {share: 100}}}
"""


def test_a_month_that_ended_while_the_server_was_down_closes_and_never_changes(serve, tmp_path):
    month = store_a_past_month(tmp_path / "data", prices={"main": "2.50"})
    server = serve()
    client = server.client
    eventually(lambda: all(each.closed for each in client.months()[2:]), seconds=500)
    closed = client.statement(month)
    assert (closed.closed, closed.total.received, closed.total.cost) == (True, 70, "150.00")
    (row,) = client.usage(since=closed.since, until=closed.until, by=["pool"])
    assert (row.owed, row.received) == (closed.total.owed, closed.total.received)

    (tmp_path / "edit.yaml").write_text(EDIT)
    applied = server.cli("budgets", "apply", "edit.yaml", "--reason", "new terms", "--yes")
    assert "~ statements: prices main=2.50 -> virtual=9.00" in applied.stdout, applied.stderr
    assert server.as_person("sam").statement(month) == closed
    olmo = client.statement(month, budget="olmo")
    assert client.statement(month, budget="language") == olmo
    assert [line.budget for line in olmo.budgets] == ["olmo", "olmo/pretrain", "olmo/evals"]

    assert "will never change" in server.cli("usage", "--month", month, "--budget", "olmo").stdout
    rows = csv.DictReader(io.StringIO(server.cli("usage", "--month", month, "--csv").stdout))
    assert [row["cost"] for row in rows] == ["0.00", "100.00", "50.00"]
    server.finish(server.shell("true"))
    present = server.json("usage", "--month", "this")
    assert (present["closed"], present["pools"][0]["price"]) == (False, "9.00")
    assert "no statement for 1999-01" in refusal(server.cli("usage", "--month", "1999-1"))
    assert "is not a month" in refusal(server.cli("usage", "--month", "March"))
    assert "Traceback" not in server.log


def test_opting_in_is_replayed_for_the_teams_that_have_enough_history(serve, tmp_path):
    store_two_busy_days(tmp_path / "data")
    server = serve()
    found = server.json("usage", "--opt-in")
    long, saves, new = found["teams"]
    assert [(t["state"], t["received"], t["cannot_resume"], t["jobs"]) for t in found["teams"]] == [
        ("clear", 40, 40, 40),
        ("all_resume", 40, 0, 40),
        ("too_little_history", 8, 8, 8),
    ]
    # Long protection cannot have all of the pool, so some jobs of each burst wait for the others.
    assert long["wait_seconds"] > 600
    assert long["wait_if_resumable_seconds"] == 0
    assert saves["wait_seconds"] is new["wait_seconds"] is None
    text = server.cli("usage", "--opt-in", "--budget", "long").stdout
    assert "sooner" in text.splitlines()[1]
    assert server.client.opt_in().until == found["until"], "it was not kept"

    server.client.apply(settings={"max_min_runtime": "7d"}, reason="longer turns")
    assert server.client.opt_in().teams[0].state == "too_little_history"
