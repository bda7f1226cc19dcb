"""Counts a run's progress, and calls on the journal, the checkpoints and the evaluator when each is due."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from impala import clock
from impala.errors import RunError
from impala.report import COUNTERS, MIN_WINDOW, Contribution, FleetStatus, Outcome, Progress, Status
from impala.run.checkpoints import Checkpoint, save_checkpoint
from impala.run.evaluator import Evaluator
from impala.run.folder import RunFolder
from impala.run.journal import Journal
from impala.run.rewind import rewind
from impala.run.save_timer import SaveTimer
from impala.run.stopping import reached_goal


class Sources(NamedTuple):
    """What a recorder asks of the rest of the learner."""

    checkpoint: Callable[[], Checkpoint]  # Of the run as it is now, with the live progress.
    figures: Callable[[], dict[str, float]]  # Since the last call.
    fleet: Callable[[], FleetStatus]
    show: Callable[[Status, Progress], None]


class Recorder:
    def __init__(self, folder: RunFolder, sources: Sources, evaluator: Evaluator, began: float) -> None:
        """Take over the folder where the run now stands. `began` is the command's start, by `time.monotonic`."""
        self._config, _, self.progress, _ = sources.checkpoint()
        self._folder, self._sources, self._evaluator, self._began = folder, sources, evaluator, began
        self._before = Progress(**vars(self.progress))  # The counters of earlier starts.
        self._save_timer = SaveTimer(self._config.checkpoint_every, time.monotonic())
        self._is_saved = True
        with folder.writing():
            rewind(folder, self._config, self.progress)
            self._journal = Journal(folder, self.progress, self._config.log_info)

    def record_batch(self, parts: list[Contribution], actors: int) -> None:
        self._clocked().add_batch(parts, window=max(MIN_WINDOW, actors * self._config.fleet.envs))
        self._is_saved = False
        for part in parts:
            self._journal.add(part)

    def keep_up(self) -> None:
        """Write whatever is due. Call it between updates."""
        with self._folder.writing():
            if evaluated := self._evaluator.tend(self.progress.frames, self._sources.checkpoint):
                self._clocked().eval_score, self._is_saved = evaluated.result.mean, False
                self._journal.add_evaluation(evaluated.frames, evaluated.result)
                if self._config.eval.decides and reached_goal(self._config, self.progress) == "solved":
                    self._folder.replace(self._folder.passed, evaluated.checkpoint)  # Training has moved on from it.
        if self._save_timer.is_due(now := time.monotonic()):
            self._report(None)  # First, so that the logs reach as far as the checkpoint.
            self._save()
            self._save_timer.saved(now, time.monotonic())
        self.report_if_due()

    def report_if_due(self) -> None:
        if time.monotonic() - self._journal.reported_at >= clock.REPORT_EVERY:
            self._report(None)

    def finish(self, outcome: Outcome, about: dict[str, Any]) -> dict[str, Any]:
        """Write the last report, checkpoint and summary. Each is tried even if the one before fails."""
        try:
            try:
                self._report(outcome)
            finally:
                self._save()
        except Exception:
            outcome = "failed"
            raise
        finally:
            names = *COUNTERS, "eval_score", "bytes_received", "bytes_sent"
            summary = {"status": outcome, **{name: getattr(self.progress, name) for name in names}, **about}
            with self._folder.writing():
                self._folder.replace(self._folder.summary, json.dumps(summary, indent=2).encode() + b"\n")
        return summary

    def _clocked(self) -> Progress:
        self.progress.seconds = round(self._before.seconds + time.monotonic() - self._began, 3)
        return self.progress

    def _save(self) -> None:
        if not self._is_saved:
            with self._folder.writing():
                save_checkpoint(self._folder, self._sources.checkpoint())
            self._is_saved = True

    def _report(self, outcome: Outcome | None) -> None:
        try:
            figures = self._sources.figures()
        except RunError:  # Training has diverged, so the last checkpoint must stay the last.
            self._is_saved = True
            self._report("failed")
            raise
        progress, fleet = self._clocked(), self._sources.fleet()
        progress.bytes_received = self._before.bytes_received + fleet.bytes_received
        progress.bytes_sent = self._before.bytes_sent + fleet.bytes_sent
        with self._folder.writing():
            status = self._journal.report(figures, fleet, outcome)
        self._sources.show(status, progress)
