"""HTTP to the server that leads, over TCP, TLS or a Unix socket."""

import json
import logging
import os
import random
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3
from cachetools.func import ttl_cache
from urllib3.connection import HTTPConnection
from urllib3.exceptions import ConnectTimeoutError, HTTPError, NewConnectionError

from fairslice.local_sockets import connect_unix
from fairslice.model.errors import (
    ERROR_STATUS,
    FairsliceError,
    InvalidInput,
    NoAnswer,
    Unauthenticated,
    Unavailable,
)
from fairslice.web_requests import USER_AGENT, cause_of, retry_after, root_cause

T = TypeVar("T")
Fields = dict[str, Any]

_PAGE_SIZE = 500
_PROBE_SECONDS = 2.0
_LEADER_CACHE_SECONDS = 1.0
_LEAST_BUSY_WAIT_SECONDS, _MAX_BUSY_WAIT_SECONDS = 0.02, 10.0
_LEAST_TRIES = 3
_QUIET_SECONDS = 10.0
_MAX_IDLE_CONNECTIONS = 64
_POOL_SECONDS = 3.0
"""Well below the time after which the server closes an idle connection."""


class Endpoint(NamedTuple):
    """The address of one server."""

    url: str
    scheme: str
    host: str
    port: int
    prefix: str = ""
    """The path that comes before /v1."""
    socket_file: str = ""

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        if url.startswith("unix://"):
            file = os.path.abspath(url.removeprefix("unix://"))
            return cls(url, "http", "localhost", 80, socket_file=file)
        with suppress(ValueError):
            scheme, _, host, port, path, *_ = urllib3.util.parse_url(url)
            if host and scheme in ("http", "https") and " " not in url:
                default_port = 443 if scheme == "https" else 80
                return cls(url, scheme, host, port or default_port, path or "")
        raise InvalidInput(f"'{url}' is not a server address, such as http://127.0.0.1:8642.")

    def unreachable(self, error: Exception) -> Unavailable:
        if _is_untrusted(error):
            return Unavailable(
                f"The certificate of {self.url} is not trusted ({cause_of(error)}). "
                "Set SSL_CERT_FILE to the file of the authority that signed it."
            )
        return Unavailable(
            f"Cannot reach a fairslice server at {self.url} ({cause_of(error)}). "
            "Start one with 'fairslice serve', or set FAIRSLICE_URL."
        )


def _is_untrusted(error: Exception) -> bool:
    return isinstance(root_cause(error), ssl.SSLCertVerificationError)


