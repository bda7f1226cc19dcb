"""Winds a run folder back to a checkpoint. Whatever is later goes to superseded/, and nothing is deleted.

A rewind may be killed, or find the disk full, at any step. So the checkpoint is written before anything is moved, and
the newest checkpoint is the last to be moved. Until then the next start goes on from where the run was. From then on
it goes on from this checkpoint, and finishes the rewind.
"""

import logging
import os
from pathlib import Path

import tomli_w

from impala.checkpoints.container import Damaged, unpack
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, checkpoint_bytes, checkpoint_path, read_progress
from impala.checkpoints.log_records import Reader, offset_after, read_events, read_lines
from impala.config.layers import read_layer, to_toml
from impala.config.schema import Config
from impala.config.secrets import redacted_args
from impala.config.units import format_count
from impala.stats import Progress, is_solved

log = logging.getLogger(__name__)


def rewind(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Make the folder that of a run which has come as far as the checkpoint, and has its config."""
    progress = checkpoint.progress
    folder.checkpoints.mkdir(exist_ok=True)
    moved = _write_checkpoint(folder, checkpoint)
    _write_config(folder, checkpoint.config)
    moved += _move_later_files(folder, checkpoint)
    moved += _cut_logs(folder, progress)

    names = [path.name for path in moved if path != folder.summary]
    if not names:
        return
    if progress.frames:
        subject = f"what is later than {format_count(progress.frames)} frames"
    else:
        subject = "there is no checkpoint to go on from, so the history so far"
    log.warning("%s is moved to %s: %s", subject, folder.superseded, ", ".join(names))


def _write_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> list[Path]:
    """Put the checkpoint in checkpoints/, unless it is there already. Return any file that it displaced."""
    path = checkpoint_path(folder, checkpoint.progress)
    if _holds(path, checkpoint.progress):
        return []
    displaced = [path] if path.exists() else []
    if checkpoint.progress.frames == 0 and not displaced:
        return []  # A run that has not trained yet needs no checkpoint.
    content = checkpoint_bytes(checkpoint)
    if displaced:
        folder.copy_aside(path)
    folder.replace(path, content)
    return displaced


def _holds(path: Path, progress: Progress) -> bool:
    """Say whether a file is a whole checkpoint of this very moment. Its name gives only the frames."""
    stored = read_progress(path)
    if stored is None or stored.seconds != progress.seconds:
        return False
    try:
        unpack(path)
    except Damaged:
        return False
    return True


def _write_config(folder: RunFolder, config: Config) -> None:
    content = to_toml(config).encode()
    if folder.config.exists():
        if folder.config.read_bytes() == content:
            return
        _copy_config_aside(folder)
    folder.replace(folder.config, content)


def _copy_config_aside(folder: RunFolder) -> None:
    """Keep the earlier config as it was written, unless it holds a secret, which a user may have typed into it."""
    settings = read_layer(folder.config)
    arguments = settings.get("env_args")
    if not isinstance(arguments, dict) or repr(redacted_args(arguments)) == repr(arguments):
        folder.copy_aside(folder.config)
        return
    text = tomli_w.dumps(settings | {"env_args": redacted_args(arguments)})
    folder.replace(folder.aside(folder.config.name), text.encode())


def _move_later_files(folder: RunFolder, checkpoint: Checkpoint) -> list[Path]:
    config = checkpoint.config
    progress = checkpoint.progress
    current = checkpoint_path(folder, progress)
    later = [path for path in folder.checkpoint_paths() if path > current]
    is_over = is_solved(progress, config.stop_at_score) or progress.frames >= config.frames
    if not is_over:
        later += [folder.summary, folder.passed]
    if progress.frames == 0:
        later.append(folder.best)
    later = [path for path in later if path.exists()]
    for path in later:
        folder.move_aside(path)
    return later


def _cut_logs(folder: RunFolder, progress: Progress) -> list[Path]:
    """Cut each log where it passes `progress`, and return those that did."""
    cut = []
    for path in folder.logs:
        path.touch()
        if _cut(folder, path, read_lines, progress):
            cut.append(path)
        _end_last_line(path)
    # Event files are cut rather than given a purge mark, because TensorBoard's loaders disagree about those.
    event_files = [*folder.tensorboard.glob("*.tfevents.*"), *folder.tensorboard.glob("actors/*/*.tfevents.*")]
    were_cut = [_cut(folder, path, read_events, progress) for path in event_files]
    if any(were_cut):
        cut.append(folder.tensorboard)
    return cut


def _cut(folder: RunFolder, path: Path, read: Reader, progress: Progress) -> bool:
    offset = offset_after(path, read, progress)
    if offset is None:
        return False
    folder.cut(path, offset)
    return True


def _end_last_line(path: Path) -> None:
    """An editor may have dropped the last line break, and the next record would then join that line."""
    if path.stat().st_size == 0:
        return
    with path.open("a+b") as file:
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":
            file.write(b"\n")
