"""The family of the built-in Atari games."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from impala.config.defaults import Layer
from impala.config.env_args import env_arguments
from impala.config.layers import validate
from impala.config.schema import AtariConfig, Config
from impala.envs.atari.emulator import INFO_KEYS
from impala.envs.atari.ids import parse_atari_id
from impala.envs.atari.single import AtariEnv
from impala.envs.atari.vector import AtariEnvs
from impala.envs.base import EnvBatch
from impala.envs.facts import EnvFacts, check_facts
from impala.envs.gym_family import apply_wrappers, fill_columns
from impala.errors import UsageError
from impala.spec import EnvSpec

# These are settings of the [atari] table, but people know them as arguments of the env.
_VARIANTS = ("mode", "difficulty")


class _Game(NamedTuple):
    rom: str
    settings: AtariConfig
    ram: bool  # Whether the agent sees the RAM instead of the screen.


def identify(env: str) -> Layer | None:
    """Return the settings that an Atari id implies, or None for any other env."""
    atari = parse_atari_id(env)
    if atari is None:
        return None
    return {"env": atari.name, "atari": {"frame_skip": atari.frame_skip, "sticky": atari.sticky}}


def is_native(config: Config) -> bool:
    """Say whether the env is a built-in game with no wrapper, whose screen `AtariEnvs` can give a frame at a time."""
    if parse_atari_id(config.env) is None:
        return False
    return not _game(config).ram and not config.env_wrapper


def native_spec(spec: EnvSpec) -> EnvSpec:
    """Turn the spec of a game that gives whole stacks into that of one whose frames the actor stacks."""
    screen = spec.inputs["observation"].model_copy(update={"stacked": True, "flipped": False})
    return spec.model_copy(update={"inputs": {"observation": screen}})


def make_env(config: Config, tasks: int, render_mode: str | None = None) -> Any:
    game = _game(config)
    if is_native(config):
        _check_log_info(config.log_info)
    env = AtariEnv(game.rom, game.settings, render_mode, game.ram, _shares_actions(config, tasks))
    return apply_wrappers(env, config)


def make_envs(config: Config, spec: EnvSpec, seeds: Sequence[int], render_mode: str | None = None) -> EnvBatch:
    is_stacked = any(item.stacked for item in spec.inputs.values())
    if not is_stacked:
        first = make_env(config, spec.tasks, render_mode)
        return fill_columns(first, lambda _: make_env(config, spec.tasks), config, spec, seeds)

    _check_log_info(config.log_info)
    game = _game(config)
    all_eighteen = _shares_actions(config, spec.tasks)
    envs = AtariEnvs(game.rom, game.settings, spec, seeds, config.log_info, all_eighteen)
    facts = EnvFacts(envs.observation_space, envs.action_space, atari_frame_skip=game.settings.frame_skip)
    check_facts(facts, spec, config.env)
    return envs


def _check_log_info(keys: Sequence[str]) -> None:
    for key in keys:
        if key not in INFO_KEYS:
            raise UsageError(f"Atari's info has no {key!r}; --log-info takes {', '.join(INFO_KEYS)}")


def _shares_actions(config: Config, tasks: int) -> bool:
    """Say whether the agent has all 18 actions, even in a game whose emulator offers fewer."""
    return tasks > 1 and config.atari.full_action_space


def _game(config: Config) -> _Game:
    atari = parse_atari_id(config.env)
    assert atari is not None
    arguments = env_arguments(config)
    settings = config.atari.model_dump()
    for name in _VARIANTS:
        if name in arguments:
            settings[name] = arguments.pop(name)
    wants_ram = str(arguments.get("obs_type")).lower() == "ram"
    if wants_ram:
        del arguments["obs_type"]
    if arguments:
        known = "obs_type=ram, mode and difficulty; the --atari.* settings have the rest"
        raise UsageError(f"Atari takes no --env-arg {', '.join(arguments)}, but only {known}")
    return _Game(atari.rom, validate(AtariConfig, settings, "atari"), wants_ram or atari.ram)
