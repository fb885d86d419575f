"""Reads do not wait for the loop, and a fault in one request, event or command harms no other.

The engine is the real local one.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from fairslice.engines.local.engine import LocalEngine
from fairslice.engines.local.gpus import VirtualGpus
from fairslice.execution.unix_users import own_user_name
from fairslice.model.errors import FairsliceError, Unavailable
from fairslice.model.jobs import Job
from fairslice.model.lab import Lab
from fairslice.model.launch import Launch
from fairslice.model.nodes import Node
from fairslice.model.requests import JobRequest
from fairslice.model.resources import Resources
from fairslice.model.units import HOUR
from fairslice.scheduler.follower import Follower
from fairslice.server.control.loop import ControlLoop
from fairslice.store import jobs, lab, lease, records
from fairslice.store.database import Database, sqlite_url
from tests.support.server import eventually

UNSTORABLE = "\ud800"


class Rig:
    def __init__(self, folder):
        self.database = Database(sqlite_url(folder / "db"))
        with self.database.writing() as connection:
            lab.seed(connection, Lab(), 1)
            epoch = lease.take(connection, lease.current(connection), "test", 0)
        self.engine = LocalEngine(folder, VirtualGpus(4), 1 << 20, {}, lambda: None, "localhost")
        self.loop = ControlLoop(self.database, self.engine, epoch, lambda: None)
        self.loop.start()
        self.engine.watch(self.loop.emit)

    def close(self):
        self.loop.stop()
        self.engine.close()
        self.database.close()

    def submit(self, transaction, name="job"):
        job = Job(
            transaction.new_jobs.next_id,
            "ada",
            transaction.now,
            JobRequest(None, 1, 0, 1000, ("virtual",)),
        )
        transaction.scheduler.submit(job)
        launch = Launch(["true"], "/", own_user_name())
        transaction.new_jobs.add([jobs.StoredJob(job, name, launch)], None, "")
        return job.id

    def submit_held(self, transaction):
        transaction.scheduler.set_held(job_id := self.submit(transaction), True)
        return job_id

    def ended(self, job_id):
        def look():
            with self.database.reading() as connection:
                stored = jobs.get_job(connection, job_id)
            return stored.job.ended_at and stored

        return eventually(look, 10)

    @contextmanager
    def held(self, first=lambda _: None):
        """The loop stays inside a transaction, after making the change `first`."""
        is_held, go = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.loop.change, lambda each: (first(each), is_held.set(), go.wait()))
            is_held.wait()
            try:
                yield
            finally:
                go.set()

    def in_one_transaction(self, changes):
        """The outcome or the error of each."""
        with ThreadPoolExecutor(len(changes)) as pool, self.held():
            futures = [pool.submit(self.loop.change, change) for change in changes]
            eventually(lambda: self.loop._inbox.qsize() >= len(changes))
        return [future.exception() or future.result() for future in futures]


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path)) as running:
        yield running


def reason_codes(scheduler):
    return {job_id: reason.code for job_id, reason in scheduler.reasons(scheduler.jobs).items()}


def test_reads_see_every_commit_and_do_not_wait_for_the_next(rig):
    for count in range(1, 21):
        rig.loop.change(rig.submit_held)
        assert len(rig.loop.read(reason_codes)) == count
    with rig.held(lambda transaction: transaction.scheduler.cancel(1)):
        assert rig.loop.read(reason_codes) == dict.fromkeys(range(1, 21), "held")
    assert list(rig.loop.read(reason_codes)) == list(range(2, 21))


def test_jobs_that_only_join_a_line_are_stored_without_a_cycle_each(rig, monkeypatch):
    monkeypatch.setattr("fairslice.server.control.loop._MAX_CYCLE_DELAY", HOUR)
    rig.loop.change(lambda each: each.scheduler.drain(each.scheduler.nodes()[0].node.name))
    cycles = {}
    rig.loop.observers.append(
        lambda each, _: cycles.update({job.id: len(each.cycles) for job in each.new_jobs.accepted})
    )
    for _ in range(5):
        asyncio.run(rig.loop.submit(rig.submit, lambda *_: None))
    assert rig.loop.read(reason_codes) == dict.fromkeys(range(1, 6), "nodes_out")
    rig.loop.change(lambda each: each.scheduler.resume(each.scheduler.nodes()[0].node.name))
    # A report of the engine may share a transaction with one of them.
    assert (cycles[1], min(cycles.values())) == (1, 0)
    assert [rig.ended(job_id).job.state for job_id in cycles] == ["succeeded"] * 5


def test_a_slow_read_does_not_hold_up_the_loop(rig):
    assert rig.loop.read(lambda seen: (rig.loop.change(rig.submit_held), len(seen.jobs))) == (1, 0)
    assert rig.loop.read(reason_codes) == {1: "held"}


def test_a_published_state_that_is_out_of_step_is_built_again(rig, monkeypatch):
    rig.loop.change(rig.submit_held)
    with monkeypatch.context() as patch:
        patch.setattr(Follower, "follow", lambda *_: 1 / 0)
        with pytest.raises(Unavailable):
            rig.loop.read(reason_codes)
    rig.loop.change(rig.submit_held)
    assert rig.loop.read(reason_codes) == {1: "held", 2: "held"}


def test_a_request_that_fails_does_so_alone_and_leaves_nothing_behind(rig):
    def raises(transaction):
        records.write_value(transaction.connection, "half", "done")
        rig.submit(transaction)
        raise KeyError("a bug")

    def fails_when_stored(transaction):
        return rig.submit(transaction, UNSTORABLE)

    outcomes = rig.in_one_transaction(
        [rig.submit, raises, rig.submit, fails_when_stored, rig.submit]
    )
    assert sorted(outcomes[::2], key=str) == [1, 2, 3]
    for error in outcomes[1::2]:
        assert isinstance(error, FairsliceError)
        assert "database" not in str(error)
    assert [rig.ended(job_id).job.state for job_id in (1, 2, 3)] == ["succeeded"] * 3
    assert rig.loop.read(lambda scheduler: len(scheduler.jobs)) == 0
    assert (
        rig.loop.change(lambda transaction: records.read_value(transaction.connection, "half"))
        is None
    )


def test_an_event_that_cannot_be_stored_is_left_out_however_often_it_comes(rig, monkeypatch):
    bad, observe = Node(UNSTORABLE, "other", Resources(1)), rig.engine.observe
    good = replace(bad, name="good")

    def with_both(expected):
        found = observe(expected)
        return replace(found, nodes=[bad, *found.nodes, good])

    monkeypatch.setattr(rig.engine, "observe", with_both)
    rig.loop.emit([bad, good])
    assert rig.ended(rig.loop.change(rig.submit)).job.state == "succeeded"
    assert rig.loop.read(lambda scheduler: scheduler.node("good")) == good


def test_a_run_that_cannot_be_launched_fails_and_later_commands_go_out(rig, monkeypatch):
    start = rig.engine.start

    def fussy(assignment):
        if assignment.job.id == 1:
            raise ValueError("a secret")
        start(assignment)

    monkeypatch.setattr(rig.engine, "start", fussy)
    assert sorted(rig.in_one_transaction([rig.submit, rig.submit])) == [1, 2]
    assert rig.ended(2).job.state == "succeeded"
    failed = rig.ended(1)
    assert (failed.job.state, len(failed.runs)) == ("failed", 1)
    assert "ValueError" in failed.runs[0].detail
    assert "secret" not in failed.runs[0].detail


def test_a_fault_after_the_commit_does_not_stop_the_loop(rig, monkeypatch):
    rebuilds = []
    observe = rig.engine.observe
    monkeypatch.setattr(rig.engine, "observe", lambda each: rebuilds.append(1) or observe(each))
    monkeypatch.setattr(rig.engine, "forget", lambda key: 1 / 0)
    rig.loop.observers.append(lambda transaction, seconds: 1 / 0)
    for _ in range(2):
        assert rig.ended(rig.loop.change(rig.submit)).job.state == "succeeded"
    assert (rig.loop.healthy, rebuilds) == (True, [])
