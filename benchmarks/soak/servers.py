"""The soak's servers, each started again when it ends, as a service manager would."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

import urllib3

from fairslice.client import Client, Unavailable
from fairslice.client.transport import retry_while_unavailable
from tests.support import fork_server
from tests.support.server import Server

_LONGEST_OUTAGE_SECONDS = 300
_OWN_SESSION = {fork_server.PRELUDE: "import os; os.setsid()"}
"""As a service has. Linux shares the CPU out by session."""
T = TypeVar("T")


class Servers:
    def __init__(self, folder: Path, data: Path, lab: str, flags: Sequence[object], n: int) -> None:
        self._folder, self._data, self._lab, self._flags = folder / "servers", data, lab, flags
        self._folder.mkdir()
        self._numbers, self._closing = count(), threading.Event()
        self.current = [self._new().start() for _ in range(n)]
        self.token = self.current[0].token
        self._keepers = [threading.Thread(target=self._keep, args=[each]) for each in range(n)]
        for keeper in self._keepers:
            keeper.start()

    def _new(self) -> Server:
        folder = self._folder / f"{next(self._numbers):04}"
        return Server(folder, self._lab, self._flags, _OWN_SESSION, data=self._data)

    def _keep(self, place: int) -> None:
        while not self._closing.wait(0.2):
            if self.current[place].process.poll() is not None:
                self.current[place] = server = self._new()
                # A fault may keep it from starting, or from answering.
                with suppress(AssertionError, Unavailable):
                    server.start()

    def _serving(self) -> list[Server]:
        """Only its keeper may poll a process."""
        started = (each for each in self.current if hasattr(each, "url"))
        return [each for each in started if each.process.returncode is None]

    def leader(self) -> Server | None:
        """The one that says so now."""
        for server in self._serving():
            with suppress(urllib3.exceptions.HTTPError):
                if _is_ready(server):
                    return server
        return None

    def call(self, call: Callable[[Client], T], token: str | None = None) -> T:
        """Repeat it until a server answers."""

        def attempt() -> T:
            if not (urls := ",".join(each.url for each in self._serving())):
                raise Unavailable("No server runs.")
            return call(Client(urls, token or self.token, timeout=20))

        return retry_while_unavailable(attempt, _LONGEST_OUTAGE_SECONDS)

    def tracebacks(self) -> int:
        return sum(log.read_text().count("Traceback") for log in self._folder.glob("*/server.log"))

    def close(self) -> None:
        self._closing.set()
        for keeper in self._keepers:
            keeper.join()
        for server in self.current:
            server.close()
        time.sleep(1)  # For the supervisors, which have been told to kill what is left.


def _is_ready(server: Server) -> bool:
    return urllib3.request("GET", f"{server.url}/readyz", timeout=1, retries=False).status == 200
