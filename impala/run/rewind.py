"""Winds a run folder back to a checkpoint. Whatever is later is set aside, and nothing is deleted."""

import itertools
import json
from functools import partial

from impala.config.layers import to_toml
from impala.config.schema import Config
from impala.report import Progress
from impala.run.checkpoints import checkpoint_paths
from impala.run.dashboard import bytes_up_to
from impala.run.folder import RunFolder
from impala.run.stopping import reached_goal


def rewind(folder: RunFolder, config: Config, progress: Progress) -> None:
    folder.checkpoints.mkdir(exist_ok=True)
    # Those later than the one resumed from are damaged, and must not count among the last few.
    later = [path for path in checkpoint_paths(folder) if int(path.stem) > progress.frames]
    for path in later + ([] if reached_goal(config, progress) else [folder.summary, folder.passed]):
        if path.exists():
            path.replace(folder.aside(path.name))
    text = to_toml(config).encode()
    if folder.config.exists() and (earlier := folder.config.read_bytes()) != text:
        folder.aside(folder.config.name).write_bytes(earlier)
    folder.replace(folder.config, text)
    for path in (folder.metrics, folder.episodes, folder.evaluations):
        path.touch()
        with path.open("rb") as lines:
            folder.cut(path, sum(map(len, itertools.takewhile(partial(_is_within, progress), lines))))
    for path in [*folder.tensorboard.glob("*.tfevents.*"), *folder.tensorboard.glob("actors/*/*.tfevents.*")]:
        folder.cut(path, bytes_up_to(path, progress.frames))  # For TensorBoard's loaders differ on purge marks.


def _is_within(progress: Progress, line: bytes) -> bool:
    try:
        record = json.loads(line)
        return line.endswith(b"\n") and record["frames"] <= progress.frames and record["seconds"] <= progress.seconds
    except (ValueError, KeyError, TypeError):
        return False
