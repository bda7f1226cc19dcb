"""Decides what a start of the learner will do, given what its run folder already holds."""

import logging
import os

from impala.build.resolve import Plan, env_config, resolve, usual_choice
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, load_checkpoint, newest_checkpoint
from impala.checkpoints.migrations.config import assumed_settings
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import read_layer, validate
from impala.config.schema import Config
from impala.config.secrets import redacted
from impala.envs.factory import identify
from impala.envs.multitask import task_names
from impala.errors import Diverged, UsageError
from impala.learner import transfer
from impala.learner.divergence import check_sound
from impala.learner.learner import LocalLearner
from impala.system.text import one_line, user_path

log = logging.getLogger(__name__)

# A run takes these model settings from the source of `init_from`, because their defaults have changed over time.
_INHERITED_MODEL_SETTINGS = {"width", "join_inputs"}


def plan_start(
    asked: Layer,
    folder: RunFolder | None,
    device: str,
    actors: int,
    resume_from: str | None = None,
    trust: bool = False,
) -> tuple[Plan, Checkpoint | None]:
    """Resolve the config on top of the saved one, and find the checkpoint to go on from. This changes no file."""
    saved: Layer = {}
    checkpoint = None
    if folder is not None and os.path.lexists(folder.path):
        folder.claim()
        if resume_from is None:
            checkpoint = newest_checkpoint(folder)
        if folder.config.exists():
            saved = read_layer(folder.config)
    if resume_from is not None:
        checkpoint = _chosen_checkpoint(resume_from, folder)
    if checkpoint is None:
        return _plan_new_run(asked, saved, device, actors), None
    source = resume_from or (folder and folder.path)
    return _plan_resume(asked, saved, checkpoint, source, device, actors), checkpoint


def initialize(learner: LocalLearner, plan: Plan) -> None:
    """Give a new run's learner the agent of `init_from`, if that is set."""
    if plan.config.init_from is None:
        return
    source = load_checkpoint(user_path(plan.config.init_from))
    transfer.initialize(learner, source.state, source.config, source.spec, plan.config, plan.spec)


def differences(before: Config, after: Config) -> dict[str, str]:
    """Describe each setting that differs, by its key."""
    old = flatten(redacted(before).model_dump())
    new = flatten(redacted(after).model_dump())
    described = {}
    for key in old | new:
        if old.get(key) != new.get(key):
            described[key] = one_line(f"{key} {old.get(key)!r:.60} → {new.get(key)!r:.60}")
    return described


def _plan_new_run(asked: Layer, saved: Layer, device: str, actors: int) -> Plan:
    """Nothing has been learned yet, so any setting may change."""
    # The saved config is dropped if the task has changed, because the defaults for one task would not suit another.
    if saved and _task(merge(saved, asked)) == _task(saved):
        asked = merge(saved, asked)
    init_from = validate(Config, {"init_from": asked.get("init_from")}).init_from
    if init_from is None:
        return resolve(asked, device, actors)
    source = load_checkpoint(user_path(init_from))
    inherited = source.config.model.model_dump(include=_INHERITED_MODEL_SETTINGS)
    return resolve(merge({"model": inherited}, asked), device, actors, like=source.spec)


def _plan_resume(asked: Layer, saved: Layer, checkpoint: Checkpoint, source: object, device: str, actors: int) -> Plan:
    trained = checkpoint.config.model_dump(exclude_none=True)
    # A setting that config.toml lacks stays as the run was trained, whatever its default has become.
    recipe = {table: trained[table] for table in ("model", "optim", "loss")}
    settings = merge(assumed_settings(checkpoint.config.algo), recipe, saved or trained, asked)
    _refuse_changes(source, _task(trained), _task(settings))
    settings["env"] = checkpoint.config.env  # Scores are logged under the tasks' names as they were first spelled.
    plan = resolve(settings, device, actors, stored=trained, spec=checkpoint.spec)
    _refuse_changes(source, _fixed_settings(checkpoint.config), _fixed_settings(plan.config))
    return plan


def _chosen_checkpoint(resume_from: str, folder: RunFolder | None) -> Checkpoint:
    if resume_from.strip().lower() == "best":
        if folder is None:
            raise UsageError("--resume-from best needs --run, to say which run's best is meant")
        checkpoint = load_checkpoint(folder.path, best=True)
    else:
        path = user_path(resume_from)
        checkpoint = load_checkpoint(path)
        if folder and folder.config.exists() and not path.resolve().is_relative_to(folder.path.resolve()):
            log.warning("%s is from outside this run, whose logs up to its frames are kept as its history", path)
    try:
        check_sound(checkpoint.state.tensors, checkpoint.state.roles.bounded)
    except Diverged as error:
        raise UsageError(f"training had diverged in {resume_from}: {error}; choose an earlier checkpoint") from None
    return checkpoint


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
        "atari.frame_skip": config.atari.frame_skip,
        **transfer.model_shape(config),
    }


def _refuse_changes(source: object, before: dict[str, object], after: dict[str, object]) -> None:
    changes = [
        f"{source} was trained with {name} {before[name]} and cannot go on with {value}; choose another --run"
        for name, value in after.items()
        if value != before[name]
    ]
    if changes:
        raise UsageError("\n".join(changes))
