"""Many people calling a server, over an HTTP client so small that it leaves the CPU to the server.

Each time counts from when the call was due, so falling behind shows.
"""

import asyncio
import json
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
from urllib.parse import urlsplit
from uuid import uuid4

TEAMS, ROWS, POLL_SECONDS = 15, 100, 2
VARIABLES = {f"VARIABLE_{number}": "x" * 50 for number in range(50)}
JOB = {"command": ["sleep", "3600"], "directory": "/", "environment": VARIABLES}
_JOB = json.dumps(JOB).encode()
_MAX_CONNECTIONS = 900
_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass
class Outcome:
    times: list[float] = field(default_factory=list)
    """Of the calls that succeeded."""
    refusal_times: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)
    job_ids: list[int] = field(default_factory=list)
    seconds: float = 0

    def note(self, status: int, due: float) -> None:
        self.statuses[status] += 1
        (self.times if status < 300 else self.refusal_times).append(time.monotonic() - due)

    @property
    def rate(self) -> float:
        return len(self.times) / self.seconds


class Connections:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(self, request: str, token: str, body: bytes = b"") -> tuple[int, bytes]:
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        link = self._idle.pop() if self._idle else await asyncio.open_connection(*self._address)
        head = (
            f"{request} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
            f"Idempotency-Key: {uuid4().hex}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        link[1].write(head.encode() + body)
        answer = await link[0].readuntil(b"\r\n\r\n")
        content = await link[0].readexactly(int(_LENGTH.search(answer)[1]))
        self._idle.append(link)
        return int(answer[9:12]), content

    async def submit(self, token: str, due: float, outcome: Outcome) -> None:
        status, content = await self.call("POST /v1/jobs", token, _JOB)
        outcome.note(status, due)
        if status == 201:
            outcome.job_ids.append(json.loads(content)["id"])


async def _until(due: float) -> None:
    await asyncio.sleep(max(0, due - time.monotonic()))


async def poll(url: str, tokens: list[str], seconds: float) -> Outcome:
    """Each person lists the queue, their team's queue, their own history or their team's."""
    outcome, began, rng = Outcome(seconds=seconds), time.monotonic(), random.Random(1)
    live = "state=waiting&state=running&state=stopping"

    async def listings(person: int, due: float) -> None:
        team, link = f"budget=team{person % TEAMS}", Connections(url)
        past = (f"owner=p{person}&newest_first=true", f"{team}&newest_first=true")
        query = (live, f"{live}&{team}", *past)[person % 4]
        while due < began + seconds:
            await _until(due)
            status, page = await link.call(f"GET /v1/jobs?limit={ROWS}&{query}", tokens[person])
            outcome.note(status, due)
            assert page.count(b'"owner":') == ROWS, page[:200]
            due += POLL_SECONDS

    starts = (began + rng.uniform(0, POLL_SECONDS) for _ in tokens)
    await asyncio.gather(*(listings(person, due) for person, due in enumerate(starts)))
    return outcome


async def submit_at(url: str, tokens: list[str], seconds: float, rate: float) -> Outcome:
    """The people take turns. None waits for an earlier answer, or tries again when refused."""
    outcome, began, links = Outcome(), time.monotonic(), Connections(url)
    room = asyncio.Semaphore(_MAX_CONNECTIONS)
    async with asyncio.TaskGroup() as calls:
        for number, token in zip(range(round(seconds * rate)), cycle(tokens)):
            await _until(due := began + number / rate)
            await room.acquire()
            if time.monotonic() > began + seconds + 1:
                break
            call = calls.create_task(links.submit(token, due, outcome))
            call.add_done_callback(lambda _: room.release())
    outcome.seconds = time.monotonic() - began
    return outcome


async def submit_flat_out(url: str, tokens: list[str], seconds: float) -> Outcome:
    """Each person submits one job after another."""
    outcome, began, links = Outcome(), time.monotonic(), Connections(url)

    async def one_after_another(token: str) -> None:
        while (now := time.monotonic()) < began + seconds:
            await links.submit(token, now, outcome)

    await asyncio.gather(*map(one_after_another, tokens))
    outcome.seconds = time.monotonic() - began
    return outcome


async def cancel(url: str, token: str, job_ids: list[int], seconds: float) -> Outcome:
    """At even gaps, whether or not the last one has been answered."""
    outcome, began, links = Outcome(seconds=seconds), time.monotonic(), Connections(url)

    async def one(job_id: int, due: float) -> None:
        await _until(due)
        status, _ = await links.call(f"POST /v1/jobs/{job_id}/cancel", token)
        outcome.note(status, due)

    gap = seconds / len(job_ids)
    await asyncio.gather(*(one(job_id, began + n * gap) for n, job_id in enumerate(job_ids)))
    return outcome
