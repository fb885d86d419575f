"""A lab's OpenID Connect provider: its ID tokens, and the flows for browsers and devices."""

import json
import logging
import re
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

import cryptography  # noqa: F401  PyJWT needs it for every algorithm that is allowed.
import jwt
from authlib.oauth2 import OAuth2Client, OAuth2Error
from authlib.oauth2.rfc6749.parameters import parse_authorization_code_response

from fairslice.model.errors import (
    InvalidInput,
    TooBusy,
    Unauthenticated,
    Unavailable,
)
from fairslice.model.people import NAME_PATTERN
from fairslice.server.auth.sessions import OidcAttempt
from fairslice.server.options import OidcClient, OidcOptions
from fairslice.web_requests import WebResponse, fetch

_ALGORITHMS = [
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
]
_CLOCK_SLACK_SECONDS = 30
_KEY_CACHE_SECONDS = 3600
_MIN_REFETCH_SECONDS = 10
_MAX_CONCURRENT_SIGN_INS = 4
_SCOPE = "openid profile email"
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_FORWARDED_FIELDS = (
    *("device_code", "user_code", "verification_uri", "verification_uri_complete"),
    *("expires_in", "interval", "id_token", "error", "error_description"),
)
"""Access and refresh tokens are not among them."""
log = logging.getLogger(__name__)


