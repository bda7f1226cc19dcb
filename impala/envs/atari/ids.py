"""The many spellings of an Atari game, and the emulator settings that each implies."""

import re
from functools import cache
from typing import NamedTuple

import ale_py
import gymnasium

from impala.errors import UsageError

gymnasium.register_envs(ale_py)

_ID = re.compile(
    r"(?:ale_py:)?(?P<namespace>ale/)?(?P<game>[\w -]+?)(?P<ram>-ram)?"
    r"(?P<variant>noframeskip|deterministic)?(?:-v(?P<version>\d+))?"
)


class AtariId(NamedTuple):
    name: str  # The usual spelling.
    rom: str
    frame_skip: int
    sticky: float
    ram: bool = False


@cache
def games() -> dict[str, str]:
    """Map each game's name to its ROM. The wheel has other ROMs too, and loading one of those ends the process."""
    specs = [spec for spec in gymnasium.registry.values() if spec.namespace == "ALE" and spec.version == 5]
    return {spec.name: spec.kwargs["game"] for spec in specs}


def parse_atari_id(env: str) -> AtariId | None:
    """Return None for anything that is not an Atari game. A bare name means the game's NoFrameskip-v4."""
    match = _ID.fullmatch(env.lower())
    if match is None or (env in gymnasium.registry and "ale_py" not in str(gymnasium.registry[env].entry_point)):
        return None
    letters = re.sub(r"[_ -]", "", match["game"])
    game = next((name for name in games() if name.lower() == letters), None)
    if game is None:
        return None

    rom, variant, ram = games()[game], match["variant"], bool(match["ram"])
    version = match["version"] or ("5" if match["namespace"] and not variant else "4")
    sticky, game = 0.0 if version == "4" else 0.25, game + "-ram" * ram
    if version == "5" and not variant:
        return AtariId(f"ALE/{game}-v5", rom, 4, sticky, ram)
    if version in ("0", "4") and variant == "deterministic":
        # With a skip of 4, Space Invaders' lasers are invisible; these ids used 3 for it.
        return AtariId(f"{game}Deterministic-v{version}", rom, 3 if rom == "space_invaders" else 4, sticky, ram)
    if version in ("0", "4") and (variant or not match["version"]):
        return AtariId(f"{game}NoFrameskip-v{version}", rom, 4, sticky, ram)
    why = "skips a random number of frames, which is not supported" if version in ("0", "4") else "does not exist"
    raise UsageError(f"env {env!r} {why}; use {game}NoFrameskip-v4, or ALE/{game}-v5 for sticky actions")
