"""What the client and `fetch` do when a server is busy, silent or not fairslice at all."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fairslice.client
from fairslice.client import Client, FairsliceError, InvalidInput, Unavailable
from fairslice.web_requests import fetch
from tests.support.server import free_port

BUSY = (429, b'{"message": "Too many."}', {"Retry-After": "0"})
EMPTY_LIST = (200, b"[]", {})
HANG_UP = None


class Scripted(ThreadingHTTPServer):
    """Gives these responses in order, and keeps each request's path, peer and headers."""

    daemon_threads = True

    def __init__(self, responses):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.responses, self.requests = list(responses), []
        self.url = f"http://127.0.0.1:{self.server_port}"


class ScriptedHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(
            {"path": self.path, "peer": self.client_address, **self.headers}
        )
        if (response := self.server.responses.pop(0)) is HANG_UP:
            self.close_connection = True
            return
        status, body, headers = response
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    do_GET = do_POST = respond  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    servers = []

    def start(*responses):
        servers.append(Scripted(responses))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    "failure", [HANG_UP, (503, b"", {"Retry-After": "0"}), (502, b"", {})], ids=str
)
def test_a_change_that_may_have_arrived_is_not_sent_again(scripted, failure):
    server = scripted(EMPTY_LIST, failure, EMPTY_LIST)
    client = Client(server.url, "token")
    client.nodes()
    with pytest.raises(Unavailable):
        client.create_token("ada")
    assert [request["path"] for request in server.requests] == ["/v1/nodes", "/v1/tokens"]


def test_a_submission_whose_answer_is_lost_is_sent_again_under_the_same_key(scripted):
    server = scripted(HANG_UP, HANG_UP, (400, b'{"message": "Third time."}', {}))
    with pytest.raises(InvalidInput, match="Third time"):
        Client(server.url, "token").submit(["true"])
    keys = [request["Idempotency-Key"] for request in server.requests]
    assert keys == [keys[0]] * 3


def test_a_busy_server_is_asked_three_times_at_most(scripted):
    server = scripted(BUSY, EMPTY_LIST, BUSY, BUSY, BUSY)
    assert Client(server.url, "token").nodes() == []
    with pytest.raises(Unavailable, match="Too many"):
        Client(server.url, "token").cancel(1)
    assert len(server.requests) == 5


def test_a_submission_is_sent_again_for_as_long_as_the_server_is_busy(scripted):
    server = scripted(*[BUSY] * 12, (400, b'{"message": "At last."}', {}))
    with pytest.raises(InvalidInput, match="At last"):
        Client(server.url, "token").submit(["true"])
    keys = [request["Idempotency-Key"] for request in server.requests]
    assert keys == [keys[0]] * 13


def test_a_forked_child_does_not_share_its_parents_connection(scripted):
    server = scripted(*[EMPTY_LIST] * 3)
    script = "c = Client(); c.nodes(); os.fork() and os.wait(); c.nodes()"
    command = [sys.executable, "-c", f"import os; from fairslice.client import Client; {script}"]
    subprocess.run(command, env=os.environ | {"FAIRSLICE_URL": server.url}, check=True)
    parent, child, _ = (request["peer"] for request in server.requests)
    assert child != parent


@pytest.mark.parametrize("body", [b"<html>", b'[{"name": 5}]', b"{}"])
def test_an_answer_from_something_else_is_explained(scripted, body):
    with pytest.raises(FairsliceError, match="Is it a fairslice server"):
        Client(scripted((200, body, {})).url, "token").nodes()


def test_an_address_that_leads_nowhere_is_explained(tmp_path):
    with pytest.raises(Unavailable, match=r"Cannot reach .*\(Connection refused\)"):
        Client(f"127.0.0.1:{free_port()}", "token").submit(["true"])
    with pytest.raises(Unavailable, match=r"Cannot reach .*\(No such file or directory\)"):
        Client(f"unix://{tmp_path}/none.sock").nodes()
    for url in ("ftp://host", "http://host:port", "http://two words"):
        with pytest.raises(InvalidInput, match="is not a server address"):
            Client(url)


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"127.0.0.1:{silent.getsockname()[1]}", "token", timeout=0.05)
        with pytest.raises(Unavailable, match=r"did not answer \(timed out\)"):
            client.nodes()


def test_every_public_name_can_be_imported():
    names = fairslice.client.__all__
    assert [getattr(fairslice.client, name).__name__ for name in names] == names


def test_fetch_returns_any_status_and_follows_redirects_only_if_asked(scripted):
    moved = (302, b"", {"Location": "/there"})
    server = scripted(moved, moved, (429, b"too long", {"Retry-After": "99999"}))
    assert fetch(server.url, timeout=5, follow_redirects=False).status == 302
    assert fetch(server.url, timeout=5, max_bytes=3) == (429, b"too", 3600)


def test_fetch_goes_through_the_proxy_unless_the_host_is_exempt(scripted, monkeypatch):
    proxy, target = scripted(EMPTY_LIST), scripted(EMPTY_LIST)
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ada:p%40ss@"))
    for exempt in ("elsewhere", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", exempt)
        fetch(f"{target.url}/hook", b"a=1", timeout=5)
    assert [(r["path"], r["proxy-authorization"]) for r in proxy.requests] == [
        (f"{target.url}/hook", "Basic YWRhOnBAc3M=")
    ]
    assert [request["path"] for request in target.requests] == ["/hook"]


def test_fetch_does_not_repeat_an_address_that_may_be_a_secret(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(Unavailable, match=r"^Connection refused$"):
        fetch(f"http://127.0.0.1:{free_port()}/secret", timeout=5)
