"""The plain records that pass from the learner to the run folder, and from there to people."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

Row = dict[str, Any]
"""A line of metrics.jsonl."""

MIN_WINDOW = 20
"""The fewest episodes that a full score is the mean of."""

GAME_WINDOW = 200
"""The same for games against an opponent, whose results say less each."""

# The numbers by which games name their opponent. Those from 0 up are the members of the pool.
RANDOM = -1
FIXED = -2  # Another run's policy, or a user's function.
SELF = -3

RATES = ("success_rate", "win_rate", "rating")
"""The metrics that the status and the summary repeat, for a run that has them."""

COUNTERS = ("frames", "seconds", "updates", "episodes", "score")
"""The keys that every line of metrics.jsonl opens with."""

_RESERVED_NAMES = {
    *COUNTERS,
    *RATES,
    "actor_wait",
    "actors",
    "draw_rate",
    "episode_length",
    "explained_variance",
    "frames_per_second",
    "grad_norm",
    "highest_action_probability",
    "human_capped_mean",
    "human_median",
    "lag",
    "learner_wait",
    "loss_rate",
    "lr",
    "window",
}
_RESERVED_GROUPS = ("time/", "info/", "task/")

Bottleneck = Literal["actors", "learner", "network", "lag window"]
ActorState = Literal["starting", "acting", "waiting", "stalled", "restarting", "failed", "gone"]
Outcome = Literal["finished", "solved", "stopped", "interrupted", "failed"]


class Ending(NamedTuple):
    """How a start of a run ended."""

    outcome: Outcome
    reason: str  # In words, for the summary and `impala status`.


def metric_name(name: str) -> str:
    """Return the name under which a loss's metric is logged, so that it cannot replace one of the run's own."""
    if name in _RESERVED_NAMES or str(name).startswith(_RESERVED_GROUPS):
        return f"loss/{name}"
    return name


class GameResult(NamedTuple):
    """How a game went for the seat that the policy took."""

    seat: int  # An index of the spec's `agents`.
    opponent: int | None  # Its number. With None, the other seats were the policy's partners.
    outcome: int  # 1 for a win, 0 for a draw and −1 for a loss.

    @property
    def opponent_name(self) -> str | None:
        if self.opponent is None:
            return None
        return {RANDOM: "random", FIXED: "fixed", SELF: "self"}.get(self.opponent, "pool")


def counts_in_score(opponent_name: object) -> bool:
    """Say whether an episode counts in the run's score. Games against opponents that improve with it say nothing."""
    return opponent_name not in ("self", "pool")


class Episode(NamedTuple):
    score: float  # The raw return.
    length: int  # In steps.
    info: Sequence[float] = ()  # The values of `log_info`, with NaN for any that the env did not give.
    success: bool | None = None  # As its last info said, if that did.
    game: GameResult | None = None

    @property
    def is_scored(self) -> bool:
        return self.game is None or counts_in_score(self.game.opponent_name)


class EnvStats(NamedTuple):
    """What one env played in one unroll."""

    env: int  # Its column among its actor's envs.
    task: int
    frames: int
    episodes: Sequence[Episode] = ()  # Those that ended in this unroll.


class ActorBatchStats(NamedTuple):
    """One actor's part of a batch. Its envs are in order, and a delivery may be split over two batches."""

    actor: str
    lag: float
    envs: Sequence[EnvStats]
    confidence: float | None = None  # The mean of the behaviour policy's highest action probability.
    rewarded: bool = False  # Whether any step had a reward.
    outlier: float = 0.0  # An observation that is far larger than those around it, if there was one.
    largest_reward: float = 0.0  # The largest absolute reward of any step.

    @property
    def frames(self) -> int:
        return sum(env.frames for env in self.envs)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for env in self.envs for episode in env.episodes]


