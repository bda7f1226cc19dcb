"""The tasks of a run with several envs, and one score for them all."""

from collections.abc import Mapping
from statistics import fmean, median

from impala.envs.atari.scores import find_rom, human_normalized, human_ranges
from impala.errors import UsageError

ATARI57 = "atari57"
MAX_TASKS = 256


def task_names(env: str) -> list[str]:
    """Split the `env` setting into the names of its tasks."""
    if env.lower() == ATARI57:
        return [f"ALE/{rom.title().replace('_', '')}-v5" for rom in human_ranges()]
    names = [name.strip() for name in env.split(",") if name.strip()]
    if not 1 <= len(names) <= MAX_TASKS:
        raise UsageError(f"--env should name from 1 to {MAX_TASKS} envs, with commas between them")
    return names


class Tasks:
    """Turns the raw scores of a run's tasks, by name, into scores that can be compared."""

    def __init__(self, env: str) -> None:
        self.names = task_names(env)
        self._roms: dict[str, str] = {}
        for name in self.names:
            rom = find_rom(name)
            if rom is not None:
                self._roms[name] = rom

    def human(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Return the human-normalised score of each task that is one of the 57 Atari games."""
        return {name: human_normalized(self._roms[name], score) for name, score in scores.items() if name in self._roms}

    def summary(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Return the median and the capped mean of the human-normalised scores, if there are any."""
        percentages = self.human(scores).values()
        if not percentages:
            return {}
        capped = [min(100, percentage) for percentage in percentages]
        return {"human_median": median(percentages), "human_capped_mean": fmean(capped)}

    def score(self, scores: Mapping[str, float]) -> float:
        """Return the mean over the tasks. If all are of the 57 games, it is the capped, human-normalised mean."""
        if len(self._roms) == len(self.names):
            return self.summary(scores)["human_capped_mean"]
        return fmean(scores.values())
