"""The logs, the charts and the status: what a run says of itself as it goes."""

import json
import logging
import math
import time
from pathlib import Path
from typing import Any

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint
from impala.config.defaults import flatten
from impala.envs.multitask import Tasks
from impala.metrics.aggregate import Tally
from impala.metrics.health import Health
from impala.metrics.task_scores import task_report
from impala.metrics.tensorboard import Dashboard
from impala.stats import COUNTERS, ActorBatchStats, Evaluation, FleetStatus, Outcome, Row, Status

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder, start: Checkpoint) -> None:
        config, spec, progress, _ = start
        self._reported_at = time.monotonic()
        self._folder, self._progress = folder, progress
        self._log_info, self._unchecked = config.log_info, set(config.log_info)
        self._dashboard = Dashboard(folder.tensorboard, progress.frames, flatten(config.model_dump(exclude_none=True)))
        self._charted_frames = progress.frames
        self._health = Health(config, spec, progress)
        self._tasks = Tasks(config.env) if spec.tasks > 1 else None
        self._total = Tally(self._reported_at)
        self._tallies: dict[str, Tally] = {}
        self._episodes: list[dict[str, Any]] = []

    def add(self, part: ActorBatchStats) -> None:
        infos = [self._named(values) for values in part.infos]
        if part.actor not in self._tallies:
            self._tallies[part.actor] = Tally(self._reported_at)
        self._tallies[part.actor].add(part, infos)
        self._total.add(part, infos)
        self._health.note(part)
        stamp = {"frames": self._progress.frames, "seconds": self._progress.seconds, "actor": part.actor}
        envs = [{"env": self._tasks.names[task]} for task in part.tasks] if self._tasks else [{}] * len(infos)
        for (score, length), info, env in zip(part.episodes, infos, envs, strict=True):
            self._episodes.append(stamp | env | {"score": score, "length": length} | ({"info": info} if info else {}))

    def add_evaluation(self, frames: int, result: Evaluation) -> None:
        stamp = {"frames": frames, "seconds": self._progress.seconds}
        _append(self._folder.evaluations, [stamp | result.model_dump(exclude_none=True)])
        each = {f"eval/task/{name}": own.mean for name, own in (result.tasks or {}).items()}
        self._dashboard.add_scalars(frames, {"eval/mean": result.mean, "eval/stderr": result.stderr} | each)

    def report(self, metrics: dict[str, float], fleet: FleetStatus, outcome: Outcome | None) -> tuple[Status, Row]:
        """Write all that has come since the last report."""
        now = self._reported_at = time.monotonic()
        progress, total = self._progress, self._total
        metrics |= total.drain(now) | {"frames_per_second": total.frames_per_second}
        metrics |= {"actors": sum(actor.alive for actor in fleet.actors)}
        metrics |= fleet.model_dump(include={"learner_wait", "actor_wait", "window"}, exclude_none=True)
        metrics |= {} if progress.score is None else {"score": progress.score}
        tasks, task_metrics = task_report(self._tasks, progress) if self._tasks else ({}, {})
        if tasks and progress.score is None:
            metrics.pop("score", None)  # It is a mean over episodes, of whichever tasks.
        metrics |= task_metrics

        self._tallies = {actor.name: self._tallies.get(actor.name) or Tally(now) for actor in fleet.actors}
        by_actor = {name: means for name, tally in self._tallies.items() if (means := tally.drain(now))}
        for actor, tally in zip(fleet.actors, self._tallies.values(), strict=True):
            actor.frames_per_second, actor.lag, actor.score = tally.frames_per_second, tally.lag, tally.score
            if outcome and actor.alive:
                actor.alive, actor.state = False, "gone"
        headline = dict(fleet) | {"frames_per_second": total.frames_per_second, "lag": total.lag, "time": time.time()}
        headline |= {"tasks": tasks} | {name: metrics.get(name) for name in ("human_median", "human_capped_mean")}
        status = Status(**headline, state=outcome or "running", frames=progress.frames, score=progress.score)
        row = {name: getattr(progress, name) for name in COUNTERS} | metrics
        status.health = self._health.diagnose(row)

        episodes, self._episodes = self._episodes, []
        _append(self._folder.episodes, episodes)
        _append(self._folder.metrics, [row])
        self._folder.replace(self._folder.status, status.model_dump_json(indent=2).encode(), durable=False)
        if progress.frames > self._charted_frames:
            self._charted_frames = progress.frames
            self._dashboard.add(progress.frames, metrics, by_actor)
        return status, row

    def _named(self, values: list[float]) -> dict[str, float]:
        named = {key: value for key, value in zip(self._log_info, values, strict=True) if math.isfinite(value)}
        for key in self._unchecked - named.keys():
            log.warning("an episode ended with no number under %r in its info; check --log-info", key)
        self._unchecked.clear()
        return named


def _append(path: Path, records: list[dict[str, Any]]) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))
