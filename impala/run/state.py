"""Counts a run's progress, and calls on the journal, the checkpoints and the evaluator when each is due."""

import contextlib
import json
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from impala.checkpoints.best import Best
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, Damaged, read_checkpoint, save_checkpoint
from impala.checkpoints.rewind import rewind
from impala.checkpoints.save_timer import SaveTimer
from impala.config.units import format_count
from impala.envs.multitask import Tasks
from impala.errors import Diverged, RunError
from impala.evaluation.evaluator import Evaluator
from impala.metrics.logger import Journal
from impala.metrics.task_scores import Rounds, task_report
from impala.run.stopping import reached_goal
from impala.stats import COUNTERS, MIN_WINDOW, ActorBatchStats, FleetStatus, Outcome, Progress, Row, Status
from impala.system import timeouts

log = logging.getLogger(__name__)

_MAX_DIVERGENCES = 3  # From one checkpoint, or within this many seconds:
_RECENT = 600.0


class Sources(NamedTuple):
    """What a recorder asks of the rest of the learner."""

    checkpoint: Callable[[], Checkpoint]  # Of the run as it is now, with the live progress.
    metrics: Callable[[], dict[str, float]]  # Since the last call. It raises `Diverged`.
    fleet: Callable[[], FleetStatus]
    show: Callable[[Status, Progress], None]
    hook: Callable[[Row], None]


class Recorder:
    def __init__(self, folder: RunFolder, sources: Sources, evaluator: Evaluator, began: float) -> None:
        """Take over the folder where the run now stands. `began` is the command's start, by `time.monotonic`."""
        self._config, _, self.progress, _ = start = sources.checkpoint()
        self._folder, self._sources, self._evaluator, self._began = folder, sources, evaluator, began
        self._saved = start.copy("cpu")  # The last checkpoint, to go back to.
        self._before = self._saved.progress  # The counters of earlier starts.
        self._save_timer = SaveTimer(self._config.checkpoint_every, time.monotonic())
        self._divergences: list[tuple[float, int]] = []  # When, and back to how many frames.
        self._is_ruined, self._report_at = False, time.monotonic() + timeouts.REPORT_EVERY
        self._tasks = Tasks(self._config.env)
        self._journal = self._rewound()
        self._best = Best(folder, sources.checkpoint)

    def record_batch(self, parts: list[ActorBatchStats], actors: int) -> None:
        envs = actors * self._config.fleet.envs
        rated = self._rounds.add(parts) if self._rounds else parts
        scores = [score for part in rated for score, _ in part.episodes]
        self._clocked().add_batch(parts, scores, window=max(MIN_WINDOW, envs // len(self._tasks.names)))
        self._best.note(rated, envs)
        for part in parts:
            self._journal.add(part)

    def keep_up(self) -> None:
        """Write whatever is due. Call it between updates."""
        with self._folder.writing():
            if evaluated := self._evaluator.tend(self.progress.frames, self._sources.checkpoint):
                self._clocked().eval_score = evaluated.result.mean
                self._journal.add_evaluation(evaluated.frames, evaluated.result)
                if self._config.eval.decides and reached_goal(self._config, self.progress) == "solved":
                    self._folder.replace(self._folder.passed, evaluated.checkpoint)  # Training has moved on from it.
        if self._save_timer.is_due(now := time.monotonic()):
            self._report(None)  # First, so that the logs reach as far as the checkpoint.
            self._save()
            self._save_timer.saved(now, time.monotonic())
        self.report_if_due()

    def report_if_due(self) -> None:
        if time.monotonic() >= self._report_at:
            self._report(None)

    def roll_back(self, error: Diverged) -> dict[str, Tensor]:
        """Go back to the last checkpoint, and return its tensors. Raises RunError if that keeps happening."""
        now, frames = time.monotonic(), self._saved.progress.frames
        self._divergences = [(at, to) for at, to in self._divergences if to == frames or now - at < _RECENT]
        self._divergences.append((now, frames))
        if len(self._divergences) >= _MAX_DIVERGENCES:
            self._is_ruined = True
            remedy = "lower --optim.lr, or clip rewards with --loss.reward-clip, and start again with the same --run"
            raise RunError(f"training keeps diverging ({error}); {remedy}")
        log.warning("training has diverged (%s); going back to %s frames", error, format_count(frames))
        self._evaluator.close()
        vars(self.progress).update(vars(self._saved.progress))
        self._journal = self._rewound()
        self._best.forget_recent()
        return self._saved.tensors

    def fallen_from(self) -> Checkpoint | None:
        """If the run has fallen far from its best, save it and return that best."""
        if not self._best.is_far_above(self.progress):
            return None
        self._report(None)
        self._save()
        log.info("the score has fallen from %.4g; checking the weights that earned that", self._best.score)
        with contextlib.suppress(Damaged):
            return read_checkpoint(self._folder.best)
        return None

    def relabel(self, best: Checkpoint, score: float) -> None:
        self._best.keep(best, score)

    def finish(self, outcome: Outcome, about: dict[str, Any]) -> dict[str, Any]:
        """Write the last report, checkpoint and summary. Each is tried even if the one before fails."""
        try:
            try:
                self._report(outcome)
            finally:
                self._save(is_last=True)
        except BaseException:
            outcome = "failed"
            raise
        finally:
            names = *COUNTERS, "own_score", "eval_score", "bytes_received", "bytes_sent"
            scores = [score for score in (self._best.score, self.progress.own_score) if score is not None]
            summary = {"status": outcome, **{name: getattr(self.progress, name) for name in names}}
            summary |= {"best_score": max(scores, default=None), **about}
            if self._rounds:
                each, metrics = task_report(self._tasks, self.progress)
                summary["tasks"] = {name: status.model_dump() for name, status in each.items()}
                summary |= {name: value for name, value in metrics.items() if name.startswith("human_")}
            with self._folder.writing():
                self._folder.replace(self._folder.summary, json.dumps(summary, indent=2).encode() + b"\n")
        return summary

    def _rewound(self) -> Journal:
        self._rounds = Rounds(self._tasks, self.progress) if self._tasks.names[1:] else None
        with self._folder.writing():
            rewind(self._folder, self._saved)
            return Journal(self._folder, self._saved._replace(progress=self.progress))

    def _clocked(self) -> Progress:
        self.progress.seconds = round(self._before.seconds + time.monotonic() - self._began, 3)
        return self.progress

    def _save(self, is_last: bool = False) -> None:
        news = [(side.updates, side.own_score, side.eval_score) for side in (self.progress, self._saved.progress)]
        with self._folder.writing():
            if self._is_ruined:
                save_checkpoint(self._folder, self._saved)  # It may be the run's start, which no file holds.
            elif news[0] != news[1] or (is_last and self.progress.updates):  # So that it is as late as the logs.
                save_checkpoint(self._folder, checkpoint := self._sources.checkpoint().copy("cpu"))
                self._saved = checkpoint
            self._best.save(self._saved.tensors)

    def _report(self, outcome: Outcome | None) -> None:
        try:
            metrics = self._sources.metrics()
        except Diverged:
            if outcome is None:
                raise
            self._is_ruined, metrics = True, {}
        progress, fleet = self._clocked(), self._sources.fleet()
        progress.bytes_received = self._before.bytes_received + fleet.bytes_received
        progress.bytes_sent = self._before.bytes_sent + fleet.bytes_sent
        with self._folder.writing():
            status, row = self._journal.report(metrics, fleet, outcome)
        self._sources.show(status, progress)
        self._sources.hook(row)
        self._report_at = time.monotonic() + timeouts.REPORT_EVERY  # From now, or a slow callback would always be due.
