"""From what a user asked for to a complete, checked config. Every mistake is reported at once."""

import contextlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch

from impala.algorithms.base import Algorithm
from impala.algorithms.registry import ALGORITHMS, find_algorithm
from impala.build.device import choose_device
from impala.build.memory import check_sizes
from impala.config.batch_scaling import paced
from impala.config.defaults import DEFAULTS, Layer, family_defaults, merge
from impala.config.layers import validate
from impala.config.schema import Config, FleetConfig
from impala.config.unused import unread
from impala.envs import factory as envs
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.evaluation.video import check_can_film
from impala.nets.encoders import TORSOS
from impala.spec import EnvSpec, Reading
from impala.system import machine
from impala.system.plugins import choose, require

log = logging.getLogger(__name__)

_FEWEST_ENVS = 2  # Below this, the forward pass costs an actor more than its envs do.
# Steps. A horizon far beyond a time limit is nearly all bootstrap, from final states whose value is never trained.
_SHORTEST_HORIZON = 20
_BATCHES_AT_PLAY = 2  # Of a fleet whose size is known, if the user has fixed no window.


class Plan(NamedTuple):
    config: Config
    spec: EnvSpec
    device: torch.device

    @property
    def threads(self) -> int:
        """For the learner. Small nets gain nothing from more than one, and nor does a GPU."""
        return machine.learner_threads() if self.device.type == "cpu" and self.spec.has_images else 1


def resolve(
    asked: Layer,
    device: str = "auto",
    actors: int = 1,
    stored: Layer | None = None,
    like: Reading = Reading(masked=True),
) -> Plan:
    """Fill in what `asked` leaves out, to suit the env and the actors. What a run has `stored` draws no warning."""
    mistakes: list[str] = []

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            mistakes.append(str(error))

    with noting():
        chosen_device = choose_device(device)

    spec: EnvSpec | None = None
    family, implied = "atari", Layer()
    with noting():
        _, implied = envs.identify(env_config(asked).env)
        asked = asked | {"env": implied["env"]}
        spec = envs.probe(env_config(merge(implied, asked)), like)
        family = "vector" if not spec.has_images else "atari" if spec.is_atari else "pixels"

    algorithm = None
    asked = asked | {"algo": usual_choice(asked.get("algo", Config().algo))}
    with noting():
        algorithm = find_algorithm(asked["algo"])
        _check_actions(asked["algo"], algorithm, spec)
    is_box = spec is not None and spec.actions.kind == "Box"
    several = DEFAULTS["several"] if spec and spec.tasks > 1 else {}
    family = "control" if family == "vector" and is_box else family
    usual = merge(family_defaults(family, algorithm.defaults if algorithm else {}), several, implied)
    if spec and spec.time_limit and "discount" in usual.get("loss", {}):
        horizon = max(spec.time_limit, _SHORTEST_HORIZON)
        usual = merge(usual, {"loss": {"discount": min(usual["loss"]["discount"], round(1 - 1 / horizon, 4))}})
    merged = merge(usual, asked)
    if isinstance(model := merged.get("model"), dict) and "torso" in model:
        merged["model"] = model | {"torso": usual_choice(model["torso"])}
        with noting():
            _check_torso(merged["model"]["torso"], spec)
    if algorithm and isinstance(loss := merged.get("loss", {}), dict):
        with noting():
            merged["loss"] = validate(algorithm.Settings, loss, "loss").model_dump(exclude_none=True)
    with noting():
        config = validate(Config, merged)
        _check_needs(config)
    if mistakes or spec is None:
        raise UsageError("\n".join(dict.fromkeys("\n".join(mistakes).splitlines())))

    config = paced(config, usual, asked)
    if "envs" not in asked.get("fleet", {}):
        config = _shared_among(config, actors)
    config = _with_envs(config, _fitted(config.fleet.envs, spec))
    if str(wish := asked.get("fleet", {}).get("envs", config.fleet.envs)) != str(config.fleet.envs):
        log.info("each actor has %d envs, not %s, to hold whole groups of tasks or agents", config.fleet.envs, wish)
    check_sizes(config, spec, chosen_device)
    for warning in unread(config, spec, merge(DEFAULTS["all"], usual, stored or {})):
        log.warning("%s", warning)
    return Plan(config, spec, chosen_device)


def env_config(asked: Layer) -> Config:
    """Check only the settings that it takes to build the env."""
    keys = "env", "env_args", "env_wrapper", "atari", "log_info"
    return validate(Config, {key: asked[key] for key in keys if key in asked})


def usual_choice(name: object) -> str:
    """Spell a built-in choice the one way. A user's module:name stays as it is."""
    text = str(name).strip()
    return text if ":" in text else text.lower().replace("_", "-")


def names_main(config: Config) -> bool:
    """Say whether it names code that no other process can import."""
    names = *task_names(config.env), *config.env_wrapper, config.algo, config.model.torso
    return any(name.startswith("__main__:") for name in names)


def _check_actions(name: str, algorithm: type[Algorithm], spec: EnvSpec | None) -> None:
    if spec and algorithm.epsilon_greedy and spec.actions.kind != "Discrete":
        able = ", ".join(other for other, found in ALGORITHMS.items() if not found.epsilon_greedy)
        raise UsageError(f"{name} needs Discrete actions, and the env's are {spec.actions.kind}; use --algo {able}")


def _check_torso(torso: str, spec: EnvSpec | None) -> None:
    choose("model.torso", torso, TORSOS)
    if spec and not spec.has_images and torso in TORSOS.keys() - {"mlp"}:
        raise UsageError(f"model.torso = {torso!r} needs images, and the env gives {spec}; use --model.torso mlp")


def _check_needs(config: Config) -> None:
    if config.model.compile and not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise UsageError(f"model.compile needs a C++ compiler, and {compiler!r} is not there; install it, or set CXX")
    if config.track != "none":
        require(config.track, config.track, load=False)
    if config.eval.decides and config.eval.every is None:
        raise UsageError("eval.decides needs evaluations; set --eval.every too")
    evaluated = config.eval.every or config.eval.video_every
    if evaluated and names_main(config):
        raise UsageError("the evaluator cannot import from __main__; move that code to a module")
    if config.eval.video_every is not None:
        check_can_film(config)


def _shared_among(config: Config, actors: int) -> Config:
    """Give each of many actors fewer envs, for all that is at play adds to the lag."""
    fleet = config.fleet
    share = max(_FEWEST_ENVS, math.floor((fleet.target_lag or _BATCHES_AT_PLAY) * fleet.batch / actors))
    return _with_envs(config, min(fleet.envs, fleet.batch, share))


def _fitted(envs: int, spec: EnvSpec) -> int:
    """The nearest number that holds whole groups, and each task equally often. Very many tasks take turns."""
    if spec.tasks > 2 * envs:
        return math.ceil(spec.tasks / math.ceil(spec.tasks / envs))
    return (group := spec.tasks * spec.group) * max(1, round(envs / group))


def _with_envs(config: Config, envs: int) -> Config:
    fleet = validate(FleetConfig, config.fleet.model_dump() | {"envs": envs}, "fleet")
    return config.model_copy(update={"fleet": fleet})
