"""The server's sockets: a TCP port, perhaps with TLS, and a Unix socket.

On the Unix socket the kernel says who is calling, and the process tree says whether it is a job.
"""

import asyncio
import ipaddress
import os
import re
import signal
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from fairslice.local_sockets import listen_unix
from fairslice.model.errors import InvalidInput, Unauthenticated
from fairslice.server.data_dir import SOCKET
from fairslice.server.options import Address

_PEER_HOST = "unix-peer"
_SUPERVISOR = b"fairslice.engines.local.supervisor"
_SLURM_CGROUP = re.compile(rb"/job_[0-9]|slurmstepd\.scope")
_MAX_HEAD_BYTES = 64 << 10
_HEAD_TOO_LARGE = b'{"message": "The address and headers are larger than the limit of 64 KiB."}'
_HEAD_TIMEOUT_SECONDS = 30
_ACCEPTS_PER_TURN = 32


class PeerOrigin(NamedTuple):
    is_job: bool = False
    job_id: int | None = None


class Peer(NamedTuple):
    """The process at the other end of the Unix socket."""

    uid: int
    pid: int
    """Zero if the process is outside this server's container."""
    started: int
    """It tells the process from a later one with the same id."""

    @classmethod
    def of(cls, connection: socket.socket) -> Self:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _gid = struct.unpack("iII", credentials)
        with suppress(OSError):
            return cls(uid, pid, _parent_and_start(pid)[1])
        return cls(uid, pid, 0)

    def as_address(self) -> tuple[str, int]:
        """A caller's address is all that the HTTP server passes on about a connection."""
        return f"{_PEER_HOST} {self.pid} {self.started}", self.uid

    @classmethod
    def at(cls, address: tuple[str, int] | None) -> Self | None:
        host, uid = address or ("", 0)
        name, *process = host.split(" ")
        return cls(uid, *map(int, process)) if name == _PEER_HOST else None

    def origin(self, runs: Path, engine: str) -> PeerOrigin:
        """A job cannot leave its supervisor, which adopts every orphan below it."""
        # Only root sees every process, and only root runs other users' jobs.
        if not self.pid or os.geteuid() not in (0, self.uid):
            return PeerOrigin()
        try:
            commands = list(_commands_up_from(self.pid))
            cgroups = Path(f"/proc/{self.pid}/cgroup").read_bytes()
            if _parent_and_start(self.pid)[1] != self.started:
                raise ProcessLookupError
        except OSError:
            raise Unauthenticated(
                "The process that opened this connection has ended. Connect again."
            ) from None
        # The outermost counts, since a job can give its own processes any command line.
        run_folder = re.compile(re.escape(os.fsencode(runs)) + rb"/([0-9]{1,9})-[0-9]+\0")
        for command in reversed(commands):
            if _SUPERVISOR in command and (match := run_folder.search(command)):
                return PeerOrigin(True, int(match[1]))
        is_step = any(command.startswith(b"slurmstepd") for command in commands)
        return PeerOrigin(engine == "slurm" and (is_step or bool(_SLURM_CGROUP.search(cgroups))))


def _parent_and_start(pid: int) -> tuple[int, int]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[1]), int(fields[19])


def _commands_up_from(pid: int) -> Iterator[bytes]:
    """Of its ancestors, as far as they can be seen."""
    while parent := _parent_and_start(pid)[0]:
        try:
            command = Path(f"/proc/{parent}/cmdline").read_bytes()
        except OSError:
            if _parent_and_start(pid)[0] == parent:
                return
        else:
            yield command
            pid = parent


def _unix_peer(transport: asyncio.BaseTransport) -> tuple[str, int] | None:
    connection = transport.get_extra_info("socket")
    return Peer.of(connection).as_address() if connection.family == socket.AF_UNIX else None


