"""Serves a run's charts while it trains."""

import contextlib
import logging
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from impala.system.processes import Child

log = logging.getLogger(__name__)

_USUAL_PORT = 6006


@contextlib.contextmanager
def serving_tensorboard(logs: Path) -> Iterator[None]:
    """Run TensorBoard on this folder. It listens on loopback only, because it has no login."""
    port = _free_port()
    logs.mkdir(exist_ok=True)
    arguments = ["tensorboard.main", f"--logdir={logs.absolute()}", "--host=127.0.0.1", f"--port={port}"]
    with contextlib.closing(Child(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)):
        log.info("charts http://127.0.0.1:%d/", port)
        yield


def _free_port() -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", _USUAL_PORT))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