class OidcProvider:
    def __init__(self, options: OidcOptions) -> None:
        if not _is_secure(options.issuer):
            raise InvalidInput("--oidc-issuer: it must begin with https://.")
        self.options = options
        self._client = OidcClient(options.client_id, options.client_secret)
        self._web_client = options.web_client or self._client
        self._keys = _KeyClient(options.issuer)
        self._sign_ins = threading.Semaphore(_MAX_CONCURRENT_SIGN_INS)

    def name_in(self, token: str) -> str:
        """May ask the provider for its keys."""
        return self._name(self._claims(token, self._client.id))

    def _name(self, claims: dict[str, Any]) -> str:
        options, default = self.options, "preferred_username"
        claim = options.claim or ("email" if options.domain and default not in claims else default)
        name = claims.get(claim)
        if not isinstance(name, str) or len(name) > 128 or not re.fullmatch(NAME_PATTERN, name):
            raise Unauthenticated(
                f"The OIDC token has no usable '{claim}' claim. An admin can have the provider put "
                "it in ID tokens, choose another with --oidc-claim, or accept e-mail addresses "
                "with --oidc-domain."
            )
        is_address = claim == "email" or (options.domain and name == claims.get("email"))
        if is_address and claims.get("email_verified") in (False, "false"):
            raise Unauthenticated(f"The provider has not verified the address {name}.")
        return name

    def _claims(self, token: str, client_id: str) -> dict[str, Any]:
        try:
            claims: dict[str, Any] = jwt.decode(
                token,
                self._keys.key_for(token),
                _ALGORITHMS,
                audience=client_id,
                leeway=_CLOCK_SLACK_SECONDS,
                options={"require": ["exp", "iss", "aud"]},
            )
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            raise Unauthenticated(f"The OIDC token was refused: {error}. Log in again.") from None
        issuer = self._keys.metadata["issuer"]
        # Google may leave the scheme out.
        if issuer not in (claims["iss"], f"https://{claims['iss']}"):
            raise Unauthenticated(f"The OIDC token is from {claims['iss']}, and not from {issuer}.")
        if claims.get("azp", claims["aud"]) not in (client_id, [client_id]):
            raise Unauthenticated("The OIDC token was given to another client. Log in again.")
        return claims

    def authorization_url(self, callback: str, attempt: OidcAttempt) -> str:
        """Where a browser goes to sign in: the authorization code flow, with PKCE."""
        with self._asking():
            endpoint = str(self._keys.metadata.get("authorization_endpoint"))
        if not _is_secure(endpoint):
            raise Unauthenticated(f"{self.options.issuer} has no sign-in page. Use a token.")
        client = OAuth2Client(
            None,
            self._web_client.id,
            scope=_SCOPE,
            redirect_uri=callback,
            code_challenge_method="S256",
        )
        return client.create_authorization_url(
            endpoint, attempt.state, attempt.code_verifier, nonce=attempt.nonce
        )[0]

    def name_signed_in(self, callback: str, query: str, attempt: OidcAttempt) -> str:
        """`query` is that with which the provider has sent the browser back."""
        try:
            code = parse_authorization_code_response(f"?{query}", attempt.state)["code"]
        except OAuth2Error as error:
            raise _refusal({"error": error.error, **dict(parse_qsl(query))}) from None
        with self._asking():
            answer = self._post(
                "token_endpoint",
                self._web_client,
                grant_type="authorization_code",
                code=code,
                redirect_uri=callback,
                code_verifier=attempt.code_verifier,
            )
        if "id_token" not in answer:
            raise _refusal(answer)
        claims = self._claims(answer["id_token"], self._web_client.id)
        if claims.get("nonce") != attempt.nonce:
            raise Unauthenticated("The OIDC token was made for another sign-in. Sign in again.")
        return self._name(claims)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Anybody can start a sign-in, so a slow provider must not hold every thread."""
        if not self._sign_ins.acquire(blocking=False):
            raise TooBusy("Too many people are signing in. Try again.")
        try:
            self._keys.get_jwk_set()
            yield
        finally:
            self._sign_ins.release()

    def device_step(self, device_code: str | None) -> dict[str, Any]:
        """Ask for a code, or whether it was confirmed. So the client secret stays on the server."""
        with self._asking():
            if "device_authorization_endpoint" not in self._keys.metadata:
                raise Unauthenticated(
                    f"{self.options.issuer} has no device flow. Put its ID token in "
                    "FAIRSLICE_TOKEN."
                )
            if device_code is None:
                answer = self._post("device_authorization_endpoint", self._client, scope=_SCOPE)
            else:
                answer = self._post(
                    "token_endpoint",
                    self._client,
                    grant_type=_DEVICE_GRANT,
                    device_code=device_code,
                )
        # Google's names.
        for name, other in (("verification_uri", "verification_url"), ("error", "error_code")):
            answer.setdefault(name, answer.get(other))
        return {name: answer[name] for name in _FORWARDED_FIELDS if answer.get(name) is not None}

    def _post(self, endpoint: str, client: OidcClient, **form: str) -> dict[str, Any]:
        url, headers = str(self._keys.metadata.get(endpoint)), {}
        form["client_id"] = client.id
        methods = self._keys.metadata.get("token_endpoint_auth_methods_supported") or ()
        if secret := client.secret:
            if "client_secret_basic" in methods and "client_secret_post" not in methods:
                pair = f"{quote_plus(form['client_id'])}:{quote_plus(secret)}"
                headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
            else:
                form["client_secret"] = secret
        try:
            response = _fetch(url, urlencode(form).encode(), **headers)
            if response.status in (429, 503):
                return {"error": "slow_down", "interval": response.retry_after}
            return dict(json.loads(response.body))
        except (Unavailable, ValueError, TypeError) as error:
            raise Unavailable(f"The OIDC provider gave no usable answer at {url}.") from error


class _KeyClient(jwt.PyJWKClient):
    """PyJWT's key cache, filled through the provider's discovery document."""

    def __init__(self, issuer: str) -> None:
        super().__init__(issuer, lifespan=_KEY_CACHE_SECONDS)
        self.metadata: dict[str, Any] = {}
        self._key_set: dict[str, Any] = {}
        self._problem = ""
        self._next_fetch_at = float("-inf")
        self._fetch_lock = threading.Lock()

    def key_for(self, token: str) -> Any:
        # A provider with one key need not name it.
        if (key_id := jwt.get_unverified_header(token).get("kid")) is None:
            return self.get_jwk_set().keys[0].key
        return self.get_signing_key(key_id).key

    def fetch_data(self) -> dict[str, Any]:
        """While the provider is away, the keys that it last gave still hold."""
        with self._fetch_lock:
            # Made-up key ids must not become a flood of requests to the provider.
            if time.monotonic() > self._next_fetch_at:
                self._next_fetch_at = time.monotonic() + _MIN_REFETCH_SECONDS
                before, self._problem = self._problem, self._discover()
                if self._problem not in ("", before):
                    log.warning("The OIDC provider %s %s", self.uri, self._problem)
        if not self._key_set:
            raise Unavailable(f"The OIDC provider {self.uri} {self._problem}")
        return self._key_set

    def _discover(self) -> str:
        """Returns what is wrong with the provider, if anything."""
        base = self.uri.rstrip("/")
        try:
            metadata = self._get(f"{base}/.well-known/openid-configuration")
            if (issuer := str(metadata["issuer"])).rstrip("/") != base:
                return f"calls itself {issuer[:200]}. An admin must correct --oidc-issuer."
            keys = self._get(str(metadata["jwks_uri"]))["keys"]
            key_set = {"keys": [key for key in keys if dict(key).get("use") != "enc"]}
            jwt.PyJWKSet.from_dict(key_set)
        except Unavailable as error:
            return str(error)
        except (ValueError, KeyError, TypeError, jwt.PyJWTError):
            return "publishes no usable signing keys. An admin must check --oidc-issuer."
        self.metadata, self._key_set = metadata, key_set
        return ""

    def _get(self, url: str) -> dict[str, Any]:
        response = _fetch(url)
        if response.status != 200:
            self._next_fetch_at += response.retry_after
            cure = " An admin must check --oidc-issuer." if response.status in (400, 404) else ""
            raise Unavailable(f"answered {response.status} at {url}.{cure}")
        return dict(json.loads(response.body))


def _refusal(answer: dict[str, Any]) -> Unauthenticated:
    why = answer.get("error_description") or answer.get("error") or "it gave no ID token"
    return Unauthenticated(f"The OIDC provider did not sign you in: {str(why)[:300].rstrip('.')}.")


def _is_secure(url: str) -> bool:
    address = urlsplit(url)
    on_loopback = address.hostname in ("localhost", "127.0.0.1", "::1")
    return address.scheme == "https" or (address.scheme == "http" and on_loopback)


def _fetch(url: str, body: bytes | None = None, **headers: str) -> WebResponse:
    if not _is_secure(url):
        raise ValueError("It is not encrypted.")
    try:
        return fetch(url, body, timeout=5, headers={"Accept": "application/json", **headers})
    except Unavailable as error:
        raise Unavailable(f"cannot be reached ({error}).") from None
