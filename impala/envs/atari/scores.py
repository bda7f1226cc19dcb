"""Human-normalised scores of the 57 usual Atari games.

atari57.csv has the usual scores of random play and of a human tester, as in baselines.yaml of
github.com/danijar/dreamerv3.
"""

import csv
import re
from functools import cache
from importlib.resources import files

# What an id holds besides the letters of the game's name.
_NOT_THE_GAME = re.compile(r"^(ale_py:)?(ale/)?|(-ram)?(noframeskip|deterministic)?(-v\d+)?$|[_ -]")


@cache
def human_ranges() -> dict[str, tuple[float, float]]:
    """Map the ROM of each of the 57 games to its random score and its human score."""
    text = (files("impala.envs.atari") / "atari57.csv").read_text("ascii")
    rows = csv.DictReader(text.splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


def human_normalized(rom: str, score: float) -> float:
    """Return the score in percent, where random play is 0 and the human is 100."""
    random, human = human_ranges()[rom]
    return 100 * (score - random) / (human - random)


def find_rom(env: str) -> str | None:
    """Return the ROM of an id, or None unless it is one of the 57 games. This does not load the emulator."""
    roms = {rom.replace("_", ""): rom for rom in human_ranges()}
    return roms.get(_NOT_THE_GAME.sub("", env.lower()))
