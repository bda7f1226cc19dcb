"""The one hook: each row of the metrics goes to the tracker and to the user's callback."""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from impala.checkpoints.folder import RunFolder
from impala.config.schema import Config
from impala.stats import Row
from impala.system import timeouts
from impala.system.processes import Child

log = logging.getLogger(__name__)

Callback = Callable[[Row], object]

_BACKLOG = 10_000  # Rows, or five hours of them. A tracker that is further behind misses some.


class Hook:
    def __init__(self, config: Config, folder: RunFolder, callback: Callback | None) -> None:
        self.status = "failed"  # What the tracker is told at the end.
        self._asks_to_stop, self._callback = False, callback
        self._tracker = None if config.track == "none" else _Tracker(config, folder)

    def __call__(self, row: Row) -> None:
        if self._tracker:
            self._tracker.send(row)
        callback, self._callback = self._callback, None  # One that raises is not called again.
        if callback is not None:
            answer = callback(dict(row))
            self._asks_to_stop |= answer is False or answer is np.False_
            self._callback = callback

    def asks_to_stop(self) -> bool:
        return self._asks_to_stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tracker:
            self._tracker.close(self.status)


class _Tracker:
    """Feeds the process of `trackers.py` from a thread, so that nothing that it does can hold the learner up."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._name = config.track
        self._lines: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._lines.put(config.model_dump(exclude_none=True))
        theirs, ours = os.pipe()
        self._child = Child(["impala.metrics.trackers", str(folder.path.absolute()), str(theirs)], descriptors=[theirs])
        os.close(theirs)
        threading.Thread(target=self._write, args=[ours], name="impala-tracker", daemon=True).start()

    def send(self, row: Row) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(row)

    def close(self, status: str) -> None:
        self._lines.put(status)
        self._lines.put(None)
        self._child.close(grace=timeouts.TRACKER_GRACE / (4 if status == "interrupted" else 1))
        if self._child.exit_code():
            log.warning("%s did not take all of this run; its metrics are whole in metrics.jsonl", self._name)

    def _write(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), os.fdopen(descriptor, "w", buffering=1, encoding="ascii") as pipe:
            for line in iter(self._lines.get, None):
                pipe.write(json.dumps(line, default=str) + "\n")
