"""Decides what a start of the learner will do, given what its run folder already holds."""

import logging
import math
import os
from pathlib import Path

from impala.build.resolve import Plan, env_config, resolve, usual_choice
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, check_consent_to_read, find_checkpoint, newest_checkpoint
from impala.checkpoints.migrations.config import assumed_settings, warn_of_retired, without_retired
from impala.checkpoints.migrations.folder import best_paths
from impala.checkpoints.trust import TRAINING_SETTINGS, Consent
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import read_layer, validate
from impala.config.schema import Config
from impala.config.secrets import map_values, redacted_args
from impala.envs.factory import identify
from impala.envs.multitask import task_names
from impala.errors import Diverged, UsageError
from impala.learner import transfer
from impala.learner.divergence import check_sound
from impala.learner.learner import LocalLearner
from impala.system.redaction import PLACEHOLDER
from impala.system.text import one_line, user_path

log = logging.getLogger(__name__)

# A run takes these model settings from the source of `init_from`, because that may have had other defaults.
_INHERITED_MODEL_SETTINGS = {"width", "join_inputs", "center_features"}


def plan_start(
    asked: Layer,
    folder: RunFolder | None,
    device: str,
    actors: int | None,
    resume_from: str | None = None,
    trust: bool = False,
) -> tuple[Plan, Checkpoint | None]:
    """Resolve the config on top of the saved one, and find the checkpoint to go on from. This changes no file.

    Raises UsageError if the stored settings name code that the user has not agreed to run.
    """
    consent = Consent(trust, named=asked)
    saved: Layer = {}
    if folder is not None and os.path.lexists(folder.path):
        folder.claim()
        if folder.config.exists():
            saved = without_retired(read_layer(folder.config))
    source, checkpoint = _starting_point(folder, resume_from, consent)
    if checkpoint is None and saved and _task(merge(saved, asked)) != _task(saved):
        saved = {}  # Nothing has been learned, so the task may change, but one task's defaults would not suit another.
    if folder is not None and os.path.lexists(folder.path):
        _check_folder_code(folder, saved, consent)

    if checkpoint is None:
        return _plan_new_run(merge(saved, asked), device, actors, consent), None
    if checkpoint.state.roles.agent_only:
        raise UsageError(f"{resume_from or source} is a policy with no optimiser, so start from it with --init-from")
    settings = _resumed_settings(asked, saved, checkpoint)
    trained = checkpoint.config.model_dump(exclude_none=True)
    _refuse_changes(source, _task(trained), _task(settings))
    settings["env"] = checkpoint.config.env  # Scores are logged under the tasks' names as they were first spelled.
    consent.check(source, settings, TRAINING_SETTINGS)
    plan = resolve(settings, device, actors, stored=trained, spec=checkpoint.spec)
    _refuse_changes(source, _fixed_settings(checkpoint.config), _fixed_settings(plan.config))
    warn_of_retired(source, checkpoint.retired)
    return plan, checkpoint


def initialize(learner: LocalLearner, plan: Plan) -> None:
    """Give a new run's learner the agent of `init_from`, if that is set."""
    if plan.config.init_from is None:
        return
    # `plan_start` has read the same file with the user's consent.
    source = find_checkpoint(user_path(plan.config.init_from), Consent(trust=True))
    transfer.initialize(learner, source.state, source.config, source.spec, plan.config, plan.spec)


def differences(before: Config, after: Config) -> dict[str, str]:
    """Describe each setting that differs, by its key."""
    old = _comparable_settings(before)
    new = _comparable_settings(after)
    described = {}
    for key in old | new:
        if not _is_same(old.get(key), new.get(key)):
            described[key] = one_line(f"{key} {old.get(key)!r:.60} → {new.get(key)!r:.60}")
    return described


