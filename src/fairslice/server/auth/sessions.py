"""Browser sessions. The cookie is signed, and is no token: it opens the pages and nothing else."""

import hashlib
import secrets
import threading
from collections.abc import MutableMapping
from typing import NamedTuple

from cachetools import TTLCache
from itsdangerous import BadData, URLSafeSerializer, URLSafeTimedSerializer

from fairslice.model.errors import Unauthenticated
from fairslice.model.units import DAY, MINUTE, SECOND, Millis

LINK_LIFETIME = 10 * MINUTE
ATTEMPT_LIFETIME = 30 * MINUTE
_MAX_LINKS = 10_000


class Credential(NamedTuple):
    """What the caller first came with. A session ends when that does."""

    kind: str
    """`token`, `unix`, `oidc` or `job`."""
    value: str
    """A token's digest, a user id, the provider's name for the person, or the job's owner."""

    @property
    def longest_session(self) -> Millis:
        """The end of a Unix or OIDC account goes unnoticed here."""
        return (90 if self.kind == "token" else 7) * DAY


class Session(NamedTuple):
    credential: Credential
    time_zone: str
    expires_at: Millis
    id: str
    """Signing out records this. The cookie will not do, since base64 has several spellings."""


class OidcAttempt(NamedTuple):
    """A sign-in at the provider. The browser keeps it, so that only that browser can finish it."""

    state: str
    nonce: str
    code_verifier: str
    onward: str
    time_zone: str


class Sessions:
    """Makes and checks session cookies, and the one-time links that sign a browser in."""

    def __init__(self, key: str) -> None:
        self._cookies = URLSafeSerializer(
            key, "session", signer_kwargs={"digest_method": hashlib.sha256}
        )
        self._attempts = URLSafeTimedSerializer(
            key, "OIDC attempt", signer_kwargs={"digest_method": hashlib.sha256}
        )
        self.key = key
        # Browsers share cookies between the ports of one host.
        self.cookie_name = f"fairslice_{self._derive('cookie name', '')[:8]}"
        self._links: MutableMapping[str, Credential] = TTLCache(_MAX_LINKS, LINK_LIFETIME / SECOND)
        self._links_lock = threading.Lock()

    def _derive(self, purpose: str, text: str) -> str:
        return self._cookies.make_signer(purpose).get_signature(text).decode()

    def new_cookie(self, credential: Credential, time_zone: str, now: Millis) -> str:
        expires_at = now + credential.longest_session
        return self._cookies.dumps(
            Session(credential, time_zone, expires_at, secrets.token_hex(16))
        )

    def open(self, cookie: str, now: Millis) -> Session:
        try:
            credential, *rest = self._cookies.loads(cookie)
        except BadData:
            raise Unauthenticated("Sign in first.") from None
        session = Session(Credential(*credential), *rest)
        if session.expires_at <= now:
            raise Unauthenticated("Your session has ended. Sign in again.")
        return session

    def csrf_token(self, session: Session) -> str:
        """Another site can make a browser send the cookie, but cannot know this."""
        return self._derive("form", session.id)

    def seal_attempt(self, attempt: OidcAttempt) -> str:
        return self._attempts.dumps(attempt)

    def open_attempt(self, cookie: str) -> OidcAttempt:
        try:
            return OidcAttempt(*self._attempts.loads(cookie, ATTEMPT_LIFETIME // SECOND))
        except BadData:
            raise Unauthenticated(
                "That sign-in is too old, was used, or began in another browser. Sign in again."
            ) from None

    def new_link(self, credential: Credential) -> str:
        code = secrets.token_urlsafe(24)
        with self._links_lock:
            self._links[code] = credential
        return code

    def use_link(self, code: str) -> Credential:
        with self._links_lock:
            credential = self._links.pop(code, None)
        if credential is None:
            raise Unauthenticated("That link was used or is too old. Run 'fairslice dashboard'.")
        return credential
