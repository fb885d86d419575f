"""A real server for the benchmarks beside this file."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from fairslice.server.services.local_proxies import LocalProxies

FAIRSLICE = str(Path(sys.executable).with_name("fairslice"))


def serving(
    data: Path, *flags: str, gpus: int = 8, program: str = FAIRSLICE
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    options = ["--virtual-gpus", str(gpus), "--port", "0", "--data-dir", str(data)]
    return started([program, "serve", *options, *flags], data)


@contextmanager
def started(command: Sequence[str], data: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The server's address is in data/url. Its jobs and proxies are stopped at the end."""
    (data / "url").unlink(missing_ok=True)
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while not (data / "url").exists():
            if server.poll() is not None:
                sys.exit("The server did not start.")
            time.sleep(0.1)
        yield server
    finally:
        server.kill()
        server.wait()
        for run in data.glob("runs/*-*"):
            (run / "kill").touch()
        proxies = LocalProxies(data / "proxies")
        for service_id in proxies.proxied_services():
            proxies.stop_proxy(service_id)


def address(data: Path) -> tuple[str, str]:
    return (data / "url").read_text().strip(), (data / "admin.token").read_text().strip()


def spread(seconds: Sequence[float]) -> str:
    ordered = sorted(each * 1000 for each in seconds)
    return (
        f"median {statistics.median(ordered):.0f} ms, "
        f"p99 {ordered[len(ordered) * 99 // 100]:.0f} ms, "
        f"worst {ordered[-1]:.0f} ms of {len(ordered):,}"
    )
