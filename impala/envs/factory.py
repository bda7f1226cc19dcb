"""From an env's name to running envs. Each family is a file with three functions, and a line of this dict."""

import contextlib
import logging
import math
from typing import Any, cast

import numpy as np

from impala.config.defaults import Layer, merge
from impala.config.schema import Config
from impala.envs import gym_family
from impala.envs.atari import family as atari_family
from impala.envs.gym import GymEnvs
from impala.envs.gym import close as close
from impala.envs.isolation import isolated
from impala.envs.joined import Joined
from impala.envs.multitask import ATARI57, task_names
from impala.envs.space_json import forms
from impala.errors import UsageError
from impala.spec import EnvSpec, Reading
from impala.unroll import Envs, Step

log = logging.getLogger(__name__)

FAMILIES = {
    "atari": atari_family,
    "gymnasium": gym_family,  # Last, for it takes any name. Its defaults are those of pixels or of vector.
}


def identify(env: str) -> tuple[str, Layer]:
    """Return the env's family, and the settings that its name implies. `env` among them is its one usual spelling.

    Several tasks keep the names that they were given, which is what their scores are logged under.
    """
    if len(names := task_names(env)) == 1:
        return next((name, implied) for name, family in FAMILIES.items() if (implied := family.identify(names[0])))
    found: dict[str, tuple[str, Layer]] = {}
    for name in names:
        if (usual := (known := identify(name))[1]["env"]) in [implied["env"] for _, implied in found.values()]:
            raise UsageError(f"--env names {usual} twice")
        found[name] = known
    family, implied = found[names[0]]
    for name, (_, other) in found.items():
        if "atari" in implied and other.get("atari", implied["atari"]) != implied["atari"]:
            raise UsageError(f"{names[0]} and {name} differ in frame skip or sticky actions; use ids of one kind")
    shared = {"atari": {"full_action_space": True}} if family == "atari" else {}
    return family, merge(implied, shared, {"env": ATARI57 if env.lower() == ATARI57 else ",".join(names)})


def make_envs(config: Config, count: int, seed: int, like: Reading = Reading()) -> Envs:
    """Build the envs of one task."""
    # Drawn rather than counted up, which would overlap with the next actor's; and they fit the emulator's int32.
    seeds = np.random.default_rng(seed).integers(2**31, size=count).tolist()
    with isolated():
        return FAMILIES[identify(config.env)[0]].make_envs(config, seeds, like)  # type: ignore[no-any-return]


def make_teams(config: Config, spec: EnvSpec, seed: int) -> list[Envs]:
    """Build an actor's envs, with as many for each task. If they do not fit in one unroll, teams take turns."""
    count, names = config.fleet.envs, task_names(config.env)
    each = max(1, count // len(names))
    with contextlib.ExitStack() as on_error:
        parts = []
        for index, name in enumerate(names):
            parts.append(part := make_envs(config.model_copy(update={"env": name}), each, seed + index, spec.reading))
            on_error.callback(close, part)
            if (own := part.spec.model_copy(update={"tasks": spec.tasks, "masked": spec.masked})) != spec:
                raise UsageError(f"here {name} has {own.beside(spec)}; the learner's has {spec.beside(own)}")
            if each % own.group:
                raise UsageError(f"here {name} has envs or agents in groups of {own.group}, and an actor needs {each}")
        on_error.pop_all()
    if len(parts) == 1:
        return parts
    turns = math.ceil(len(parts) / count)
    teams = [range(turn, len(parts), turns) for turn in range(turns)]
    blanks = (Step.blank(spec, count, len(config.log_info)) for _ in teams)
    return [Joined([parts[n] for n in team], each, next(blanks), spec, team) for team in teams]


def make_env(config: Config, render_mode: str | None = None, like: Reading = Reading()) -> Any:
    """Build one env of the first task: a Gymnasium env, or what else its factory returns."""
    config = config.model_copy(update={"env": task_names(config.env)[0]})
    with isolated():
        return FAMILIES[identify(config.env)[0]].make_env(config, render_mode, like)


def probe(config: Config, like: Reading = Reading(masked=True)) -> EnvSpec:
    """Build one env of each task to learn the layout. If it may be `masked`, reset it to see whether it is."""
    names = task_names(config.env)
    like = like._replace(tasks=len(names), group=1)
    specs = [probe_task(config.model_copy(update={"env": name}), like) for name in names]
    if len(specs) == 1:
        return specs[0]
    masked = any(spec.masked for spec in specs)
    first, *_ = specs = [each.model_copy(update={"masked": masked, "tasks": len(names)}) for each in specs]
    for name, spec in zip(names, specs, strict=True):
        if spec.group > 1:
            raise UsageError(f"{name} cannot be one of several tasks, for its envs or agents come in groups")
        ours, theirs = (first.beside(spec), spec.beside(first)) if spec != first else map(forms, (first, spec))
        if ours != theirs:
            remedy = "give them the same spaces with an --env-wrapper"
            raise UsageError(f"one agent cannot play both {names[0]}, with {ours}, and {name}, with {theirs}; {remedy}")
    limits = [spec.time_limit or 0 for spec in specs]
    joystick = first.joystick if all(spec.joystick == first.joystick for spec in specs) else ()
    shared = {"time_limit": max(limits) if all(limits) else None, "joystick": joystick}
    return first.model_copy(update={"edition": 2, **shared})


def probe_task(config: Config, like: Reading) -> EnvSpec:
    try:
        envs = make_envs(config, 1, 0, like)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build env {config.env!r}: {type(error).__name__}: {error}") from error
    try:
        if not envs.spec.masked:
            return envs.spec
        with isolated():
            envs.reset()
    except UsageError:
        raise
    except Exception as error:  # It may be one that can play only where the actors are.
        if isinstance(error, TypeError) and "unexpected keyword argument 'seed'" in str(error):
            remedy = "declare it as def reset(self, *, seed=None, options=None)"
            raise UsageError(f"the reset of {config.env} takes no seed; {remedy}") from error
        log.warning("%s fails to reset here, so it is taken to have no mask: %r", config.env, error)
    finally:
        close(envs)
    found = cast(GymEnvs, envs).rows.has_seen_mask
    return envs.spec.model_copy(update={"edition": 2} if found else {"masked": False})
