"""The family of any Gymnasium id or module:factory. A factory may also return a vector env or a PettingZoo env."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from impala.config.defaults import Layer
from impala.config.env_args import env_arguments
from impala.config.schema import Config
from impala.envs.atari.ids import games
from impala.envs.base import EnvBatch, close
from impala.envs.facts import EnvFacts, check_facts, inspect_env, refuse_differences
from impala.envs.games import Games
from impala.envs.gym import GymEnvs
from impala.envs.joined import Joined
from impala.envs.pettingzoo import ParallelEnvs, is_game, needs_opponents
from impala.envs.vector import VectorEnvs, envpool_seed
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.system.plugins import choose, import_user_module
from impala.system.text import suggest

Factory = Callable[..., object]

gymnasium.register("impala/Waypoints-v0", "impala.envs.toys:Waypoints", max_episode_steps=101)
gymnasium.register("impala/Recall-v0", "impala.envs.toys:Recall")
gymnasium.register("impala/Rooms-v0", "impala.envs.toys:Rooms", max_episode_steps=50)
gymnasium.register("impala/Mario-v0", "impala.envs.mario:Mario")


def identify(env: str) -> Layer:
    return {"env": _registered_id(env) or env}


def make_env(config: Config, render_mode: str | None = None, seed: int = 0, sub_envs: int = 1) -> Any:
    """Call the factory, and apply the wrappers. Only a factory that takes `num_envs` is given `sub_envs` and `seed`."""
    factory = find_factory(config.env)
    parameters = _parameters(factory)
    arguments = env_arguments(config)
    if "num_envs" in parameters:
        arguments.setdefault("num_envs", sub_envs)
        if "seed" in parameters:
            arguments.setdefault("seed", seed)
    # A factory with no such parameter may still return an env that renders.
    takes_any_keyword = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters.values())
    if render_mode and ("render_mode" in parameters or takes_any_keyword):
        arguments["render_mode"] = render_mode
    try:
        return apply_wrappers(factory(**arguments), config)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"env {config.env!r} needs something that is not installed here: {error}") from error


def inspect(env: Any, config: Config) -> EnvFacts:
    """Inspect an env that `make_env` built with one sub-env."""
    takes_count = "num_envs" in _parameters(find_factory(config.env)) and "num_envs" not in config.env_args
    is_resizable = takes_count and getattr(env, "num_envs", 0) == 1
    return inspect_env(env, config.env, is_resizable, one_seat=needs_opponents(env, config))


def check_seeding(env: Any, config: Config) -> None:
    """Refuse an EnvPool whose seed is always the same. It ignores the seed of `reset`, so actors would play alike."""
    seed = envpool_seed(env)
    if seed is None:
        return
    with contextlib.closing(make_env(config, seed=1)) as other:
        if envpool_seed(other) != seed:
            return
    raise UsageError(
        f"{config.env} builds every EnvPool with the seed {seed}, so all actors would meet the same random events; "
        "name a factory that has the parameters num_envs and seed and passes both to EnvPool, and give no seed "
        "with --env-arg"
    )


def make_envs(config: Config, spec: EnvSpec, seeds: Sequence[int], render_mode: str | None = None) -> EnvBatch:
    """Build envs until they fill a column for each seed. Only the first is given the `render_mode`."""
    first = make_env(config, render_mode, seeds[0], max(1, len(seeds) // spec.group))
    return fill_columns(first, partial(make_env, config, None), config, spec, seeds)


def fill_columns(
    first: Any, build: Callable[[int], Any], config: Config, spec: EnvSpec, seeds: Sequence[int]
) -> EnvBatch:
    """Check `first` against the spec, and add as many more envs from `build(seed)` as the seeds call for."""
    with contextlib.ExitStack() as on_error:

        def checked(env: Any) -> Any:
            on_error.callback(close, env)
            _check_fit(env, config, spec)
            return env

        checked(first)
        if isinstance(first, VectorEnv) or (is_game(first) and not spec.one_seat):
            parts = [as_batch(first, config, spec, seeds[0])]
            for seed in seeds[parts[0].width :: parts[0].width]:
                parts.append(as_batch(checked(build(seed)), config, spec, seed))
            batch = parts[0] if len(parts) == 1 else Joined(parts, len(config.log_info))
        else:
            others = [checked(build(seed)) for seed in seeds[1:]]
            kind = Games if spec.one_seat else GymEnvs
            batch = kind([first, *others], config, spec, seeds)
        on_error.pop_all()
    return batch


def as_batch(env: Any, config: Config, spec: EnvSpec, seed: int) -> EnvBatch:
    """Put one env of any kind behind the common interface."""
    if isinstance(env, VectorEnv):
        return VectorEnvs(env, config, spec, seed)
    if spec.one_seat:
        return Games([env], config, spec, [seed])
    if is_game(env):
        return ParallelEnvs(env, config, spec, seed)
    return GymEnvs([env], config, spec, [seed])


def apply_wrappers(env: object, config: Config) -> Any:
    _check_kind(env, config.env)
    for name in config.env_wrapper:
        wrapper = choose("env_wrapper", name, {}) if ":" in name else None
        if not callable(wrapper):
            raise UsageError(f"--env-wrapper {name!r} should be the module:name of something to call with the env")
        env = wrapper(env)
        _check_kind(env, name)
    return env


def find_factory(env: str) -> Factory:
    """Return what builds the env: the callable of a module:name, or else `gymnasium.make` for a registered id."""
    module_name, _, name = env.rpartition(":")
    callables: dict[str, Factory] = {}
    if module_name:
        module = import_user_module(module_name)
        factory: Factory | None = getattr(module, name, None)
        if callable(factory):
            return factory
        callables = {key: value for key, value in vars(module).items() if callable(value)}

    known = _registered_id(name)
    if known is not None:
        return partial(gymnasium.make, known, disable_env_checker=True)

    message = f"unknown env {env!r}{suggest(name, [*callables, *gymnasium.registry, *games()])}"
    if not module_name:
        prefix = re.match(r"[A-Za-z]\w*(?=[-/].*-v\d+$)", name)
        package = prefix[0].lower() if prefix else "package"
        full_stop = "" if message.endswith("?") else "."
        message += f"{full_stop} If a package registers it, name that too, as in {package}:{name}"
    raise UsageError(message)


def _check_fit(env: Any, config: Config, spec: EnvSpec) -> None:
    facts = inspect_env(env, config.env)
    check_facts(facts, spec, config.env)
    if spec.agents and set(spec.agents) != set(facts.agent_spaces):
        refuse_differences([f"agents: {sorted(spec.agents)} versus {sorted(facts.agent_spaces)}"], config.env)


def _parameters(factory: Factory) -> Mapping[str, Parameter]:
    try:
        return signature(factory).parameters
    except ValueError:  # A class that is written in C may not say.
        return {}


def _registered_id(name: str) -> str | None:
    """Find a Gymnasium id, whatever its case. Without a version, it is the latest."""
    if name in gymnasium.registry:
        return name
    by_name = {known.lower(): known for known in gymnasium.registry}
    for entry in sorted(gymnasium.registry.values(), key=lambda entry: entry.version or 0):
        by_name[entry.id.lower().removesuffix(f"-v{entry.version}")] = entry.id
    return by_name.get(name.lower())


def _check_kind(env: object, maker: str) -> None:
    if not (isinstance(env, gymnasium.Env | VectorEnv) or is_game(env)):
        wanted = "a gymnasium.Env, a VectorEnv or a PettingZoo env"
        raise UsageError(f"{maker!r} returned {type(env).__name__}, and should return {wanted}")
