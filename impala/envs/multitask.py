"""The tasks of a run with several envs, and one score for them all.

atari57.csv has the usual scores of random play and of a human tester, as in baselines.yaml of
github.com/danijar/dreamerv3.
"""

import csv
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from statistics import fmean, median

from impala.errors import UsageError

ATARI57 = "atari57"
MAX_TASKS = 256

_NOT_THE_GAME = re.compile(r"^(ale_py:)?(ale/)?|(-ram)?(noframeskip|deterministic)?(-v\d+)?$|[_ -]")


@cache
def human_ranges() -> dict[str, tuple[float, float]]:
    """Map each of the 57 games' ROMs to its random and its human score."""
    rows = csv.DictReader((files("impala.envs.atari") / "atari57.csv").read_text("ascii").splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


def human_normalized(rom: str, score: float) -> float:
    """In percent: random play is 0, and the human 100."""
    random, human = human_ranges()[rom]
    return 100 * (score - random) / (human - random)


def task_names(env: str) -> list[str]:
    if env.lower() == ATARI57:
        return [f"ALE/{rom.title().replace('_', '')}-v5" for rom in human_ranges()]
    if not 1 <= len(names := [name.strip() for name in env.split(",") if name.strip()]) <= MAX_TASKS:
        raise UsageError(f"--env should name from 1 to {MAX_TASKS} envs, with commas between them")
    return names


class Tasks:
    def __init__(self, env: str) -> None:
        self.names = task_names(env)
        roms = {rom.replace("_", ""): rom for rom in human_ranges()}
        self._roms = {name: rom for name in self.names if (rom := roms.get(_NOT_THE_GAME.sub("", name.lower())))}

    def human(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {name: human_normalized(self._roms[name], score) for name, score in scores.items() if name in self._roms}

    def summary(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Over the Atari games among them, if there are any."""
        if not (shares := self.human(scores).values()):
            return {}
        return {"human_median": median(shares), "human_capped_mean": fmean(min(100, share) for share in shares)}

    def score(self, scores: Mapping[str, float]) -> float:
        """The mean over the tasks. If all are of the 57 games, it is of human-normalised scores, capped at 100."""
        is_atari = len(self._roms) == len(self.names)
        return self.summary(scores)["human_capped_mean"] if is_atari else fmean(scores.values())
