"""Converts the counters and scores of format 1."""

from pydantic import BaseModel, Field

from impala.config.schema import Config
from impala.envs.multitask import task_names
from impala.optim.schedules import learning_rate, warm_up_from
from impala.stats import Progress, ScoreSum, WarmUp

_SUDDEN_RISE = 1.2  # A resumed run was warmed up if its learning rate would have risen by more than this factor.


class OldProgress(BaseModel):
    """The progress of format 1. The first release wrote only the fields up to `eval_score`."""

    frames: int = 0
    seconds: float = 0.0
    updates: int = 0
    episodes: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    scores: list[float] = []  # Of the latest episodes; with several tasks, of the latest rounds of one episode each.
    window: int = Field(20, ge=1)
    eval_score: float | None = None

    own_score: float | None = None  # A measurement in checkpoints/, and an estimate in best.safetensors.
    lr: float | None = None  # Of the last update.
    rewarded: bool = True  # Where it is not recorded, assume what raises no false alarm about the run's health.
    opening: tuple[float, float] | None = None
    had_head_start: bool = True
    task_scores: dict[str, list[float]] = {}  # Empty if there is only one task.
    task_frames: dict[str, int] = {}

    @property
    def score(self) -> float | None:
        return sum(self.scores) / len(self.scores) if self.scores else None

    @property
    def full_score(self) -> float | None:
        """The training score, if it covers a whole window of episodes."""
        return self.score if len(self.scores) >= self.window else None

    @property
    def is_from_first_release(self) -> bool:
        return "own_score" not in self.model_fields_set

    @property
    def claimed_score(self) -> float | None:
        """The score that a release credited these weights with. The first had only the training score."""
        return self.full_score if self.is_from_first_release else self.own_score


def migrate_progress(old: OldProgress, config: Config, is_best_file: bool) -> Progress:
    names = task_names(config.env)
    has_one_task = len(names) == 1
    task_scores = {names[0]: old.scores} if has_one_task else old.task_scores
    was_measured = not is_best_file and not old.is_from_first_release
    return Progress(
        frames=old.frames,
        seconds=old.seconds,
        updates=old.updates,
        episodes=old.episodes,
        bytes_received=old.bytes_received,
        bytes_sent=old.bytes_sent,
        warm_up=_unfinished_warm_up(old, config),
        rewarded=old.rewarded,
        score=old.score,
        window=old.window,
        recent_scores={name: _one_sum_each(scores) for name, scores in task_scores.items() if scores},
        task_frames={names[0]: old.frames} if has_one_task else old.task_frames,
        opening=old.opening,
        had_head_start=old.had_head_start,
        eval_score=old.eval_score,
        own_score=old.own_score if was_measured else None,
        estimated_score=None if was_measured else old.claimed_score,
        solved_score=None if is_best_file else _solved_score(old, config),
    )


def _one_sum_each(scores: list[float]) -> tuple[ScoreSum, ...]:
    """Give each episode a sum of its own, so that they leave the window one at a time."""
    return tuple(ScoreSum.of([score]) for score in scores)


def _solved_score(old: OldProgress, config: Config) -> float | None:
    """Return the score for which the release called the run solved, if it did."""

    def reaches_goal(score: float | None) -> bool:
        return config.stop_at_score is not None and score is not None and score >= config.stop_at_score

    if config.eval.decides:
        return old.eval_score if reaches_goal(old.eval_score) else None
    return old.claimed_score if reaches_goal(old.claimed_score) and reaches_goal(old.full_score) else None


def _unfinished_warm_up(old: OldProgress, config: Config) -> WarmUp | None:
    """Format 1 recorded the last learning rate instead of a warm-up. One well below the schedule shows a warm-up."""
    if old.lr is None or old.frames == 0:
        return None
    if learning_rate(config, old.frames) <= _SUDDEN_RISE * old.lr:
        return None
    return warm_up_from(config, old.frames, old.lr)
