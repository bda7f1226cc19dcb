"""Writes what a run says about itself as it goes: the three logs, TensorBoard's charts and status.json."""

import json
import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import flatten
from impala.config.schema import Config
from impala.config.secrets import redacted
from impala.envs.multitask import Tasks
from impala.metrics.aggregate import Aggregate, named_info
from impala.metrics.health import Health
from impala.metrics.rates import Rates
from impala.metrics.scores import human_summary, task_statuses
from impala.metrics.tensorboard import TensorBoard
from impala.spec import EnvSpec
from impala.stats import (
    COUNTERS,
    RATES,
    ActorBatchStats,
    ActorStatus,
    Ending,
    Episode,
    Evaluation,
    FleetStatus,
    Progress,
    Row,
    Status,
)

log = logging.getLogger(__name__)


class Report(NamedTuple):
    status: Status
    row: Row | None  # None until this start's first update, so that every row has the loss's metrics.


class Logger:
    """Appends to a run's logs, which must end at `progress`."""

    def __init__(self, folder: RunFolder, config: Config, spec: EnvSpec, progress: Progress) -> None:
        self._folder = folder
        self._tasks = Tasks(config.env)
        self._agents = spec.agents
        self._info_keys = config.log_info
        self._has_checked_info = False
        self._health = Health(config, spec, progress)
        self._rates = Rates()

        settings = flatten(redacted(config).model_dump(exclude_none=True))
        self._tensorboard = TensorBoard(folder.tensorboard, progress.frames, settings)
        self._charted_frames = progress.frames

        self._reported_at = time.monotonic()
        self._all_actors = Aggregate(self._reported_at, self._info_keys)
        self._by_actor: dict[str, Aggregate] = {}
        self._episodes: list[Row] = []  # Those that are not yet written.
        self._latest_metrics: dict[str, float] = {}
        self._last_status: Status | None = None

    def add(self, part: ActorBatchStats, progress: Progress) -> None:
        """Note one actor's part of the batch that has brought the run to `progress`."""
        if part.actor not in self._by_actor:
            self._by_actor[part.actor] = Aggregate(self._reported_at, self._info_keys)
        self._by_actor[part.actor].add(part)
        self._all_actors.add(part)
        self._health.note(part)
        self._rates.add(part)

        for env in part.envs:
            if not env.episodes:
                continue
            origin: Row = {"frames": progress.frames, "seconds": progress.seconds, "actor": part.actor}
            if len(self._tasks.names) > 1:
                origin["env"] = self._tasks.names[env.task]
            if self._agents:
                origin["agent"] = self._agents[env.env % len(self._agents)]
            for episode in env.episodes:
                row = origin | self._describe(episode)
                info = named_info(self._info_keys, episode.info)
                if info:
                    row["info"] = info
                self._warn_of_missing_info(info)
                self._episodes.append(row)

    def add_evaluation(self, frames: int, seconds: float, result: Evaluation) -> None:
        """Log an evaluation of the weights that the run had at `frames`."""
        row = {"frames": frames, "seconds": seconds} | result.model_dump(exclude_none=True)
        _append(self._folder.evaluations, [row])
        scalars = {"eval/mean": result.mean, "eval/stderr": result.stderr}
        for name, task_result in (result.tasks or {}).items():
            scalars[f"eval/task/{name}"] = task_result.mean
        for name, rate in result.model_dump(include=set(RATES), exclude_none=True).items():
            scalars[f"eval/{name}"] = rate
        self._tensorboard.add_scalars(frames, scalars)

    def rates(self) -> dict[str, float]:
        """Return the latest success rate, win rate and rating, as far as the run has them."""
        return {name: self._latest_metrics[name] for name in RATES if name in self._latest_metrics}

    def report(
        self,
        progress: Progress,
        loss_metrics: dict[str, float],
        time_shares: dict[str, float],
        fleet: FleetStatus,
        ending: Ending | None,
    ) -> Report:
        """Write all that has come since the last report. `loss_metrics` is empty if there was no update."""
        now = time.monotonic()
        self._reported_at = now
        metrics = loss_metrics | time_shares | self._fleet_metrics(fleet, now) | self._task_metrics(progress)
        metrics |= self._rates.metrics()
        metrics.pop("score", None)  # The run's score, and not the mean since the last report, goes by that name.
        if progress.score is not None:
            metrics["score"] = progress.score

        self._by_actor = {
            actor.name: self._by_actor.get(actor.name) or Aggregate(now, self._info_keys) for actor in fleet.actors
        }
        actor_metrics = {name: aggregate.drain(now) for name, aggregate in self._by_actor.items()}
        health = self._health.diagnose(progress, metrics)

        _append(self._folder.episodes, self._episodes)
        self._episodes = []
        row = None
        if loss_metrics or self._latest_metrics:
            # A row repeats the latest value of whatever has no new one, so that a reader can rely on its keys.
            self._latest_metrics |= metrics
            row = {name: getattr(progress, name) for name in COUNTERS} | self._latest_metrics
            _append(self._folder.metrics, [row])
        status = self._status(progress, fleet, health, ending)
        self._write_status(status)
        if progress.frames > self._charted_frames:
            self._charted_frames = progress.frames
            self._tensorboard.add(progress.frames, metrics, actor_metrics)
        return Report(status, row)

    def repeat_status(self) -> Status | None:
        """Write the last status again with a new time, so that the learner is not taken for dead."""
        if self._last_status is not None:
            self._write_status(self._last_status.model_copy(update={"time": time.time()}))
        return self._last_status

    def _describe(self, episode: Episode) -> Row:
        row: Row = {"score": episode.score, "length": episode.length}
        if episode.success is not None:
            row["success"] = episode.success
        game = episode.game
        if game is not None:
            row["agent"] = self._agents[game.seat]
            if game.opponent is not None:
                row |= {"opponent": game.opponent_name, "outcome": game.outcome}
        return row

    def _write_status(self, status: Status) -> None:
        self._last_status = status
        self._folder.replace(self._folder.status, status.model_dump_json(indent=2).encode(), durable=False)

    def _fleet_metrics(self, fleet: FleetStatus, now: float) -> dict[str, float]:
        metrics = self._all_actors.drain(now)
        metrics["frames_per_second"] = self._all_actors.frames_per_second
        metrics["actors"] = sum(actor.alive for actor in fleet.actors)
        metrics["learner_wait"] = fleet.learner_wait
        metrics["actor_wait"] = fleet.actor_wait
        if fleet.window is not None:
            metrics["window"] = fleet.window
        return metrics

    def _task_metrics(self, progress: Progress) -> dict[str, float]:
        metrics = human_summary(progress, self._tasks)
        for name, status in task_statuses(progress, self._tasks).items():
            for key, value in status.model_dump(exclude_none=True).items():
                metrics[f"task/{key}/{name}"] = value
        return metrics

    def _status(self, progress: Progress, fleet: FleetStatus, health: str, ending: Ending | None) -> Status:
        fields: dict[str, Any] = dict(fleet)
        fields["actors"] = [self._actor_status(actor, ending) for actor in fleet.actors]
        fields |= human_summary(progress, self._tasks) | self.rates()
        return Status(
            **fields,
            time=time.time(),
            state=ending.outcome if ending else "running",
            reason=ending.reason if ending else "",
            frames=progress.frames,
            frames_per_second=self._all_actors.frames_per_second,
            lag=self._all_actors.lag,
            score=progress.score,
            health=health,
            tasks=task_statuses(progress, self._tasks),
        )

    def _actor_status(self, actor: ActorStatus, ending: Ending | None) -> ActorStatus:
        played = self._by_actor[actor.name]
        known: dict[str, Any] = {
            "frames_per_second": played.frames_per_second,
            "lag": played.lag,
            "score": played.score,
        }
        if ending and actor.alive:
            known |= {"alive": False, "state": "gone"}
        return actor.model_copy(update=known)

    def _warn_of_missing_info(self, info: dict[str, float]) -> None:
        """Only the first episode is checked, which is enough to catch a misspelled key."""
        if self._has_checked_info:
            return
        self._has_checked_info = True
        for key in self._info_keys:
            if key not in info:
                log.warning("an episode ended with no number under %r in its info; check --log-info", key)


def _append(path: Path, rows: list[Row]) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))
