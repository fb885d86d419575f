"""Telling people about their jobs, through a mail server and a webhook's receiver on loopback."""

import json
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller

from fairslice.formats.channels import read_channels
from fairslice.model.errors import InvalidInput
from tests.support.server import Server, eventually, free_port, refusal

PUBLIC_URL = "https://lab.test/gpus"
LAB = """
scheduling: {slice: 0, grace: 5s, express_max_gpus: 0}
budgets: {lab: {share: 100, managers: [maria], members: [ada, bo, cy]}}
"""


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.is_up:
            self.server.posts.append((self.path, body["message"]))
        self.send_response(200 if self.server.is_up else 503)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    async def receive(_server, _session, envelope):
        mails.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.SMTP)))
        return "250 OK"

    mails, folder = [], tmp_path_factory.mktemp("messages")
    handler = SimpleNamespace(handle_DATA=receive)
    smtp = Controller(handler, hostname="127.0.0.1", port=free_port(), ready_timeout=60)
    smtp.start()
    hook = ThreadingHTTPServer(("127.0.0.1", 0), Hook)
    hook.posts, hook.is_up = [], True
    threading.Thread(target=hook.serve_forever, daemon=True).start()
    (folder / "channels.yaml").write_text(
        f"chat: json://127.0.0.1:{hook.server_port}/{{person}}\n"
        f"mail:\n  url: mailto://127.0.0.1:{smtp.port}?from=jobs@lab.test&to={{person}}@lab.test\n"
        "  people: {ada: a.lovelace}"
    )
    flags = ("--notification-channels", folder / "channels.yaml", "--public-url", PUBLIC_URL)
    server = Server(folder, LAB, flags=flags)

    def heard(person, last):
        """All lines so far, once one has these words."""

        def lines():
            return "\n".join(text for path, text in hook.posts if path == f"/{person}")

        eventually(lambda: last in lines())
        return [line for line in lines().splitlines() if not line.startswith(PUBLIC_URL)]

    yield SimpleNamespace(server=server.start(), mails=mails, hook=hook, heard=heard)
    server.close()
    smtp.stop()
    hook.shutdown()
    assert "Traceback" not in server.log


def test_a_person_gets_mail_about_what_they_chose_and_can_name_no_address(lab):
    token, ada = lab.server.token_of("ada"), lab.server.as_person("ada")
    assert "fail" in lab.server.cli("notify", "mail", "--on", "fail", token=token).stdout
    assert "no channel" in refusal(lab.server.cli("notify", "ada@lab.test", token=token))
    assert "127.0.0.1" not in lab.server.cli("notify", "--json", token=token).stdout
    lab.server.finish(lab.server.as_person("bo").submit(["false"]))
    lab.server.finish(ada.submit(["true"]))
    job = ada.submit(["sh", "-c", "exit 3"], name="<b>ünï</b>")
    ((recipients, mail),) = eventually(lambda: lab.mails)
    assert recipients == ["a.lovelace@lab.test"]
    assert mail["Subject"].startswith(f"fairslice: Job {job.id} (<b>ünï</b>) has failed after")
    assert "It exited with code 3." in mail.get_body(["plain"]).get_content()
    assert f"{PUBLIC_URL}/jobs?owner=ada" in mail.get_body(["plain"]).get_content()
    assert not any(
        "<b>" in part.get_content() for part in mail.walk() if "html" in part.get_content_type()
    )


def test_starts_stops_warnings_and_who_cancelled_are_told_and_ones_own_cancel_is_not(lab):
    bo, maria = lab.server.as_person("bo"), lab.server.as_person("maria")
    bo.notify("chat", ["start", "stop", "expiring", "cancel", "end"])
    bo.cancel(bo.submit(["true"], hold=True).id)
    turns = bo.submit(["sh", "-c", "echo; sleep 600"], gpus=8, min_runtime=0, name="@everyone")
    lab.server.ready(turns)
    other = lab.server.finish(lab.server.shell("true"))
    eventually(lambda: len(bo.job(turns.id).runs) == 2)
    lab.server.finish(lab.server.client.cancel(turns.id))
    late = bo.submit(["sleep", "600"], resumable=False, min_runtime=0.5)
    lab.heard("bo", "protection")
    maria.cancel(late.id)
    expected = [
        f"Job {turns.id} (@\u200beveryone): It starts on",
        f"It was preempted for job {other.id}. It will be started again.",
        f"It was cancelled by {lab.server.client.me().name}.",
        f"Job {late.id} (sleep): It starts on",
        f"fairslice extend {late.id}",
        "It was cancelled by maria.",
    ]
    for words, line in zip(expected, lab.heard("bo", "maria"), strict=True):
        assert words in line


def test_a_sweep_sends_one_message_which_outlasts_an_outage_and_a_restart(lab):
    cy = lab.server.as_person("cy")
    cy.notify("chat")
    lab.hook.is_up = False
    first = cy.submit(["test", "{array_index}", "-lt", "7"], array="0-9%4", name="sweep")
    eventually(lambda: cy.channels()[0].problem)
    lab.server.kill()
    lab.hook.is_up = True
    lab.server.start()
    cy.notify("chat", test=True)
    summary, _ = lab.heard("cy", "This is a test")
    assert summary.startswith(f"Array {first.id} (sweep) has ended: 7 succeeded, 3 failed.")

    cy.notify("chat", ["start", "end"])
    second = cy.submit(["true"], array="0-2%1")
    assert len(lab.heard("cy", f"Array {second.id}")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mail: nothing://hunter2@host", "line 1: mail: Apprise does not take this URL"),
        ("chat: json://{person}/hunter2", "not in the host"),
        ("mail: {people: {a: b}}", "it has no url"),
        ("json://hunter2@host: x", "one word"),
        ("", "has no channels"),
    ],
)
def test_a_bad_file_of_channels_is_refused_without_showing_a_password(tmp_path, text, message):
    (tmp_path / "channels.yaml").write_text(text)
    with pytest.raises(InvalidInput, match=message) as refused:
        read_channels(tmp_path / "channels.yaml")
    assert "hunter2" not in str(refused.value)


def test_the_channels_in_the_manual_are_taken(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/researchers/notifications.md").read_text()
    (tmp_path / "channels.yaml").write_text(page.partition("```yaml")[2].partition("```")[0])
    assert list(read_channels(tmp_path / "channels.yaml")) == ["mail", "slack", "teams", "discord"]
