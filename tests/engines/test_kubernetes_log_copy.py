"""A server that is killed while it copies a pod's output neither repeats nor loses a line."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace as Fake

import pytest

from fairslice.engines.kubernetes.log_copy import LogCopies
from fairslice.execution.logs import LogWriter, read_log
from fairslice.model.runs import RunKey

KEY = RunKey(1, 1)
RUN = Fake(
    run=Fake(key=KEY, parts={"node1": 1}), job=Fake(origin=None), launch=Fake(interactive=False)
)
POD = Fake(
    uid="a-b", namespace="lab", name="p", container="c", is_over=True, status=Fake(started_at=1)
)


class Killed(Exception):
    pass


async def lines(*_, **__):
    for number in (1, 2, 3):
        yield [b"2026-01-01T00:00:00.%09dZ %d\n" % (number, number)]


async def copy_into(folder):
    copies = LogCopies(Fake(lines=lines), Fake(log_folder=lambda _: folder), 1 << 20, lambda: True)
    copies.follow(RUN, [POD])
    with suppress(Killed):
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    await copies.finish(KEY)


@pytest.mark.parametrize("line", [b"1\n", b"2\n"])
@pytest.mark.parametrize("is_written", [False, True])
def test_each_line_is_copied_once(tmp_path, monkeypatch, line, is_written):
    folder, write = str(tmp_path / "log"), LogWriter.write

    def write_and_die(writer, data):
        if is_written or data != line:
            write(writer, data)
        if data == line:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(LogWriter, "write", write_and_die)
        asyncio.run(copy_into(folder))
    asyncio.run(copy_into(folder))
    assert read_log(folder, 0, 100) == (0, b"1\n2\n3\n")
