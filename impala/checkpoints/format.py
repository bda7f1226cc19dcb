"""Checkpoints: one safetensors file each, with the config, layout and progress in its metadata."""

import dataclasses
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from impala.checkpoints.folder import CHECKPOINT_NAME, RunFolder
from impala.config.layers import from_toml, to_toml
from impala.config.schema import Config
from impala.errors import Diverged, UsageError
from impala.learner.divergence import check_sound
from impala.spec import EnvSpec
from impala.stats import Progress

log = logging.getLogger(__name__)

FORMAT = 1
KEEP_LAST = 3
AGENT = "algorithm.agent."  # How the names of the agent's tensors begin.
_PROGRESS = TypeAdapter(Progress)


class Damaged(Exception):
    """A file that is not a whole checkpoint."""


class Checkpoint(NamedTuple):
    config: Config
    spec: EnvSpec
    progress: Progress
    tensors: dict[str, Tensor]

    def copy(self, device: str | None = None) -> "Checkpoint":
        """One that training will not change."""
        tensors = {name: value.to(device, copy=True) for name, value in self.tensors.items()}
        return self._replace(progress=dataclasses.replace(self.progress), tensors=tensors)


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
            spec = EnvSpec.model_validate_json(metadata["layout"])
            spec = spec.model_copy(update={"spaces": metadata.get("spaces")})
            return Checkpoint(from_toml(metadata["config"]), spec, _progress(metadata), tensors)
    except UsageError as error:  # From its config, which the checksum shows to be whole.
        raise UsageError(f"{path} has settings that this impala-rl cannot read; upgrade it\n{error}") from None
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    raise UsageError(f"{path} has format {version}, and this impala-rl reads up to {FORMAT}; upgrade it")


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the newest checkpoint that is whole and, if any is, sound; or None for a run that has not saved yet."""
    paths, ruin = checkpoint_paths(folder), None
    for path in reversed(paths):
        try:
            check_sound((checkpoint := read_checkpoint(path)).tensors)
            return checkpoint
        except Damaged as error:
            log.warning("skipping the damaged checkpoint %s (%s)", path, error)
        except Diverged as error:  # Earlier releases saved such.
            log.warning("training had diverged in the checkpoint %s: %s", path, error)
            ruin = checkpoint
    if paths and ruin is None:
        raise UsageError(f"every checkpoint in {folder.checkpoints} is damaged; restore one, or choose another --run")
    return ruin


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


def best_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint of a run folder whose own weights scored best; of equals, the older."""
    folder = RunFolder(path)
    if not os.path.isdir(path):  # noqa: PTH112 - it never raises
        raise UsageError(f"{path} is not a run folder, so it has no best checkpoint")
    labels = {file: label(file) for file in [folder.best, *checkpoint_paths(folder)]}
    # Last come those of an earlier release, which has no `lr`, and labelled them by the running mean.
    ranks = {
        file: (p.lr is None, -p.own_score, p.frames) for file, p in labels.items() if p and p.own_score is not None
    }
    for file in sorted(ranks, key=ranks.__getitem__):
        try:
            return read_checkpoint(file)
        except Damaged as error:
            log.warning("skipping the damaged checkpoint %s (%s)", file, error)
    checkpoint = find_checkpoint(path)
    log.warning("%s has finished too few episodes to have a best checkpoint; taking its newest", path)
    return checkpoint


def label(path: Path) -> Progress | None:
    """Read a checkpoint's progress alone, unchecked."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _progress(file.metadata())
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None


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
    check_sound(tensors)
    metadata = {
        "format": str(FORMAT),
        "config": to_toml(checkpoint.config),
        "layout": checkpoint.spec.model_dump_json(),
        "progress": json.dumps(dataclasses.asdict(checkpoint.progress)),
    }
    metadata |= {"spaces": checkpoint.spec.spaces} if checkpoint.spec.spaces else {}
    metadata["checksum"] = _checksum(metadata, tensors)
    return safetensors.torch.save(tensors, metadata)


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Write it, and then delete all but the last few, and the best by the running score and by their own."""
    folder.replace(checkpoint_path(folder, checkpoint.progress), checkpoint_bytes(checkpoint))
    labels = {path: label(path) or Progress() for path in checkpoint_paths(folder)}
    kept = list(labels)[-KEEP_LAST:]
    for kind in ("score", "own_score"):
        scores = {path: score for path, progress in labels.items() if (score := getattr(progress, kind)) is not None}
        kept += sorted(scores, key=lambda path: -scores[path])[:1]  # Of equals, the older.
    for path in labels.keys() - kept:
        path.unlink()


def checkpoint_path(folder: RunFolder, progress: Progress) -> Path:
    return folder.checkpoints / f"{progress.frames:015}.safetensors"


def checkpoint_paths(folder: RunFolder) -> list[Path]:
    return sorted(path for path in folder.checkpoints.glob("*") if CHECKPOINT_NAME.fullmatch(path.name))


def _progress(metadata: dict[str, str]) -> Progress:
    progress = _PROGRESS.validate_json(metadata["progress"])
    if "own_score" not in json.loads(metadata["progress"]):  # An earlier release, whose word is all there is.
        own_score = progress.score if len(progress.scores) >= progress.window else None
        return dataclasses.replace(progress, own_score=own_score, rewarded=True, had_head_start=True)
    return progress


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
