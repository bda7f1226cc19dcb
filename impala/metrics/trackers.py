"""Sends a run's settings and metrics to Weights & Biases or MLflow.

The tracker's library runs in a process of its own, `tracker_worker.py`, which a thread feeds through a pipe. So the
learner goes on even if the library fails or hangs.
"""

import contextlib
import json
import logging
import os
import queue
import threading

from impala.checkpoints.folder import RunFolder
from impala.config.schema import Config
from impala.config.secrets import redacted
from impala.stats import Outcome, Row
from impala.system import timeouts
from impala.system.processes import Child

log = logging.getLogger(__name__)

_MAX_BACKLOG = 10_000  # Rows, which is five hours of them. A tracker that is further behind misses some.


class Tracker:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._name = config.track
        self._lines: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._lines.put(redacted(config).model_dump(exclude_none=True))

        reading_end, writing_end = os.pipe()
        arguments = ["impala.metrics.tracker_worker", f"--run={folder.path.absolute()}", f"--pipe={reading_end}"]
        self._child = Child(arguments, descriptors=[reading_end])
        os.close(reading_end)
        threading.Thread(target=self._write, args=[writing_end], name="impala-tracker", daemon=True).start()

    def send(self, row: Row) -> None:
        if self._lines.qsize() < _MAX_BACKLOG:
            self._lines.put(row)

    def close(self, outcome: Outcome) -> None:
        """Tell the tracker how the run ended, and give it a while to catch up."""
        self._lines.put(outcome)
        self._lines.put(None)
        grace = timeouts.TRACKER_GRACE
        if outcome == "interrupted":  # Whoever sent the signal is waiting.
            grace /= 4
        self._child.close(grace=grace)
        if self._child.exit_code():
            log.warning("%s did not take all of this run; its metrics are whole in metrics.jsonl", self._name)

    def _write(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), os.fdopen(descriptor, "w", buffering=1, encoding="ascii") as pipe:
            for line in iter(self._lines.get, None):
                pipe.write(json.dumps(line, default=str) + "\n")
