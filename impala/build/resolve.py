"""Turns what a user asked for into a complete, checked config. All mistakes are reported at once."""

import contextlib
import logging
import math
import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch

from impala.algorithms.base import Algorithm
from impala.algorithms.impala import Impala
from impala.algorithms.registry import ALGORITHMS, find_algorithm
from impala.build.device import choose_device
from impala.build.memory import check_sizes
from impala.checkpoints.migrations.config import assumed_for_new_run
from impala.config.batch_scaling import stretch_decay
from impala.config.defaults import DEFAULTS, Layer, family_defaults, merge
from impala.config.env_args import env_arguments
from impala.config.layers import validate
from impala.config.schema import Config, FleetConfig, opponent_kind
from impala.config.unused import unused_settings
from impala.envs import factory as envs
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.evaluation.video import check_can_film
from impala.nets.torsos import GRID_TORSOS, TORSOS
from impala.opponents.players import find_function
from impala.spec import EnvSpec
from impala.system import machine
from impala.system.plugins import choose, require

log = logging.getLogger(__name__)

_ENV_SETTINGS = ("env", "env_args", "env_wrapper", "env_ignore", "env_max_length", "atari", "log_info", "opponent")
_BATCHES_IN_FLIGHT = 2  # What a fleet of known size plays at once, unless the user has set `fleet.target_lag`.
_SHORTEST_HORIZON = 20  # In steps. No time limit lowers the default discount beyond this.
# Between these numbers of continuous actions, the default learning rate falls in inverse proportion.
_FEW_JOINTS = 3
_MANY_JOINTS = 12


class Plan(NamedTuple):
    """Everything that is decided before a run starts."""

    config: Config
    spec: EnvSpec
    device: torch.device

    @property
    def threads(self) -> int:
        """The learner's threads. Small nets gain nothing from more than one, and nor does a GPU."""
        if self.device.type == "cpu" and self.spec.has_images:
            return machine.learner_threads()
        return 1


class _Mistakes:
    """Collects the messages of several checks, so that a user can correct them all before the next try."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._lines += str(error).splitlines() or [repr(error)]

    def raise_if_any(self) -> None:
        if self._lines:
            raise UsageError("\n".join(dict.fromkeys(self._lines)))  # Two checks can find the same mistake.


def resolve(
    asked: Layer,
    device: str = "auto",
    actors: int | None = 1,
    stored: Layer | None = None,
    spec: EnvSpec | None = None,
    like: EnvSpec | None = None,
) -> Plan:
    """Fill in what `asked` leaves out, to suit the env and the number of actors, and check the result.

    `actors` is 0 in a serial run, and None if any number may join.
    A run that resumes gives its `stored` settings, which draw no warning, and its `spec`, which the env must still fit.
    A run that starts from another's weights gives that run's spec as `like`, and reads the same inputs in the same way.
    """
    if stored is None and (assumed := assumed_for_new_run(asked)):
        log.warning("these are the settings of a run of an earlier release, so what has been added since stays off")
        stored = assumed
        asked = merge(assumed, asked)

    mistakes = _Mistakes()
    with mistakes.collect():
        chosen_device = choose_device(device)

    implied: Layer = {}
    with mistakes.collect():
        _, implied = envs.identify(env_config(asked).env)
        asked = asked | {"env": implied["env"]}
        spec = _env_spec(env_config(merge(implied, asked)), spec, like)

    algorithm = None
    asked = asked | {"algo": usual_choice(asked.get("algo", Config().algo))}
    with mistakes.collect():
        algorithm = find_algorithm(asked["algo"])
        _check_actions(asked["algo"], algorithm, spec)

    family = _family(spec, _asks_for_core(asked))
    defaults = _defaults(family, spec, algorithm, implied)
    # A loss setting that a stored run lacks is newer than the run. It gets its class's default, which does nothing.
    settings = merge(defaults if stored is None else defaults | {"loss": {}}, asked)
    with mistakes.collect():
        _settle_torso(settings, spec)
    with mistakes.collect():
        _settle_loss(settings, algorithm)
    with mistakes.collect():
        config = validate(Config, settings)
        _check_needs(config, spec)
        _check_opponent(config, spec)
    mistakes.raise_if_any()
    assert spec is not None

    config = stretch_decay(config, defaults, asked)
    config = _choose_envs_per_actor(config, spec, actors or 1, was_asked="envs" in asked.get("fleet", {}))
    has_atari_recipe = family == "atari" and algorithm is not None and issubclass(algorithm, Impala)
    if has_atari_recipe and _may_be_stale(config.fleet, actors) and "center_features" not in asked.get("model", {}):
        # Without this, every gradient step shifts the policy alike in all states, and old unrolls soon fit it badly.
        config = config.model_copy(update={"model": config.model.model_copy(update={"center_features": True})})
    check_sizes(config, spec, chosen_device)
    for warning in unused_settings(config, spec, merge(DEFAULTS["all"], defaults, stored or {})):
        log.warning("%s", warning)
    return Plan(config, spec, chosen_device)


def env_config(asked: Layer) -> Config:
    """Return a config that has only the settings that it takes to build the env."""
    return validate(Config, {key: asked[key] for key in _ENV_SETTINGS if key in asked})


def usual_choice(name: object) -> str:
    """Spell a built-in choice in lower case and with dashes. A user's module:name stays as it is."""
    text = str(name).strip()
    if ":" in text:
        return text
    return text.lower().replace("_", "-")


