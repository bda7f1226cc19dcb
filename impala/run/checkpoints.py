"""Checkpoints: one safetensors file each, with the config, layout and progress in its metadata."""

import dataclasses
import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from impala.config.layers import from_toml, to_toml
from impala.config.schema import Config
from impala.errors import RunError, UsageError
from impala.layout import Layout
from impala.report import Progress
from impala.run.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT = 1
KEEP_LAST = 3
AGENT = "algorithm.agent."  # How the names of the agent's tensors begin.
_NAME = re.compile(r"\d{15}\.safetensors")


class Damaged(Exception):
    """A file that is not a whole checkpoint."""


class Checkpoint(NamedTuple):
    config: Config
    layout: Layout
    progress: Progress
    tensors: dict[str, Tensor]


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copied, or they would stay mapped to a file that is deleted later.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        version = int(metadata["format"])
        # The checksum covers the version, so that one flipped bit cannot pass for a newer format.
        if metadata.pop("checksum") != _checksum(metadata, tensors):
            raise Damaged("its checksum does not match")
        if version <= FORMAT:
            layout = Layout.model_validate_json(metadata["layout"])
            progress = TypeAdapter(Progress).validate_json(metadata["progress"])
            return Checkpoint(from_toml(metadata["config"]), layout, progress, tensors)
    except UsageError as error:  # From its config, which the checksum shows to be whole.
        raise UsageError(f"{path} has settings that this impala-rl cannot read; upgrade it\n{error}") from None
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    raise UsageError(f"{path} has format {version}, and this impala-rl reads up to {FORMAT}; upgrade it")


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the newest checkpoint that is whole, or None for a run that has not saved yet."""
    paths = checkpoint_paths(folder)
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except Damaged as error:
            log.warning("skipping the damaged checkpoint %s (%s)", path, error)
    if paths:
        raise UsageError(f"every checkpoint in {folder.checkpoints} is damaged; restore one, or choose another --run")
    return None


def find_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint file; or from a run folder, the one whose evaluation ended the run, or else the newest."""
    if os.path.isfile(passed := RunFolder(path).passed):  # noqa: PTH113 - it never raises
        path = passed
    if os.path.isfile(path):  # noqa: PTH113
        try:
            return read_checkpoint(path)
        except Damaged as error:
            raise UsageError(f"{path} is not a whole checkpoint ({error})") from None
    if checkpoint := newest_checkpoint(RunFolder(path)):
        return checkpoint
    raise UsageError(f"{path} is neither a checkpoint nor a run folder that holds one")


def agent_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {name.removeprefix(AGENT): value for name, value in checkpoint.tensors.items() if name.startswith(AGENT)}


def check_fit(saved: dict[str, Tensor], needed: dict[str, Tensor]) -> None:
    """Refuse saved tensors that are not the needed ones, as after a change to the code of a user's torso."""
    for name in sorted(saved.keys() | needed.keys()):
        had, has = (list(side[name].shape) if name in side else "absent" for side in (saved, needed))
        if had != has:
            raise UsageError(f"the model's code has changed since the checkpoint: {name} was {had} and is now {has}")


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    # Always copied, for safetensors refuses tensors that share memory, as those of a layer used twice do.
    tensors = {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in checkpoint.tensors.items()
    }
    if not all(value.isfinite().all() for value in tensors.values()):
        raise RunError("the weights are not finite, and were not saved; lower --optim.lr and start again")
    metadata = {
        "format": str(FORMAT),
        "config": to_toml(checkpoint.config),
        "layout": checkpoint.layout.model_dump_json(),
        "progress": json.dumps(dataclasses.asdict(checkpoint.progress)),
    }
    metadata["checksum"] = _checksum(metadata, tensors)
    return safetensors.torch.save(tensors, metadata)


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Write it, and then delete all but the last few and the best."""
    folder.replace(folder.checkpoints / f"{checkpoint.progress.frames:015}.safetensors", checkpoint_bytes(checkpoint))
    paths = checkpoint_paths(folder)
    best = max(reversed(paths), key=_score)
    for path in paths[:-KEEP_LAST]:
        if path != best:
            path.unlink()


def checkpoint_paths(folder: RunFolder) -> list[Path]:
    return sorted(path for path in folder.checkpoints.glob("*") if _NAME.fullmatch(path.name))


def _score(path: Path) -> float:
    try:
        with safetensors.safe_open(path, "pt") as file:
            score = TypeAdapter(Progress).validate_json(file.metadata()["progress"]).score
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        score = None
    return -float("inf") if score is None else score


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
