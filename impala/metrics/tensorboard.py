"""Writes TensorBoard's event files. TensorBoard colours by folder, so each actor has one, and all use the same tags.

Events are encoded by tensorboardX and written at once, and no file stays open. tensorboardX's own writer is not used,
because each costs two threads and three descriptors, and blocks for ever after a write error.
"""

import math
import struct
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import custom_scalars, hparams

MAX_CHARTED_ACTORS = 1024
"""How many actors get a folder of their own in each start."""
MAX_NAMED_ACTORS = 128
"""How many of those also get tags of their own in the learner's folder."""

_OVERLAID = ("score", "episode_length", "highest_action_probability", "lag", "frames_per_second")
_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")


class TensorBoard:
    def __init__(self, folder: Path, frames: int, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._learner_file = _new_file(folder)
        self._actor_files: dict[str, Path] = {}
        self._named_actors: set[str] = set()

        overlays = {name: ["Multiline", [f"actor/{name}$"]] for name in _OVERLAID}
        _write(self._learner_file, summary=custom_scalars({"All actors": overlays}), step=frames)

        plain = {key: _as_hyperparameter(value) for key, value in settings.items()}
        # The experiment's record is left out, so that TensorBoard takes the columns from all the runs that it shows.
        _experiment, session_start, _session_end = hparams(plain, {})
        _write(self._learner_file, summary=session_start, step=frames)

    def add(self, frames: int, learner: dict[str, float], actors: dict[str, dict[str, float]]) -> None:
        """Chart the learner's metrics, and those of each actor that has any."""
        scalars = _under("learner", learner)
        for actor, metrics in actors.items():
            if not metrics:
                continue
            self._admit(actor)
            if actor in self._actor_files:
                _write_scalars(self._actor_files[actor], frames, _under("actor", metrics))
            if actor in self._named_actors:
                scalars |= _under(f"actors/{actor}", metrics)
        self.add_scalars(frames, scalars)

    def add_scalars(self, frames: int, scalars: dict[str, float]) -> None:
        """Chart values in the learner's folder, under exactly these tags."""
        _write_scalars(self._learner_file, frames, scalars)

    def _admit(self, actor: str) -> None:
        if actor in self._actor_files or len(self._actor_files) >= MAX_CHARTED_ACTORS:
            return
        self._actor_files[actor] = _new_file(self._folder / "actors" / actor)
        if len(self._named_actors) < MAX_NAMED_ACTORS:
            self._named_actors.add(actor)


def _as_hyperparameter(value: object) -> float | str:
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    return str(value)


def _under(group: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in metrics.items()}


def _new_file(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{time.time():.6f}"
    _write(path, file_version="brain.Event:2")
    return path


def _write_scalars(path: Path, frames: int, scalars: dict[str, float]) -> None:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    _write(path, summary=Summary(value=values), step=frames)


def _write(path: Path, **fields: Any) -> None:
    """Append one event as a TFRecord: its length and its bytes, each followed by a checksum."""
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = _LENGTH.pack(len(event))
    record = length + _CRC.pack(masked_crc32c(length)) + event + _CRC.pack(masked_crc32c(event))
    with path.open("ab") as file:
        file.write(record)
