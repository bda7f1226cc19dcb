"""From an env's name to its spec, and from a spec to running envs.

There are two families of envs: the built-in Atari games, and everything else that Gymnasium's interfaces cover.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from inspect import Parameter, signature
from typing import Any

import numpy as np

from impala.config.defaults import Layer, merge
from impala.config.schema import Config
from impala.envs import gym_family
from impala.envs.atari import family as atari_family
from impala.envs.base import EnvBatch
from impala.envs.base import close as close
from impala.envs.facts import (
    EnvFacts,
    check_facts,
    check_ignored,
    inspect_env,
    new_spec,
    refuse_differences,
    with_grouping,
)
from impala.envs.inputs import with_max_length
from impala.envs.isolation import apply_variables, isolated
from impala.envs.joined import Joined
from impala.envs.multitask import ATARI57, task_names
from impala.envs.normalizing import check_not_normalizing
from impala.envs.observations import NotFinite
from impala.envs.wrappers import layers
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.system.redaction import redact_error
from impala.unroll import Envs

log = logging.getLogger(__name__)

_RESET_ATTEMPTS = 3


def identify(env: str) -> tuple[str, Layer]:
    """Return the env's family, and the settings that its name implies. Among them, `env` is its usual spelling.

    Several tasks keep the names that they were given, because their scores are logged under those.
    """
    names = task_names(env)
    identities = [_identify_task(name) for name in names]
    family, implied = identities[0]
    if len(names) == 1:
        return family, implied

    seen = set()
    for name, (_, other) in zip(names, identities, strict=True):
        if other["env"] in seen:
            raise UsageError(f"--env names {other['env']} twice")
        seen.add(other["env"])
        if "atari" in implied and "atari" in other and other["atari"] != implied["atari"]:
            raise UsageError(f"{names[0]} and {name} differ in frame skip or sticky actions; use ids of one kind")
    if family == "atari":
        implied = merge(implied, {"atari": {"full_action_space": True}})
    spelling = ATARI57 if env.lower() == ATARI57 else ",".join(names)
    return family, merge(implied, {"env": spelling})


def describe(config: Config, like: EnvSpec | None = None) -> EnvSpec:
    """Build one env of each task, and decide how a new run reads them. Raises UsageError for an unsuitable env.

    With `like`, the spec of a run whose network the new one starts from, what they share is read as that run read it.
    """
    names = task_names(config.env)
    specs = [_describe_task(_task_config(config, task), len(names)) for task in range(len(names))]
    check_ignored(specs, config.env, config.env_ignore)
    spec = _join_tasks(names, specs)
    if like is not None:
        spec = spec.read_like(like)
    return with_max_length(spec, config.env_max_length)


def check_env(config: Config, spec: EnvSpec) -> EnvSpec:
    """Refuse unless every task of the config still fits a stored spec. Return the spec to go on with.

    That differs from the stored one only in how the envs are grouped, in their time limit, and in the padding.
    """
    spec = with_max_length(spec, config.env_max_length)
    if tuple(config.env_ignore) != spec.ignored:
        check_ignored([spec], config.env, config.env_ignore)
    specs = []
    masks = []
    for task in range(len(task_names(config.env))):
        own = _task_config(config, task)
        with _one_env(own, spec.tasks) as env:
            specs.append(_fit_spec(env, own, spec))
            if spec.masked or spec.strict:
                masks.append(_gives_mask(env, own, specs[-1]))
    if masks and None not in masks and any(masks) != spec.masked:
        difference = "one versus none" if spec.masked else "none versus one"
        refuse_differences([f"action mask: {difference}"], config.env)
    return specs[0].model_copy(update={"time_limit": _longest_time_limit(specs)})


def spec_for(config: Config, spec: EnvSpec, task: int = 0) -> EnvSpec:
    """Return the spec with which a trained policy plays one task of the config, which may be another env altogether.

    Its spaces and its frame skip must be the stored ones. Its grouping and its mask are its own.
    """
    own = _task_config(config, task)
    with _one_env(own, spec.tasks) as env:
        fitted = _fit_spec(env, own, spec)
        masked = _gives_mask(env, own, fitted)
    return fitted.model_copy(update={"masked": spec.masked or masked is not False})


def make_env(config: Config, spec: EnvSpec, render_mode: str | None = None, task: int = 0) -> Any:
    """Build one env that fits the spec: a Gymnasium env, or whatever else its factory returns.

    It is for a user to play, outside any run, so the environment variables that it has set stay set.
    """
    own = _task_config(config, task)
    with isolated(), contextlib.ExitStack() as on_error:
        with _building(own.env):
            env = _build(own, spec.tasks, render_mode)
        on_error.callback(close, env)
        _fit_spec(env, own, spec)
        on_error.pop_all()
    apply_variables()
    return env


def make_envs(config: Config, spec: EnvSpec, count: int, seed: int, task: int = 0, render: bool = False) -> EnvBatch:
    """Build envs of one task that fit the spec. They have `count` columns, rounded up to whole groups."""
    own = _task_config(config, task)
    width = math.ceil(count / spec.group) * spec.group
    # The seeds are drawn, because counting up would overlap with the next actor's. They fit the emulator's int32.
    seeds = np.random.default_rng(seed).integers(2**31, size=width).tolist()
    render_mode = "rgb_array" if render else None
    with isolated():
        if atari_family.identify(own.env):
            return atari_family.make_envs(own, spec, seeds, render_mode)
        _check_stacking(own, spec)
        return gym_family.make_envs(own, spec, seeds, render_mode)


def make_actor_envs(config: Config, spec: EnvSpec, seed: int) -> list[Envs]:
    """Build an actor's envs, with as many for each task. If they do not fit in one batch, the batches take turns."""
    width = config.fleet.envs
    names = task_names(config.env)
    per_task = max(1, width // len(names))
    parts = []
    with contextlib.ExitStack() as on_error:
        for task, name in enumerate(names):
            part = make_envs(config, spec, per_task, seed + task, task)
            on_error.callback(close, part)
            if part.width != per_task:
                raise UsageError(f"here {name} has {part.width} envs or agents together, and an actor needs {per_task}")
            parts.append(part)
        on_error.pop_all()
    if len(parts) == 1:
        return [parts[0]]

    turns = math.ceil(len(parts) / width)
    batches: list[Envs] = []
    for turn in range(turns):
        tasks = range(turn, len(parts), turns)
        batches.append(Joined([parts[task] for task in tasks], len(config.log_info), width, tasks))
    return batches


def inspect_task(config: Config) -> EnvFacts:
    """Build one env of the config's first task, and return what it says about itself."""
    own = _task_config(config, 0)
    with _one_env(own, len(task_names(config.env))) as env:
        return _inspect(env, own)


def _identify_task(name: str) -> tuple[str, Layer]:
    implied = atari_family.identify(name)
    if implied is not None:
        return "atari", implied
    return "gymnasium", gym_family.identify(name)


def _task_config(config: Config, task: int) -> Config:
    return config.model_copy(update={"env": task_names(config.env)[task]})


def _build(config: Config, tasks: int, render_mode: str | None = None) -> Any:
    if atari_family.identify(config.env):
        return atari_family.make_env(config, tasks, render_mode)
    return gym_family.make_env(config, render_mode)


def _inspect(env: Any, config: Config) -> EnvFacts:
    if atari_family.identify(config.env):
        return inspect_env(env, config.env)
    return gym_family.inspect(env, config)


@contextlib.contextmanager
def _building(env_name: str) -> Iterator[None]:
    """Report any failure to build an env as a mistake in its name or its arguments."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        redact_error(error)
        raise UsageError(f"cannot build env {env_name!r}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _one_env(config: Config, tasks: int) -> Iterator[Any]:
    with isolated(), _building(config.env):
        env = _build(config, tasks)
        try:
            yield env
        finally:
            close(env)


def _describe_task(config: Config, tasks: int) -> EnvSpec:
    with _one_env(config, tasks) as env:
        check_not_normalizing(env, config.env)
        gym_family.check_seeding(env, config)
        spec = new_spec(_inspect(env, config), config.env, config.env_ignore)
        spec = with_max_length(spec, config.env_max_length)
        if atari_family.is_native(config):
            return atari_family.native_spec(spec)
        # An env that cannot play here may have a mask where the actors are, so it is given a place for one.
        masked = _gives_mask(env, config, spec) is not False
        return spec.model_copy(update={"masked": masked})


def _join_tasks(names: list[str], specs: list[EnvSpec]) -> EnvSpec:
    if len(specs) == 1:
        return specs[0]
    first = specs[0]
    for name, spec in zip(names, specs, strict=True):
        if spec.group > 1 or spec.one_seat:
            raise UsageError(f"{name} cannot be one of several tasks, because its envs or agents come in groups")
        differences = first.differences(spec.model_copy(update={"masked": first.masked}))
        if differences:
            raise UsageError(
                f"one agent cannot play both {names[0]} and {name}, which differ in {'; '.join(differences)}; "
                "give them the same spaces with an --env-wrapper"
            )
    shared = {
        "tasks": len(specs),
        "masked": any(spec.masked for spec in specs),
        "time_limit": _longest_time_limit(specs),
        "agents": (),
    }
    return first.model_copy(update=shared)


def _longest_time_limit(specs: list[EnvSpec]) -> int | None:
    limits = [spec.time_limit or 0 for spec in specs]
    return max(limits) if all(limits) else None


def _fit_spec(env: Any, config: Config, spec: EnvSpec) -> EnvSpec:
    """Check one env against a stored spec, and return that with the env's own grouping."""
    facts = _inspect(env, config)
    check_facts(facts, spec, config.env)
    _check_stacking(config, spec)
    return with_grouping(spec, facts)


def _check_stacking(config: Config, spec: EnvSpec) -> None:
    if any(item.stacked for item in spec.inputs.values()) and not atari_family.is_native(config):
        refuse_differences(["frames: those of a built-in Atari game with no wrapper versus whole stacks"], config.env)


def _gives_mask(env: Any, config: Config, spec: EnvSpec) -> bool | None:
    """Reset the env to see whether it has a mask. Return None if it cannot be reset on this machine."""
    if not spec.actions.discrete or atari_family.is_native(config):
        return False
    batch = gym_family.as_batch(env, config, spec.model_copy(update={"masked": True}), seed=0)
    for attempt in range(1, _RESET_ATTEMPTS + 1):
        try:
            batch.reset()
        except UsageError:
            raise
        except NotFinite:  # The mask has been read by then. Playing will report the observation.
            pass
        except Exception as error:
            if isinstance(error, TypeError):
                _check_reset_takes_seed(env, config.env)
            redact_error(error)
            if attempt == _RESET_ATTEMPTS:
                log.warning("%s fails to reset here, so it is unknown whether it has a mask: %r", config.env, error)
            continue
        return batch.has_seen_mask()
    return None


def _check_reset_takes_seed(env: Any, env_name: str) -> None:
    """Explain a reset that has raised TypeError, if the cause is that the env or a wrapper takes no seed."""
    for layer in layers(env):
        try:
            parameters = signature(layer.reset).parameters
        except ValueError:  # A method that is written in C may not say.
            continue
        takes_any_keyword = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters.values())
        if "seed" not in parameters and not takes_any_keyword:
            remedy = "declare it as def reset(self, *, seed=None, options=None)"
            raise UsageError(f"the reset of {env_name} takes no seed; {remedy}")
