"""The numbers that come with an episode's last row.

They are the values of `log_info`, then whether the episode was a success, and then the result of a game. NaN stands for
one that is unknown.
"""

import math
from collections.abc import Sequence

from impala.spec import EnvSpec
from impala.stats import Episode, GameResult

SUCCESS_KEYS = ("is_success", "success")
"""Where an env's info says whether an episode was a success."""


def added_infos(spec: EnvSpec) -> int:
    """Return how many numbers follow those of `log_info`. A built-in Atari game, which has no info, needs none."""
    if any(item.stacked for item in spec.inputs.values()):
        return 0
    return 1 + len(GameResult._fields) if spec.one_seat else 1


def read_episode(spec: EnvSpec, score: float, length: int, info: Sequence[float]) -> Episode:
    logged = len(info) - added_infos(spec)
    if not 0 <= logged < len(info):
        return Episode(score, length, info)
    success, *result = info[logged:]
    game = _read_result(spec, *result) if result else None
    return Episode(score, length, info[:logged], None if math.isnan(success) else success > 0, game)


def _read_result(spec: EnvSpec, seat: float, opponent: float, outcome: float) -> GameResult | None:
    """An actor may have sent anything here."""
    if not 0 <= seat < len(spec.agents) or outcome not in (-1, 0, 1):
        return None
    return GameResult(int(seat), int(opponent) if math.isfinite(opponent) else None, int(outcome))
