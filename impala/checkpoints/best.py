"""Keeps the weights that earned a run's highest score.

An episode is played by every version of the weights from its start to its end, and its score arrives after the last
of them. So a few recent versions are kept, and a score is credited to the one in the middle of its episodes.
"""

import contextlib
import math
import shutil
from collections import deque
from collections.abc import Callable
from statistics import pstdev
from typing import NamedTuple

from torch import Tensor

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import (
    Checkpoint,
    checkpoint_bytes,
    checkpoint_path,
    checkpoint_paths,
    label,
    read_checkpoint,
)
from impala.errors import Diverged
from impala.stats import ActorBatchStats, Progress

_VERSIONS = 7  # They reach twice as far back as the middle usually is.
_LEAST_STEPS = 4096  # In a score. Where episodes are short, the highest mean of a mere window of them would be luck.


class _Played(NamedTuple):
    """Sums over the episodes of one batch."""

    episodes: int
    score: float
    middle: float  # In updates.


class Best:
    def __init__(self, folder: RunFolder, live: Callable[[], Checkpoint]) -> None:
        self.score = stored.own_score if (stored := label(folder.best)) else None
        self._folder, self._live = folder, live
        self._unsaved: Checkpoint | None = None
        self._played: deque[_Played] = deque()
        self._versions: deque[Checkpoint] = deque(maxlen=_VERSIONS)
        config, _, self._progress, _ = live()
        self._steps = config.fleet.batch * config.fleet.unroll
        self._least_batches = math.ceil(_LEAST_STEPS / self._steps)
        self._held = self._longest = 0  # Episodes for which the score has equalled the record: now, and then.
        self._age = 0.0  # Of the middle, in updates.

    def note(self, parts: list[ActorBatchStats], envs: int) -> None:
        """Call it after each update."""
        now, window = self._progress.updates, self._progress.window
        if not self._versions or now - self._versions[-1].progress.updates >= self._age / 3:
            live = self._live()
            weights = {name: value for name, value in live.tensors.items() if not name.startswith("optimizer.")}
            self._versions.append(live._replace(tensors=weights).copy())

        ends = [(score, length, now - 1 - part.lag) for part in parts for score, length in part.episodes]
        if not ends:
            self._age = max(self._age, now / 2) if not self._played else self._age
            return
        middles = sum(end - length * envs / self._steps / 2 for _, length, end in ends)
        self._played.append(_Played(len(ends), sum(score for score, *_ in ends), middles))
        count = sum(played.episodes for played in self._played)
        while len(self._played) > self._least_batches and count - self._played[0].episodes >= window:
            count -= self._played.popleft().episodes
        _, score, middle = (sum(column) / count for column in zip(*self._played, strict=True))
        self._age = now - middle
        if count < window or len(self._played) < self._least_batches:
            return
        # Where scores have a ceiling, the first weights to touch it are seldom sure of it. So a tie counts as a record
        # once it has held twice as long as the last did.
        self._held = self._held + len(ends) if score == self.score else 0
        if self.score is None or score > self.score or self._held >= 2 * max(window, self._longest):
            self._longest = self._held
            self.keep(min(self._versions, key=lambda kept: abs(kept.progress.updates - middle)), score)

    def keep(self, checkpoint: Checkpoint, score: float) -> None:
        self.score = checkpoint.progress.own_score = score
        self._unsaved = checkpoint

    def is_far_above(self, now: Progress) -> bool:
        """Weights that change fast enough to collapse differ from their neighbours, so their score is in doubt."""
        if self.score is None or now.score is None or now.opening is None:
            return False
        return self.score - now.score > max(pstdev(now.scores), (self.score - now.opening[0]) / 4)

    def save(self, latest: dict[str, Tensor]) -> None:
        """The optimiser's state is taken from the latest checkpoint, which spares a copy of it for each version."""
        if best := self._unsaved:
            with contextlib.suppress(Diverged):
                self._folder.replace(self._folder.best, checkpoint_bytes(best._replace(tensors=latest | best.tensors)))
            self._unsaved = None

    def forget_recent(self) -> None:
        """Call it when the run has gone back."""
        self._played.clear()
        self._versions.clear()


def set_best_aside(folder: RunFolder, now: Progress) -> None:
    """For when its score no longer compares. The checkpoint that the run goes on from is saved again, with no score."""
    scored = [path for path in checkpoint_paths(folder) if (found := label(path)) and found.own_score is not None]
    for path in [folder.best] * folder.best.exists() + scored:
        if path == checkpoint_path(folder, now):
            shutil.copy(path, folder.aside(path.name))
            folder.replace(path, checkpoint_bytes(read_checkpoint(path)._replace(progress=now)))
        else:
            path.replace(folder.aside(path.name))
