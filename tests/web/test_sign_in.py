"""What a real provider never sends, and addresses that the server cannot be served at."""

from urllib.parse import parse_qs

import pytest

from fairslice.model.errors import Unauthenticated
from fairslice.server.auth.oidc import OidcProvider
from fairslice.server.auth.sessions import OidcAttempt
from fairslice.server.options import OidcOptions
from tests.support.provider import Provider
from tests.support.server import refusal, run_cli

ATTEMPT = OidcAttempt("state", "nonce", "verifier", "/", "UTC")


class Exchanging(Provider):
    """Its ID token has the code for a nonce."""

    def answer(self, path, body):
        if path != "/token_endpoint":
            return super().answer(path, body)
        code = parse_qs(body.decode())["code"][0]
        return 200, {"id_token": self.id_token("ada", nonce=None if code == "none" else code)}


def test_an_answer_counts_only_with_the_attempts_own_state_and_nonce():
    with Exchanging() as mock:
        provider = OidcProvider(OidcOptions(mock.url, "fairslice", None))
        assert provider.name_signed_in("/back", "code=nonce&state=state", ATTEMPT) == "ada"
        for query, why in (
            ("code=nonce&state=other", "mismatching_state"),
            ("code=nonce", "mismatching_state"),
            ("code=other&state=state", "another sign-in"),
            ("code=none&state=state", "another sign-in"),
        ):
            with pytest.raises(Unauthenticated, match=why):
                provider.name_signed_in("/back", query, ATTEMPT)
        with pytest.raises(Unauthenticated, match="has no sign-in page"):
            provider.authorization_url("/back", ATTEMPT)


@pytest.mark.parametrize(
    ("url", "why"),
    [("/fairslice", "is not an address"), ("https://lab.example/jobs/gpu", "uses /jobs itself")],
)
def test_a_public_address_that_cannot_work_is_refused(tmp_path, url, why):
    assert why in refusal(run_cli("serve", "--data-dir", tmp_path, "--public-url", url))
