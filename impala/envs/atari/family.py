"""Atari as a family of envs."""

from typing import Any, cast

from impala.config.defaults import Layer
from impala.config.layers import validate
from impala.config.schema import AtariConfig, Config
from impala.envs.atari.ids import AtariId, parse_atari_id
from impala.envs.atari.single import AtariEnv
from impala.envs.atari.vector import AtariEnvs
from impala.envs.gym import GymEnvs
from impala.envs.gym_family import wrapped
from impala.errors import UsageError
from impala.spec import Reading
from impala.unroll import Envs

_VARIANTS = "mode", "difficulty"  # They are settings, but people know them as arguments of the env.


def identify(env: str) -> Layer | None:
    atari = parse_atari_id(env)
    return {"env": atari.name, "atari": {"frame_skip": atari.frame_skip, "sticky": atari.sticky}} if atari else None


def make_envs(config: Config, seeds: list[int], like: Reading) -> Envs:
    rom, settings, ram = _game(config)
    if ram or config.env_wrapper:
        return GymEnvs([make_env(config, None, like) for _ in seeds], config, seeds, like)
    envs = AtariEnvs(rom, settings, seeds, config.log_info, _is_shared(config, like))
    envs.spec = envs.spec.model_copy(update={"edition": 2 if config.env_args else 1})
    return envs


def make_env(config: Config, render_mode: str | None, like: Reading) -> Any:
    rom, settings, ram = _game(config)
    return wrapped(AtariEnv(rom, settings, render_mode, ram, _is_shared(config, like)), config)


def _is_shared(config: Config, like: Reading) -> bool:
    return like.tasks > 1 and config.atari.full_action_space


def _game(config: Config) -> tuple[str, AtariConfig, bool]:
    """Return the ROM, the settings, and whether the agent sees the RAM."""
    game, arguments = cast(AtariId, parse_atari_id(config.env)), dict(config.env_args)
    settings = config.atari.model_dump() | {name: arguments.pop(name) for name in _VARIANTS if name in arguments}
    ram = str(arguments.get("obs_type")).lower() == "ram"
    if unknown := [key for key in arguments if not (ram and key == "obs_type")]:
        known = "obs_type=ram, mode and difficulty; the --atari.* settings have the rest"
        raise UsageError(f"Atari takes no --env-arg {', '.join(unknown)}, but only {known}")
    return game.rom, validate(AtariConfig, settings, "atari"), ram or game.ram
