"""Opens a SQLite or PostgreSQL database, and creates or upgrades its schema."""

import ctypes
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    create_engine,
    event,
    insert,
    inspect,
    make_url,
    select,
)
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    InvalidatePoolError,
    OperationalError,
)
from sqlalchemy.pool import ConnectionPoolEntry

from fairslice.model.errors import InvalidInput, Unavailable, missing_extra
from fairslice.store import schema

_PRAGMAS = (
    "busy_timeout = 5000",
    "journal_mode = WAL",
    # An accepted job must survive a power cut.
    "synchronous = FULL",
    "foreign_keys = ON",
    # Deleted environments are overwritten, not left in free pages.
    "secure_delete = ON",
)
# A database that has vanished without a word must be noticed in seconds.
_POSTGRES_OPTIONS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "application_name": "fairslice",
    "client_encoding": "utf8",
}
_ENGINE_OPTIONS = {
    "hide_parameters": True,
    "pool_size": 16,
    "pool_use_lifo": True,
    # Threads bound the connections. A heartbeat must never wait behind requests for one.
    "max_overflow": -1,
    # A row has several small JSON values, and `json.loads` was a third of the time to read it.
    "json_deserializer": from_json,
}
_PING_AFTER_SECONDS = 0.02
_MIGRATION_LOCK = 0x66616972
_MAX_RESERVED_WAL_BYTES = 16 << 20
_FALLOC_FL_KEEP_SIZE = 1
_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class DatabaseAway(Unavailable):
    pass


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


