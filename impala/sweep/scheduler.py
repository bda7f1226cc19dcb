"""The one scheduler: it runs a strategy's assignments, as many at once as there is room for."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tomli_w

from impala.checkpoints.folder import RunFolder
from impala.config.schema import Config
from impala.sweep.job import Job, Report, Runner, log_path
from impala.sweep.ranking import describe_score, describe_settings
from impala.sweep.secrets import with_variables_read
from impala.sweep.state import CURVE_POINTS, SweepState, Trial
from impala.sweep.strategy import Assignment, Strategy
from impala.system import timeouts
from impala.system.processes import StopSignals

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_HANG_MARGIN = 10.0  # Seconds.
_COMPILING_SECONDS = 600.0  # A run writes no status while torch.compile works.


class Placement(NamedTuple):
    """Where trials run: on this machine, or on a Ray cluster."""

    new_runner: Callable[[], Runner]
    capacity: Callable[[], int]  # How many can run at once. A cluster's may change.


class TrialOptions(NamedTuple):
    """What all trials of this start share, besides their settings."""

    config: Config  # Of any one point, for the defaults.
    device: str
    trust: bool  # Whether the user gave --trust. What their command names needs none.


@dataclass
class _Running:
    trial: Trial
    runner: Runner
    is_pruned: bool = False

    def prune(self) -> None:
        """Ask the job to stop. The trial counts as pruned once it has, unless it finishes first."""
        self.is_pruned = True
        self.runner.stop()


class Scheduler:
    def __init__(self, state: SweepState, strategy: Strategy, placement: Placement, options: TrialOptions) -> None:
        self._state = state
        self._strategy = strategy
        self._placement = placement
        self._options = options
        self._running: list[_Running] = []
        self._idle: list[Runner] = []  # Those whose job paused.
        self._has_changes = False
        self._ended = sum(trial.is_done for trial in state.trials)
        self._log_at = time.monotonic() + timeouts.PLAIN_LINE_EVERY

    def run(self) -> None:
        """Train until the strategy has nothing more. On a signal, the trials are saved and `Interrupted` is raised."""
        with StopSignals() as signals, RunFolder(self._state.folder).writing():
            try:
                while not signals.received():
                    self._start_trials()
                    if not self._running:
                        return
                    time.sleep(_POLL_SECONDS)
                    for running in list(self._running):
                        self._poll(running)
                    self._log_progress()
            finally:
                self._shut_down()

    def _start_trials(self) -> None:
        assignments = []
        for _ in range(self._placement.capacity() - len(self._running)):
            assignment = self._strategy.ask()
            if assignment is None:
                break
            assignment.trial.start()
            assignments.append(assignment)
            self._has_changes = True

        if self._has_changes and self._state.is_save_due():
            self._state.save()
            self._has_changes = False
        for assignment in assignments:
            runner = self._idle.pop() if self._idle else self._placement.new_runner()
            self._running.append(_Running(assignment.trial, runner))
            runner.start(self._job(assignment))

    def _job(self, assignment: Assignment) -> Job:
        trial = assignment.trial
        config = self._options.config
        # A serial run rebuilds a hung env by itself after this timeout, so wait for that, and for the new env.
        restart_timeout = trial.settings.get("fleet.restart_timeout", config.fleet.restart_timeout)
        hang_after = 2 * restart_timeout + _HANG_MARGIN
        if trial.settings.get("model.compile", config.model.compile):
            hang_after += _COMPILING_SECONDS
        return Job(
            settings=tomli_w.dumps(with_variables_read(self._state.layer(trial))),
            run=Path(trial.run),
            device=self._options.device,
            trust=self._options.trust,
            hang_after=hang_after,
            pause_at=assignment.pause_at,
            adopt=assignment.adopt,
        )

    def _poll(self, running: _Running) -> None:
        report = running.runner.report()
        self._extend_curve(running.trial, report)
        if report.is_over:
            self._conclude(running, report)
        elif not running.is_pruned and self._strategy.should_prune(running.trial):
            running.prune()

    def _extend_curve(self, trial: Trial, report: Report) -> None:
        frames = trial.settings.get("frames", self._options.config.frames)
        trial.note_progress(report.score, tenths=CURVE_POINTS * report.frames // frames)

    def _conclude(self, running: _Running, report: Report) -> None:
        trial = running.trial
        if report.error is None:
            _note_summary(trial, report.is_paused)
        elif running.is_pruned:
            trial.prune()
        else:
            trial.fail(report.error)

        self._running.remove(running)
        self._has_changes = True
        if report.is_paused:
            self._idle.append(running.runner)
        else:
            running.runner.close()
            self._ended += 1
            _log_ending(trial)
        self._strategy.tell(trial)

    def _log_progress(self) -> None:
        if time.monotonic() < self._log_at:
            return
        self._log_at = time.monotonic() + timeouts.PLAIN_LINE_EVERY
        trials = [running.trial for running in self._running]
        shares = ", ".join(f"{trial.name} at {len(trial.curve) / CURVE_POINTS:.0%}" for trial in trials)
        log.info("%d of %d trials have ended; running: %.200s", self._ended, self._strategy.total, shares)

    def _shut_down(self) -> None:
        for running in self._running:
            running.runner.stop()  # All of them first, so that they save at the same time.
            running.trial.interrupt()
        for running in self._running:
            running.runner.close()
        for runner in self._idle:
            runner.close()
        self._state.save()


def _note_summary(trial: Trial, is_paused: bool) -> None:
    summary = json.loads(RunFolder(Path(trial.run)).summary.read_bytes())
    if is_paused:
        trial.pause(summary["score"])
    else:
        # A trial that has used up its --max-time has finished too.
        trial.finish(summary["score"], is_solved=summary["status"] == "solved")


def _log_ending(trial: Trial) -> None:
    who = f"trial {trial.name} ({describe_settings(trial.settings)}, seed {trial.seed})"
    if trial.status == "failed":
        log.warning("%s has failed: %s; see %s", who, trial.error, log_path(Path(trial.run)))
    else:
        log.info("%s is %s: %s", who, trial.status, describe_score(trial.score))
