"""TensorBoard's event files. It colours by folder, so each actor has one, and all of them write the same tags.

They are written here and now with tensorboardX's encoders, and no file stays open. Its own writer costs two threads and
three descriptors, and after a write error it blocks for ever.
"""

import contextlib
import mmap
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import custom_scalars, hparams

MAX_CHARTED_ACTORS = 1024  # In each start.
MAX_NAMED_ACTORS = 128  # The first of them, which also have tags of their own in the learner's folder.

_OVERLAID = ("score", "episode_length", "highest_action_probability", "lag", "frames_per_second")
_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
_HEADER = re.compile(rb"(?=(?P<length>...\0{5})(?P<crc>....)\x09)", re.DOTALL)  # An event opens with its time, field 1.


class Dashboard:
    def __init__(self, folder: Path, frames: int, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._path = _new_file(self._folder)
        self._actor_paths: dict[str, Path] = {}
        self._named: set[str] = set()
        overlays = {name: ["Multiline", [f"actor/{name}$"]] for name in _OVERLAID}
        _write(self._path, summary=custom_scalars({"All actors": overlays}), step=frames)
        plain = {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}
        # Only this run's own record: TensorBoard then takes the columns from all the runs that it shows.
        _write(self._path, summary=hparams(plain, {})[1], step=frames)

    def add(self, frames: int, learner: dict[str, float], actors: dict[str, dict[str, float]]) -> None:
        scalars = _under("learner", learner)
        for actor, metrics in actors.items():
            if actor not in self._actor_paths and len(self._actor_paths) < MAX_CHARTED_ACTORS:
                self._actor_paths[actor] = _new_file(self._folder / "actors" / actor)
                self._named |= {actor} if len(self._named) < MAX_NAMED_ACTORS else set()
            if actor in self._actor_paths:
                _write_scalars(self._actor_paths[actor], frames, _under("actor", metrics))
            if actor in self._named:
                scalars |= _under(f"actors/{actor}", metrics)
        self.add_scalars(frames, scalars)

    def add_scalars(self, frames: int, scalars: dict[str, float]) -> None:
        _write_scalars(self._path, frames, scalars)


def _under(group: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in metrics.items()}


def _new_file(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    _write(path := folder / f"events.out.tfevents.{time.time():.6f}", file_version="brain.Event:2")
    return path


def _write_scalars(path: Path, frames: int, scalars: dict[str, float]) -> None:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    _write(path, summary=Summary(value=values), step=frames)


def _write(path: Path, **fields: Any) -> None:
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = _LENGTH.pack(len(event))
    with path.open("ab") as file:
        file.write(length + _CRC.pack(masked_crc32c(length)) + event + _CRC.pack(masked_crc32c(event)))


def events_from(data: mmap.mmap, place: int) -> Iterator[tuple[int, int, float]]:
    """Yield the end, the step and 0 for each whole event that starts at `place` or later. Its header is checksummed."""
    for header in _HEADER.finditer(data, place):
        (length,), start = _LENGTH.unpack(header["length"]), header.start() + _LENGTH.size + _CRC.size
        end = start + length + _CRC.size
        if _CRC.pack(masked_crc32c(header["length"])) == header["crc"] and end <= len(data):
            with contextlib.suppress(DecodeError):
                yield end, Event.FromString(data[start : start + length]).step, 0.0