class Database:
    def __init__(self, url: str | URL, migrate: bool = True) -> None:
        self.url = checked_url(url)
        self.is_shared = self.url.get_backend_name() == "postgresql"
        """Whether a second server can stand by on it."""
        self.name = name_of(self.url)
        self._wal_holder: sqlite3.Connection | None = None
        self._engine = _open_postgres(self.url) if self.is_shared else _open_sqlite(self.url)
        try:
            if migrate:
                self._migrate()
        except DBAPIError as error:
            raise InvalidInput(
                f"Cannot use the database {self.name}: {_first_line(error)}."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.connected() as connection:
            self.begin(connection)
            yield connection

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Each statement commits by itself until `begin`, and the rest at the end of the block."""
        with _outages_explained(), self._engine.begin() as connection:
            yield connection

    def begin(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN" if self.is_shared else "BEGIN IMMEDIATE")

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Every query in the block sees the same commit."""
        with _outages_explained(), self._engine.connect() as connection:
            connection.exec_driver_sql(
                "BEGIN ISOLATION LEVEL REPEATABLE READ" if self.is_shared else "BEGIN"
            )
            yield connection

    def reserve_disk_space(self) -> None:
        """For a server: reserve disk space for commits, from now on and across restarts."""
        if not self.is_shared:
            # The last connection to close deletes the log, unless it is read-only.
            uri = f"{Path(self.name).as_uri()}?mode=ro"
            self._wal_holder = sqlite3.connect(uri, uri=True, check_same_thread=False)
            self._wal_holder.execute("SELECT 1 FROM lease").fetchall()
            _reserve_wal_space(self.name)

    def scrub(self) -> bool:
        """Empty the write-ahead log, where deleted rows linger. False if that must wait."""
        if self.is_shared:
            return True
        mode = "PASSIVE" if _disk_is_nearly_full(self.name) else "TRUNCATE"
        with self._engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 0")
            try:
                is_busy = connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA {_PRAGMAS[0]}")
                if self._wal_holder:
                    _reserve_wal_space(self.name)
        return mode == "TRUNCATE" and not is_busy

    def close(self) -> None:
        if self._wal_holder:
            with suppress(DBAPIError, OSError):
                self.scrub()
        self._engine.dispose()
        if self._wal_holder:
            self._wal_holder.close()

    def _migrate(self) -> None:
        with self._engine.begin() as connection:
            self.begin(connection)
            if self.is_shared:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            if not inspect(connection).has_table(schema.alembic_version.name):
                _create_schema(connection)
                return
            version = connection.execute(select(schema.alembic_version)).scalar_one()
            if version > schema.VERSION:
                raise InvalidInput(
                    f"The database {self.name} was written by a newer fairslice. Upgrade this one."
                )
            if version != schema.VERSION:
                self._upgrade(connection, version)

    def _upgrade(self, connection: Connection, version: str) -> None:
        # Alembic is slow to import, and most starts have nothing to upgrade.
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config(attributes={"connection": connection})
        location = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", location.replace("%", "%%"))
        try:
            command.upgrade(config, "head")
        except CommandError:
            raise InvalidInput(
                f"The database {self.name} has schema {version}, which no release of fairslice "
                f"wrote, so it cannot be upgraded. The oldest released schema is "
                f"{schema.OLDEST_UPGRADABLE_VERSION}. Nothing was changed."
            ) from None


def _create_schema(connection: Connection) -> None:
    # A table of the same name that is already there belongs to another program, and is an error.
    schema.metadata.create_all(connection, checkfirst=False)
    schema.alembic_version.create(connection)
    connection.execute(insert(schema.alembic_version).values(version_num=schema.VERSION))
    connection.execute(insert(schema.lease).values(id=1, epoch=0, clock=0))
    connection.execute(insert(schema.leader).values(id=1, epoch=0, beat=0, process="", port=0))


@contextmanager
def _outages_explained() -> Iterator[None]:
    try:
        yield
    except (OperationalError, InterfaceError) as error:
        raise DatabaseAway(
            f"The server cannot use its database ({_first_line(error)}). Running jobs go on."
        ) from None


def _first_line(error: DBAPIError) -> str:
    return str(error.orig).partition("\n")[0].rstrip(".")


def name_of(url: URL) -> str:
    """It holds no password."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    place = url.host or url.query.get("host", "")
    return f"postgresql://{place}:{url.port or url.query.get('port', 5432)}/{url.database or ''}"


def checked_url(url: str | URL) -> URL:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = URL.create("unknown")
    if parsed.get_backend_name() in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.get_backend_name() != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise InvalidInput(
            "--database: write postgresql://USER@HOST/NAME or sqlite:////path/file.db."
        )
    return sqlite_url(Path(str(parsed.database)).absolute())


def _open_postgres(url: URL) -> Engine:
    options = {name: value for name, value in _POSTGRES_OPTIONS.items() if name not in url.query}
    try:
        # We say when a transaction begins, as with SQLite.
        engine = create_engine(url, connect_args=options | {"autocommit": True}, **_ENGINE_OPTIONS)
    except ImportError:
        raise missing_extra("PostgreSQL", "postgres") from None

    @event.listens_for(engine, "connect")
    def prepare_only_if_direct(connection: Any, _: object) -> None:
        """PgBouncer may run the next transaction on another backend, and so names a made-up one."""
        (backend,) = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
        if backend != connection.info.backend_pid:
            connection.prepare_threshold = None

    @event.listens_for(engine, "checkin")
    def note_use(_: Any, record: ConnectionPoolEntry) -> None:
        record.info["used_at"] = time.monotonic()

    @event.listens_for(engine, "checkout")
    def ping_if_idle(connection: Any, record: ConnectionPoolEntry, _: Any) -> None:
        """As `pool_pre_ping`, but a connection that has just worked is spared the round trip."""
        if time.monotonic() - record.info.get("used_at", math.inf) > _PING_AFTER_SECONDS:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise InvalidatePoolError from error

    return engine


def _open_sqlite(url: URL) -> Engine:
    try:
        # Closing a descriptor would drop this process's locks on a file that it has open.
        if not os.path.isfile(str(url.database)):
            os.close(os.open(str(url.database), os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise InvalidInput(f"Cannot open the database {url.database}: {error.strerror}.") from None
    engine = create_engine(url, **_ENGINE_OPTIONS)
    event.listen(engine, "connect", _configure)
    return engine


def _configure(connection: Any, _: object) -> None:
    # We say when a transaction begins, so that migrations are atomic too.
    connection.isolation_level = None
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _reserved_wal_bytes(database: str) -> int:
    return min(_MAX_RESERVED_WAL_BYTES, shutil.disk_usage(database).total // 8)


def _disk_is_nearly_full(database: str) -> bool:
    """If so, space that the log gave up might not be had again."""
    return shutil.disk_usage(database).free < _reserved_wal_bytes(database)


def _reserve_wal_space(database: str) -> None:
    """So that SQLite can commit on a full disk. The space lies beyond the file's end."""
    with suppress(FileNotFoundError), open(f"{database}-wal", "r+b") as log:
        _libc.fallocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, 0, _reserved_wal_bytes(database))
