"""Any Gymnasium id or module:factory, as a family of envs. A factory may return a vector env, or a parallel one."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from impala.config.defaults import Layer
from impala.config.schema import Config
from impala.envs.atari.ids import games
from impala.envs.gym import GymEnvs, close
from impala.envs.joined import Joined
from impala.envs.pettingzoo import ParallelEnvs, is_pettingzoo
from impala.envs.step_buffer import time_limit
from impala.envs.vector import VectorEnvs, columns_each
from impala.errors import UsageError
from impala.spec import Reading
from impala.system.plugins import choose, import_user_module
from impala.system.text import suggest
from impala.unroll import Envs, Step

Group = VectorEnvs | ParallelEnvs

gymnasium.register("impala/Waypoints-v0", "impala.envs.toys:Waypoints", max_episode_steps=101)
gymnasium.register("impala/Recall-v0", "impala.envs.toys:Recall")
gymnasium.register("impala/Rooms-v0", "impala.envs.toys:Rooms", max_episode_steps=50)
gymnasium.register("impala/Mario-v0", "impala.envs.mario:Mario")


def identify(env: str) -> Layer:
    return {"env": _registered(env) or env}


def make_envs(config: Config, seeds: list[int], like: Reading) -> Envs:
    factory, count = find_factory(config.env), len(seeds)
    is_sized = "num_envs" in _parameters(factory) and "num_envs" not in config.env_args
    first = _build(factory, config, seeds[0], count // like.group)
    with contextlib.ExitStack() as on_error:
        on_error.callback(close, first)
        if (group := as_group(first, config, seeds[0], like)) is None:
            envs: Envs = GymEnvs([first, *(_build(factory, config, seed) for seed in seeds[1:])], config, seeds, like)
        else:
            least = columns_each(first) if is_sized and isinstance(group, VectorEnvs) else group.width
            group.spec = group.spec.model_copy(update={"group": least, "edition": 2})
            others = [as_group(_build(factory, config, s), config, s, like) for s in seeds[group.width :: group.width]]
            blank = Step.blank(group.spec, count, len(config.log_info))
            envs = Joined([group, *filter(None, others)], group.width, blank, group.spec) if others else group
        envs.spec = envs.spec.model_copy(update={"time_limit": time_limit(first)})
        on_error.pop_all()
    return envs


def make_env(config: Config, render_mode: str | None, like: Reading) -> Any:
    factory = find_factory(config.env)
    # A factory with no such argument may still return an env that renders.
    taken = _parameters(factory).values() if render_mode else ()
    if any(parameter.name == "render_mode" or parameter.kind == parameter.VAR_KEYWORD for parameter in taken):
        config = config.model_copy(update={"env_args": config.env_args | {"render_mode": render_mode}})
    return _build(factory, config, seed=0)


def as_group(env: Any, config: Config, seed: int, like: Reading) -> Group | None:
    """Return None for a plain env."""
    if isinstance(env, VectorEnv):
        return VectorEnvs(env, config, seed, like)
    return ParallelEnvs(env, config, seed, like) if is_pettingzoo(env, "ParallelEnv") else None


def wrapped(env: object, config: Config) -> Any:
    _check_kind(env, config.env)
    for name in config.env_wrapper:
        if ":" not in name or not callable(wrapper := choose("env_wrapper", name, {})):
            raise UsageError(f"--env-wrapper {name!r} should be the module:name of something to call with the env")
        _check_kind(env := wrapper(env), name)
    return env


def _parameters(factory: Callable[..., object]) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # A class that is written in C may not say.
        return dict(signature(factory).parameters)
    return {}


def find_factory(env: str) -> Callable[..., object]:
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


def _build(factory: Callable[..., object], config: Config, seed: int, count: int = 1) -> Any:
    offered = {"num_envs": max(1, count), "seed": seed} if "num_envs" in (taken := _parameters(factory)) else {}
    own = config.model_copy(deep=True).env_args  # A copy each, for an env may mutate its arguments.
    try:
        return wrapped(factory(**{key: value for key, value in offered.items() if key in taken} | own), config)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"env {config.env!r} needs something that is not installed here: {error}") from error


def _check_kind(env: object, maker: str) -> None:
    if is_pettingzoo(env, "AECEnv"):
        raise UsageError(f"{maker!r} returned a PettingZoo env whose agents take turns; name its parallel_env instead")
    if not (isinstance(env, gymnasium.Env | VectorEnv) or is_pettingzoo(env, "ParallelEnv")):
        wanted = "a gymnasium.Env, a VectorEnv or a PettingZoo ParallelEnv"
        raise UsageError(f"{maker!r} returned {type(env).__name__}, and should return {wanted}")
