"""Any Gymnasium id or module:factory, as a family of envs."""

import re
from collections.abc import Callable
from functools import partial
from inspect import signature

import gymnasium

from impala.config.defaults import Layer
from impala.config.schema import Config
from impala.envs.atari_ids import games
from impala.envs.gym import Env, GymEnvs
from impala.errors import UsageError
from impala.plugins import import_user_module
from impala.text import suggest

gymnasium.register("impala/Waypoints-v0", "impala.envs.toys:Waypoints", max_episode_steps=101)
gymnasium.register("impala/Recall-v0", "impala.envs.toys:Recall")
gymnasium.register("impala/Rooms-v0", "impala.envs.toys:Rooms", max_episode_steps=50)
gymnasium.register("impala/Mario-v0", "impala.envs.mario:Mario")


def identify(env: str) -> Layer:
    return {"env": _registered(env) or env}


def make_envs(config: Config, seeds: list[int]) -> GymEnvs:
    return GymEnvs(partial(_checked, _factory(config.env), config), seeds, config.log_info)


def make_env(config: Config, render_mode: str | None) -> Env:
    factory = _factory(config.env)
    # A factory with no such argument may still return an env that renders.
    taken = signature(factory).parameters.values() if render_mode else ()
    if any(parameter.name == "render_mode" or parameter.kind == parameter.VAR_KEYWORD for parameter in taken):
        config = config.model_copy(update={"env_args": config.env_args | {"render_mode": render_mode}})
    return _checked(factory, config)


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
        package = re.match(r"[A-Za-z]\w*(?=[-/].*-v\d+$)", name)
        example = f"{package[0].lower() if package else 'package'}:{name}"
        hint = "" if module_name else f". If a package registers it, name that too, as in {example}"
        near = suggest(name, [*choices, *gymnasium.registry, *games()])
        raise UsageError(f"unknown env {env!r}{near}{hint}".replace("?.", "?"))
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
