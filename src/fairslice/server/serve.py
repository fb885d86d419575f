"""Starting and stopping a server, which leads or stands by."""

import gc
import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.types import ASGIApp

from fairslice.formats.files import write_private
from fairslice.model.errors import missing_extra
from fairslice.model.text import printable
from fairslice.model.units import SECOND, counted, rfc3339
from fairslice.server import data_dir
from fairslice.server.app import create_app
from fairslice.server.budgets.edits import pools_named
from fairslice.server.context import Instance, LeaderServices
from fairslice.server.control.election import HEARTBEAT_SECONDS, Election
from fairslice.server.data_dir import SpareSpace
from fairslice.server.engine_choice import EngineMaker, choose_engine
from fairslice.server.leadership import find_home, lead
from fairslice.server.listeners import Listeners
from fairslice.server.metrics import Metrics
from fairslice.server.options import OidcOptions, ServeOptions
from fairslice.server.shares import ShareSnapshot
from fairslice.store.database import Database, DatabaseAway, name_of
from fairslice.store.lease import LeaseLost

if TYPE_CHECKING:
    from fairslice.server.auth.oidc import OidcProvider
_SHUTDOWN_SECONDS = 30
_NODES_LOGGED = 20
log = logging.getLogger(__name__)


def serve(options: ServeOptions, add_dashboard: Callable[[ASGIApp, Instance], ASGIApp]) -> None:
    """Return on SIGINT or SIGTERM. Jobs go on running."""
    folder, make_engine = options.data_dir, choose_engine(options)
    oidc = _oidc_provider(options.oidc) if options.oidc else None
    url = data_dir.database_url(folder, options.database_url)
    with ExitStack() as stack:
        stack.enter_context(
            data_dir.claim(folder, name_of(url), url.get_backend_name() != "sqlite")
        )
        if (spare := SpareSpace(folder)).disk_is_full:
            spare.release_some()
        spare.refill()
        listeners = stack.enter_context(closing(Listeners(options.address, folder)))
        database = stack.enter_context(closing(Database(url)))
        database.reserve_disk_space()
        instance, metrics = Instance(options, Election(database, listeners.port), oidc), Metrics()
        api = create_app(instance, metrics, metrics_need_token=not listeners.on_loopback)
        candidate = _Candidate(instance, database, make_engine, listeners, metrics)
        candidate.start()
        stack.callback(candidate.stop)
        _keep_pauses_short()
        listeners.run(metrics.counting(add_dashboard(api, instance)))
    if candidate.failure:
        raise candidate.failure
    log.info("Stopped. Running jobs go on, and are picked up at the next start.")


def _keep_pauses_short() -> None:
    gc.freeze()  # Spares every full collection a walk over the imported libraries.
    # A full collection walks the whole queue, and by default comes every few thousand jobs.
    gc.set_threshold(2000, 10, 100)


def _oidc_provider(options: OidcOptions) -> "OidcProvider":
    try:
        from fairslice.server.auth.oidc import OidcProvider
    except ImportError:
        raise missing_extra("OIDC", "oidc") from None
    return OidcProvider(options)


