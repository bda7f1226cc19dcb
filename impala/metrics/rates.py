"""How often the latest episodes were successes, and how often the latest games against the reference were won."""

from collections import Counter, defaultdict, deque
from statistics import fmean

from impala.stats import GAME_WINDOW, ActorBatchStats

_SUCCESS_WINDOW = 100  # Episodes of each task.


class _Window:
    """Counts the values of at least `size` episodes. It drops whole parts of batches, which list them env by env."""

    def __init__(self, size: int) -> None:
        self.counts: Counter[int] = Counter()
        self._size = size
        self._parts: deque[Counter[int]] = deque()

    def add(self, values: list[int]) -> None:
        if not values:
            return
        self._parts.append(Counter(values))
        self.counts += self._parts[-1]
        while self.counts.total() - self._parts[0].total() >= self._size:
            self.counts -= self._parts.popleft()

    def share(self, value: int) -> float:
        return self.counts[value] / self.counts.total()


class Rates:
    def __init__(self) -> None:
        self._successes: defaultdict[int, _Window] = defaultdict(lambda: _Window(_SUCCESS_WINDOW))
        # An env may say nothing when it fails. So once a task has reported a success or a failure, silence is failure.
        self._tasks_that_report: set[int] = set()
        self._outcomes = _Window(GAME_WINDOW)

    def add(self, part: ActorBatchStats) -> None:
        successes: defaultdict[int, list[int]] = defaultdict(list)
        outcomes = []
        for env in part.envs:
            for episode in env.episodes:
                if not episode.is_scored:
                    continue
                successes[env.task].append(bool(episode.success))
                if episode.success is not None:
                    self._tasks_that_report.add(env.task)
                if episode.game and episode.game.opponent is not None:
                    outcomes.append(episode.game.outcome)
        for task, values in successes.items():
            self._successes[task].add(values)
        self._outcomes.add(outcomes)

    def metrics(self) -> dict[str, float]:
        """Return the rates that this run has. With several tasks, each that reports successes counts equally."""
        rates = {}
        if self._tasks_that_report:
            rates["success_rate"] = fmean(self._successes[task].share(True) for task in self._tasks_that_report)
        if self._outcomes.counts:
            for name, outcome in (("win_rate", 1), ("draw_rate", 0), ("loss_rate", -1)):
                rates[name] = self._outcomes.share(outcome)
        return rates
