"""Monthly statements, on a clock that the test moves."""

import csv
import io
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

import pytest

from fairslice.accounting.statements import statement_view
from fairslice.model.budgets import BudgetTree
from fairslice.model.nodes import Node
from fairslice.model.planning import Planned
from fairslice.model.runs import Cause
from fairslice.model.units import DAY, HOUR, MINUTE, millis_of
from fairslice.reports.statements import statement_csv, statement_text
from fairslice.store import lab, statements
from fairslice.store.database import Database, sqlite_url
from tests.support.cluster import NODE
from tests.support.history import History

BUDGETS = {"olmo": 50, "olmo/pretrain": 50, "olmo/evals": 50, "robotics": 50}


def at(text):
    return millis_of(datetime.fromisoformat(text))


APRIL = at("2026-04-01T00:00+02:00")


class Books(History):
    def set(self, **settings):
        with self.at(self.now) as transaction:
            statements.fix_ended_months(transaction.connection, self.now)
            stored = lab.load_settings(transaction.connection)
            lab.save_settings(transaction.connection, replace(stored, **settings))

    def close(self, month):
        self.sum_totals()
        self.set()
        statement = statements.open_statement(self.database, month, self.now)
        with self.database.writing() as connection:
            statements.close(connection, statement)
        return self.view(month)

    def view(self, month, **only):
        statement = statements.open_statement(self.database, month, self.now)
        return statement_view(statement, self.now, **only)


@pytest.fixture
def books(tmp_path):
    made = Books(Database(sqlite_url(tmp_path / "db")), BUDGETS, APRIL - 3 * DAY)
    made.set(time_zone="Europe/Berlin", currency="EUR", prices={"main": "2.50"})
    return made


def figures(line):
    return line.owed, line.received, line.funded, line.lost_to_restarts, line.cost


def test_a_run_is_split_at_the_labs_midnight_and_each_month_has_its_own_price(books):
    # The clocks go forward on 29 March, so the month lacks an hour.
    job = books.submit("olmo/pretrain", "ada", 4)
    books.now = APRIL + MINUTE
    books.set(prices={"main": "3.00"})
    books.now = APRIL + 2 * HOUR
    march = books.close("2026-03")
    assert (march.since, march.until) == ("2026-02-28T23:00:00.000Z", "2026-03-31T22:00:00.000Z")
    assert figures(march.total) == (144, 288, 288, 0, "720.00")
    books.now = APRIL + 10 * HOUR
    books.end(job)
    assert books.view("2026-03") == march
    assert figures(books.view("2026-04").total) == (20, 40, 40, 0, "120.00")


def test_late_reports_correct_the_next_month_once_at_the_old_price(books):
    ended_unseen = books.submit("olmo/pretrain", "ada", 1)
    stopped = books.submit("robotics", "bo", 2, resumable=False)
    books.now = APRIL + 2 * HOUR
    march = books.close("2026-03")
    books.set(prices={"main": "100.00"})
    books.end(ended_unseen, APRIL - 10 * HOUR)
    books.stop(stopped)
    books.now = APRIL + 31 * DAY
    april = books.close("2026-04")
    assert books.view("2026-03") == march
    assert [(line.corrects, line.person, *figures(line)) for line in april.lines] == [
        (None, "bo", 4, 4, 4, 4, "400.00"),
        ("2026-03", "ada", -10, -10, -10, 0, "-25.00"),
        ("2026-03", "bo", 0, 0, 0, 144, "0.00"),
    ]
    assert april.total.cost == "375.00"
    assert "late reports" in statement_text(april)
    assert books.view("2026-05").lines == []


def test_a_replica_that_is_stopped_loses_only_its_grace(books):
    replica = books.submit("robotics", "bo", 2, running_on="n0", resumable=False)
    with books.at(books.now + 5 * HOUR):
        books.scheduler.run_failing(books.scheduler.current_run(replica.id).key, Cause.DRAINED)
        replica.request = replace(replica.request, planned=Planned(5, 2, 2, service_id=1))
    books.now += HOUR // 2
    books.end(replica)
    assert figures(books.view("2026-03").total)[1:4] == (11, 11, 1)


def test_months_leave_no_gap_when_the_zone_changes_or_the_server_is_down(books):
    books.submit("robotics", "bo", 1)
    books.now = APRIL + DAY
    books.set(time_zone="America/Los_Angeles")
    books.now = at("2026-06-02T00:00-07:00")
    months = [books.close(month) for month in ("2026-03", "2026-04", "2026-05")]
    months.append(books.view("2026-06"))
    assert [month.total.received for month in months] == [72, 30 * 24 + 9, 31 * 24, 24]
    assert [month.since for month in months[1:]] == [month.until for month in months[:-1]]


def test_totals_add_up_to_the_cent_over_the_tree_people_and_pools(books):
    with books.at(books.now):
        books.scheduler.update_node(Node("old", "unpriced", NODE))
    books.set(prices={"main": "0.105"})
    for budget, person in (("olmo/pretrain", "ada"), ("olmo/evals", "ada"), ("olmo/evals", "bo")):
        books.submit(budget, person, 1, pools=("main",))
    books.submit("robotics", "cy", 0, pools=("main",))
    books.submit("robotics", "cy", 2, pools=("unpriced",))
    books.submit(None, "di", 1, protect=0, pools=("main",))
    books.now += HOUR
    view = books.view("2026-03")
    assert [(line.budget, line.received, line.cost) for line in view.budgets] == [
        ("olmo", 3, "0.33"),
        ("olmo/pretrain", 1, "0.11"),
        ("olmo/evals", 2, "0.22"),
        ("robotics", 2.5, "0.05"),
        ("", 1, "0.00"),
    ]
    for lines in (view.people, view.pools, view.lines):
        assert sum(Decimal(line.cost or 0) for line in lines) == Decimal(view.total.cost)
        assert sum(line.received for line in lines) == view.total.received == 6.5
    assert "leaves out unpriced" in statement_text(view)
    assert figures(books.view("2026-03", budget="olmo", person="ada").total) == (2, 2, 2, 0, "0.22")


def test_a_closed_budget_is_listed_only_while_it_has_figures(books):
    job = books.submit("robotics", "bo", 1)
    books.now += HOUR
    books.end(job)
    with books.database.writing() as connection:
        old = lab.load_budgets(connection)
        new = BudgetTree(replace(each, closed=each.name == "robotics") for each in old)
        lab.save_budgets(connection, old, new)
    books.now = APRIL + DAY
    assert books.close("2026-03").budgets[-1].budget == "robotics"
    assert books.view("2026-04").budgets[-1].budget == "olmo/evals"


def test_names_stay_text_in_a_spreadsheet(books):
    names = {"=1+1": "'=1+1", "007": "'007", "1e5": "'1e5", 'a,"b"': 'a,"b"', "3d": "3d"}
    for name in names:
        books.submit("robotics", name, 1)
    books.now += HOUR
    rows = list(csv.DictReader(io.StringIO(statement_csv(books.view("2026-03")))))
    assert {row["person"] for row in rows} == set(names.values())
    assert {(row["funded_gpu_hours"], row["cost"]) for row in rows} == {("1.000000", "2.50")}