class ScoreSum(NamedTuple):
    """The scores of some episodes, reduced to what their mean and deviation need."""

    episodes: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, scores: Sequence[float]) -> Self:
        return cls(len(scores), math.fsum(scores), math.fsum(score * score for score in scores))

    @classmethod
    def joined(cls, parts: Iterable["ScoreSum"]) -> Self:
        parts = list(parts)
        return cls(
            episodes=sum(part.episodes for part in parts),
            total=math.fsum(part.total for part in parts),
            squares=math.fsum(part.squares for part in parts),
        )

    @property
    def mean(self) -> float:
        return self.total / self.episodes

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0.0, self.squares / self.episodes - self.mean * self.mean))


class WarmUp(NamedTuple):
    """A linear rise from `lr` to the scheduled learning rate, which eases a resumed run into a longer schedule."""

    start: int  # In frames.
    length: int  # In frames.
    lr: float


@dataclass(frozen=True)
class Progress:
    """How far a run has come. Each checkpoint stores one."""

    frames: int = 0
    seconds: float = 0.0
    updates: int = 0  # Batches trained on.
    episodes: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    warm_up: WarmUp | None = None
    rewarded: bool = False  # Whether any step has had a reward.

    # The training score. It describes the weights that played the latest episodes, which are older than the newest.
    score: float | None = None
    window: int = MIN_WINDOW  # How many episodes of each task a full score covers, at least.
    # A sum for each of the latest batches in which an episode ended. `metrics/scores.py` describes the keys.
    recent_scores: Mapping[str, tuple[ScoreSum, ...]] = field(default_factory=dict)
    task_frames: Mapping[str, int] = field(default_factory=dict)
    opening: tuple[float, float] | None = None  # The mean and deviation of the run's first full score.
    had_head_start: bool = False  # Whether the agent had been trained before that score.

    eval_score: float | None = None  # The mean score of the latest evaluation that `eval.every` asked for.
    own_score: float | None = None  # What these very weights scored in an evaluation, if they have had one.
    estimated_score: float | None = None  # In best.safetensors, the training score for which it was chosen.
    solved_score: float | None = None  # What the weights that reached `stop_at_score` scored, once some have.


def is_solved(progress: Progress, goal: float | None) -> bool:
    """Say whether the run has shown that it holds `goal`. Raising the goal lets a solved run go on."""
    return goal is not None and progress.solved_score is not None and progress.solved_score >= goal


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
    refused: dict[str, int] = {}  # Refused messages by cause, since this start.
    dropped_unrolls: int = 0  # Those that were later than `fleet.max_lag`, since this start.
    steps_played: int = 0  # Env steps since this start, including those that are not yet trained on.
    bytes_received: int = 0  # Since this start.
    bytes_sent: int = 0


class TaskStatus(BaseModel):
    frames: int
    score: float | None
    human: float | None  # The human-normalised score of an Atari game, in percent.


class Status(FleetStatus):
    """The content of status.json."""

    time: float  # When it was written, as Unix time.
    state: Outcome | Literal["running", "not responding"]
    reason: str = ""  # Why the run ended, in words. It is empty while the run goes on.
    frames: int
    frames_per_second: float
    lag: float | None
    score: float | None
    success_rate: float | None = None
    win_rate: float | None = None  # Against the opponent that the score is measured against.
    rating: float | None = None
    health: str = ""  # What is wrong with the learning, and the remedy. It is empty if nothing is.
    tasks: dict[str, TaskStatus] = {}  # Empty if there is only one.
    human_median: float | None = None
    human_capped_mean: float | None = None


class Tally(BaseModel):
    wins: int
    draws: int
    losses: int


class Evaluation(BaseModel):
    """What frozen weights scored."""

    mean: float
    stderr: float  # The standard error of the mean; 0 for one episode.
    scores: list[float]
    lengths: list[int]
    capped: int  # Episodes that were cut short.
    success_rate: float | None = None  # If the env says whether an episode was a success.
    # For games against an opponent.
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    win_rate: float | None = None
    win_rate_interval: tuple[float, float] | None = None  # At 95%.
    seats: dict[str, Tally] | None = None  # By the agent whose seat the policy took.
    # With several tasks, `mean` is the one score for them all, and the lists above run through them in turn.
    tasks: "dict[str, Evaluation] | None" = None
    human: float | None = None
    human_median: float | None = None
    human_capped_mean: float | None = None