def names_main(config: Config) -> bool:
    """Say whether the config names code in `__main__`, which no other process can import."""
    names = [*task_names(config.env), *config.env_wrapper, config.opponent, config.algo]
    names += [config.model.torso, config.model.encoder, config.model.core]
    return any(name.startswith("__main__:") for name in names)


def _env_spec(config: Config, stored: EnvSpec | None, like: EnvSpec | None) -> EnvSpec:
    env_arguments(config)  # A missing secret is reported as such, and not as a failure of the env.
    if stored is None:
        return envs.describe(config, like)
    return envs.check_env(config, stored)


def _asks_for_core(asked: Layer) -> bool:
    model = asked.get("model")
    return isinstance(model, dict) and usual_choice(model.get("core", "none")) != "none"


def _family(spec: EnvSpec | None, has_core: bool) -> str:
    """Return the table of defaults.toml for this env. Without a spec, any will do to check the other settings."""
    if spec is None:
        return "atari"
    if spec.has_images:
        if not spec.is_atari:
            return "pixels"
        return "arcade" if spec.tasks > 1 else "atari"
    if spec.actions.kind == "Box":
        return "control"
    if spec.one_seat:
        return "game"
    if spec.has_grids:
        return "grid"
    # The recipe for memory has much entropy, which would make continuous actions noisy.
    return "memory" if has_core and not spec.actions.continuous else "vector"


def _defaults(family: str, spec: EnvSpec | None, algorithm: type[Algorithm] | None, implied: Layer) -> Layer:
    """Return the defaults for this env and algorithm. `implied` holds what the env's name sets."""
    defaults = family_defaults(family, algorithm.defaults if algorithm else {})
    if spec is not None and spec.has_grids and not spec.has_images:  # In the families control and game too.
        defaults = merge(defaults, {"model": {"torso": "board" if family == "game" else "grid"}})
    if spec is not None and spec.tasks > 1:
        defaults = merge(defaults, DEFAULTS["several"])
    if spec is not None and spec.takes_turns and len(spec.agents) > 1:
        defaults = merge(defaults, {"opponent": "pool"})
    if spec is not None and family == "control" and defaults["optim"]["name"] == "muon":
        # Muon moves every action equally far, so a step changes the policy of a body with many joints much more.
        joints = min(max(spec.actions.continuous, _FEW_JOINTS), _MANY_JOINTS)
        defaults = merge(defaults, {"optim": {"lr": defaults["optim"]["lr"] * (_FEW_JOINTS / joints)}})
    defaults = merge(defaults, implied)

    if spec is not None and spec.time_limit and "discount" in defaults.get("loss", {}):
        # With a horizon far beyond the time limit, returns are nearly all bootstrap from final states, and the value
        # of those is never trained.
        horizon = max(spec.time_limit, _SHORTEST_HORIZON)
        discount = min(defaults["loss"]["discount"], round(1 - 1 / horizon, 4))
        defaults = merge(defaults, {"loss": {"discount": discount}})
    return defaults


