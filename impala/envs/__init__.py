"""From an env's name to a batch of running envs."""

from collections.abc import Callable
from functools import partial
from inspect import signature

import gymnasium
import numpy as np

from impala.config.schema import Config
from impala.envs.atari import AtariEnvs
from impala.envs.atari_ids import games, parse_atari_id
from impala.envs.atari_single import AtariEnv
from impala.envs.gym import Env, GymEnvs
from impala.errors import UsageError
from impala.layout import Layout
from impala.plugins import import_user_module
from impala.text import suggest
from impala.trajectory import Envs

gymnasium.register("impala/Waypoints-v0", "impala.envs.toys:Waypoints", max_episode_steps=101)
gymnasium.register("impala/Recall-v0", "impala.envs.toys:Recall")
gymnasium.register("impala/Rooms-v0", "impala.envs.toys:Rooms", max_episode_steps=50)
gymnasium.register("impala/Mario-v0", "impala.envs.mario:Mario")


def usual_name(env: str) -> str:
    """Spell an env the one way, so that a run resumes under any spelling."""
    atari = parse_atari_id(env)
    return atari.name if atari else _registered(env) or env


def make_envs(config: Config, count: int, seed: int) -> Envs:
    # Drawn rather than counted up, which would overlap with the next actor's; and they fit the emulator's int32.
    seeds = np.random.default_rng(seed).integers(2**31, size=count).tolist()
    atari = parse_atari_id(config.env)
    if atari is None:
        return GymEnvs(partial(_checked, _factory(config.env), config), seeds, config.log_info)
    if config.env_args:
        raise UsageError(f"Atari takes no --env-arg ({', '.join(config.env_args)}); use the --atari.* settings")
    return AtariEnvs(atari.rom, config.atari, seeds, config.log_info)


def make_env(config: Config, render_mode: str | None = None) -> Env:
    """Build one env, as a Gymnasium env."""
    if atari := parse_atari_id(config.env):
        return AtariEnv(atari.rom, config.atari, render_mode)
    factory = _factory(config.env)
    # A factory with no such argument may still return an env that renders.
    if render_mode and any(
        p.name == "render_mode" or p.kind == p.VAR_KEYWORD for p in signature(factory).parameters.values()
    ):
        config = config.model_copy(update={"env_args": config.env_args | {"render_mode": render_mode}})
    return _checked(factory, config)


def probe(config: Config) -> Layout:
    """Build one env to learn its layout."""
    try:
        envs = make_envs(config, 1, 0)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build env {config.env!r}: {type(error).__name__}: {error}") from error
    envs.close()
    return envs.layout


def _factory(env: str) -> Callable[..., object]:
    module_name, _, name = env.rpartition(":")
    choices = []
    if module_name:
        module = import_user_module(module_name)
        if callable(factory := getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
        choices = [key for key, value in vars(module).items() if callable(value)]

    known = _registered(name)
    if known is None:
        raise UsageError(f"unknown env {env!r}{suggest(name, [*choices, *gymnasium.registry, *games()])}")
    return partial(gymnasium.make, known, disable_env_checker=True)


def _registered(name: str) -> str | None:
    """Find a Gymnasium id in any case. Without a version, it is the latest."""
    by_name = {known.lower(): known for known in gymnasium.registry}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        by_name[spec.id.lower().removesuffix(f"-v{spec.version}")] = spec.id
    return name if name in gymnasium.registry else by_name.get(name.lower())


def _checked(factory: Callable[..., object], config: Config) -> Env:
    try:
        env = factory(**config.model_copy(deep=True).env_args)  # A copy each, for an env may mutate its arguments.
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"env {config.env!r} needs something that is not installed here: {error}") from error
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{config.env!r} returned {type(env).__name__}, and should return a gymnasium.Env")
    return env
