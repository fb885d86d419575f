"""What a server runs while it leads: the engine, the control loop and the background tasks."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from fairslice.clock import wall_clock
from fairslice.execution.engine import DrainMirror, EngineContext, IdleDetection
from fairslice.execution.outside import OutsideJobs
from fairslice.execution.unix_users import own_user_name
from fairslice.formats.files import write_private
from fairslice.model.budget_edits import specs_of
from fairslice.model.errors import Conflict, Unauthenticated
from fairslice.model.lab import Lab
from fairslice.model.people import Person
from fairslice.model.units import DAY, SECOND
from fairslice.server import backups, data_dir, targets
from fairslice.server.auth.directory import Directory
from fairslice.server.auth.sessions import Sessions
from fairslice.server.background import PeriodicTask, Workers
from fairslice.server.budgets import grants
from fairslice.server.budgets.bookkeeping import keep_books
from fairslice.server.budgets.opt_in import OptInStudies
from fairslice.server.budgets.slurm_accounts import AccountFollower, AccountTree
from fairslice.server.channels import Delivery
from fairslice.server.context import Instance, LeaderServices
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.outside_jobs import waiting_reasons
from fairslice.server.control.transaction import Transaction
from fairslice.server.data_dir import DiskMonitor, delete_expired
from fairslice.server.engine_choice import EngineMaker
from fairslice.server.health import Health
from fairslice.server.jobs.shells import Shells
from fairslice.server.jobs.views import JobListCache
from fairslice.server.journal import Webhook
from fairslice.server.nodes import mirror_drains
from fairslice.server.options import ServeOptions
from fairslice.server.planning.plan import Planning
from fairslice.server.services.controllers import ServiceControllers
from fairslice.store import lab as stored_lab
from fairslice.store import lease, people, records, state
from fairslice.store.database import Database
from fairslice.store.lab import load_targets

_STUCK_SECONDS = 120
_REASONS_SECONDS = 2.0
log = logging.getLogger(__name__)


@contextmanager
def lead(
    instance: Instance,
    database: Database,
    make_engine: EngineMaker,
    epoch: int,
    deposed: threading.Event,
    restart_leadership: Callable[[], None],
) -> Iterator[LeaderServices]:
    """`deposed` is set when another server has taken the lead."""
    options, loop = instance.options, None

    def is_stuck() -> bool:
        return loop is not None and loop.seconds_busy > _STUCK_SECONDS

    def still_leads() -> bool:
        return instance.election.connected and not deposed.is_set()

    with ExitStack() as stack:
        stack.callback(instance.election.step_down, epoch)
        stack.callback(deposed.set)
        beat = partial(instance.election.send_heartbeats, epoch, deposed, is_stuck)
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
        with database.writing() as connection:
            lease.renew(connection, epoch, wall_clock())
            _check_engine(connection, options)
            home = find_home(connection, options, database)
            records.write_value(connection, records.HOME, str(home))
            _seed(connection, options.lab)
            sessions = Sessions(_session_key(connection))
            _ensure_admin_token(connection, options.data_dir / "admin.token")
            awaits_review = records.read_value(connection, records.TOKENS_ON_HOLD) is not None

        engine = make_engine(EngineContext(home, still_leads, deposed.set))
        stack.enter_context(closing(engine))
        loop = ControlLoop(database, engine, epoch, deposed.set, awaits_review)
        if awaits_review:
            loop.paused = backups.AWAITS_REVIEW
            with database.writing() as connection:
                backups.skip_used_job_ids(connection, engine)
        loop.start()
        stack.callback(loop.stop)
        workers = stack.enter_context(closing(Workers(database.url)))
        planning = Planning(database, engine, loop, workers.plans, options)
        controllers = ServiceControllers(database, engine, loop, planning, home)
        shells = Shells(database, loop)
        leader = LeaderServices(
            options,
            database,
            engine,
            loop,
            workers,
            home,
            sessions,
            restart_leadership,
            features=(
                planning,
                controllers,
                shells,
                JobListCache(),
                OptInStudies(workers.replays),
                Delivery(options.notification_channels, database, loop, options.public_url),
            ),
        )
        if not awaits_review:
            health = Health(options.health, database, engine, loop)
            if isinstance(engine, IdleDetection):
                engine.detect_idleness(lambda: leader.loop.settings.idle_after)
            engine.watch(health.relay)
            for task in _background_tasks(leader, health):
                task.start()
                stack.callback(task.stop)
            for feature in () if engine.is_shadow else (planning, controllers):
                feature.start()
                stack.callback(feature.stop)
        yield leader


def find_home(connection: Connection, options: ServeOptions, database: Database) -> Path:
    """Only the local engine keeps its runs in the data folder."""
    if options.engine != "local":
        return options.data_dir
    return data_dir.find_home(connection, options.data_dir, database.name)


def _check_engine(connection: Connection, options: ServeOptions) -> None:
    """Another engine would not find the runs, and shadow mode would abandon them."""
    before = records.read_value(connection, records.ENGINE) or "local"
    now = options.engine + (" --shadow" if options.shadow else "")
    is_new = before.removesuffix(" --shadow") != options.engine
    # Slurm goes on with the jobs by itself.
    abandons = options.shadow and before != now and options.engine != "slurm"
    if (is_new or abandons) and state.has_live_jobs(connection):
        raise Conflict(
            f"This database has jobs that have not ended. Let them end under --engine {before}, "
            "or use another database."
        )
    records.write_value(connection, records.ENGINE, now)
    if is_new:
        records.write_value(connection, records.ENGINE_SINCE, wall_clock())


def _background_tasks(leader: LeaderServices, health: Health) -> list[PeriodicTask]:
    options, database, loop, engine = leader.options, leader.database, leader.loop, leader.engine
    kinds = options.webhook_events
    on_events = [
        PeriodicTask("webhook", Webhook(u, kinds, database, loop).step) for u in options.webhooks
    ]
    on_events += [
        PeriodicTask("health", health.step),
        PeriodicTask("grants", partial(grants.count_periodically, loop)),
    ]

    def wake(transaction: Transaction, _seconds: float) -> None:
        for task in on_events if transaction.entries else ():
            task.wake()

    loop.observers.append(wake)
    controller = PeriodicTask("controller", partial(_steer, database, loop))

    def steer_again(transaction: Transaction, _seconds: float) -> None:
        if transaction.shares_changed or any(each.nodes for each in transaction.cycles):
            controller.wake()

    loop.observers.append(steer_again)
    disk = DiskMonitor(leader.home, database, loop, options.engine == "local")
    timed = [
        controller,
        PeriodicTask("disk", disk.step),
        PeriodicTask("bookkeeping", partial(keep_books, leader)),
        PeriodicTask("shells", leader.feature(Shells).step),
        PeriodicTask("retention", partial(delete_expired, options.keep, database, engine, loop)),
    ]
    timed += leader.feature(Delivery).tasks
    if isinstance(engine, AccountTree):
        timed.append(PeriodicTask("accounts", AccountFollower(engine, loop)))
    if not engine.is_shadow:
        if isinstance(engine, OutsideJobs):
            timed.append(PeriodicTask("reasons", partial(_publish_reasons, engine, loop)))
        if isinstance(engine, DrainMirror):
            mirror = partial(mirror_drains, engine, loop, options.engine)
            timed.append(PeriodicTask("drains", mirror))
    return on_events + timed


def _publish_reasons(engine: OutsideJobs, loop: ControlLoop) -> float:
    if reasons := loop.read(lambda s: waiting_reasons(s, s.outside_jobs.values())):
        engine.publish(reasons)
    return _REASONS_SECONDS


def _steer(database: Database, loop: ControlLoop) -> float:
    with database.reading() as connection:
        has_targets = load_targets(connection) is not None
    return min(DAY, loop.change(targets.steer) - wall_clock() if has_targets else DAY) / SECOND


def _seed(connection: Connection, lab: Lab | None) -> None:
    if stored_lab.seed(connection, lab or Lab(), wall_clock()) or lab is None:
        return
    stored = stored_lab.load_settings(connection), specs_of(stored_lab.load_budgets(connection))
    if (*stored, load_targets(connection)) != (lab.settings, specs_of(lab.budgets), lab.targets):
        log.warning(
            "The lab file differs from the database and is ignored: it only seeds an empty "
            "database. 'fairslice budgets apply' makes changes."
        )


def _session_key(connection: Connection) -> str:
    if (key := records.read_value(connection, records.SESSION_KEY)) is None:
        records.write_value(connection, records.SESSION_KEY, key := secrets.token_hex(32))
    return str(key)


def _ensure_admin_token(connection: Connection, file: Path) -> None:
    """If the file is gone or opens nothing, whoever runs the server gets a new token."""
    now, name = wall_clock(), own_user_name()
    directory = Directory.load(connection)
    with suppress(OSError, Unauthenticated):
        if directory.holder_of(
            people.digest_of(file.read_text(errors="replace").strip()), now
        ).admin:
            return
    people.save_person(connection, Person(name, name, True, directory.person(name).oidc_name))
    write_private(file, people.issue_token(connection, name, now, expires_at=None)[0] + "\n")
