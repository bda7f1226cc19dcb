"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846).

The members train in stages, each in its own run folder. Once all have ended a stage, the worse half take the weights
and the settings of members of the better half, and perturb those settings.

Each stage starts new episodes. So if a member ends none in a stage, nobody is replaced, and later stages are longer.
"""

import json
import logging
import math
import random
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Any

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import Layer
from impala.errors import UsageError
from impala.stats import MIN_WINDOW, counts_in_score
from impala.sweep.ranking import describe_score, describe_settings
from impala.sweep.space import Dimension, Settings, checked_value
from impala.sweep.state import Ancestor, SweepState, Trial
from impala.sweep.strategy import Assignment, Strategy

log = logging.getLogger(__name__)

STAGES = 20
_FACTORS = (2.0, 0.5)
_LEAPS = (0.1, 1, 1, 1, 10)  # Some numbers also leap, because far from good values a small step shows no gain.
_NEAR_ONE = ("loss.discount", "loss.lam")  # For these, the distance from 1 is what is scaled.
_EPISODE_BYTES = 2**20  # The most of episodes.jsonl that a stage's score is taken from.

# The settings and tables that weights depend on, or that would make the members' scores mean different things.
_FIXED = {
    "env",
    "env_args",
    "env_wrapper",
    "env_ignore",
    "opponent",
    "env_max_length",
    "atari",
    "algo",
    "curiosity",
    "frames",
    "model",
    "optim.name",
}


def check_population(space: list[Dimension], size: int) -> None:
    for dimension in space:
        table = dimension.key.partition(".")[0]
        if dimension.key in _FIXED or table in _FIXED:
            problem = f"pbt copies weights between trials, so it cannot vary {dimension.key}"
            raise UsageError(f"{problem}; use --method grid or tpe")
    if size < 2:
        raise UsageError("pbt needs at least two trials; give more values, or --seeds")


class Population(Strategy):
    """Trains the grid as one population, for `frames` each."""

    def __init__(
        self, state: SweepState, space: list[Dimension], points: list[Settings], seeds: range, frames: int
    ) -> None:
        self._state = state
        self._space = space
        self._seed = seeds[0]
        self._frames = frames
        if not state.trials:
            for settings in points:
                for seed in seeds:
                    state.add_point(settings, [seed])  # A point each, because their settings soon differ.
        self.total = len(state.trials)

        for trial in state.trials:
            if not trial.is_done:
                trial.requeue()
        self._waiting = deque(self._behind()) if state.stage else deque[Trial]()
        self._running = 0

    def ask(self) -> Assignment | None:
        if not self._waiting and not self._running:
            self._begin_next_stage()
        if not self._waiting:
            return None
        trial = self._waiting.popleft()
        self._running += 1
        pause_at = max(self._end_of(self._state.stage), _frames_of(trial) + 1)
        return Assignment(trial, pause_at if pause_at < self._frames else None, _adopted_checkpoint(trial))

    def tell(self, trial: Trial) -> None:
        self._running -= 1
        if trial.status == "failed":
            return
        origin = f", from {Path(trial.lineage[-1].run).name}" if trial.lineage and _has_copied(trial) else ""
        ended = _ended_stage(trial)
        trial.end_stage(ended)
        who = f"trial {trial.name}{origin} ({describe_settings(trial.settings)})"
        log.info("stage %d of %d: %s has %s", self._state.stage, STAGES, who, describe_score(ended.score))

    def _members(self) -> list[Trial]:
        """List the trials that have neither ended nor failed."""
        return [trial for trial in self._state.trials if trial.status == "waiting"]

    def _end_of(self, stage: int) -> int:
        return math.ceil(stage * self._frames / STAGES)

    def _behind(self) -> list[Trial]:
        """List the members that have yet to end the stage that is under way."""
        stage = self._state.stage
        if stage == STAGES:
            return self._members()
        return [trial for trial in self._members() if _frames_of(trial) < self._end_of(stage) or _has_copied(trial)]

    def _begin_next_stage(self) -> None:
        members = self._members()
        if not members:
            return
        if self._state.stage:
            self._select(members)

        # A batch can be longer than a stage, so skip the stages that would end too soon.
        earliest_end = min(_frames_of(trial) for trial in members) + 1
        earliest_end += 2 * max(_longest_unscored_stage(trial) for trial in members)
        stage = self._state.stage + 1
        while stage < STAGES and self._end_of(stage) < earliest_end:
            stage += 1
        self._state.begin_stage(stage)
        self._waiting += self._behind()

    def _select(self, members: list[Trial]) -> None:
        """Let the worse half copy the better half. No run is changed yet, so this can be repeated after a kill."""
        generator = random.Random(f"{self._seed} {self._state.stage}")
        ranked = sorted(members, key=_stage_score, reverse=True)
        half = len(ranked) // 2
        if _stage_score(ranked[-1]) == -math.inf:
            half = 0  # A member with no score may be the best, as when good play makes episodes long.
        better = ranked[:half]
        worse = ranked[len(ranked) - half :]

        folder = RunFolder(self._state.folder)
        with folder.writing():
            for trial in members:
                _adopted_checkpoint(trial).unlink(missing_ok=True)
            # The checkpoint is copied, because its owner trains on and deletes its older ones.
            parents = [generator.choice(better) for _ in worse]
            for trial, parent in zip(worse, parents, strict=True):
                newest = RunFolder(Path(parent.run)).checkpoint_paths()[-1]
                folder.replace(_adopted_checkpoint(trial), newest.read_bytes())

        for trial, parent in zip(worse, parents, strict=True):
            settings = perturb(parent.settings, self._space, self._state.base, generator)
            trial.descend_from(parent, settings)


def perturb(settings: Settings, space: list[Dimension], base: Layer, generator: random.Random) -> Settings:
    """Scale each fraction and range, even beyond the values that were given. Move any other setting to a neighbour."""
    perturbed = dict(settings)
    for dimension in space:
        value = settings[dimension.key]
        if dimension.is_range or all(isinstance(listed, float) for listed in dimension.values):
            candidate = _scaled(dimension.key, value, generator.choice(_FACTORS) * generator.choice(_LEAPS))
        else:
            candidate = _neighbour(dimension.values, value, generator)
        try:
            checked_value(dimension.key, candidate, base)
        except UsageError:
            continue  # A run would refuse it, so the parent's value stays.
        perturbed[dimension.key] = candidate
    return perturbed


def _scaled(key: str, value: float, factor: float) -> float:
    if key in _NEAR_ONE:
        return round(1 - (1 - value) * factor, 9)
    if isinstance(value, int):
        return int(value * factor)
    return float(f"{value * factor:.6g}")


def _neighbour(values: list[Any], value: Any, generator: random.Random) -> Any:
    index = values.index(value)
    neighbours = values[max(0, index - 1) : index] + values[index + 1 : index + 2]
    return generator.choice(neighbours or [value])


def _adopted_checkpoint(trial: Trial) -> Path:
    return Path(f"{trial.run}.adopted.safetensors")


def _has_copied(trial: Trial) -> bool:
    """Say whether the trial has taken another's weights, and has not ended a stage with them yet."""
    return trial.lineage is not None and len(trial.lineage) > 0 and trial.lineage[-1].run != trial.run