def _starting_point(
    folder: RunFolder | None, resume_from: str | None, consent: Consent
) -> tuple[Path, Checkpoint | None]:
    """Return the file or folder to go on from, and its checkpoint if it has one."""
    if resume_from is None:
        if folder is None:
            return Path(), None
        return folder.path, newest_checkpoint(folder, consent)

    if resume_from.strip().lower() == "best":
        if folder is None:
            raise UsageError("--resume-from best needs --run, to say which run's best is meant")
        source = folder.path
        checkpoint = find_checkpoint(source, consent, best=True)
    else:
        source = user_path(resume_from)
        checkpoint = find_checkpoint(source, consent)
        if folder and folder.config.exists() and not source.resolve().is_relative_to(folder.path.resolve()):
            log.warning("%s is from outside this run, whose logs up to its frames are kept as its history", source)
    try:
        check_sound(checkpoint.state.tensors, checkpoint.state.roles.bounded)
    except Diverged as error:
        raise UsageError(f"training had diverged in {resume_from}: {error}; choose an earlier checkpoint") from None
    return source, checkpoint


def _check_folder_code(folder: RunFolder, saved: Layer, consent: Consent) -> None:
    """Check the code that config.toml names, and the best checkpoint, which the run will read by itself."""
    consent.check_overridden(folder.path, saved, TRAINING_SETTINGS)
    for path in best_paths(folder):
        check_consent_to_read(path, consent)


def _plan_new_run(settings: Layer, device: str, actors: int | None, consent: Consent) -> Plan:
    init_from = validate(Config, {"init_from": settings.get("init_from")}).init_from
    if init_from is None:
        return resolve(settings, device, actors)
    source = find_checkpoint(user_path(init_from), consent)  # Only its weights are used, and none of its code.
    inherited = source.config.model.model_dump(include=_INHERITED_MODEL_SETTINGS)
    return resolve(merge({"model": inherited}, settings), device, actors, like=source.spec)


def _resumed_settings(asked: Layer, saved: Layer, checkpoint: Checkpoint) -> Layer:
    """A setting that config.toml lacks stays as the run was trained, whatever its default has become."""
    trained = checkpoint.config.model_dump(exclude_none=True)
    recipe = {key: trained[key] for key in ("opponent", "model", "optim", "loss")}
    return merge(assumed_settings(checkpoint.config.algo), recipe, saved or trained, asked)


def _comparable_settings(config: Config) -> Layer:
    """Flatten a config. All secrets look alike in it, because a new key, or a new way to give it, is no new env."""

    def hide(value: object, is_secret: bool) -> object:
        return PLACEHOLDER if is_secret else value

    env_args = {name: map_values(hide, name, value) for name, value in redacted_args(config.env_args).items()}
    return flatten(config.model_dump() | {"env_args": env_args})


def _is_same(old: object, new: object) -> bool:
    """Compare two values as `==` does, except that NaN equals itself."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, float) and isinstance(new, float) and math.isnan(old):
        return math.isnan(new)
    return old == new


def _task(layer: Layer) -> dict[str, object]:
    """Return the env and the algorithm, each in its one usual spelling."""
    envs = []
    for name in task_names(env_config(layer).env):
        _, implied = identify(name)
        envs.append(implied["env"])
    return {"env": ",".join(envs), "algo": usual_choice(layer.get("algo", Config().algo))}


def _fixed_settings(config: Config) -> dict[str, object]:
    """Return the settings that a checkpoint's tensors and counters depend on."""
    return {
        "curiosity": config.curiosity,
        "optim.name": config.optim.name,
        "loss.self_prediction": "above 0" if config.loss.get("self_prediction") else 0,
        "atari.frame_skip": config.atari.frame_skip,
        **transfer.model_shape(config),
    }


def _refuse_changes(source: Path, before: dict[str, object], after: dict[str, object]) -> None:
    changes = [
        f"{source} was trained with {name} {before[name]} and cannot go on with {value}; choose another --run"
        for name, value in after.items()
        if value != before[name]
    ]
    if changes:
        raise UsageError("\n".join(changes))
