"""Starts the real server for the duration of a `with` block, and sends it requests."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_S = 150


class ServerError(Exception):
    """The server did not start, or rejected a request."""


@dataclass(frozen=True)
class Server:
    port: int
    startup_seconds: float
    log: str

    def send_request(self, method: str, path: str, body: str | None = None) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise ServerError(f"{path} returned {response.status}: {text}")
        return text

    def post_json(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self.send_request("POST", path, json.dumps(body)))

    def read_metrics(self) -> dict[str, float]:
        """Returns the last sample of each metric, by its name without labels."""
        samples = re.findall(
            r"^([\w:]+)(?:\{.*\})? (\S+)$", self.send_request("GET", "/metrics"), re.MULTILINE
        )
        return {name: float(value) for name, value in samples}


@contextmanager
def run_server(binary: Path, *arguments: str | Path) -> Iterator[Server]:
    """Adds the tail of the server's log as a note to any exception raised in the block."""
    start_time = time.monotonic()
    with tempfile.NamedTemporaryFile() as log_file:
        log = Path(log_file.name)
        with subprocess.Popen([binary, *arguments, "--port", "0"], stderr=log_file) as process:
            try:
                while not (port_match := re.search(r"listening on http://\S+:(\d+)\D", log.read_text())):
                    if process.poll() is not None:
                        raise ServerError(f"the server exited with status {process.returncode}")
                    if time.monotonic() - start_time > TIMEOUT_S:
                        raise ServerError(f"the server was not ready in {TIMEOUT_S} s")
                    time.sleep(0.05)
                yield Server(int(port_match[1]), time.monotonic() - start_time, log.read_text())
            except Exception as error:
                error.add_note(log.read_text()[-2000:])
                raise
            finally:
                process.kill()