class _UnixConnection(HTTPConnection):
    def __init__(self, *args: Any, socket_file: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self._socket_file = socket_file

    def _new_conn(self) -> socket.socket:
        try:
            return connect_unix(
                self._socket_file, urllib3.Timeout.resolve_default_timeout(self.timeout)
            )
        except OSError as error:
            raise NewConnectionError(self, str(error)) from error


class _UnixPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _UnixConnection


def _new_pool(endpoint: Endpoint, _process_id: int) -> urllib3.HTTPConnectionPool:
    """The process id is part of the cache's key, so that a forked child shares no connection."""
    size = _MAX_IDLE_CONNECTIONS
    if endpoint.socket_file:
        return _UnixPool(endpoint.host, maxsize=size, socket_file=endpoint.socket_file)
    kind = urllib3.HTTPSConnectionPool if endpoint.scheme == "https" else urllib3.HTTPConnectionPool
    return kind(endpoint.host, endpoint.port, maxsize=size)


def _retry_while_busy(
    request: Callable[[], urllib3.BaseHTTPResponse], patience: float
) -> urllib3.BaseHTTPResponse:
    """Only status 429 says that nothing was done, so nothing else is sent again."""
    began, tries, has_warned = time.monotonic(), 1, False
    while (response := request()).status == 429:
        waited = time.monotonic() - began
        if tries >= _LEAST_TRIES and waited >= patience:
            break
        if waited > _QUIET_SECONDS and not has_warned:
            logging.getLogger(__name__).warning("The server is busy. Still trying.")
            has_warned = True
        pause = min(retry_after(response.headers.get("Retry-After", "1")), _MAX_BUSY_WAIT_SECONDS)
        # Those who were refused together must not come back together.
        time.sleep(max(pause, _LEAST_BUSY_WAIT_SECONDS) * random.uniform(1, 1.5))
        tries += 1
    return response


class Transport:
    """`url` may list several servers, with commas between them. The one that leads is used."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self._endpoints = [Endpoint.parse(each) for each in url.split(",")]
        if token and not (token.isascii() and token.isprintable()):
            raise Unauthenticated("The token holds characters that no token has. Copy it again.")
        self.url = url
        self.timeout = timeout
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pool_for = ttl_cache(ttl=_POOL_SECONDS)(_new_pool)
        self._leader, self._leader_cached_until = self._endpoints[0], 0.0

    def get(self, kind: type[T], path: str, /, **query: Any) -> T:
        return self.call(kind, "GET", path, query)

    def post(self, kind: type[T], path: str, /, **body: Any) -> T:
        return self.call(kind, "POST", path, body=body)

    def patch(self, kind: type[T], path: str, /, **body: Any) -> T:
        return self.call(kind, "PATCH", path, body=body)

    def pages(
        self, kind: type[T], path: str, limit: int | None, key: str = "items", /, **query: Any
    ) -> list[T]:
        found: list[T] = []
        while True:
            query["limit"] = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(found))
            page = self.call(Fields, "GET", path, query)
            found += (self._decode(kind, item) for item in page[key])
            if page["next_cursor"] is None or len(found) == limit:
                return found
            query["cursor"] = page["next_cursor"]

    def call(
        self, kind: type[T], method: str, path: str, query: Fields | None = None, **options: Any
    ) -> T:
        """Send a request, with the options of `send`, and read its JSON as a `kind`."""
        content = self.send(method, path, query, **options).data
        try:
            return self._decode(kind, json.loads(content))
        except ValueError:
            raise self._not_fairslice("something that is not JSON") from None

    def _decode(self, kind: type[T], data: object) -> T:
        """Fields that a newer server has added are ignored."""
        try:
            return msgspec.convert(data, kind)
        except msgspec.ValidationError as error:
            raise self._not_fairslice(f"unexpected JSON ({error})") from None

    def send(
        self,
        method: str,
        path: str,
        query: Fields | None = None,
        *,
        body: Fields | bytes | None = None,
        headers: dict[str, str] | None = None,
        min_timeout: float = 0,
        patience: float = 0,
        root: str = "/v1",
    ) -> urllib3.BaseHTTPResponse:
        """Parameters and fields that are None are left out. An error status is raised.

        A busy server is asked three times, and then until `patience` seconds have passed.
        """
        target = root + path + (f"?{urlencode(_given(query), doseq=True)}" if query else "")
        payload = json.dumps(_given(body)).encode() if isinstance(body, dict) else body
        all_headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        timeout = max(self.timeout, min_timeout)

        def request(endpoint: Endpoint) -> urllib3.BaseHTTPResponse:
            return self._request(endpoint, method, target, timeout, all_headers, payload)

        response = _retry_while_busy(lambda: self._on_leader(request), patience)
        if response.status >= 300:
            raise self.error(response.status, response.data)
        return response

    def _request(
        self,
        endpoint: Endpoint,
        method: str,
        target: str,
        timeout: float,
        headers: dict[str, str],
        payload: bytes | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """Raises NoAnswer if the request may have arrived, and Unavailable if it cannot have."""
        try:
            response = self._pool_for(endpoint, os.getpid()).urlopen(
                method,
                endpoint.prefix + target,
                payload,
                {"User-Agent": USER_AGENT, **headers},
                retries=False,
                redirect=False,
                timeout=timeout,
            )
        except HTTPError as error:
            if isinstance(error, ConnectTimeoutError) or _is_untrusted(error):
                raise endpoint.unreachable(error) from None
            message = f"The server at {endpoint.url} did not answer ({cause_of(error)})."
            raise NoAnswer(message) from None
        if response.status >= 400:
            # The server may be about to close this connection, as when it refuses a body unread.
            self._pool_for.cache_clear()
        return response

    def _on_leader(
        self, request: Callable[[Endpoint], urllib3.BaseHTTPResponse]
    ) -> urllib3.BaseHTTPResponse:
        was_cached, endpoint = time.monotonic() < self._leader_cached_until, self.leader()
        try:
            response = request(endpoint)
            if response.status == 307 and (location := response.headers.get("Location")):
                # Only to another port of the same host, because the token goes along.
                port = Endpoint.parse(location).port
                response = request(self._cache_leader(endpoint._replace(port=port)))
        except Unavailable as error:
            self._leader_cached_until = 0
            if not was_cached or isinstance(error, NoAnswer):
                raise
            return self._on_leader(request)
        return response

    def leader(self) -> Endpoint:
        """The leader is cached only briefly, because a call to one that has frozen would hang."""
        if time.monotonic() < self._leader_cached_until:
            return self._leader
        if len(self._endpoints) == 1:
            return self._endpoints[0]
        for endpoint in sorted(self._endpoints, key=lambda each: each != self._leader):
            with suppress(Unavailable):
                if self._request(endpoint, "GET", "/readyz", _PROBE_SECONDS, {}).status == 200:
                    return self._cache_leader(endpoint)
        raise Unavailable(f"None of the servers at {self.url} leads at the moment. Try again.")

    def _cache_leader(self, leader: Endpoint) -> Endpoint:
        self._leader, self._leader_cached_until = leader, time.monotonic() + _LEADER_CACHE_SECONDS
        return leader

    def error(self, status: int, content: bytes) -> FairsliceError:
        """The error that the server raised."""
        try:
            message = json.loads(content)["message"]
        except (ValueError, KeyError, TypeError):
            if status >= 500:
                return Unavailable(f"The server at {self.url} failed ({status}). See its log.")
            return self._not_fairslice(f"HTTP {status}")
        kinds = (kind for kind, known in ERROR_STATUS.items() if known == status)
        return next(kinds, Unavailable if status == 307 else FairsliceError)(message)

    def _not_fairslice(self, answer: str) -> FairsliceError:
        return FairsliceError(f"{self.url} answered with {answer}. Is it a fairslice server?")


def _given(values: Fields) -> Fields:
    """A time with no zone is local."""
    return {
        name: value.astimezone().isoformat() if isinstance(value, datetime) else value
        for name, value in values.items()
        if value is not None
    }


def retry_while_unavailable(call: Callable[[], T], seconds: float) -> T:
    """Only for a call that is safe to repeat."""
    import tenacity  # Here, so that commands that never need it start sooner.

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_exponential(0.1, max=0.5),
        reraise=True,
    )(call)
