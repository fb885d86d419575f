"""Which server may write. Each new leader raises the epoch, which locks out the one before."""

from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, case, select, text, update

from fairslice.model.errors import Conflict
from fairslice.model.units import Millis
from fairslice.store.schema import leader, lease

_NOW = bindparam("now", type_=lease.c.clock.type)
_ADVANCE = update(lease).values(clock=case((lease.c.clock > _NOW, lease.c.clock), else_=_NOW))
_RENEW = _ADVANCE.where(lease.c.epoch == bindparam("mine"))
_END_WRITERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_locks"
    " WHERE relation IN ('lease'::regclass, 'leader'::regclass) AND mode = 'RowExclusiveLock'"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND pid <> pg_backend_pid()"
)


class LeaseLost(Conflict):
    def __init__(self) -> None:
        super().__init__("Another fairslice server has taken over this database.")


@dataclass(frozen=True, slots=True)
class Leader:
    """It is alive as long as its beat changes. No clocks are compared."""

    epoch: int
    beat: int
    process: str
    """Empty if nobody leads."""
    port: int


def current(connection: Connection) -> Leader:
    return Leader(*connection.execute(select(*leader.c["epoch", "beat", "process", "port"])).one())


def take(connection: Connection, seen: Leader, process: str, port: int) -> int | None:
    """Return the new epoch, or None if the leader has moved or changed since it was seen."""
    if current(connection) != seen:
        return None
    if connection.dialect.name == "postgresql":
        # A leader that froze in a transaction would keep its locks for ever.
        connection.execute(_END_WRITERS)
        connection.exec_driver_sql("SET LOCAL lock_timeout = '3s'")
    unchanged = update(leader).where(leader.c.epoch == seen.epoch, leader.c.beat == seen.beat)
    if not connection.execute(unchanged.values(process=process, port=port)).rowcount:
        return None
    connection.execute(update(lease).values(epoch=lease.c.epoch + 1))
    epoch = int(connection.execute(select(lease.c.epoch)).scalar_one())
    connection.execute(update(leader).values(epoch=epoch))
    return epoch


def beat(connection: Connection, epoch: int) -> None:
    mine = update(leader).where(leader.c.epoch == epoch)
    if not connection.execute(mine.values(beat=leader.c.beat + 1)).rowcount:
        raise LeaseLost


def give_up(connection: Connection, epoch: int) -> None:
    connection.execute(update(leader).where(leader.c.epoch == epoch).values(process=""))


def renew(connection: Connection, epoch: int, now: Millis) -> None:
    """Part of every commit. It also stores the time, which must not go back after a restart."""
    if not connection.execute(_RENEW, {"mine": epoch, "now": now}).rowcount:
        raise LeaseLost


def advance(connection: Connection, now: Millis) -> None:
    """Store a later time, in a transaction that has renewed the lease."""
    connection.execute(_ADVANCE, {"now": now})


def last_time(connection: Connection) -> Millis:
    return int(connection.execute(select(lease.c.clock)).scalar_one())
