"""What stands in front of a dashboard: a real HAProxy, and a real OpenID provider."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_HAPROXY = """
defaults
  mode http
  timeout connect 60s
  timeout client 120s
  timeout server 120s
listen site
  bind fd@{listener}
  http-request return status 404 unless {{ path {prefix} }} || {{ path_beg {prefix}/ }}
  {rules}
  server fairslice 127.0.0.1:{port}
"""
# As nginx does with a plain `proxy_pass http://HOST/`.
_STRIP = """http-request replace-path {prefix}/?(.*) /\\1
  http-request set-header Host 127.0.0.1:{port}
  http-request del-header Sec-Fetch-Site"""


@contextmanager
def _running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Proxy:
    """It has its address before it runs, since the server has to be told that."""

    def __init__(self, prefix):
        self._listener, self._prefix = socket.create_server(("127.0.0.1", 0)), prefix
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}{prefix}"

    @contextmanager
    def in_front_of(self, server, strips):
        values = {"prefix": self._prefix, "port": server.port, "listener": self._listener.fileno()}
        file = server.folder / "haproxy.cfg"
        file.write_text(_HAPROXY.format(rules=_STRIP.format(**values) * strips, **values))
        program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
        with self._listener, _running([program, "-db", "-f", file], pass_fds=[values["listener"]]):
            yield


@contextmanager
def real_provider(*clients):
    """Gives its issuer. `make test-browser` installs it."""
    script = Path(__file__).parents[1] / "browser/provider.cjs"
    env = os.environ | {"NODE_PATH": f"{sys.prefix}/provider/node_modules"}
    command = ["node", script, json.dumps(clients)]
    with _running(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        yield next(line for line in process.stdout if line.startswith("http")).strip()
