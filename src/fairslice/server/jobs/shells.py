"""Shells: their terminals and ports over WebSockets, and ending those that nobody returns to.

Only a shell's owner may connect. The server's first message is text, {"network": ...}. Then binary
messages carry bytes both ways. A terminal also takes the text {"rows": N, "columns": N}.
"""

import asyncio
import json
import math
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from cachetools import TTLCache
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from fairslice.clock import wall_clock
from fairslice.execution import keystrokes
from fairslice.execution.engine import ports_of, terminals_of
from fairslice.model.errors import Conflict, FairsliceError, Forbidden, Unavailable, status_of
from fairslice.model.launch import MAX_TIME_DETACHED, Launch
from fairslice.model.runs import Cause, RunKey, RunState
from fairslice.model.units import SECOND, Millis
from fairslice.scheduler import Scheduler
from fairslice.server.auth.access import require_owner
from fairslice.server.context import Call, CurrentCall, PathId
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.jobs.routes import stored_job
from fairslice.server.middleware import error_response
from fairslice.store import jobs
from fairslice.store.database import Database

_RECHECK_SECONDS = 1.0

router = APIRouter(prefix="/jobs")
_DETACHED_CHECK_SECONDS = MAX_TIME_DETACHED / SECOND / 20


@router.websocket("/{job_id}/terminal")
async def terminal(websocket: WebSocket, job_id: PathId, call: CurrentCall) -> None:
    def connect() -> tuple[RunKey, socket.socket]:
        key = _running_shell(call, job_id)[0]
        try:
            return key, terminals_of(call.leader.engine).open_terminal(key)
        except OSError:
            raise Unavailable(f"The terminal of job {job_id} is not open.") from None

    await _relay(websocket, call, connect, _as_keystrokes)


@router.websocket("/{job_id}/ports/{port}")
async def forwarded_port(
    websocket: WebSocket, job_id: PathId, port: PathId, call: CurrentCall
) -> None:
    def connect() -> tuple[RunKey, socket.socket]:
        key, launch = _running_shell(call, job_id)
        if port not in launch.ports:
            raise Forbidden(f"Job {job_id} was not started with --port {port}.")
        return key, ports_of(call.leader.engine).open_port(key, launch, port)

    await _relay(websocket, call, connect, lambda data: data if isinstance(data, bytes) else b"")


def _running_shell(call: Call, job_id: int) -> tuple[RunKey, Launch]:
    stored = stored_job(call.leader, job_id)
    require_owner(call.person, stored.job, "use its terminal and ports")
    if not stored.launch.interactive:
        raise Conflict(
            f"Job {job_id} is not a shell. 'fairslice logs -f {job_id}' shows its output."
        )
    if not stored.runs or stored.runs[-1].ended_at is not None:
        raise Conflict(f"Job {job_id} is not running: it is {stored.job.state}.")
    return stored.runs[-1].key, stored.launch


def _as_keystrokes(data: bytes | str) -> bytes:
    if isinstance(data, bytes):
        return keystrokes.typed(data)
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        size = json.loads(data)
        return keystrokes.resized(int(size["rows"]) & 0xFFFF, int(size["columns"]) & 0xFFFF)
    return b""


async def _relay(
    websocket: WebSocket,
    call: Call,
    connect: Callable[[], tuple[RunKey, socket.socket]],
    encode: Callable[[bytes | str], bytes],
) -> None:
    try:
        key, connection = await asyncio.to_thread(connect)
    except FairsliceError as refusal:
        await websocket.send_denial_response(error_response(status_of(refusal), str(refusal)))
        return
    reader, writer = await asyncio.open_connection(sock=connection)

    async def to_job() -> None:
        while (message := await websocket.receive())["type"] == "websocket.receive":
            # What the job has yet to say must still get out after it has stopped listening.
            with suppress(OSError):
                if not writer.is_closing():
                    writer.write(encode(message.get("bytes") or message.get("text") or b""))
                    await writer.drain()

    async def from_job() -> None:
        while data := await reader.read(1 << 16):
            await websocket.send_bytes(data)

    async def while_authorized() -> None:
        while call.identify():
            await asyncio.sleep(_RECHECK_SECONDS)

    with (
        closing(writer),
        call.leader.feature(Shells).attached(key),
        suppress(WebSocketDisconnect, RuntimeError),
    ):
        await websocket.accept()
        await websocket.send_json({"network": ports_of(call.leader.engine).network})
        tasks = [asyncio.create_task(each()) for each in (to_job, from_job, while_authorized)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await websocket.close()


class Shells:
    """A shell gets notice once it is both unprotected and long detached."""

    def __init__(self, database: Database, loop: ControlLoop) -> None:
        self._database = database
        self._loop = loop
        self._lock = threading.Lock()
        self._attached: Counter[RunKey] = Counter()
        self._just_detached = TTLCache[RunKey, None, Millis](
            math.inf, MAX_TIME_DETACHED, wall_clock
        )
        self._is_shell: dict[RunKey, bool] = {}
        # Nobody could attach while no server was running, so that time does not count.
        self._serving_since = wall_clock()

    @contextmanager
    def attached(self, key: RunKey) -> Iterator[None]:
        with self._lock:
            self._attached[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._attached -= Counter([key])
                self._just_detached[key] = None

    def step(self) -> float:
        keys = self._loop.read(lambda s: [key for key in s.live_runs() if self._is_due(s, key)])
        with self._database.reading() as connection:
            found = jobs.get_jobs(connection, [k.job_id for k in keys if k not in self._is_shell])
        self._is_shell = {
            key: found[key.job_id].launch.interactive
            if key.job_id in found
            else self._is_shell[key]
            for key in keys
        }
        if shells := [key for key in keys if self._is_shell[key]]:
            self._loop.change(self._stop, shells)
        return _DETACHED_CHECK_SECONDS

    def _stop(self, transaction: Transaction, keys: list[RunKey]) -> None:
        for key in keys:
            # Its owner may have attached or extended it since the check.
            if self._is_due(transaction.scheduler, key):
                transaction.scheduler.run_failing(key, Cause.DETACHED)

    def _is_due(self, scheduler: Scheduler, key: RunKey) -> bool:
        run = scheduler.current_run(key.job_id)
        if not run or run.key != key or run.state is not RunState.RUNNING:
            return False
        with self._lock:
            if key in self._attached or key in self._just_detached:
                return False
        since = max(self._serving_since, run.started_at or 0)
        return scheduler.now >= max(run.protected_until, since + MAX_TIME_DETACHED)
