"""Launches that go wrong, with the real local engine behind a real control loop."""

import time

import psutil
import pytest

from fairslice.clock import wall_clock
from fairslice.engines.local import launcher, runs
from fairslice.engines.local.engine import LocalEngine
from fairslice.engines.local.gpus import VirtualGpus
from fairslice.execution.unix_users import own_user_name
from fairslice.model.jobs import Job
from fairslice.model.lab import Lab
from fairslice.model.launch import Launch
from fairslice.model.requests import JobRequest
from fairslice.model.units import HOUR
from fairslice.server.control.loop import ControlLoop
from fairslice.server.data_dir import DiskMonitor, SpareSpace
from fairslice.store import jobs, lab, lease, state
from fairslice.store.database import Database, sqlite_url
from tests.support.server import eventually

NOTES_ITS_START = "echo $FAIRSLICE_RUN $NODE_RANK >> starts"


class Leader:
    """Two nodes of two GPUs. Until `watch`, it learns nothing of what becomes of a run."""

    def __init__(self, folder):
        self.folder, self.database = folder, Database(sqlite_url(folder / "db"))
        with self.database.writing() as connection:
            lab.seed(connection, Lab(), 1)
            epoch = lease.take(connection, lease.current(connection), "test", 0)
        gpus = VirtualGpus(0, [("gpu", 2)] * 2)
        self.engine = LocalEngine(folder, gpus, 1 << 20, {}, lambda: None, "localhost")
        self.loop = ControlLoop(self.database, self.engine, epoch, lambda: None)

    def watch(self):
        self.engine.watch(self.loop.emit)

    def close(self):
        self.loop.stop()
        self.engine.close()
        self.database.close()

    def submit(self, script, gpus=1):
        def add(transaction):
            job = Job(1, "ada", transaction.now, JobRequest(None, gpus, 0, 1000, ("gpu",)))
            transaction.scheduler.submit(job)
            launch = Launch(["sh", "-c", script], str(self.folder), own_user_name())
            transaction.new_jobs.add([jobs.StoredJob(job, "job", launch)], None, "")

        self.loop.change(add)
        self.loop.change(lambda _: None)
        with self.database.reading() as connection:
            assert not state.read_outbox(connection)

    def ended(self):
        def look():
            with self.database.reading() as connection:
                stored = jobs.get_job(connection, 1)
            return stored.job.ended_at and stored

        return eventually(look)

    def has_processes(self):
        return any(self.engine.existing_runs().values())


@pytest.fixture
def lead(tmp_path):
    """Each call ends the leader before it."""
    leaders = []

    def start(before=lambda leader: None):
        for earlier in leaders:
            earlier.close()
        leaders[:] = [leader := Leader(tmp_path)]
        before(leader)
        leader.loop.start()
        return leader

    yield start
    leaders[0].close()


def break_supervisors(monkeypatch, of_folders):
    """They die before they have written anything."""
    *program, code = launcher._SUPERVISOR
    dies = (
        "import fairslice.engines.local.supervisor as s; real = s._supervise; "
        f"s._supervise = lambda spec: spec['folder'].endswith({of_folders!r}) or real(spec); main()"
    )
    monkeypatch.setattr(launcher, "_SUPERVISOR", [*program, code.replace("main()", dies)])


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_job_whose_supervisors_die_before_they_start_it_waits_again_uncharged(
    lead, monkeypatch, tmp_path, gpus, restart
):
    break_supervisors(monkeypatch, ("1-1", "1-1.1"))
    (leader := lead()).submit(NOTES_ITS_START, gpus)
    if restart:
        eventually(lambda: not leader.has_processes())
        leader = lead()
    leader.watch()
    stored = leader.ended()
    first, _ = stored.runs
    assert (stored.job.state, first.ended_at) == ("succeeded", first.assigned_at)
    starts = sorted((tmp_path / "starts").read_text().splitlines())
    assert starts == ["2 0", "2 1"][: 1 + gpus // 4]


@pytest.mark.parametrize("dead", ["1-1", "1-1.1"])
def test_a_run_that_started_in_part_is_stopped_and_not_run_again(lead, monkeypatch, tmp_path, dead):
    break_supervisors(monkeypatch, dead)
    lead().submit(f"{NOTES_ITS_START}; exec sleep 60", gpus=4)
    eventually((tmp_path / "starts").exists)
    (leader := lead()).watch()
    stored = leader.ended()
    assert (stored.job.state, len(stored.runs)) == ("failed", 1)
    assert "could not start" in stored.runs[0].detail
    assert stored.runs[0].ended_at > stored.runs[0].assigned_at


def test_a_start_waits_for_room_on_the_disk(lead, tmp_path):
    leader, folder = lead(), tmp_path / "runs" / "1-1"
    folder.mkdir()
    (folder / "launched.partial").symlink_to("/dev/full")
    leader.submit(NOTES_ITS_START)

    def has_tried():
        everyone = psutil.process_iter(["cmdline", "status"])
        states = [p.info["status"] for p in everyone if str(folder) in (p.info["cmdline"] or ())]
        return (folder / "doorbell").exists() and "running" not in states

    eventually(lambda: has_tried() or not leader.has_processes())
    (folder / "launched.partial").unlink()
    leader.watch()
    assert (leader.ended().job.state, (tmp_path / "starts").read_text()) == ("succeeded", "1 0\n")


def test_the_start_deadline_counts_anew_once_a_full_disk_has_room(lead, monkeypatch, tmp_path):
    (leader := lead()).submit("true")
    disk = DiskMonitor(tmp_path, leader.database, leader.loop, pauses=True)

    def deadline():
        with leader.database.reading() as connection:
            return jobs.get_job(connection, 1).runs[0].deadline

    first = deadline()
    for is_full in (True, False):
        monkeypatch.setattr(SpareSpace, "disk_is_full", is_full)
        eventually(lambda: not leader.has_processes())
        disk.step()
    assert deadline() > first


def test_a_run_without_a_supervisor_ends_after_the_search_for_its_processes(lead, monkeypatch):
    searched = []

    def finds_none(folder):
        time.sleep(0.01)
        searched.append(wall_clock())
        return []

    monkeypatch.setattr(runs, "_leftovers", finds_none)
    (leader := lead()).submit("kill -9 $PPID")
    leader.watch()
    assert leader.ended().runs[0].ended_at >= searched[0]


def test_a_run_that_ends_while_a_new_leader_asks_the_engine_is_charged_to_its_end(lead, tmp_path):
    lead().submit("until [ -e go ]; do sleep 0.02; done; sleep 0.05")
    let_go = []

    def ends_meanwhile(leader):
        observe = leader.engine.observe

        def slowly(expected):
            let_go.append(wall_clock())
            (tmp_path / "go").touch()
            eventually(lambda: not leader.has_processes())
            return observe(expected)

        leader.engine.observe = slowly

    (run,) = lead(before=ends_meanwhile).ended().runs
    assert run.ended_at > let_go[0]


def test_a_leader_that_wakes_from_a_long_freeze_stops_no_run_for_its_deadline(lead, monkeypatch):
    (leader := lead()).submit("true")
    monkeypatch.setattr("fairslice.server.control.loop.wall_clock", lambda: wall_clock() + HOUR)
    leader.loop.change(lambda _: None)
    with leader.database.reading() as connection:
        assert jobs.get_job(connection, 1).runs[0].notice_at is None
