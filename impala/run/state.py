"""The one owner of a run's progress. It passes that to the logger, the checkpoints and the evaluations."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint
from impala.checkpoints.rewind import rewind
from impala.checkpoints.rollback import Rollback
from impala.checkpoints.save_timer import SaveTimer
from impala.envs.multitask import Tasks
from impala.errors import Diverged, RunError
from impala.evaluation.evaluator import Evaluator
from impala.evaluation.schedule import EvaluationSchedule, Verdict
from impala.learner.data.buffer import Batch
from impala.learner.divergence import check_sound
from impala.learner.interface import LearnerState
from impala.learner.metric_sums import MetricSums
from impala.metrics.logger import Logger
from impala.metrics.scores import WholeDeliveries, count_sub_envs, least_window, scored_only, with_counts, with_scores
from impala.run.stopping import INTERRUPTED, PAUSED, Limits, reached_goal
from impala.run.summary import Summary, write_summary
from impala.stats import Ending, FleetStatus, Progress, Row, Status
from impala.system import timeouts


class Sources(NamedTuple):
    """What a run reads from the rest of the learner."""

    state: Callable[[], LearnerState]
    fleet: Callable[[], FleetStatus]
    time_shares: Callable[[], dict[str, float]]


class Outputs(NamedTuple):
    """Where reports go, besides the run folder."""

    show: Callable[[Status, Progress], None]
    row_readers: Sequence[Callable[[Row], None]]
    status_readers: Sequence[Callable[[Status], None]] = ()  # They get whatever status.json gets.


class Run:
    def __init__(
        self,
        folder: RunFolder,
        start: Checkpoint,
        limits: Limits,
        sources: Sources,
        outputs: Outputs,
        evaluator: Evaluator,
    ) -> None:
        """Take over the folder, and set aside whatever it holds that is later than `start`."""
        self._folder = folder
        self._config = start.config
        self._spec = start.spec
        self._tasks = Tasks(start.config.env)
        self._limits = limits
        self._sources = sources
        self._outputs = outputs

        self._progress = start.progress
        self._earlier = start.progress  # Its seconds and bytes are those of the earlier starts.
        self._ending: Ending | None = None
        self._metrics = MetricSums()  # Since the last report.
        self._deliveries = WholeDeliveries(start.config.fleet.envs)
        self._is_training = True  # The clock stops for the last evaluations.
        self._has_diverged = False  # Whether the live weights must not be saved.

        self._rollback = Rollback(folder, start)
        self._logger = self._rewind()
        self._evaluations = EvaluationSchedule(start.config, start.spec, folder, evaluator, self._live)
        self._save_timer = SaveTimer(start.config.checkpoint_every, time.monotonic())
        self._report_at = time.monotonic() + timeouts.REPORT_EVERY

    @property
    def progress(self) -> Progress:
        return self._progress

    def is_over(self) -> bool:
        self._ending = reached_goal(self._config, self._progress) or self._limits.reached(self._progress)
        return self._ending is not None

    def record(self, batch: Batch, metrics: MetricSums) -> None:
        """Count a batch that has been trained on."""
        self._metrics += metrics
        self._update_clock()
        envs = scored_only(self._deliveries.add(batch.stats))
        envs_at_play = batch.actors * self._config.fleet.envs
        self._progress = with_counts(self._progress, batch.stats, self._tasks)
        sub_envs = count_sub_envs(self._config, self._spec)
        window = least_window(self._config)
        self._progress = with_scores(self._progress, envs, self._tasks, envs_at_play, sub_envs, window)
        self._evaluations.note_batch(envs, batch.lag, envs_at_play, self._progress)
        for part in batch.stats:
            self._logger.add(part, self._progress)

    def heartbeat(self) -> bool:
        """Report if that is due, and say whether a signal has come. Long work calls this as it goes."""
        if time.monotonic() >= self._report_at:
            self._report()
        return self._limits.is_interrupted()

    def do_what_is_due(self) -> None:
        """Evaluate, save and report, if it is time to. Call this between updates."""
        with self._folder.writing():
            verdict = self._evaluations.advance(self._progress, self.heartbeat)
            self._take(verdict)
        now = time.monotonic()
        if self._save_timer.is_due(now):
            self._report()  # This comes first, so that the logs reach as far as the checkpoint.
            self._save()
            self._save_timer.saved(now, time.monotonic())
        self.heartbeat()

    def check_for_divergence(self) -> None:
        """Wait for the device, and raise Diverged if the updates since the last report have gone wrong."""
        self._checked_means()

    def roll_back(self, error: Diverged) -> LearnerState:
        """Go back to the last checkpoint, and return its state. Raises RunError if that keeps happening."""
        self._has_diverged = True
        checkpoint = self._rollback.go_back(error)
        self._has_diverged = False
        self._progress = checkpoint.progress
        self._metrics = MetricSums()
        self._deliveries = WholeDeliveries(self._config.fleet.envs)
        self._evaluations.go_back()
        self._logger = self._rewind()
        return checkpoint.state

    def conclude(self, before_evaluating: Callable[[], None] | None = None) -> Ending:
        """Once the loop has ended, make the last evaluations, and return how the run has ended."""
        ending = self._ending or INTERRUPTED
        if ending.outcome == "stopped" and not self._progress.frames:
            raise RunError("the time ran out before anything was trained; see the actors, or raise --max-time")
        if ending in (INTERRUPTED, PAUSED):
            return ending
        self._report()
        self._is_training = False
        self._save()  # The evaluations take a while, and nothing that was trained should depend on them.
        if before_evaluating:
            before_evaluating()
        with self._folder.writing():
            self._take(self._evaluations.finish(self._progress, self._show_life))
        return reached_goal(self._config, self._progress) or ending

    def close(self, ending: Ending, about: Summary) -> Summary:
        """Write the last report, checkpoint and summary. Each is tried even if the one before it fails."""
        try:
            try:
                self._evaluations.cancel()
                self._report(ending)
            finally:
                self._save(is_last=True)
        except BaseException:
            ending = Ending("failed", "its last report or checkpoint could not be written")
            raise
        finally:
            scores = {
                "own_score": self._evaluations.own_score(self._progress),
                "best_score": self._evaluations.best_score,
                **self._logger.rates(),
            }
            summary = write_summary(self._folder, ending, self._progress, self._tasks, scores | about)
        return summary

    def _show_life(self) -> bool:
        """Take the place of `heartbeat` once training is over, when only the status needs to stay fresh."""
        if time.monotonic() >= self._report_at:
            status = self._logger.repeat_status()
            if status is not None:
                self._share(status)
            self._report_at = time.monotonic() + timeouts.REPORT_EVERY
        return self._limits.is_interrupted()

    def _share(self, status: Status) -> None:
        for read in self._outputs.status_readers:
            read(status)

    def _live(self) -> Checkpoint:
        return Checkpoint(self._config, self._spec, self._progress, self._sources.state())

    def _take(self, verdict: Verdict) -> None:
        if verdict.periodic is not None:
            self._update_clock()
            self._progress = replace(self._progress, eval_score=verdict.periodic.mean)
            self._logger.add_evaluation(verdict.frames, self._progress.seconds, verdict.periodic)
        if verdict.solved_score is not None:
            self._progress = replace(self._progress, solved_score=verdict.solved_score)

    def _rewind(self) -> Logger:
        with self._folder.writing():
            rewind(self._folder, self._rollback.last)
            return Logger(self._folder, self._config, self._spec, self._progress)

    def _update_clock(self) -> None:
        if self._is_training:
            seconds = self._earlier.seconds + time.monotonic() - self._limits.began
            self._progress = replace(self._progress, seconds=round(seconds, 3))

    def _checked_means(self) -> dict[str, float]:
        means = self._metrics.means()
        if means:
            state = self._sources.state()
            check_sound(state.tensors, state.roles.bounded)
            if self._config.opponent == "pool" and state.pool is not None:
                means["rating"] = state.pool.rating
        return means

    def _save(self, is_last: bool = False) -> None:
        saved = self._rollback.last
        with self._folder.writing():
            if self._has_diverged:
                self._rollback.save(saved)  # It may be the run's start, which no file holds yet.
            elif self._progress.updates > saved.progress.updates:
                self._rollback.save(self._live())
            elif is_last and self._progress.updates and self._progress != saved.progress:
                self._rollback.save(self._live())  # So that the checkpoint is as late as the logs.
            self._evaluations.save_best()

    def _report(self, ending: Ending | None = None) -> None:
        try:
            means = self._checked_means()
        except Diverged:
            if ending is None:
                raise
            self._has_diverged = True
            means = {}
        self._metrics = MetricSums()

        fleet = self._sources.fleet()
        self._update_clock()
        self._progress = replace(
            self._progress,
            bytes_received=self._earlier.bytes_received + fleet.bytes_received,
            bytes_sent=self._earlier.bytes_sent + fleet.bytes_sent,
        )
        with self._folder.writing():
            report = self._logger.report(self._progress, means, self._sources.time_shares(), fleet, ending)
        self._outputs.show(report.status, self._progress)
        self._share(report.status)
        if report.row is not None:
            for read in self._outputs.row_readers:
                read(report.row)
        # The interval counts from now, because a slow callback would otherwise always be due.
        self._report_at = time.monotonic() + timeouts.REPORT_EVERY