class _Http(HttpToolsProtocol):
    """The parser itself sets no limit on the size of the headers, or on how long they take."""

    _head_bytes: int | None = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.client = _unix_peer(transport) or self.client
        self._first_head = self.loop.call_later(_HEAD_TIMEOUT_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._first_head.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            end = data.find(b"\r\n\r\n")
            self._head_bytes += len(data) if end < 0 else end
            if self._head_bytes > _MAX_HEAD_BYTES:
                head = (
                    b"HTTP/1.1 431 \r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
                )
                self.transport.write(head % len(_HEAD_TOO_LARGE) + _HEAD_TOO_LARGE)
                self.transport.close()
                return
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._first_head.cancel()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


class _WebSocket(WebSocketsSansIOProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.client = _unix_peer(transport) or self.client


class _UvicornServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class Listeners:
    def __init__(self, address: Address, folder: Path) -> None:
        self._address = address
        self._tcp = _listen(address)
        host, self.port = self._tcp.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(host).is_loopback
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.getfqdn() if address.certificate else "127.0.0.1"
        else:
            host = f"[{address.host}]" if ":" in address.host else address.host
        self.url = f"http{'s' if address.certificate else ''}://{host}:{self.port}"
        # Not the process id, which servers in two containers can share.
        self._socket_file = folder / f".{SOCKET}-{os.urandom(3).hex()}"
        self._unix = listen_unix(str(self._socket_file), 0o666)
        self._servers: list[_UvicornServer] = []
        self._stopping = False

    def link_socket(self, path: Path) -> None:
        """The well-known name leads to whichever server linked it last."""
        link = path.with_name(f"{self._socket_file.name}-link")
        link.unlink(missing_ok=True)
        link.symlink_to(self._socket_file)
        link.replace(path)

    def run(self, app: ASGIApp) -> None:
        """Until SIGINT, SIGTERM or `stop`."""
        tls = {"ssl_certfile": self._address.certificate, "ssl_keyfile": self._address.key}
        tcp, unix = self._servers = [
            _UvicornServer(_config(app, **tls)),
            _UvicornServer(_config(app)),
        ]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.stop())

        async def serve_both() -> None:
            await asyncio.gather(tcp.serve(_copies(self._tcp)), unix.serve(_copies(self._unix)))

        if not self._stopping:
            uvloop.run(serve_both())

    def stop(self) -> None:
        self._stopping = True
        for server in self._servers:
            server.should_exit = True

    def close(self) -> None:
        self._tcp.close()
        self._unix.close()
        self._socket_file.unlink(missing_ok=True)


def _copies(listener: socket.socket) -> list[socket.socket]:
    """libuv accepts one connection for each socket and turn, too few when the turns are long."""
    return [listener, *(listener.dup() for _ in range(_ACCEPTS_PER_TURN - 1))]


def _config(app: ASGIApp, **tls: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_Http,
        ws=_WebSocket,
        ws_max_size=1 << 20,
        ws_per_message_deflate=False,
        lifespan="off",
        # The caller's address stands for a Unix user, so no header may change it.
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=15,
        timeout_graceful_shutdown=3,
        **tls,
    )


def check_address(address: Address) -> None:
    if address.key and not address.certificate:
        raise InvalidInput("--tls-key needs --tls-cert.")
    if address.certificate:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(address.certificate, address.key, password="")
        except OSError as error:
            raise InvalidInput(
                f"--tls-cert and --tls-key must name a certificate and its key, in PEM and with no "
                f"password ({error.strerror})."
            ) from None
    elif not (address.allow_plain_http or ipaddress.ip_address(_resolve(address)[1]).is_loopback):
        raise InvalidInput(
            f"On {address.host}, tokens and jobs' secrets would cross the network unencrypted. "
            "Give --tls-cert and --tls-key, or --allow-plain-http if something else encrypts them."
        )


def _resolve(address: Address) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(address.host or "0.0.0.0", None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidInput(f"--host: '{address.host}' is not an address of this machine.") from None
    family, *_, (host, *_) = min(found, key=lambda each: each[0])
    return family, str(host)


def _listen(address: Address) -> socket.socket:
    family, host = _resolve(address)
    try:
        listener = socket.create_server((host, address.port), family=family, backlog=1024)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on port {address.port} of {address.host}: "
            f"{os.strerror(error.errno or 0)}. Try another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
