"""The end of a run's log, as a terminal would show it."""

import re
from functools import lru_cache

import pyte

from fairslice.execution.engine import Engine
from fairslice.model.runs import RunKey

_READ_BYTES = 2 << 20
_SHOWN_BYTES = 32 << 10
_COLUMNS = 1000
_KEPT_REDRAWS = 3
_REDRAWN_BELOW = re.compile(
    rb"(?<!\n)(\n{1,8})\r[^\r\n\x1b]*(?:\x1b\[A)+(?=\1\r[^\r\n\x1b]*\x1b\[A)"
)
"""A nested bar moves down, draws and moves up again. This is one that the next draws over."""


def log_tail(engine: Engine, key: RunKey) -> str:
    offset, data = max(0, engine.files.log_size(key) - _READ_BYTES), b""
    while (
        len(data) < 2 * _READ_BYTES
        and (chunk := engine.files.read_log(key, offset, _READ_BYTES)).data
    ):
        offset, data = chunk.offset + len(chunk.data), data + chunk.data
    return as_shown(data, is_whole=offset <= len(data))


def as_shown(data: bytes, is_whole: bool = True) -> str:
    # A progress bar draws one line thousands of times, and would push all the others out.
    data = _REDRAWN_BELOW.sub(b"", data)
    lines = (line.rsplit(b"\r", _KEPT_REDRAWS) for line in data.split(b"\n"))
    data = b"\n".join(b"\r".join(line[-_KEPT_REDRAWS:]) for line in lines)
    if is_whole and len(data) <= _SHOWN_BYTES:
        return _on_a_screen(data)
    return "…\n" + _on_a_screen(
        re.sub(rb"\A[^\r\n]*[\r\n](?=.)", b"", data[-_SHOWN_BYTES:], flags=re.S)
    )


@lru_cache(maxsize=32)
def _on_a_screen(data: bytes) -> str:
    screen = pyte.Screen(_COLUMNS, data.count(b"\n") + len(data) // _COLUMNS + 2)
    screen.set_mode(pyte.modes.LNM)
    pyte.ByteStream(screen).feed(data)
    # `display` would visit every empty cell.
    rows = (screen.buffer[y] for y in range(screen.lines))
    lines = ("".join(row[x].data for x in range(max(row, default=-1) + 1)) for row in rows)
    return "\n".join(line.rstrip() for line in lines).rstrip("\n")
