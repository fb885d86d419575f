"""Every route against every role."""

import gzip
import hashlib
import json
import re
from datetime import datetime, timedelta
from uuid import uuid4

import pytest

from fairslice.client import Client, Forbidden, Unauthenticated
from tests.support.server import Server

LAB = """
scheduling: {grace: 1s, express_gpus_per_person: 8}
budgets:
  olmo:
    share: 50
    managers: [director]
    budgets:
      pretrain: {share: 50, managers: [lead], members: [owner, colleague]}
      evals: {share: 50}
  robotics: {share: 50, managers: [rival]}
"""
EVERYBODY = {"outsider", "rival", "colleague", "owner", "lead", "director", "admin"}
SPENDERS = EVERYBODY - {"outsider", "rival"}
WITH_A_SAY = SPENDERS - {"colleague"}
ABOVE = {"director", "admin"}
SOON = datetime.now().astimezone() + timedelta(days=1)
JOB = {"command": ["true"], "budget": "olmo/pretrain"}
TIME = {"budget": "olmo/pretrain", "gpu_hours": 1, "before": SOON.isoformat(), "reason": "why"}
SERVICE = {**JOB, "capacity": 1, "min_replicas": 0, "max_replicas": 1}
AWQ = {"parameters": 7e9, "method": "awq", "gpu": "h100"}
WHY = {"reason": "why"}
ARCHIVE = gzip.compress(bytes(10240))
QUERIES = {"/v1/jobs/watched": "?directory=/"}


def share_out(lab):
    share = 1 + lab.admin.lab().version % 40
    specs = [{"path": "olmo/evals", "share": share}]
    specs += [
        {
            "path": "olmo/pretrain",
            "share": 50,
            "managers": ["lead"],
            "members": ["owner", "colleague"],
        }
    ]
    return {"under": "olmo", "budgets": specs, **WHY}


