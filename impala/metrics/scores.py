"""The scores of a run with several tasks.

A mean over episodes would be that of the task whose episodes are shortest. So the run's score is taken over rounds: one
ends whenever every task has finished an episode since the last.
"""

from collections import Counter, defaultdict
from statistics import fmean

from impala.envs.multitask import Tasks
from impala.stats import MIN_WINDOW, ActorBatchStats, Progress, TaskStatus


class Rounds:
    def __init__(self, tasks: Tasks, progress: Progress) -> None:
        self._tasks, self._progress = tasks, progress
        self._open: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)

    def add(self, parts: list[ActorBatchStats]) -> list[ActorBatchStats]:
        """Note each task's share. Return the parts with rounds in the place of their episodes."""
        return [part._replace(episodes=self._add(part)) for part in parts]

    def _add(self, part: ActorBatchStats) -> list[tuple[float, int]]:
        names, progress, ended = self._tasks.names, self._progress, []
        frames, scores = Counter(progress.task_frames), dict(progress.task_scores)  # Checkpoints share the old ones.
        for share in part.by_env:
            frames[names[share.task]] += share.frames
        for task, episode in zip(part.tasks, part.episodes, strict=True):
            scores[names[task]] = [*scores.get(names[task], ()), episode[0]][-MIN_WINDOW:]
            self._open[names[task]].append(episode)
        progress.task_frames, progress.task_scores = dict(frames), scores
        if len(self._open) == len(names):
            count = min(map(len, self._open.values()))  # As many rounds as the slowest task has episodes.
            for turn in range(count):
                each = {name: fmean(score for score, _ in own[turn::count]) for name, own in self._open.items()}
                ended.append((self._tasks.score(each), max(own[turn][1] for own in self._open.values())))
            self._open.clear()
        return ended


def task_report(tasks: Tasks, progress: Progress) -> tuple[dict[str, TaskStatus], dict[str, float]]:
    """Return each task's status, and the same as figures for the metrics, with the summary of any Atari games."""
    scores = {name: fmean(progress.task_scores[name]) for name in tasks.names if name in progress.task_scores}
    human, frames = tasks.human(scores), progress.task_frames
    statuses = {
        name: TaskStatus(frames=frames.get(name, 0), score=scores.get(name), human=human.get(name))
        for name in tasks.names
    }
    metrics = {f"task/{key}/{name}": v for name, status in statuses.items() for key, v in status if v is not None}
    return statuses, metrics | tasks.summary(scores)
