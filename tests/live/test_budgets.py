"""Managers at work: edits, grants, requests and usage."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from fairslice.client import Conflict, InvalidInput
from tests.support.server import at, eventually, refusal

LAB = """
scheduling: {slice: 0, grace: 1s, express_max_gpus: 0}
budgets:
  olmo:
    share: 50
    managers: [maria]
    budgets:
      pretrain: {share: 50, members: [paul]}
      evals: {share: 50}
  robotics:
    share: 50
    managers: [rita]
    budgets: {arms: {share: 100}}
"""
YES = ("--yes", "--reason", "because")


def within(**length):
    return datetime.now() + timedelta(**length)


def shares(server):
    return {budget.path: budget.share_of_pool for budget in server.client.budgets()}


def test_an_exported_file_is_edited_shown_applied_logged_and_kept(serve):
    server = serve(LAB)
    maria, file = server.token_of("maria"), server.folder / "mine.yaml"
    job = server.shell("sleep 600", budget="olmo/evals", gpus=2, resumable=True)
    text = server.cli("budgets", "export", "olmo", token=maria).stdout
    text = text.replace(
        "evals: {share: 50}", "tests: {share: 25, was: olmo/evals, max_min_runtime: 10m}"
    )
    file.write_text(text)
    difference = (
        "~ olmo/tests: renamed from olmo/evals, share 50% -> 25%, max_min_runtime none -> 10m"
    )

    unconfirmed = server.cli("budgets", "apply", file, token=maria)
    assert (unconfirmed.returncode, unconfirmed.stdout.splitlines()[0]) == (1, difference)
    assert "its 1 job along to olmo/tests" in unconfirmed.stdout
    assert "drops to 10m from the next run on" in unconfirmed.stdout
    assert "olmo/evals" in shares(server)
    assert server.cli("budgets", "apply", file, *YES, token=maria).returncode == 0

    server.kill()
    client = server.start().client
    moved = client.job(job.id)
    assert (moved.budget, moved.state, moved.min_runtime_seconds) == ("olmo/tests", "running", 600)
    assert moved.runs[0].protected_until > job.runs[0].start
    assert at(moved.runs[0].protected_until) - at(moved.runs[0].start) >= 3600
    assert next(b for b in client.budgets() if b.path == "olmo/tests").used_gpu_seconds > 0
    assert server.shell("true", budget="olmo/tests", resumable=True).min_runtime_seconds == 600
    change = client.changes(subject="budgets")[0]
    assert (change.author, change.reason, change.lines[0]) == ("maria", "because", difference)
    assert "maria changed the budgets" in refusal(server.cli("budgets", "apply", file, *YES))


def test_edits_of_one_subtree_conflict_and_those_of_different_ones_do_not(serve):
    client = serve(LAB).client
    olmo, robotics = client.lab("olmo"), client.lab("robotics")

    def edit(lab, share):
        specs = [replace(spec, share=share) for spec in lab.budgets]
        try:
            return (
                client.apply(specs, under=lab.under, version=lab.version, reason="mine") and share
            )
        except Conflict:
            return None

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(edit, [olmo] * 8, range(1, 9)))
    assert {spec.share for spec in client.lab("olmo").budgets} == {winner}
    assert edit(robotics, 9) == 9


def test_an_edit_with_one_forbidden_or_bad_part_changes_nothing(serve):
    server = serve(LAB)
    before, maria, file = server.client.lab(), server.token_of("maria"), server.folder / "new.yaml"
    allowed = LAB.replace("evals: {share: 50}", "evals: {share: 10}")
    for text, message in (
        (
            allowed.replace("share: 50\n    managers: [maria]", "share: 40\n    managers: [maria]"),
            "Only an admin",
        ),
        (allowed.replace("arms: {share: 100}", "arms: {share: 1}"), "Only rita or an admin"),
        (allowed.replace("slice: 0", "slice: 1h"), "scheduling settings"),
        (allowed.replace("{share: 10}", "{share: 60}"), "line 7: budgets.olmo.budgets: the shares"),
    ):
        file.write_text(text)
        assert message in refusal(server.cli("budgets", "apply", file, *YES, token=maria))
    with pytest.raises(InvalidInput, match="say why"):
        server.client.apply(settings={"slice": "1h"})
    assert server.client.lab() == before


def test_closing_a_budget_unfunds_its_jobs_and_keeps_its_history(serve):
    server = serve(LAB)
    running, waiting = (server.shell("sleep 600", budget="olmo/evals", gpus=8) for _ in "ab")
    grant = server.client.grant("olmo/evals", 100, within(days=9), "deadline")
    result = server.cli("budgets", "close", "olmo/evals", *YES)
    assert "Now unfunded: 1 waiting job" in result.stdout
    assert f"Grant {grant.id} to olmo/evals ends" in result.stdout
    assert [job.state for job in server.client.jobs(budget="olmo/evals")] == ["running", "waiting"]
    assert server.client.job(waiting.id).reason_code == "unfunded"
    assert server.client.grants()[0].state == "revoked"
    assert shares(server)["olmo/pretrain"] == 50
    assert server.client.budgets()[0].used_gpu_seconds > 0
    assert [row.budget for row in server.client.usage(budget="olmo")] == ["olmo/evals"]
    with pytest.raises(InvalidInput, match="There is no budget"):
        server.shell("true", budget="olmo/evals")
    with pytest.raises(Conflict, match="closed"):
        server.client.update(waiting.id, min_runtime="1h")
    assert server.client.update(waiting.id, budget="robotics/arms", min_runtime="1h").funded
    assert server.client.job(running.id).state == "running"
    assert server.cli("export", "--out", "past").returncode == 0
    assert server.cli("simulate", "past/lab.yaml", "past/jobs.csv").returncode == 0


def test_budgets_and_settings_change_from_the_command_line_and_take_effect(serve):
    server = serve(LAB)
    for command in (
        "set olmo/evals --share 20 --pool-share virtual=50 --max-gpus 4 --add-member paul",
        "set olmo/data --share 0 --add-manager dora",
        "move robotics/arms olmo/data/arms",
        "set olmo/pretrain --remove-member paul",
    ):
        assert server.cli("budgets", *command.split(), *YES).returncode == 0
    assert server.as_person("paul").me().budgets == ["olmo/evals"]
    assert server.as_person("dora").me().budgets == ["olmo/data/arms"]
    assert shares(server)["olmo/evals"] == 25
    (server.folder / "s.yaml").write_text("scheduling: {express_reserve: {virtual: 2}, grace: 1s}")
    assert (
        "express_reserve none -> virtual=2" in server.cli("budgets", "apply", "s.yaml", *YES).stdout
    )
    with pytest.raises(InvalidInput, match="keeps 2 of its 8"):
        server.shell("true", budget="robotics", gpus=8)
    (server.folder / "all.yaml").write_text(server.cli("budgets", "export").stdout)
    assert server.cli("budgets", "apply", "all.yaml").stdout == "No difference.\n"


def test_a_grant_raises_a_share_until_it_is_spent_or_expires(serve):
    server = serve(LAB)
    maria = server.as_person("maria")
    grant = maria.grant("olmo/pretrain", 12 / 3600, within(seconds=60), "deadline")
    assert (grant.boost, shares(server)["olmo/pretrain"]) == pytest.approx((6.25, 28.1), rel=0.1)
    assert shares(server)["robotics"] == 50
    job = server.shell("sleep 600", budget="olmo/pretrain", gpus=8)
    grant = eventually(lambda: maria.grants(state="spent"))[0]
    assert at(grant.ended) - at(job.runs[0].start) >= 12 / (8 - 2) - 0.1
    assert shares(server)["olmo/pretrain"] == 25

    huge = maria.grant("olmo/evals", 5000, within(seconds=2), "deadline")
    assert huge.reachable_gpu_hours < 1
    assert eventually(lambda: maria.grants(state="expired"))[0].spent_gpu_hours == 0
    with pytest.raises(InvalidInput, match="higher up"):
        server.client.grant("robotics/arms", 1, within(days=1), "an only child")


def test_a_request_is_approved_into_a_grant_or_declined(serve):
    server = serve(LAB)
    paul, maria = server.token_of("paul"), server.token_of("maria")
    ask = ["requests", "create", "--gpu-hours", "5,000", "--before", "300d", "--reason", "a paper"]
    assert "is with maria" in server.cli(*ask, token=paul).stdout
    assert "a paper" in server.cli("requests", token=maria).stdout
    assert (
        "Grant 1" in server.cli("requests", "approve", 1, "--gpu-hours", 2000, token=maria).stdout
    )
    assert "already approved by maria" in refusal(server.cli("requests", "approve", 1))
    server.cli(*ask, token=paul)
    server.cli("requests", "decline", 2, "--reason", "one is enough", token=maria)
    assert 'maria declined it: "one is enough"' in server.cli("events", token=paul).stdout

    server.kill()
    (grant,) = server.start().client.grants()
    assert (grant.budget, grant.gpu_hours, grant.author) == ("olmo/pretrain", 2000, "maria")
    assert shares(server)["olmo/pretrain"] > 25
    only_child = server.as_person("rita").request_time(1, within(days=1), "more")
    assert (only_child.budget, only_child.deciders) == ("robotics", [])
    assert "is revoked" in server.cli("grants", "revoke", 1, "--reason", "done").stdout
    assert shares(server)["olmo/pretrain"] == 25


def test_a_request_whose_date_has_passed_does_not_count_toward_the_limit(serve):
    paul = serve(LAB).as_person("paul")
    for _ in range(19):
        paul.request_time(1, within(days=1), "more")
    paul.request_time(1, within(seconds=3), "soon over")

    def ask_again():
        with suppress(Conflict):
            return paul.request_time(1, within(days=1), "more")

    assert eventually(ask_again).id == 21
    with pytest.raises(Conflict, match="20 open requests"):
        paul.request_time(1, within(days=1), "too many")


def test_usage_agrees_with_the_runs_and_keeps_names_as_text(serve):
    server = serve(LAB.replace("evals", "'=cmd()'").replace("olmo", "'@olmo'"))
    jobs = [
        server.shell("sleep 0.4", budget="@olmo/=cmd()", gpus=4, min_runtime=n) for n in (60, 0)
    ]
    runs = [server.finish(job).runs[0] for job in jobs]
    funded, unfunded = (4 * (at(run.end) - at(run.start)) / 3600 for run in runs)
    (row,) = json.loads(server.cli("usage", "--json", "--by", "person,budget").stdout)
    figures = (row["owed"], row["funded"], row["unfunded"])
    assert figures == pytest.approx((funded / 2, funded, unfunded), abs=3e-6)
    (line,) = csv.DictReader(server.cli("usage", "--csv").stdout.splitlines())
    assert (line["budget"], float(line["received_gpu_hours"])) == ("'@olmo/=cmd()", row["received"])
    assert "No GPU time" in server.cli("usage", "--until", "1h").stdout
