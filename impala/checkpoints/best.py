"""Keeps the run's best checkpoint.

Evaluating every version of the weights would cost more than training does, so the training score picks a candidate,
and an evaluation measures it later. Only a measured score is ever shown for a checkpoint.

An episode is played by every version of the weights from its start to its end, and its score arrives after the last of
them. So a few recent versions are kept, and a training score is credited to the one in the middle of its episodes.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, Damaged, checkpoint_bytes, read_checkpoint, read_progress
from impala.errors import Diverged
from impala.learner.divergence import check_sound

_VERSIONS = 7
_VERSIONS_TO_THE_MIDDLE = 3  # So the versions reach back twice as far as the middle of a usual episode.


class Estimate(NamedTuple):
    """A training score, and the update after which the weights in the middle of its episodes were made."""

    score: float
    update: float
    new_episodes: int  # How many of its episodes the last estimate did not have.
    window: int
    # If it is set, these weights are preferred to earlier ones unless they score lower by more than this.
    margin: float | None = None


class Best:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._progress = read_progress(folder.best)
        self._unsaved: Checkpoint | None = None
        self._displaced: Checkpoint | None = None  # The measured best, while an estimate holds its place.
        self._versions: deque[Checkpoint] = deque(maxlen=_VERSIONS)
        self._episodes_at_record = 0  # For how many episodes in a row the training score has equalled the record.
        self._longest_at_record = 0

    @property
    def measured_score(self) -> float | None:
        """What the best weights scored in an evaluation, if they have had one."""
        return self._progress.own_score if self._progress else None

    @property
    def record(self) -> float | None:
        """The score that other weights must beat: the measured one, or else the estimate."""
        if self._progress is None:
            return None
        return self._progress.estimated_score if self.measured_score is None else self.measured_score

    def checkpoint(self) -> Checkpoint | None:
        if self._unsaved is not None:
            return self._unsaved
        with contextlib.suppress(Damaged):
            return read_checkpoint(self._folder.best)
        return None

    def is_the_best(self, checkpoint: Checkpoint) -> bool:
        """Say whether this is a copy of the best weights."""
        if self._progress is None:
            return False
        same_update = checkpoint.progress.updates == self._progress.updates
        return same_update and checkpoint.progress.seconds == self._progress.seconds

    def remember_version(self, update: int, age: float, live: Callable[[], Checkpoint]) -> None:
        """Copy the live weights now and then. `age` is how many updates ago the middle of an episode usually was."""
        if self._versions and update - self._versions[-1].progress.updates < age / _VERSIONS_TO_THE_MIDDLE:
            return
        self._versions.append(live().copy())

    def offer_estimate(self, estimate: Estimate) -> None:
        """If this training score is a record, make the version that earned it the best."""
        record = self.record
        if estimate.score == record:
            self._episodes_at_record += estimate.new_episodes
        else:
            self._episodes_at_record = 0
        # Where scores have a ceiling, the first weights to touch it are seldom sure of it. So a tie counts as a record
        # once it has held twice as long as the last one did.
        has_held = self._episodes_at_record >= 2 * max(estimate.window, self._longest_at_record)
        is_level = record is not None and estimate.margin is not None and estimate.score >= record - estimate.margin
        if record is not None and estimate.score <= record and not has_held and not is_level:
            return
        self._longest_at_record = self._episodes_at_record
        if self.measured_score is not None:
            self._displaced = self.checkpoint()
        version = min(self._versions, key=lambda kept: abs(kept.progress.updates - estimate.update))
        # The record never falls, or a slow decline would take the best checkpoint along.
        highest = estimate.score if record is None else max(record, estimate.score)
        self._keep(version, own_score=None, estimated_score=highest)

    def offer_measured(self, checkpoint: Checkpoint, score: float, outranks_estimates: bool = False) -> None:
        """Take the result of an evaluation. It replaces the estimate of the best weights, even if it is lower."""
        record = self.measured_score if outranks_estimates else self.record
        if record is not None and score <= record and not self.is_the_best(checkpoint):
            return
        displaced = self._displaced
        self._displaced = None
        if displaced is not None and displaced.progress.own_score is not None and displaced.progress.own_score > score:
            self._keep(displaced, own_score=displaced.progress.own_score, estimated_score=None)
        else:
            self._keep(checkpoint, own_score=score, estimated_score=None)

    def forget_record(self) -> None:
        """Let the next estimate win, because the training score has come to mean something else."""
        self._progress = None
        self._displaced = None

    def go_back(self) -> None:
        """Call this when the run has gone back to a checkpoint. The best stays, unless its weights had diverged.

        Diverged weights can be credited with a record, because the actors play on with the last sound ones.
        """
        self._versions.clear()
        if self._unsaved is None:
            return
        try:
            check_sound(self._unsaved.state.tensors, self._unsaved.state.roles.bounded)
        except Diverged:
            self._revert_to_file()

    def save(self) -> None:
        if self._unsaved is None:
            return
        try:
            self._folder.replace(self._folder.best, checkpoint_bytes(self._unsaved))
        except Diverged:
            self._revert_to_file()
        self._unsaved = None

    def _revert_to_file(self) -> None:
        """The file holds the last best that was sound."""
        self._progress = read_progress(self._folder.best)
        self._unsaved = None

    def _keep(self, checkpoint: Checkpoint, own_score: float | None, estimated_score: float | None) -> None:
        self._progress = replace(checkpoint.progress, own_score=own_score, estimated_score=estimated_score)
        self._unsaved = checkpoint._replace(progress=self._progress)