def _frames_of(trial: Trial) -> int:
    return trial.lineage[-1].frames if trial.lineage else 0


def _stage_score(trial: Trial) -> float:
    if not trial.lineage or trial.lineage[-1].score is None:
        return -math.inf
    return trial.lineage[-1].score


def _longest_unscored_stage(trial: Trial) -> int:
    """Return its length in frames, or 0 if every stage had a score."""
    longest = 0
    began = 0
    for stage in trial.lineage or []:
        if stage.score is None:
            longest = max(longest, stage.frames - began)
        began = stage.frames
    return longest


def _ended_stage(trial: Trial) -> Ancestor:
    """Score the stage by all its episodes if they outnumber a score's window, because selection on few is luck."""
    folder = RunFolder(Path(trial.run))
    summary = json.loads(folder.summary.read_bytes())
    scores = _episode_scores(folder, after_frames=_frames_of(trial))
    has_one_task = "tasks" not in summary  # The raw scores of several tasks have no meaningful mean.
    if not scores:
        score = None  # The run's score is from earlier stages.
    elif has_one_task and len(scores) > MIN_WINDOW:
        score = fmean(scores)
    else:
        score = summary["score"]
    return Ancestor(run=trial.run, frames=summary["frames"], settings=trial.settings, score=score)


def _episode_scores(folder: RunFolder, after_frames: int) -> list[float]:
    with folder.episodes.open("rb") as file:
        start = folder.episodes.stat().st_size - _EPISODE_BYTES
        if start > 0:
            file.seek(start)
            file.readline()  # The rest of a line.
        episodes = [json.loads(line) for line in file if line.strip()]
    scored = [episode for episode in episodes if counts_in_score(episode.get("opponent"))]
    return [episode["score"] for episode in scored if episode["frames"] > after_frames]
