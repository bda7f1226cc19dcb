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
    if match is None or _is_another_packages_id(env):
        return None
    letters = re.sub(r"[_ -]", "", match["game"])
    game = {name.lower(): name for name in games()}.get(letters)
    if game is None:
        return None

    rom = games()[game]
    ram = bool(match["ram"])
    name = f"{game}-ram" if ram else game
    variant = match["variant"]
    usual_version = "5" if match["namespace"] and not variant else "4"
    version = match["version"] or usual_version
    sticky = 0.0 if version == "4" else 0.25

    remedy = f"use {name}NoFrameskip-v4, or ALE/{name}-v5 for sticky actions"
    if version == "5" and not variant:
        return AtariId(f"ALE/{name}-v5", rom, 4, sticky, ram)
    if version not in ("0", "4"):
        raise UsageError(f"env {env!r} does not exist; {remedy}")
    if variant == "deterministic":
        # With a skip of 4, the lasers of Space Invaders are invisible, so these ids use 3 for it.
        frame_skip = 3 if rom == "space_invaders" else 4
        return AtariId(f"{name}Deterministic-v{version}", rom, frame_skip, sticky, ram)
    if variant or not match["version"]:
        return AtariId(f"{name}NoFrameskip-v{version}", rom, 4, sticky, ram)
    raise UsageError(f"env {env!r} skips a random number of frames, which is not supported; {remedy}")


def _is_another_packages_id(env: str) -> bool:
    """Gymnasium's Blackjack-v1, for one, is not the Atari game of that name."""
    return env in gymnasium.registry and "ale_py" not in str(gymnasium.registry[env].entry_point)