# For each route: who may, what the route's parameters stand for, and the body.
ROUTES = {
    "POST /v1/jobs": (SPENDERS, None, JOB),
    "POST /v1/jobs/preview": (SPENDERS, None, JOB),
    "GET /v1/jobs": (EVERYBODY, None, None),
    "GET /v1/jobs/engine": (EVERYBODY, None, None),
    "POST /v1/jobs/cancel": (EVERYBODY, None, {"name": "no such job"}),
    "GET /v1/jobs/{job_id}": (EVERYBODY, "shell", None),
    "PATCH /v1/jobs/{job_id}": (WITH_A_SAY, "waiting_job", {"priority": "high"}),
    "GET /v1/jobs/{job_id}/estimate": (EVERYBODY, "waiting_job", None),
    "POST /v1/jobs/{job_id}/cancel": (WITH_A_SAY, "waiting_job", None),
    "POST /v1/jobs/{job_id}/extend": (WITH_A_SAY, "shell", None),
    "GET /v1/jobs/{job_id}/runs/{number}/log": (WITH_A_SAY, "shell", None),
    "GET /v1/jobs/{job_id}/environment": ({"owner"}, "shell", None),
    "GET /v1/jobs/{job_id}/snapshot": (WITH_A_SAY, "snapshot_job", None),
    "PUT /v1/jobs/snapshots/{digest}": (EVERYBODY, "digest", ARCHIVE),
    "GET /v1/jobs/snapshots/{digest}": (EVERYBODY, "uploaded", None),
    "GET /v1/jobs/watched": (EVERYBODY, None, None),
    "GET /v1/jobs/arrays/{job_id}": (EVERYBODY, "array", None),
    "POST /v1/jobs/{job_id}/hold": (WITH_A_SAY, "waiting_job", None),
    "POST /v1/jobs/{job_id}/release": (WITH_A_SAY, "waiting_job", None),
    "POST /v1/jobs/{job_id}/requeue": ({"owner"}, "ended_job", {}),
    "POST /v1/forecasts": (EVERYBODY, None, {"features": AWQ}),
    "GET /v1/forecasts/scores": (EVERYBODY, None, None),
    "GET /v1/targets": (EVERYBODY, None, None),
    "GET /v1/plan": (EVERYBODY, None, None),
    "GET /v1/services": (EVERYBODY, None, None),
    "POST /v1/services": (SPENDERS, None, lambda lab: {**SERVICE, "name": uuid4().hex}),
    "GET /v1/services/{name}": (EVERYBODY, "service", None),
    "PATCH /v1/services/{name}": (WITH_A_SAY - {"owner"}, "service", {"weight": 9}),
    "POST /v1/services/{name}/rollback": (WITH_A_SAY, "service", {"version": 1}),
    "POST /v1/services/{name}/delete": (WITH_A_SAY, "service", None),
    "GET /v1/services/{name}/traffic": (EVERYBODY, "service", None),
    "POST /v1/services/{name}/traffic": (WITH_A_SAY, "service", {"samples": [{"rate": 0}]}),
    "POST /v1/services/{name}/expect": (WITH_A_SAY, "service", {"rate": 0, "end": TIME["before"]}),
    "GET /v1/settings": (EVERYBODY, None, None),
    "GET /v1/budgets": (EVERYBODY, None, None),
    "GET /v1/lab": (EVERYBODY, None, None),
    "POST /v1/lab": (ABOVE, None, share_out),
    "GET /v1/usage": (EVERYBODY, None, None),
    "GET /v1/statements": (EVERYBODY, None, None),
    "GET /v1/statements/{month}": (EVERYBODY, "month", None),
    "GET /v1/opt-in": (EVERYBODY, None, None),
    "GET /v1/grants": (EVERYBODY, None, None),
    "POST /v1/grants": (ABOVE, None, TIME),
    "POST /v1/grants/preview": (ABOVE, None, TIME),
    "POST /v1/grants/{grant_id}/revoke": (ABOVE, "grant", WHY),
    "GET /v1/requests": (EVERYBODY, None, None),
    "POST /v1/requests": (SPENDERS, None, TIME),
    "POST /v1/requests/{request_id}/approve": (ABOVE, "request", None),
    "POST /v1/requests/{request_id}/preview": (ABOVE, "request", None),
    "POST /v1/requests/{request_id}/decline": (ABOVE, "request", WHY),
    "POST /v1/requests/{request_id}/withdraw": ({"owner"}, "request", None),
    "GET /v1/nodes": (EVERYBODY, None, None),
    "POST /v1/nodes/{name}/drain": ({"admin"}, "node", {"at": SOON.isoformat()}),
    "POST /v1/nodes/{name}/resume": ({"admin"}, "node", None),
    "GET /v1/repairs": (EVERYBODY, None, None),
    "GET /v1/repairs/counts": (EVERYBODY, None, None),
    "GET /v1/shadow": (EVERYBODY, None, None),
    "GET /v1/strangers": ({"admin"}, None, None),
    "POST /v1/dashboard-links": (EVERYBODY, None, None),
    "GET /v1/me": (EVERYBODY, None, None),
    "GET /v1/me/channels": (EVERYBODY, None, None),
    "PUT /v1/me/channels/{name}": (EVERYBODY, "channel", {"topics": []}),
    "GET /v1/people": ({"admin"}, None, None),
    "PATCH /v1/people/{name}": ({"admin"}, "person", {"unix_user": "root"}),
    "GET /v1/tokens": (EVERYBODY, None, None),
    "POST /v1/tokens": ({"admin"}, None, {"person": "owner"}),
    "POST /v1/tokens/{token_id}/revoke": ({"owner", "admin"}, "token", None),
    "GET /v1/changes": (EVERYBODY, None, None),
    "GET /v1/events": (EVERYBODY, None, None),
    "POST /v1/backups": ({"admin"}, None, None),
    "GET /v1/restore": ({"admin"}, None, None),
    "POST /v1/restore/reopen": ({"admin"}, None, {"version": "any"}),
}
OPEN = {"GET /healthz": 200, "GET /readyz": 200, "GET /metrics": 200, "GET /oidc": 404}
OPEN["POST /oidc/device"] = 404


