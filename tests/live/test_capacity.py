"""A server that cannot keep up: who waits, who is refused, and what is still answered."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import urllib3

from fairslice.client import Client
from fairslice.model.errors import TooBusy
from fairslice.server.limits import (
    MAX_READS_UNDER_WAY,
    MAX_WAITING_IN_BURST,
    MAX_WAITING_PAST_CAPACITY,
    SUBMISSIONS_SERVED,
    SubmissionQueue,
)
from tests.support import fork_server
from tests.support.server import eventually

ROOM = SUBMISSIONS_SERVED + MAX_WAITING_PAST_CAPACITY
JOB = {"command": ["sleep", "600"], "directory": "/", "gpus": 8}
# No decision ends while the file exists, every queue counts as lasting, and no limit is timed.
SLOW_DECISIONS = """
import os, time
from fairslice.scheduler import Scheduler
from fairslice.server import limits
from fairslice.server.control import loop
limits._LONGEST_BURST_SECONDS, limits._MAX_WAIT_SECONDS, loop._TIMEOUT_SECONDS = 0, 600, 600
loop.ControlLoop.commit_seconds = 0
def slowly(step):
    def wait_first(*arguments):
        while os.path.exists({file!r}):
            time.sleep(0.02)
        return step(*arguments)
    return wait_first
Scheduler.decide = slowly(Scheduler.decide)
loop.need_a_pass = slowly(loop.need_a_pass)
"""


def metric(server, name):
    text = server.http("GET", "/metrics")[1]
    return float(re.search(rf"^fairslice_{name} (\S+)", text, re.M)[1])


def test_while_the_loop_is_held_reads_answer_and_the_heaviest_sender_is_refused(serve, tmp_path):
    hold = tmp_path / "hold"
    server = serve(env={fork_server.PRELUDE: SLOW_DECISIONS.format(file=str(hold))})
    heavy, light = server.token_of("heavy"), server.as_person("light")
    script = Client(server.url, heavy, timeout=120)
    tokens = (
        server.client.create_token(f"admin{n}", unix_user="nobody", admin=True) for n in range(6)
    )
    admins = [Client(server.url, each.token, timeout=120) for each in tokens]
    running = server.shell("sleep 600", gpus=8)
    waiting = script.submit(["true"], directory="/", gpus=8)
    http = urllib3.PoolManager(maxsize=100, headers={"Authorization": f"Bearer {heavy}"})

    def flood():
        url = f"{server.url}/v1/jobs"
        return http.request("POST", url, json=JOB, retries=False)

    with ThreadPoolExecutor(120) as pool:
        try:
            hold.touch()
            sent = [pool.submit(flood) for _ in range(ROOM + 10)]
            eventually(lambda: sum(each.done() for each in sent) == 10)
            of_light = pool.submit(light.submit, ["true"], directory="/", gpus=8)
            eventually(lambda: sum(each.done() for each in sent) == 11)
            assert metric(server, "submissions_waiting") == MAX_WAITING_PAST_CAPACITY
            assert metric(server, "submissions_refused_total") == 11
            of_script = pool.submit(script.submit, ["true"], directory="/", gpus=8, name="mine")
            eventually(lambda: metric(server, "submissions_refused_total") > 11)
            # More than the server has threads.
            cancels = [pool.submit(each.cancel, waiting.id) for each in admins for _ in range(8)]

            assert [job.id for job in script.jobs()] == [running.id, waiting.id]
            assert script.job(waiting.id).reason_code not in (None, "handover", "blocked")
            assert light.nodes()[0].name
            assert light.budgets()[0].jobs_waiting == 1
            for path in ("/healthz", "/readyz", "/v1/plan", "/v1/services", "/v1/grants"):
                assert server.http("GET", path, token=heavy)[0] == 200
            assert not any(each.done() for each in (of_light, of_script, *cancels))
        finally:
            hold.unlink()

    answers = [each.result() for each in sent]
    refusals = [(each.status, each.headers["Retry-After"]) for each in answers if each.status > 201]
    assert refusals == [(429, "1")] * 11
    assert {each.result().state for each in cancels} == {"cancelled"}
    accepted = [json.loads(each.data)["id"] for each in answers if each.status == 201]
    everything = [running.id, of_light.result().id, of_script.result().id, *accepted]
    assert [job.id for job in script.jobs()] == sorted(everything)


class Senders:
    """Submissions stay in service until `finish`."""

    def __init__(self):
        self.now, self.served, self.refused = 0.0, [], []
        self.queue = SubmissionQueue(lambda: self.now)
        self._go, self._tasks = asyncio.Event(), []

    async def send(self, person, count=1, size=100, commit_seconds=0):
        tasks = [asyncio.create_task(self._one(person, size, commit_seconds)) for _ in range(count)]
        self._tasks += tasks
        for _ in range(5):
            await asyncio.sleep(0)
        return tasks

    async def _one(self, person, *terms):
        try:
            async with self.queue.turn_for(person, *terms):
                self.served.append(person)
                await self._go.wait()
        except TooBusy:
            self.refused.append(person)

    async def finish(self):
        self._go.set()
        for task in self._tasks:
            with suppress(asyncio.CancelledError):
                await task
        self._go.clear()
        assert self.queue.waiting == 0


def test_a_burst_waits_and_only_a_queue_that_lasts_is_cut():
    async def scenario(senders):
        await senders.send("ada", MAX_WAITING_IN_BURST)
        await senders.finish()
        assert senders.refused == []
        senders.now += 60
        await senders.send("ada", 300)
        await senders.send("bo", 5)
        assert senders.refused == []
        senders.now += 3
        await senders.send("cy")
        assert senders.refused == ["ada"] * (306 - ROOM)
        await senders.finish()
        assert "ada" not in senders.served[-MAX_WAITING_PAST_CAPACITY:][:6]

    asyncio.run(scenario(Senders()))


def test_an_arrays_tasks_count_as_sent_and_large_bodies_cannot_fill_the_memory():
    async def scenario(senders):
        senders.queue.count_jobs("arrays", 1000)
        await senders.send("ada", SUBMISSIONS_SERVED + 15, size=4 << 20)
        await senders.send("arrays", size=4 << 20)
        await senders.send("ada", 2, size=4 << 20)
        assert senders.refused == ["arrays", "ada"]
        await senders.finish()

    asyncio.run(scenario(Senders()))


def test_a_caller_who_gives_up_leaves_no_place_taken():
    async def scenario(senders):
        for task in await senders.send("ada", 3 * SUBMISSIONS_SERVED):
            task.cancel()
        await senders.finish()
        senders.served.clear()
        await senders.send("bo", 20)
        assert senders.served == ["bo"] * SUBMISSIONS_SERVED
        await senders.finish()

    asyncio.run(scenario(Senders()))


def test_more_share_a_commit_that_is_slow():
    async def scenario(senders):
        await senders.send("ada", 100, commit_seconds=0.0305)
        assert len(senders.served) == SUBMISSIONS_SERVED + 30
        await senders.finish()

    asyncio.run(scenario(Senders()))


def test_submissions_give_way_to_reads_that_pile_up_and_do_not_starve():
    async def scenario(senders):
        with ExitStack() as reads:
            for _ in range(MAX_READS_UNDER_WAY + 1):
                reads.enter_context(senders.queue.beside_read())
            await senders.send("ada", 20)
            assert senders.served == ["ada"]
            await senders.finish()
        assert len(senders.served) == 20

    asyncio.run(scenario(Senders()))
