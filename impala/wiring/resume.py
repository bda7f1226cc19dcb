"""Decides what a start of the learner will do, given what its run folder already holds."""

import os

from impala import envs
from impala.config.layers import merge, read_layer
from impala.config.schema import Config, Layer
from impala.errors import UsageError
from impala.run.checkpoints import Checkpoint, newest_checkpoint
from impala.run.folder import RunFolder
from impala.wiring.resolve import Plan, env_config, resolve


def plan_start(asked: Layer, folder: RunFolder | None, device: str, actors: int) -> tuple[Plan, Checkpoint | None]:
    """Resolve the config on top of the saved one, and find the checkpoint to go on from. Changes no file."""
    if folder is None or not os.path.lexists(folder.path):
        return resolve(asked, device, actors), None
    folder.claim()
    checkpoint = newest_checkpoint(folder)
    saved = read_layer(folder.config) if folder.config.exists() else {}
    if checkpoint is None:
        # Nothing was learned yet, so anything may change; but the defaults of one env would not suit another.
        same_env = _env_name(merge(saved, asked)) == _env_name(saved)
        return resolve(merge(saved, asked) if same_env else asked, device, actors), None

    asked = merge(saved or checkpoint.config.model_dump(exclude_none=True), asked)
    _refuse_changes(folder, {"env": checkpoint.config.env}, {"env": _env_name(asked)})
    plan = resolve(asked, device, actors)
    before = _fixed(checkpoint.config) | {"the env's layout": checkpoint.layout}
    _refuse_changes(folder, before, _fixed(plan.config) | {"the env's layout": plan.layout})
    return plan, checkpoint


def _env_name(layer: Layer) -> str:
    return envs.usual_name(env_config(layer).env)


def _fixed(config: Config) -> dict[str, object]:
    """The settings that a checkpoint's tensors and counters depend on."""
    model = {f"model.{name}": value for name, value in config.model if name != "precision"}
    return {"algo": config.algo, "optim.name": config.optim.name, "atari.frame_skip": config.atari.frame_skip, **model}


def _refuse_changes(folder: RunFolder, before: dict[str, object], after: dict[str, object]) -> None:
    changes = [
        f"{folder.path} was trained with {name} {before[name]} and cannot go on with {value}; choose another --run"
        for name, value in after.items()
        if value != before[name]
    ]
    if changes:
        raise UsageError("\n".join(changes))
