"""Keeps a run's progress, says when it is over, and writes it all down."""

import json
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from impala.config.layers import to_toml
from impala.config.schema import Config
from impala.config.units import format_count
from impala.layout import Layout
from impala.report import MIN_WINDOW, Contribution, FleetStatus, Outcome, Progress, Status
from impala.run.checkpoints import Checkpoint, save_checkpoint, set_aside_later_checkpoints
from impala.run.dashboard import Dashboard
from impala.run.evaluator import Evaluator, Verdict
from impala.run.folder import RunFolder
from impala.run.logs import append_lines, rewind_lines
from impala.run.save_timer import SaveTimer
from impala.run.tally import Tally

log = logging.getLogger(__name__)

REPORT_EVERY = 2.0  # Seconds.
_COUNTERS = "frames", "seconds", "updates", "episodes", "score"


class Sources(NamedTuple):
    """What a recorder asks of the rest of the learner."""

    tensors: Callable[[], dict[str, Tensor]]
    figures: Callable[[], dict[str, float]]  # Since the last call.
    fleet: Callable[[], FleetStatus]
    is_interrupted: Callable[[], bool]
    show: Callable[[Status, Progress], None]
    evaluator: Evaluator


class Recorder:
    def __init__(
        self, folder: RunFolder, config: Config, layout: Layout, progress: Progress, sources: Sources, began: float
    ) -> None:
        """Take over the folder at `progress`. `began` is the command's start, by `time.monotonic`."""
        self.progress = progress
        self.is_interrupted = sources.is_interrupted
        self._folder = folder
        self._config = config
        self._layout = layout
        self._sources = sources
        self._began = began
        self._before = Progress(**vars(progress))  # The counters of earlier starts.
        self._reported_at = now = time.monotonic()
        self._save_timer = SaveTimer(config.checkpoint_every, now)
        self._saved_updates = progress.updates
        self._charted_frames = progress.frames
        self._total = Tally(now)
        self._tallies: dict[str, Tally] = {}
        self._info_to_check = set(config.log_info)
        self._episodes: list[dict[str, Any]] = []

        with folder.writing():
            folder.checkpoints.mkdir(exist_ok=True)
            set_aside_later_checkpoints(folder, progress.frames)
            text = to_toml(config).encode()
            if folder.config.exists() and (earlier := folder.config.read_bytes()) != text:
                folder.aside(folder.config.name).write_bytes(earlier)
            folder.replace(folder.config, text)
            for path in (folder.summary, folder.passed):
                if path.exists() and not reached_goal(config, progress):
                    path.replace(folder.aside(path.name))
            for path in (folder.metrics, folder.episodes, folder.evaluations):
                rewind_lines(folder, path, progress)
            self._dashboard = Dashboard(folder, progress.frames)

    def outcome(self) -> Outcome | None:
        """Say how the run has ended, if it has."""
        if goal := reached_goal(self._config, self.progress):
            return goal
        if self.is_interrupted():
            return "interrupted"
        limit = self._config.max_time
        return "finished" if limit is not None and time.monotonic() - self._began >= limit else None

    def record_batch(self, parts: list[Contribution], actors: int) -> None:
        progress = self._clocked()
        progress.window = max(MIN_WINDOW, actors * self._config.fleet.envs)
        progress.updates += 1
        progress.frames += sum(part.frames for part in parts)
        for part in parts:
            infos = [self._named(values) for values in part.infos]
            self._total.add(part, infos)
            if part.actor not in self._tallies:
                self._tallies[part.actor] = Tally(self._reported_at)
            self._tallies[part.actor].add(part, infos)
            stamp = {"frames": progress.frames, "seconds": progress.seconds, "actor": part.actor}
            for (score, length), info in zip(part.episodes, infos, strict=True):
                self._episodes.append(stamp | {"score": score, "length": length} | ({"info": info} if info else {}))
            progress.scores += [score for score, _ in part.episodes]
            progress.episodes += len(part.episodes)
        del progress.scores[: -progress.window]

    def keep_up(self) -> None:
        """Write whatever is due. Call it between updates."""
        with self._folder.writing():
            if verdict := self._sources.evaluator.tend(self.progress.frames, self._checkpoint):
                self._record_evaluation(verdict)
        if self._save_timer.is_due(now := time.monotonic()):
            self._report(None)  # First, so that the logs reach as far as the checkpoint.
            self._save()
            self._save_timer.saved(now, time.monotonic())
        self.report_if_due()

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
            names = *_COUNTERS, "eval_score", "bytes_received", "bytes_sent"
            summary = {"status": outcome, **{name: getattr(self.progress, name) for name in names}, **about}
            with self._folder.writing():
                self._folder.replace(self._folder.summary, json.dumps(summary, indent=2).encode() + b"\n")
        return summary

    def _named(self, values: list[float]) -> dict[str, float]:
        named = {key: value for key, value in zip(self._config.log_info, values, strict=True) if math.isfinite(value)}
        for key in self._info_to_check - named.keys():
            log.warning("an episode ended with no number under %r in its info; check --log-info", key)
        self._info_to_check.clear()
        return named

    def _clocked(self) -> Progress:
        self.progress.seconds = round(self._before.seconds + time.monotonic() - self._began, 3)
        return self.progress

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._config, self._layout, self.progress, self._sources.tensors())

    def _record_evaluation(self, verdict: Verdict) -> None:
        frames, result, checkpoint = verdict
        self.progress.eval_score = result.mean
        self._saved_updates = -1  # The newest checkpoint lacks this result, even if no batch comes after it.
        append_lines(self._folder.evaluations, [{"frames": frames, "seconds": self._clocked().seconds, **dict(result)}])
        self._dashboard.add_scalars(frames, {"eval/mean": result.mean, "eval/stderr": result.stderr})
        log.info("evaluation at %s frames: %.4g ± %.2g", format_count(frames), result.mean, result.stderr)
        if self._config.eval.decides and reached_goal(self._config, self.progress) == "solved":
            self._folder.replace(self._folder.passed, checkpoint)  # Training has moved on from these weights.

    def _save(self) -> None:
        if self.progress.updates > self._saved_updates:
            with self._folder.writing():
                save_checkpoint(self._folder, self._checkpoint())
            self._saved_updates = self.progress.updates

    def report_if_due(self) -> None:
        if time.monotonic() - self._reported_at >= REPORT_EVERY:
            self._report(None)

    def _report(self, outcome: Outcome | None) -> None:
        figures = self._sources.figures()  # First, for it raises if training has gone wrong.
        now = self._reported_at = time.monotonic()
        progress, fleet = self._clocked(), self._sources.fleet()
        progress.bytes_received = self._before.bytes_received + fleet.bytes_received
        progress.bytes_sent = self._before.bytes_sent + fleet.bytes_sent
        alive = sum(actor.alive for actor in fleet.actors)

        self._tallies = {actor.name: self._tallies.get(actor.name) or Tally(now) for actor in fleet.actors}
        by_actor = {name: means for name, tally in self._tallies.items() if (means := tally.drain(now))}
        for actor in fleet.actors:
            tally = self._tallies[actor.name]
            actor.frames_per_second, actor.lag, actor.score = tally.frames_per_second, tally.lag, tally.score
            if outcome and actor.alive:
                actor.alive, actor.state = False, "gone"

        figures |= self._total.drain(now)
        figures |= {"frames_per_second": self._total.frames_per_second, "actors": alive}
        figures |= {"learner_wait": fleet.learner_wait, "actor_wait": fleet.actor_wait}
        figures |= {} if fleet.window is None else {"window": fleet.window}
        figures |= {} if progress.score is None else {"score": progress.score}
        counters = {name: getattr(progress, name) for name in _COUNTERS}
        status = Status(
            **dict(fleet),
            time=time.time(),
            state=outcome or "running",
            frames=progress.frames,
            frames_per_second=self._total.frames_per_second,
            lag=self._total.lag,
            score=progress.score,
        )

        episodes, self._episodes = self._episodes, []
        with self._folder.writing():
            append_lines(self._folder.episodes, episodes)
            append_lines(self._folder.metrics, [counters | figures])
            self._folder.replace(self._folder.status, status.model_dump_json(indent=2).encode(), durable=False)
            if progress.frames > self._charted_frames:
                self._charted_frames = progress.frames
                self._dashboard.add(progress.frames, figures, by_actor)
        self._sources.show(status, progress)


def reached_goal(config: Config, progress: Progress) -> Outcome | None:
    goal, evaluated = config.stop_at_score, progress.eval_score
    passed = goal is not None and evaluated is not None and evaluated >= goal
    if passed if config.eval.decides else progress.has_reached(goal):
        return "solved"
    return "finished" if progress.frames >= config.frames else None
