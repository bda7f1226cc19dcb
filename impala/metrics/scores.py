"""The training score: the mean return of the latest episodes that the actors have played.

A score covers whole deliveries. An actor lists its episodes env by env, so the last few alone would all come from its
last envs, which in a game are always the same players. With several tasks, each has a mean of its own, because a mean
over all episodes would be that of the task whose episodes are shortest. The same goes for the sub-envs of a vector env,
which may differ from each other, and which count equally here as they do in an evaluation.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from impala.config.schema import Config
from impala.envs.multitask import Tasks
from impala.spec import EnvSpec
from impala.stats import GAME_WINDOW, MIN_WINDOW, ActorBatchStats, EnvStats, Progress, ScoreSum, TaskStatus

RecentScores = Mapping[str, tuple[ScoreSum, ...]]
"""By task name, a sum for each of the latest batches in which one of its episodes ended.

For a vector env there is an entry for each column, whose number follows the name after a mark.
"""

_COLUMN_MARK = ","  # No task's name has one, because commas separate the tasks.


class WholeDeliveries:
    """Holds back the first part of a delivery that is split over batches, until its last part has come."""

    def __init__(self, envs: int) -> None:
        self._last_env = envs - 1
        self._held: dict[str, list[EnvStats]] = {}

    def add(self, parts: Iterable[ActorBatchStats]) -> list[EnvStats]:
        """Return the envs of every delivery that this batch completes."""
        complete = []
        for part in parts:
            envs = [*self._held.pop(part.actor, ()), *part.envs]
            if envs[-1].env == self._last_env:
                complete += envs
            else:
                self._held[part.actor] = envs
        return complete


def count_sub_envs(config: Config, spec: EnvSpec) -> int:
    """Return the number of an actor's columns if they are those of vector envs, and otherwise 0."""
    return config.fleet.envs if spec.is_vector else 0


def least_window(config: Config) -> int:
    return MIN_WINDOW if config.opponent == "none" else GAME_WINDOW


def scored_only(envs: Sequence[EnvStats]) -> list[EnvStats]:
    """Leave out the games against the policy itself and its earlier versions."""
    return [env._replace(episodes=[episode for episode in env.episodes if episode.is_scored]) for env in envs]


def with_batch(
    recent: RecentScores, envs: Sequence[EnvStats], tasks: Tasks, window: int, sub_envs: int, fewest_batches: int = 1
) -> RecentScores:
    """Add a batch's episodes, and drop the oldest batches for as long as `window` episodes of the task remain.

    `sub_envs` is from `count_sub_envs`.
    """
    new_scores = defaultdict(list)
    for env in envs:
        name = tasks.names[env.task]
        key = f"{name}{_COLUMN_MARK}{env.env}" if sub_envs else name
        for episode in env.episodes:
            new_scores[key].append(episode.score)
    if not new_scores:
        return recent

    updated = dict(recent)
    if sub_envs:
        window = math.ceil(window / max(1, sub_envs // len(tasks.names)))
        # A resumed run may hold the scores of columns that it no longer has, which nothing would ever replace.
        columns = {str(column) for column in range(sub_envs)}
        updated = {key: sums for key, sums in recent.items() if key.partition(_COLUMN_MARK)[2] in columns}
    for key, scores in new_scores.items():
        sums = [*recent.get(key, ()), ScoreSum.of(scores)]
        episodes = sum(batch.episodes for batch in sums)
        while len(sums) > fewest_batches and episodes - sums[0].episodes >= window:
            episodes -= sums.pop(0).episodes
        updated[key] = tuple(sums)
    return updated


def task_sums(recent: RecentScores) -> dict[str, ScoreSum]:
    """Return one sum for each task that has finished an episode."""
    by_task = defaultdict(list)
    for key, sums in recent.items():
        if sums:
            by_task[key.partition(_COLUMN_MARK)[0]].append(ScoreSum.joined(sums))
    return {name: _equally_weighted(columns) for name, columns in by_task.items()}


def _equally_weighted(columns: Sequence[ScoreSum]) -> ScoreSum:
    if len(columns) == 1:
        return columns[0]
    episodes = sum(column.episodes for column in columns)
    mean = fmean(column.mean for column in columns)
    mean_square = fmean(column.squares / column.episodes for column in columns)
    return ScoreSum(episodes, episodes * mean, episodes * mean_square)


def is_full(recent: RecentScores, window: int) -> bool:
    """Say whether enough episodes have ended for the score to be acted on."""
    return any(total.episodes >= window for total in task_sums(recent).values())


def overall_score(recent: RecentScores, tasks: Tasks, window: int) -> float | None:
    """Return the one score for all tasks, or None if it is too early for one.

    Once some task has a full window, any task that has yet to finish an episode is left out. It may never finish one.
    """
    means = {name: total.mean for name, total in task_sums(recent).items()}
    if len(means) < len(tasks.names) and not is_full(recent, window):
        return None
    if len(tasks.names) == 1:
        return means[tasks.names[0]]
    return tasks.score(means)


def score_deviation(recent: RecentScores, tasks: Tasks) -> float:
    """Return how far the score would move if every task's mean were off by the deviation of its episodes."""
    sums = task_sums(recent)
    if len(tasks.names) == 1:
        return sums[tasks.names[0]].deviation
    means = {name: total.mean for name, total in sums.items()}
    lowered = {name: total.mean - total.deviation for name, total in sums.items()}
    return tasks.score(means) - tasks.score(lowered)


def with_scores(
    progress: Progress,
    envs: Sequence[EnvStats],
    tasks: Tasks,
    envs_at_play: int,
    sub_envs: int = 0,
    least: int = MIN_WINDOW,
) -> Progress:
    """Return the progress with these envs' episodes in its score."""
    window = max(least, envs_at_play // len(tasks.names))
    recent = with_batch(progress.recent_scores, envs, tasks, window, sub_envs)
    score = overall_score(recent, tasks, window)
    opening = progress.opening
    if opening is None and score is not None and is_full(recent, window):
        opening = (score, score_deviation(recent, tasks))
    return replace(progress, score=score, window=window, recent_scores=recent, opening=opening)


def with_counts(progress: Progress, parts: Sequence[ActorBatchStats], tasks: Tasks) -> Progress:
    """Return the progress after one more update, on a batch that is made of these parts."""
    task_frames = Counter(progress.task_frames)
    frames = 0
    episodes = 0
    for part in parts:
        for env in part.envs:
            task_frames[tasks.names[env.task]] += env.frames
            frames += env.frames
            episodes += len(env.episodes)
    return replace(
        progress,
        updates=progress.updates + 1,
        frames=progress.frames + frames,
        episodes=progress.episodes + episodes,
        task_frames=dict(task_frames),
        rewarded=progress.rewarded or any(part.rewarded for part in parts),
        own_score=None,  # The weights have changed.
    )


def task_statuses(progress: Progress, tasks: Tasks) -> dict[str, TaskStatus]:
    """Describe each task of a run that has several."""
    if len(tasks.names) == 1:
        return {}
    means = {name: total.mean for name, total in task_sums(progress.recent_scores).items()}
    human = tasks.human(means)
    return {
        name: TaskStatus(frames=progress.task_frames.get(name, 0), score=means.get(name), human=human.get(name))
        for name in tasks.names
    }


def human_summary(progress: Progress, tasks: Tasks) -> dict[str, float]:
    """Return the human-normalised median and capped mean of a run that has several Atari games."""
    if len(tasks.names) == 1:
        return {}
    return tasks.summary({name: total.mean for name, total in task_sums(progress.recent_scores).items()})
