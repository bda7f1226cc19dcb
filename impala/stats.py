"""The records that pass from the learner to the run folder, and from there to people."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

Row = dict[str, Any]  # A line of metrics.jsonl.

MIN_WINDOW = 20  # Episodes in a score.
COUNTERS = "frames", "seconds", "updates", "episodes", "score"  # What every line of metrics opens with.
_MEASURED = "lr", "grad_norm", "lag", "window", "actors", "learner_wait", "actor_wait", "frames_per_second"
_TAKEN = {*COUNTERS, *_MEASURED, "episode_length", "highest_action_probability", "explained_variance"}
_TAKEN |= {"human_median", "human_capped_mean"}

Bottleneck = Literal["actors", "learner", "network", "lag window"]
ActorState = Literal["starting", "acting", "waiting", "stalled", "restarting", "failed", "gone"]
Outcome = Literal["finished", "solved", "stopped", "interrupted", "failed"]


def metric_name(name: str) -> str:
    """Return what a loss's figure is logged as, so that it cannot replace one of the run's own."""
    return f"loss/{name}" if name in _TAKEN or str(name).startswith(("time/", "info/", "task/")) else name


class EnvStats(NamedTuple):
    """One unroll's part of a contribution."""

    env: int
    task: int
    frames: int
    episodes: int  # How many of the contribution's, which are in this order, are its own.


class ActorBatchStats(NamedTuple):
    """One actor's part of a batch."""

    actor: str
    frames: int
    lag: float
    confidence: float | None  # The mean of the behaviour policy's highest action probability.
    episodes: list[tuple[float, int]]  # Score and length.
    infos: list[list[float]]  # For each episode, its values of `log_info`.
    by_env: Sequence[EnvStats] = ()
    rewarded: bool = False  # Whether any step paid anything.
    outlier: float = 0.0  # An observation far beyond those around it, if there was one.

    @property
    def tasks(self) -> list[int]:
        """That of each episode."""
        return [share.task for share in self.by_env for _ in range(share.episodes)]


@dataclass
class Progress:
    """How far a run has come; saved in each checkpoint."""

    frames: int = 0
    seconds: float = 0.0
    updates: int = 0  # Batches trained on, which is also the weights' version.
    episodes: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    scores: list[float] = field(default_factory=list)  # Of the latest episodes, at most `window`.
    window: int = MIN_WINDOW
    eval_score: float | None = None  # The mean score of the latest evaluation.
    own_score: float | None = None  # What these very weights earned, where that is known. `score` is of older ones.
    lr: float | None = None  # Of the last update.
    rewarded: bool = False
    opening: tuple[float, float] | None = None  # The mean and deviation of the run's first window of scores.
    had_head_start: bool = False  # Whether the agent had been trained before that window.
    task_scores: dict[str, list[float]] = field(default_factory=dict)  # With several tasks, the latest of each.
    task_frames: dict[str, int] = field(default_factory=dict)

    @property
    def score(self) -> float | None:
        return sum(self.scores) / len(self.scores) if self.scores else None

    def add_batch(self, parts: list[ActorBatchStats], scores: list[float], window: int) -> None:
        self.updates += 1
        self.frames += sum(part.frames for part in parts)
        self.episodes += sum(len(part.episodes) for part in parts)
        self.scores, self.window = (self.scores + scores)[-window:], window
        self.own_score, self.rewarded = None, self.rewarded or any(part.rewarded for part in parts)
        if self.opening is None and len(self.scores) >= window:
            self.opening = fmean(self.scores), pstdev(self.scores)

    def has_reached(self, score: float | None) -> bool:
        """Say whether the mean over a full window of episodes is at least `score`."""
        return score is not None and len(self.scores) >= self.window and sum(self.scores) >= score * len(self.scores)


class ActorStatus(BaseModel):
    name: str
    alive: bool
    state: ActorState
    frames_per_second: float = 0.0
    lag: float | None = None
    score: float | None = None
    restarts: int = 0


class FleetStatus(BaseModel):
    actors: list[ActorStatus] = []
    bottleneck: Bottleneck = "actors"
    advice: str = ""
    learner_wait: float = 0.0  # The share of its time that the learner waited for unrolls.
    actor_wait: float = 0.0  # The share of their time that actors waited for grants and weights.
    window: float | None = None  # The batches that may be granted and not yet trained on.
    refused: dict[str, int] = {}  # By cause, in this start.
    dropped_unrolls: int = 0  # Later than `fleet.max_lag`, in this start.
    bytes_received: int = 0  # In this start.
    bytes_sent: int = 0


class TaskStatus(BaseModel):
    frames: int
    score: float | None
    human: float | None  # The human-normalised score of an Atari game, in percent.


class Status(FleetStatus):
    """The content of status.json."""

    time: float  # When it was written, as Unix time.
    state: Outcome | Literal["running", "not responding"]
    frames: int
    frames_per_second: float
    lag: float | None
    score: float | None
    health: str = ""  # What ails the learning, and the remedy; empty if nothing does.
    tasks: dict[str, TaskStatus] = {}  # Empty if there is only one.
    human_median: float | None = None
    human_capped_mean: float | None = None


class Evaluation(BaseModel):
    mean: float
    stderr: float  # Of the mean; 0 for one episode.
    scores: list[float]
    lengths: list[int]
    capped: int  # Episodes that were cut short.
    # With several tasks. `mean` is then the one score for them all, and the lists above run through them in turn.
    tasks: "dict[str, Evaluation] | None" = None
    human: float | None = None
    human_median: float | None = None
    human_capped_mean: float | None = None
