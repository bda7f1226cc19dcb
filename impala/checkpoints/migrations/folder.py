"""The best checkpoint of a run folder of format 1, which could be any of several files.

Format 2 keeps the best in best.safetensors alone. Format 1 also kept two files in checkpoints/ for their scores, and
the first release had no best.safetensors at all.
"""

import contextlib
import logging
import os
from pathlib import Path

from pydantic import ValidationError

from impala.checkpoints.container import Damaged, pack, peek, unpack
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.migrations.checkpoint import is_format_1, migrate
from impala.checkpoints.migrations.progress import OldProgress
from impala.config.layers import from_toml, read_layer, to_toml
from impala.config.secrets import redacted_args
from impala.errors import Diverged
from impala.learner.divergence import check_sound
from impala.learner.interface import Roles

log = logging.getLogger(__name__)


def best_paths(folder: RunFolder) -> list[Path]:
    """List the files that may hold a folder's best checkpoint. The first of them that is whole and sound does."""
    paths = [path for path in (folder.best, *folder.checkpoint_paths()) if os.path.lexists(path)]
    if _is_converted(paths):
        return [folder.best] if folder.best in paths else []
    ranks = {}
    for path, old in _old_progress(paths).items():
        if old.claimed_score is not None:
            # The first release, which recorded no learning rate, comes last, because it had only the training score.
            ranks[path] = (old.lr is None, -old.claimed_score, old.frames)
    return sorted(ranks, key=lambda path: ranks[path])


def kept_by_earlier_releases(folder: RunFolder) -> set[Path]:
    """Return the files in checkpoints/ that a release kept for their scores, and that users may still rely on."""
    progress = _old_progress(folder.checkpoint_paths())
    training_scores = {path: old.score for path, old in progress.items() if old.score is not None}
    own_scores = {path: old.claimed_score for path, old in progress.items() if old.claimed_score is not None}
    return {max(scores, key=lambda path: scores[path]) for scores in (training_scores, own_scores) if scores}


def migrate_folder(folder: RunFolder) -> None:
    """Put the best checkpoint of an older run in best.safetensors. Call this before the run writes anything else."""
    if _is_converted([folder.best, *folder.checkpoint_paths()]):
        return
    _warn_of_stored_secrets(folder)
    for path in best_paths(folder):
        try:
            metadata, tensors = migrate(path, *unpack(path))
            check_sound(tensors, Roles.model_validate_json(metadata["roles"]).bounded)
        except (Damaged, Diverged) as error:
            log.warning("skipping the unusable checkpoint %s (%s)", path, error)
            continue
        metadata["config"] = to_toml(from_toml(metadata["config"]))  # This leaves out any secret that it held.
        if path != folder.best and folder.best.exists():
            folder.copy_aside(folder.best)
        folder.replace(folder.best, pack(metadata, tensors))
        return


def _warn_of_stored_secrets(folder: RunFolder) -> None:
    """Earlier releases stored secrets. Their files stay as they are, because some cannot be read without the secret."""
    if not folder.config.exists():
        return
    arguments = read_layer(folder.config).get("env_args", {})
    names = [name for name, value in redacted_args(arguments).items() if repr(value) != repr(arguments[name])]
    if names and folder.checkpoint_paths():
        log.warning(
            "the env argument %s is a secret, so it is not stored again, and later starts will ask for it; "
            "the checkpoints and TensorBoard files that an earlier release wrote in %s still hold it",
            ", ".join(names),
            folder.path,
        )


def _is_converted(paths: list[Path]) -> bool:
    """Say whether a later release has written any of these files."""
    return any(metadata and not is_format_1(metadata) for metadata in map(peek, paths))


def _old_progress(paths: list[Path]) -> dict[Path, OldProgress]:
    found = {}
    for path in paths:
        metadata = peek(path)
        if is_format_1(metadata):
            with contextlib.suppress(KeyError, ValidationError):
                found[path] = OldProgress.model_validate_json(metadata["progress"])
    return found
