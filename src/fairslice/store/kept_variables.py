"""What is remembered of a job's environment after it ends, so that it can be requeued.

That is the values given with --env that do not look secret, and 16 bits of each other value.
"""

import re
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, select

from fairslice.model.launch import Launch
from fairslice.model.text import is_unicode
from fairslice.model.units import Millis
from fairslice.store.schema import jobs, kept_variables

_SECRET_NAME = re.compile(r"KEY|TOKEN(?!IZ|S)|SECRET|PASS|CRED|AUTH|COOKIE|PRIVATE|HOOK|DSN", re.I)
# Each part starts only where a word does, or the time would be the square of a value's length.
_SECRET_VALUE = re.compile(r"(?<!\S)(?>\S*?://)\S*@|(?<![\w+-])(?=[\w+-]*[0-9])[\w+-]{20}|\s\S+\s")


class KeptVariables(NamedTuple):
    given: dict[str, str | None]
    """With --env. None stands for a value that may be secret."""
    inherited: dict[str, int | None]
    """With the `checksum` of each."""


@lru_cache(4096)
def _is_secret_name(name: str) -> bool:
    """Nearly every submission has the same few dozen."""
    return bool(_SECRET_NAME.search(name))


def checksum(name: str, value: str) -> int | None:
    if _is_secret_name(name):
        return None
    return zlib.crc32(value.encode(errors="surrogateescape")) & 0xFFFF


def row_of(job_id: int, launch: Launch) -> dict[str, Any]:
    return {"job_id": job_id, "variables": _kept(launch)}


def _kept(launch: Launch) -> dict[str, Any]:
    kept, given = KeptVariables({}, {}), set(launch.set_variables)
    for name, value in launch.environment.items():
        if name in given:
            is_secret = _is_secret_name(name) or _SECRET_VALUE.search(value)
            kept.given[name] = None if is_secret or not is_unicode(value) else value
        elif is_unicode(name):
            kept.inherited[name] = checksum(name, value)
    return kept._asdict()


def of_job(connection: Connection, job_id: int) -> KeptVariables | None:
    query = select(kept_variables.c.variables).where(kept_variables.c.job_id == job_id)
    return KeptVariables(**found) if (found := connection.scalar(query)) else None


def delete_old(connection: Connection, before: Millis) -> None:
    is_old = select(jobs.c.id).where(jobs.c.id == kept_variables.c.job_id, jobs.c.ended_at < before)
    connection.execute(delete(kept_variables).where(is_old.exists()))
