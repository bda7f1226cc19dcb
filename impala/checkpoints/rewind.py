"""Winds a run folder back to a checkpoint. Whatever is later is set aside, and nothing is deleted.

Logs are in order, so the place to cut one is found by bisection, as quickly in gigabytes as in none.
"""

import bisect
import json
import logging
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, checkpoint_path, checkpoint_paths, label, save_checkpoint
from impala.config.layers import to_toml
from impala.config.units import format_count
from impala.metrics.tensorboard import events_from
from impala.run.stopping import reached_goal
from impala.stats import Progress

log = logging.getLogger(__name__)

_NO_CHECKPOINT = "there is no checkpoint to go on from, so the history so far"

Records = Callable[[mmap.mmap, int], Iterator[tuple[int, int, float]]]
"""Yields the end, the frames and the seconds of each whole record that starts at a place or later."""


def rewind(folder: RunFolder, checkpoint: Checkpoint) -> None:
    config, _, progress, _ = checkpoint
    folder.checkpoints.mkdir(exist_ok=True)
    text = to_toml(config).encode()
    if folder.config.exists() and (earlier := folder.config.read_bytes()) != text:
        folder.aside(folder.config.name).write_bytes(earlier)
    folder.replace(folder.config, text)

    here = checkpoint_path(folder, progress)
    is_there = (found := label(here)) is not None and found.seconds == progress.seconds
    moved = [path for path in checkpoint_paths(folder) if path > here or (path == here and not is_there)]
    moved += [] if reached_goal(config, progress) else [folder.summary, folder.passed]
    moved += [] if progress.frames else [folder.best]
    moved = [path for path in moved if path.exists()]
    for path in moved:
        path.replace(folder.aside(path.name))
    if progress.frames and not is_there:
        save_checkpoint(folder, checkpoint)

    for path in (folder.metrics, folder.episodes, folder.evaluations):
        path.touch()
        moved += [path] * _cut(folder, path, _lines_from, progress)
        _end_line(path)
    # They are cut rather than marked, for TensorBoard's loaders differ on purge marks.
    charts = [*folder.tensorboard.glob("*.tfevents.*"), *folder.tensorboard.glob("actors/*/*.tfevents.*")]
    moved += [folder.tensorboard] * any([_cut(folder, path, events_from, progress) for path in charts])  # noqa: C419
    if names := ", ".join(path.name for path in moved if path != folder.summary):
        start = f"what is later than {format_count(progress.frames)} frames" if progress.frames else _NO_CHECKPOINT
        log.warning("%s is moved to %s: %s", start, folder.superseded, names)


def _cut(folder: RunFolder, path: Path, records: Records, progress: Progress) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def is_later(place: int) -> bool:
            first = next(records(data, place), None)
            return first is None or first[1] > progress.frames or first[2] > progress.seconds

        after = bisect.bisect_left(range(len(data)), True, key=is_later)
        keep = next(records(data, after - 1))[0] if after else 0
        is_blank = len(data) - keep < 4096 and not data[keep:].strip()
    return not is_blank and folder.cut(path, keep)


def _lines_from(data: mmap.mmap, place: int) -> Iterator[tuple[int, int, float]]:
    data.seek(place and (data.find(b"\n", place - 1) + 1 or len(data)))
    for line in iter(data.readline, b""):
        try:
            record = json.loads(line)
            yield data.tell(), int(record["frames"]), float(record["seconds"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            continue


def _end_line(path: Path) -> None:
    """An editor may have dropped the last line break, and the next record would join that line."""
    with path.open("a+b") as file:
        if file.tell() and file.seek(-1, 2) >= 0 and file.read() != b"\n":
            file.write(b"\n")