class Lab:
    """A server, a token for each role, and things of `owner` for the routes to act on."""

    def __init__(self, server):
        self.server, self.admin = server, server.client
        self.tokens = {role: server.token_of(role) for role in EVERYBODY - {"admin"}}
        self.tokens["admin"] = server.token
        self.owner = self.client("owner")
        self._shell = self.owner.shell(["sleep", "600"], ports=[45678]).id
        self.owner.attach(self._shell).close()

    def client(self, role):
        return Client(self.server.url, self.tokens[role])

    def shell(self):
        return self._shell

    def waiting_job(self):
        return self.owner.submit(["true"], after=[self._shell]).id

    def ended_job(self):
        return self.owner.cancel(self.waiting_job()).id

    def array(self):
        return self.owner.submit(["true"], array="0-1", after=[self._shell]).id

    def snapshot_job(self):
        (folder := self.server.folder / "project").mkdir(exist_ok=True)
        return self.owner.submit(["true"], after=[self._shell], directory=folder, snapshot=True).id

    def digest(self):
        return hashlib.sha256(ARCHIVE).hexdigest()

    def uploaded(self):
        for token in self.tokens.values():
            self.server.http("PUT", f"/v1/jobs/snapshots/{self.digest()}", ARCHIVE, token)
        return self.digest()

    def service(self):
        """One at version 2. It is used again if it can be, since each has a proxy to start."""
        if not (found := [each.name for each in self.owner.services() if each.version == 2]):
            found = [self.owner.create_service(uuid4().hex, snapshot=False, **SERVICE).name]
            self.owner.update_service(found[0], ready_path="/health")
        return found[0]

    def grant(self):
        return self.admin.grant("olmo/pretrain", 1, SOON, "why").id

    def request(self):
        for request in self.admin.requests(state="open"):
            self.admin.decline(request.id, "tidying up")
        return self.owner.request_time(1, SOON, "why").id

    def month(self):
        return "this"

    def channel(self):
        return "hook"

    def node(self):
        return self.admin.nodes()[0].name

    def person(self):
        return "newcomer"

    def token(self):
        return self.admin.create_token("owner").id

    def marks(self):
        """It differs after any change."""
        jobs = [(job.id, job.state, job.priority) for job in self.admin.jobs() if job.after]
        return self.admin.changes(limit=1), self.admin.requests(limit=1), jobs


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    channels = tmp_path_factory.mktemp("roles") / "channels.yaml"
    channels.write_text("hook: json://127.0.0.1/never-called")
    server = Server(channels.parent, LAB, flags=("--notification-channels", channels)).start()
    yield Lab(server)
    server.close()


def test_the_table_has_every_route(lab):
    paths = json.loads(lab.server.http("GET", "/openapi.json")[1])["paths"]
    assert {f"{m.upper()} {path}" for path in paths for m in paths[path]} == {*ROUTES, *OPEN}
    assert {route: lab.server.http(*route.split())[0] for route in OPEN} == OPEN


@pytest.mark.parametrize("route", ROUTES)
def test_each_role_gets_what_it_may_and_a_refusal_changes_nothing(lab, route):
    (method, template), (allowed, maker, body) = route.split(), ROUTES[route]

    def call(token):
        thing = getattr(lab, maker)() if maker else None
        path = re.sub(r"\{\w+\}", str(thing), template.replace("{number}", "1"))
        path, before = path + QUERIES.get(path, ""), lab.marks()
        status, text = lab.server.http(method, path, body(lab) if callable(body) else body, token)
        assert status < 300 or lab.marks() == before, text
        return status if status >= 300 else "ok"

    assert (call(None), call("fairslice_" + "0" * 48)) == (401, 401)
    outcomes = {role: call(token) for role, token in lab.tokens.items()}
    assert outcomes == {role: "ok" if role in allowed else 403 for role in EVERYBODY}


@pytest.mark.parametrize("role", sorted(EVERYBODY - {"owner"}))
def test_a_shell_is_for_its_owner_alone(lab, role):
    with pytest.raises(Forbidden):
        lab.client(role).attach(lab.shell())
    with pytest.raises(Forbidden):
        lab.client(role).open_port(lab.shell(), 45678)
    with pytest.raises(Unauthenticated):
        Client(lab.server.url, "wrong").open_port(lab.shell(), 45678)


@pytest.mark.parametrize("role", sorted(EVERYBODY))
def test_lists_and_filters_reach_only_what_a_role_may(lab, role):
    client, job_id, request_id = lab.client(role), lab.waiting_job(), lab.request()
    matched = client.cancel_matching(owner="owner", state="waiting")
    assert (job_id in matched.job_ids, bool(matched.not_yours)) == (
        role in WITH_A_SAY,
        role not in WITH_A_SAY,
    )
    heard = any(event.text.startswith(f"Request {request_id} ") for event in client.events())
    assert heard == (role in WITH_A_SAY)
    assert ({token.person for token in client.tokens()} == {role}) == (role != "admin")
    assert any(change.subject == "people" for change in client.changes(limit=None)) == (
        role == "admin"
    )


def test_only_admins_change_settings_and_nobody_moves_a_job_to_anothers_budget(lab):
    with pytest.raises(Forbidden, match="settings"):
        lab.client("director").apply(settings={"max_min_runtime": "30d"}, reason="mine")
    with pytest.raises(Forbidden, match="not a member"):
        lab.owner.update(lab.waiting_job(), budget="robotics")
