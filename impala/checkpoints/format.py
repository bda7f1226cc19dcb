"""Checkpoints: what one holds, how it is read and written, and which of them a run folder keeps."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor

from impala.checkpoints.container import Damaged as Damaged
from impala.checkpoints.container import pack, peek, unpack
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.hub import is_on_hub, local_path
from impala.checkpoints.migrations.checkpoint import builds_env, migrate, migrate_header
from impala.checkpoints.migrations.config import retired_in_use
from impala.checkpoints.migrations.folder import best_paths, kept_by_earlier_releases
from impala.checkpoints.trust import ENV_SETTINGS, POLICY_SETTINGS, Consent
from impala.config.defaults import Layer
from impala.config.layers import from_toml, parse_layer, to_toml
from impala.config.schema import Config
from impala.errors import Diverged, UsageError
from impala.learner.divergence import check_sound
from impala.learner.interface import LearnerState, Roles
from impala.learner.learner import agent_state
from impala.opponents.pool import Pool
from impala.spec import EnvSpec
from impala.stats import Progress

log = logging.getLogger(__name__)

FORMAT = 2
KEEP_LAST = 3

_PROGRESS = TypeAdapter(Progress)
_OWN_FILE = Consent(trust=True)


class Checkpoint(NamedTuple):
    """All that it takes to play a run's policy, or to go on training it."""

    config: Config
    spec: EnvSpec
    progress: Progress
    state: LearnerState
    retired: tuple[str, ...] = ()  # The settings that it was trained with, and that no longer exist.

    def copy(self, device: str | None = None) -> "Checkpoint":
        """Return a copy that further training will not change."""
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.state.tensors.items()}
        return self._replace(state=self.state._replace(tensors=tensors))


def agent_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the agent's state dict."""
    return agent_state(checkpoint.state)


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    """Return the content of a checkpoint's file. Raises Diverged, so that unusable weights are never saved."""
    # Every tensor is copied, because safetensors refuses any that share memory, as those of a layer used twice do.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in checkpoint.state.tensors.items()
    }
    roles = checkpoint.state.roles
    check_sound(tensors, roles.bounded)
    metadata = {
        "format": str(FORMAT),
        "config": to_toml(checkpoint.config),
        "spec": checkpoint.spec.model_dump_json(),
        "progress": _PROGRESS.dump_json(checkpoint.progress).decode(),
        "roles": roles.model_dump_json(),
    }
    pool = checkpoint.state.pool
    if pool is not None:
        metadata["pool"] = pool.model_dump_json()
        for index, member in enumerate(pool.members):
            tensors[f"pool.{index}"] = torch.frombuffer(bytearray(member.weights), dtype=torch.uint8)
    return pack(metadata, tensors)


def read_checkpoint(path: Path, consent: Consent = _OWN_FILE) -> Checkpoint:
    """Read one file. Raises Damaged if it is not a whole checkpoint, and UsageError if it needs a newer release.

    Migrating a file can build its env, so pass the user's `consent` for any file that this run has not vouched for.
    """
    metadata, tensors = unpack(path)
    with _parsing():
        version = int(metadata["format"])
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}, and this impala-rl reads up to {FORMAT}; upgrade it")
        try:
            header = migrate_header(path, metadata)
            config = from_toml(header["config"])
        except UsageError as error:  # The checksum has shown that the config is as it was written.
            raise UsageError(f"{path} has settings that this impala-rl cannot read; upgrade it\n{error}") from None
        progress = _PROGRESS.validate_json(header["progress"])
        retired = retired_in_use(parse_layer(metadata["config"], "the run's config"))
        if builds_env(metadata):
            consent.check(path, config.model_dump(), ENV_SETTINGS)
        metadata, tensors = migrate(path, metadata, tensors)
        spec = EnvSpec.model_validate_json(metadata["spec"])
        roles = Roles.model_validate_json(metadata["roles"])
        pool = _take_pool(metadata["pool"], tensors) if "pool" in metadata else None
    for member in pool.members if pool else ():
        if member.architecture is not None:  # Another run's policy may name a network of its own.
            consent.check(path, {"model": member.architecture.model.model_dump()}, POLICY_SETTINGS)
    return Checkpoint(config, spec, progress, LearnerState(tensors, roles, pool), retired)


def read_progress(path: Path) -> Progress | None:
    """Read a checkpoint's progress alone, without verifying the file. Return None if there is none to read."""
    try:
        return _PROGRESS.validate_json(migrate_header(path, peek(path))["progress"])
    except (KeyError, ValueError):
        return None


