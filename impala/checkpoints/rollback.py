"""Saves checkpoints, and keeps the last one in memory for the run to go back to if training diverges."""

import logging
import time
from typing import NamedTuple

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, save_checkpoint
from impala.config.units import format_count
from impala.errors import Diverged, RunError

log = logging.getLogger(__name__)

# A run gives up after this many divergences from one checkpoint, or from any within this many seconds.
_MAX_DIVERGENCES = 3
_RECENT_SECONDS = 600.0


class _Divergence(NamedTuple):
    time: float
    frames: int  # Those of the checkpoint that the run went back to.


class Rollback:
    """Every checkpoint of a run is saved through this, so that it knows where to go back to."""

    def __init__(self, folder: RunFolder, start: Checkpoint) -> None:
        self._folder = folder
        self._last = start.copy("cpu")
        self._divergences: list[_Divergence] = []

    @property
    def last(self) -> Checkpoint:
        """The last checkpoint that was saved, or the run's start."""
        return self._last

    def save(self, live: Checkpoint) -> None:
        checkpoint = live.copy("cpu")
        save_checkpoint(self._folder, checkpoint)
        self._last = checkpoint

    def go_back(self, error: Diverged) -> Checkpoint:
        """Return the checkpoint to go on from. Raises RunError if training keeps diverging."""
        now = time.monotonic()
        frames = self._last.progress.frames
        self._divergences = [
            earlier for earlier in self._divergences if earlier.frames == frames or now - earlier.time < _RECENT_SECONDS
        ]
        self._divergences.append(_Divergence(now, frames))
        if len(self._divergences) >= _MAX_DIVERGENCES:
            remedy = "lower --optim.lr, or clip rewards with --loss.reward-clip, and start again with the same --run"
            raise RunError(f"training keeps diverging ({error}); {remedy}")
        log.warning("training has diverged (%s); going back to %s frames", error, format_count(frames))
        return self._last
