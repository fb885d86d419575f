"""The server under a path prefix behind HAProxy, with sign-in through a real OpenID provider."""

import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from fairslice.client import Client
from tests.browser.conftest import LAB
from tests.support.front import Proxy, real_provider
from tests.support.pages import press

pytestmark = pytest.mark.timeout(600)

PREFIX = "/tools/gpus"
ADDRESSES = (
    "all => all.map(e => e.href ?? e.src ?? new URL(e.getAttribute('action'), location).href)"
)


@pytest.fixture
def proxy():
    return Proxy(PREFIX)


@pytest.fixture
def server(serve, proxy, request):
    """One proxy goes with a client that has a secret, and the other with a second client."""
    client = {"client_id": "web", "redirect_uris": [f"{proxy.url}/sign-in/oidc/callback"]}
    if strips := request.param == "strips":
        client["client_secret"] = "a secret+/"
        flags = ["--oidc-client-id", "web", "--oidc-client-secret", client["client_secret"]]
    else:
        client["token_endpoint_auth_method"] = "none"
        flags = ["--oidc-client-id", "devices", "--oidc-web-client-id", "web"]
    with real_provider(client) as issuer:
        server = serve(
            LAB, flags=[*flags, "--oidc-issuer", issuer, "--public-url", f"{proxy.url}/"]
        )
        with proxy.in_front_of(server, strips):
            yield server
    assert "Traceback" not in server.log, server.log


def go_to_the_provider(page):
    with page.expect_request(re.compile("/auth[?]")) as asked:
        page.get_by_role("link", name="Sign in with").click()
    return parse_qs(urlsplit(asked.value.url).query)


def sign_in_there(page, name):
    page.locator("[name=login]").fill(name)
    page.locator("[name=password]").fill("any")
    page.keyboard.press("Enter")
    press(page, "Continue")


@pytest.mark.parametrize("server", ["strips", "keeps"], indirect=True)
def test_pages_forms_commands_and_shells_all_stay_under_the_prefix(visit, server, proxy):
    client = Client(proxy.url, server.token, timeout=120)
    job = client.shell(["sh", "-c", "echo hello; exec sleep 600"], budget="robotics")
    with client.attach(job.id) as terminal:
        assert b"hello" in terminal.read(60)
    on_socket = {"FAIRSLICE_URL": f"unix://{server.data}/fairslice.sock"}
    for env in ({"FAIRSLICE_URL": proxy.url}, on_socket):
        link = json.loads(server.cli("dashboard", "--json", env=env).stdout)["url"]
        assert link.startswith(f"{proxy.url}/sign-in?code=")
    assert server.http("GET", "/healthz")[0] == 200

    page, failed = visit(path=link), []
    page.on("response", lambda answer: answer.status >= 400 and failed.append(answer.url))
    press(page, "Sign in")
    expect(page).to_have_url(f"{proxy.url}/")
    assert [cookie["path"] for cookie in page.context.cookies()] == [PREFIX]
    assert page.request.get(f"{proxy.url}/openapi.json").json()["servers"] == [{"url": PREFIX}]
    waiting, seen = [proxy.url, f"{proxy.url}/jobs/?state=running"], set()
    for address in waiting:
        page.goto(address)
        found = page.locator("[href], [src], [action]").evaluate_all(ADDRESSES)
        assert [each for each in found if not each.startswith(proxy.url)] == [], address
        for each in page.locator("a:not([download])").evaluate_all(ADDRESSES):
            if (path := urlsplit(each).path) not in seen and not re.search("sign-in|csv", each):
                seen.add(path)
                waiting.append(each.partition("#")[0])
    assert {f"{PREFIX}/jobs/{job.id}", f"{PREFIX}/budgets/edit"} < seen

    page.goto(f"{proxy.url}/jobs/{job.id}")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel job")
    expect(page.get_by_role("status")).to_contain_text("was cancelled")
    expect(page.locator("h1")).to_contain_text("cancelled")
    press(page, "Sign out")
    expect(page).to_have_url(f"{proxy.url}/sign-in")
    assert (page.context.cookies(), failed) == ([], [])

    address = f"{proxy.url}/budgets?changes_before=9&x=a%26b#grants"
    page.goto(address)
    asked = go_to_the_provider(page)
    assert asked["code_challenge_method"] == ["S256"]
    assert asked["nonce"] != asked["state"]
    sign_in_there(page, "victor")
    expect(page).to_have_url(address)
    expect(page.locator(".own")).to_contain_text("victor")
    client.set_person("victor", disabled=True)
    expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize("server", ["strips"], indirect=True)
def test_a_sign_in_that_fails_says_why_and_can_be_begun_again(visit, server, proxy):
    page = visit(path=f"{proxy.url}/jobs?name=x", timezone_id="Asia/Tokyo")
    go_to_the_provider(page)
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("did not sign you in: End-User aborted")

    asked = go_to_the_provider(page)
    other = visit(path=f"{proxy.url}/sign-in/oidc/callback?code=x&state={asked['state'][0]}")
    expect(other.get_by_role("alert")).to_contain_text("began in another browser")
    with page.expect_request(re.compile("/callback[?]code")) as answer:
        sign_in_there(page, "sam")
    expect(page).to_have_url(f"{proxy.url}/jobs?name=x")
    page.goto(answer.value.url)
    expect(page.get_by_role("alert")).to_contain_text("was used")

    go_to_the_provider(other)
    sign_in_there(other, server.client.me().name)
    expect(other.get_by_role("alert")).to_contain_text("is not linked")
    assert other.context.cookies(f"{proxy.url}/") == []
