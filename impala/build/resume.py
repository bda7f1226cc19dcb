"""Decides what a start of the learner will do, given what its run folder already holds."""

import logging
import os
import re

from impala.build.resolve import Plan, env_config, resolve, usual_choice
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import (
    Checkpoint,
    agent_tensors,
    best_checkpoint,
    check_fit,
    find_checkpoint,
    newest_checkpoint,
)
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import read_layer, validate
from impala.config.schema import Config
from impala.envs import factory as envs
from impala.envs.multitask import task_names
from impala.errors import Diverged, UsageError
from impala.learner.divergence import check_sound
from impala.nets.agent import Agent
from impala.spec import EnvSpec, Input, Reading
from impala.system.text import one_line, user_path

log = logging.getLogger(__name__)


def plan_start(
    asked: Layer, folder: RunFolder | None, device: str, actors: int, resume_from: str | None = None
) -> tuple[Plan, Checkpoint | None]:
    """Resolve the config on top of the saved one, and find the checkpoint to go on from. Changes no file."""
    saved, checkpoint = Layer(), None
    if folder and os.path.lexists(folder.path):
        folder.claim()
        checkpoint = None if resume_from else newest_checkpoint(folder)
        saved = read_layer(folder.config) if folder.config.exists() else {}
    if resume_from is not None:
        checkpoint = _chosen(resume_from, folder)
    if checkpoint is None:
        # Nothing was learned yet, so anything may change; but the defaults for one task would not suit another.
        same_task = saved and _task(merge(saved, asked)) == _task(saved)
        asked = merge(saved, asked) if same_task else asked
        like = Reading(masked=True)
        if path := validate(Config, {"init_from": asked.get("init_from")}).init_from:  # Defaults may have changed.
            source = find_checkpoint(user_path(path))
            asked = merge({"model": {"width": source.config.model.width}}, asked)
            if _task(asked)["env"] == source.config.env and not asked.get("env_wrapper"):
                like = like._replace(edition=source.spec.edition)
        return resolve(asked, device, actors, like=like), None

    trained, whose = checkpoint.config.model_dump(exclude_none=True), resume_from or (folder and folder.path)
    # So that a key which the saved config lacks stays as the run was trained, whatever its default has become.
    asked = merge({table: trained[table] for table in ("model", "optim", "loss")}, saved or trained, asked)
    _refuse_changes(whose, _task(trained), _task(asked))
    asked["env"] = checkpoint.config.env  # As its tasks were spelled.
    plan = resolve(asked, device, actors, trained, checkpoint.spec.reading)
    before, after = checkpoint.spec, plan.spec
    specs = {"the env's layout": before.beside(after)}, {"the env's layout": after.beside(before)}
    _refuse_changes(whose, _fixed(checkpoint.config) | specs[0], _fixed(plan.config) | specs[1])
    return plan, checkpoint


def differences(before: Config, after: Config) -> dict[str, str]:
    """Describe each setting that differs, by its key."""
    old, new = (flatten(config.model_dump()) for config in (before, after))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: one_line(f"{key} {old.get(key)!r:.60} → {new.get(key)!r:.60}") for key in changed}


def _chosen(resume_from: str, folder: RunFolder | None) -> Checkpoint:
    if resume_from.strip().lower() == "best":
        if folder is None:
            raise UsageError("--resume-from best needs --run, to say whose")
        checkpoint = best_checkpoint(folder.path)
    else:
        checkpoint = find_checkpoint(path := user_path(resume_from))
        if folder and folder.config.exists() and not path.resolve().is_relative_to(folder.path.resolve()):
            log.warning("%s is from outside this run, whose logs up to its frames are kept as its history", path)
    try:
        check_sound(checkpoint.tensors)
    except Diverged as error:
        raise UsageError(f"training had diverged in {resume_from}: {error}; choose an earlier checkpoint") from None
    return checkpoint


def initialize(agent: Agent, plan: Plan) -> None:
    """Load the agent of `init_from`, if that is set. Its algorithm, env and actions may differ, but not its torso."""
    if plan.config.init_from is None:
        return
    source = find_checkpoint(user_path(plan.config.init_from))
    name, before, after = f"--init-from {plan.config.init_from}", source.spec, plan.spec
    if _sights(before) != _sights(after):
        raise UsageError(
            f"{name} is for {before.beside(after)}, as in {source.config.env}; this env has {after.beside(before)}"
        )
    has_other_actions = before.actions != after.actions
    has_other_values = has_other_actions or (source.config.env != plan.config.env and before.tasks + after.tasks > 2)
    theirs, ours = _model(source.config), _model(plan.config)
    theirs |= {"model.scale_value": plan.config.model.scale_value} if has_other_values else {}
    if flags := [f"--{key.replace('_', '-')} {value}" for key, value in theirs.items() if value != ours[key]]:
        raise UsageError(f"{name} has another model; add {' '.join(flags)}")
    # Only a Q agent has the first, and a new run explores anew. An LSTM sees the last action.
    new = ("policy.annealed", *["value."] * has_other_values, *["policy.", "core."] * has_other_actions)
    saved, needed = (
        {key: value for key, value in side.items() if not key.startswith(new)}
        for side in (agent_tensors(source), agent.state_dict())
    )
    check_fit(saved, needed)
    if has_other_values:  # Or the statistics of millions of frames would hardly move for the new env.
        saved |= {
            key: value.clamp(max=1000) for key, value in saved.items() if re.fullmatch(r"inputs\.\d+\.count", key)
        }
        heads = f"the heads{' and the LSTM' * bool(agent.core)} are" if has_other_actions else "the value's head is"
        log.warning(
            "%s has other %s, so its torso is taken and %s new",
            name,
            "actions" if has_other_actions else "tasks",
            heads,
        )
    agent.load_state_dict(saved, strict=False)


def _sights(spec: EnvSpec) -> dict[str, Input]:
    """An Atari game's frames look the same to a torso, whoever stacks them."""
    stacks = {"stacked": True, "flipped": False}
    return {key: item.model_copy(update=stacks if item.flipped else {}) for key, item in spec.inputs.items()}


def _model(config: Config) -> dict[str, object]:
    no_part_of_its_shape = ("initial_std", "precision", "skip_unchanged", "compile")
    return {f"model.{name}": value for name, value in config.model if name not in no_part_of_its_shape}


def _task(layer: Layer) -> dict[str, object]:
    return {
        "env": ",".join(envs.identify(name)[1]["env"] for name in task_names(env_config(layer).env)),
        "algo": usual_choice(layer.get("algo", Config().algo)),
    }


def _fixed(config: Config) -> dict[str, object]:
    """The settings that a checkpoint's tensors and counters depend on."""
    return {
        "curiosity": config.curiosity,
        "optim.name": config.optim.name,
        "atari.frame_skip": config.atari.frame_skip,
        **_model(config),
    }


def _refuse_changes(source: object, before: dict[str, object], after: dict[str, object]) -> None:
    changes = [
        f"{source} was trained with {name} {before[name]} and cannot go on with {value}; choose another --run"
        for name, value in after.items()
        if value != before[name]
    ]
    if changes:
        raise UsageError("\n".join(changes))