def _settle_torso(settings: Layer, spec: EnvSpec | None) -> None:
    """Check the torso, and put its usual spelling into `settings`."""
    model = settings.get("model")
    if not isinstance(model, dict) or "torso" not in model:
        return
    torso = usual_choice(model["torso"])
    settings["model"] = model | {"torso": torso}
    choose("model.torso", torso, TORSOS)
    if spec is None or spec.has_images or torso not in TORSOS:
        return
    able = [*GRID_TORSOS, "mlp"] if spec.has_grids else ["mlp"]
    if torso not in able:
        raise UsageError(f"model.torso = {torso!r} needs images, and the env gives {spec}; use --model.torso {able[0]}")


def _settle_loss(settings: Layer, algorithm: type[Algorithm] | None) -> None:
    """Check the algorithm's own settings, and put the complete set into `settings`."""
    loss = settings.get("loss", {})
    if algorithm is not None and isinstance(loss, dict):
        settings["loss"] = validate(algorithm.Settings, loss, "loss").model_dump(exclude_none=True)


def _check_actions(name: str, algorithm: type[Algorithm], spec: EnvSpec | None) -> None:
    if spec is not None and algorithm.epsilon_greedy and spec.actions.kind != "Discrete":
        able = ", ".join(other for other, found in ALGORITHMS.items() if not found.epsilon_greedy)
        raise UsageError(f"{name} needs Discrete actions, and the env's are {spec.actions.kind}; use --algo {able}")


def _check_opponent(config: Config, spec: EnvSpec | None) -> None:
    if config.opponent != "none" and spec is not None and len(spec.agents) < 2:
        raise UsageError(f"--opponent needs a PettingZoo env with several agents, and {config.env} is not one")
    if opponent_kind(config.opponent) == "function":
        find_function(config.opponent)


def _check_needs(config: Config, spec: EnvSpec | None) -> None:
    """Check that the tools, extras and other settings that these settings depend on are there."""
    for setting, name in (("model.encoder", config.model.encoder), ("model.core", config.model.core)):
        if ":" in name:
            choose(setting, name, {})
    compiler = os.environ.get("CXX", "g++")
    if config.model.compile and not shutil.which(compiler):
        raise UsageError(f"model.compile needs a C++ compiler, and {compiler!r} is not there; install it, or set CXX")
    if config.track != "none":
        require(config.track, config.track, load=False)
    if config.eval.decides and config.eval.every is None:
        raise UsageError("eval.decides needs evaluations; set --eval.every too")
    if (config.eval.every or config.eval.video_every) and names_main(config):
        raise UsageError("the evaluator cannot import from __main__; move that code to a module")
    if config.eval.video_every is not None and spec is not None:
        check_can_film(config, spec)


def _choose_envs_per_actor(config: Config, spec: EnvSpec, actors: int, was_asked: bool) -> Config:
    fleet = config.fleet
    wanted = fleet.envs
    if not was_asked:
        # Each of many actors gets fewer envs, because every unroll that is being played adds to the lag.
        in_flight = (fleet.target_lag or _BATCHES_IN_FLIGHT) * fleet.batch
        # An emulator's step costs several times what the forward pass does. A lone cheap env would mostly wait for it.
        fewest = 1 if spec.is_atari else 2
        share = max(fewest, math.floor(in_flight / actors))
        wanted = min(fleet.envs, fleet.batch, share)

    count = _fit_to_groups(wanted, spec)
    if was_asked and count != wanted:
        log.info("each actor has %d envs, not %d, to hold whole groups of tasks or agents", count, wanted)
    fleet = validate(FleetConfig, fleet.model_dump() | {"envs": count}, "fleet")
    return config.model_copy(update={"fleet": fleet})


def _may_be_stale(fleet: FleetConfig, actors: int | None) -> bool:
    """Say whether the actors may get further ahead of the learner than those of a small fleet do."""
    if actors == 0:
        return False
    if fleet.target_lag:
        return fleet.target_lag > _BATCHES_IN_FLIGHT
    return actors is None or actors * fleet.envs > _BATCHES_IN_FLIGHT * fleet.batch


def _fit_to_groups(count: int, spec: EnvSpec) -> int:
    """Return the nearest number of envs that holds whole groups, and each task equally often."""
    if spec.tasks > 2 * count:  # So many tasks take turns, in sets of nearly equal size.
        turns = math.ceil(spec.tasks / count)
        return math.ceil(spec.tasks / turns)
    unit = spec.tasks * spec.group
    return unit * max(1, round(count / unit))