def check_consent_to_read(path: Path, consent: Consent) -> None:
    """Raise UsageError if merely reading this file, later on, would run code that the user has not agreed to run."""
    with contextlib.suppress(Damaged):
        read_checkpoint(path, consent)


def checkpoint_path(folder: RunFolder, progress: Progress) -> Path:
    return folder.checkpoints / f"{progress.frames:015}.safetensors"


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Write a checkpoint and, once it is on the disk, delete all but the last few."""
    saved = checkpoint_path(folder, checkpoint.progress)
    folder.replace(saved, checkpoint_bytes(checkpoint))
    kept = {saved, *kept_by_earlier_releases(folder)}
    for path in folder.checkpoint_paths()[:-KEEP_LAST]:
        if path not in kept:
            path.unlink()


def newest_checkpoint(folder: RunFolder, consent: Consent = _OWN_FILE) -> Checkpoint | None:
    """Return the newest checkpoint that is whole and has not diverged, or None if the run has not saved one yet.

    If training had diverged in all of them, return the oldest.
    """
    paths = folder.checkpoint_paths()
    diverged = None
    for path in reversed(paths):
        try:
            checkpoint = read_checkpoint(path, consent)
            check_sound(checkpoint.state.tensors, checkpoint.state.roles.bounded)
        except Damaged as error:
            log.warning("skipping the damaged checkpoint %s (%s)", path, error)
        except Diverged as error:
            log.warning("training had diverged in the checkpoint %s: %s", path, error)
            diverged = checkpoint
        else:
            return checkpoint
    if paths and diverged is None:
        raise UsageError(f"every checkpoint in {folder.checkpoints} is damaged; restore one, or choose another --run")
    return diverged


def load_checkpoint(path: Path, *, best: bool = False, trust: bool = False, named: Layer | None = None) -> Checkpoint:
    """Find a checkpoint in order to play it. Raises UsageError if it names code that the user has not agreed to run.

    `named` holds the settings that the user gave in this command, which the caller lays over the stored ones.
    """
    consent = Consent(trust, named)
    checkpoint = find_checkpoint(path, consent, best=best)
    consent.check_overridden(path, checkpoint.config.model_dump(), POLICY_SETTINGS)
    return checkpoint


def find_checkpoint(path: Path, consent: Consent, *, best: bool = False) -> Checkpoint:
    """Read the checkpoint that a user means by a file, a run folder or hf://. Raises UsageError if there is none.

    A run folder stands for the checkpoint that solved it, if there is one, and otherwise for its newest. It is
    for the caller to check `consent` before it runs any code that the checkpoint names.
    """
    folder = RunFolder(path)
    # The functions of os.path are used because, unlike Path's, they do not raise for a name that is too long.
    if best:
        if not os.path.isdir(path):  # noqa: PTH112
            name = "a model on the Hub" if is_on_hub(path) else path
            raise UsageError(f"{name} is not a run folder, so it has no best checkpoint")
        checkpoint = _best_checkpoint(folder, consent)
        if checkpoint is None:
            checkpoint = find_checkpoint(path, consent)
            log.warning("%s has finished too few episodes to have a best checkpoint; taking its newest", path)
        return checkpoint

    for file in (folder.passed, local_path(path)):
        if os.path.isfile(file):  # noqa: PTH113
            try:
                return read_checkpoint(file, consent)
            except Damaged as error:
                raise UsageError(f"{file} is not a whole checkpoint ({error})") from None
    checkpoint = newest_checkpoint(folder, consent)
    if checkpoint is None:
        raise UsageError(f"{path} is neither a checkpoint nor a run folder that holds one")
    return checkpoint


def _best_checkpoint(folder: RunFolder, consent: Consent) -> Checkpoint | None:
    for path in best_paths(folder):
        try:
            checkpoint = read_checkpoint(path, consent)
            check_sound(checkpoint.state.tensors, checkpoint.state.roles.bounded)
        except (Damaged, Diverged) as error:
            log.warning("skipping the unusable checkpoint %s (%s)", path, error)
        else:
            return checkpoint
    return None


def _take_pool(description: str, tensors: dict[str, Tensor]) -> Pool:
    """Read the pool of opponents, and remove its members' weights from `tensors`."""
    pool = Pool.model_validate_json(description)
    members = [
        member.model_copy(update={"weights": tensors.pop(f"pool.{index}").numpy().tobytes()})
        for index, member in enumerate(pool.members)
    ]
    return pool.model_copy(update={"members": tuple(members)})


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    """Report metadata that is missing or malformed as damage."""
    try:
        yield
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