class _Candidate:
    """The thread that stands by, leads when it may, and stands by again when it is deposed."""

    def __init__(
        self,
        instance: Instance,
        database: Database,
        make_engine: EngineMaker,
        listeners: Listeners,
        metrics: Metrics,
    ) -> None:
        self._instance = instance
        self._database = database
        self._make_engine = make_engine
        self._listeners = listeners
        self._metrics = metrics
        self._has_role, self._stopping, self._leadership_ended = (
            threading.Event() for _ in range(3)
        )
        self._thread = threading.Thread(target=self._run, name="candidate", daemon=True)
        self.failure: Exception | None = None

    def start(self) -> None:
        """Return once it leads or stands by."""
        self._thread.start()
        self._has_role.wait()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        self._stopping.set()
        self._leadership_ended.set()
        self._thread.join(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                try:
                    self._try_to_lead()
                except (DatabaseAway, LeaseLost):
                    if not (self._database.is_shared and self._has_role.is_set()):
                        raise
                self._stopping.wait(HEARTBEAT_SECONDS / 2)
        except Exception as error:
            self.failure = error
            self._listeners.stop()
        finally:
            self._has_role.set()

    def _try_to_lead(self) -> None:
        if (epoch := self._instance.election.try_to_lead()) is None:
            self._stand_by()
            return
        self._leadership_ended, self._instance.url = threading.Event(), self._listeners.url
        is_renewed = threading.Event()

        def renew() -> None:
            is_renewed.set()
            self._leadership_ended.set()

        with lead(
            self._instance, self._database, self._make_engine, epoch, self._leadership_ended, renew
        ) as leader:
            leader.loop.observers.append(self._metrics.observe_transaction)
            self._instance.leader = leader
            try:
                self._announce(leader)
                self._has_role.set()
                if not self._stopping.is_set():
                    self._leadership_ended.wait()
            finally:
                self._instance.leader = None
        if not (self._stopping.is_set() or is_renewed.is_set()):
            log.warning("Another server has taken the lead.")
            raise LeaseLost

    def _stand_by(self) -> None:
        own = self._instance.options.data_dir
        if self._has_role.is_set() and (own / "admin.token").exists():
            return
        with self._database.reading() as connection:
            home = find_home(connection, self._instance.options, self._database)
        if home != own:
            with suppress(OSError):
                write_private(own / "admin.token", (home / "admin.token").read_text())
            self._publish(own)
        if not self._has_role.is_set():
            log.info("Standing by on %s: another server leads.", self._listeners.url)
            self._has_role.set()

    def _publish(self, folder: Path) -> None:
        try:
            self._listeners.link_socket(folder / data_dir.SOCKET)
            write_private(folder / "url", self._listeners.url + "\n")
        except OSError as error:
            log.warning("Cannot write the server's address to %s: %s", folder, error.strerror)

    def _announce(self, leader: LeaderServices) -> None:
        own, url = leader.options.data_dir, self._listeners.url
        for folder in {own, leader.home}:
            self._publish(folder)
        statuses = leader.loop.read(lambda scheduler: scheduler.nodes())
        if not statuses:
            log.warning("No node has GPUs yet.")
        for status in statuses[:_NODES_LOGGED]:
            node = status.node
            gpus = counted(node.capacity.gpus, "GPU")
            log.info("Node %s: %s in pool '%s', %s", node.name, gpus, node.pool, status.state)
        if len(statuses) > _NODES_LOGGED:
            log.info("And %s more.", counted(len(statuses) - _NODES_LOGGED, "node"))
        if leader.engine.is_shadow:
            log.info("Shadow mode: it watches and records usage, and changes nothing.")
        if leader.loop.awaits_review:
            log.warning("%s", leader.loop.paused)
        snapshot = leader.loop.read(ShareSnapshot.of)
        for pool in pools_named(snapshot.budgets, snapshot.settings) - snapshot.pool_sizes.keys():
            log.warning("The budgets or settings name a pool '%s', and there is none.", pool)
        log.info("Isolation: %s", leader.engine.isolation)
        is_for_unix_users = os.geteuid() == 0 and leader.options.engine != "kubernetes"
        for folder in filter(None, (leader.home, leader.options.checkpoint_dir)):
            if is_for_unix_users and (closed := data_dir.closed_parent(folder / "file")):
                log.warning(
                    "Other users cannot reach the socket or checkpoints: %s is closed.", closed
                )
        log.info("The dashboard is at %s/. 'fairslice dashboard' gives a link that signs in.", url)
        log.info("Serving on %s. To connect from another shell:", url)
        log.info("  export FAIRSLICE_URL=%s FAIRSLICE_TOKEN=$(cat %s)", url, own / "admin.token")
        log.info(
            "Users of this machine need no token: FAIRSLICE_URL=unix://%s", own / data_dir.SOCKET
        )


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            key: value for key, value in getattr(record, "fields", {}).items() if value is not None
        }
        entry = {
            "time": rfc3339(round(record.created * SECOND)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **fields,
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def configure_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    plain = _Lines("%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    handler.setFormatter(_JsonLines() if as_json else plain)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fairslice").setLevel(logging.INFO)
    logging.captureWarnings(True)
