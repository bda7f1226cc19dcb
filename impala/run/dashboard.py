"""TensorBoard's event files.

They are written here and now with tensorboardX's encoders. Its own writer has a thread that dies on a write error,
after which logging blocks for ever.
"""

import struct
import time
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import custom_scalars

from impala.run.folder import RunFolder
from impala.run.logs import cut

MAX_CHARTED_ACTORS = 128

_OVERLAID = ("score", "episode_length", "highest_action_probability", "lag", "frames_per_second")
_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")


class Dashboard:
    def __init__(self, folder: RunFolder, frames: int) -> None:
        """Go on from `frames`. Later events are moved aside, for TensorBoard's loaders differ on purge marks."""
        folder.tensorboard.mkdir(exist_ok=True)
        for path in folder.tensorboard.glob("*.tfevents.*"):
            cut(folder, path, _bytes_up_to(path, frames))
        self._path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self._charted: set[str] = set()
        # Patterns rather than names, so that an actor that joins later appears in the same chart.
        overlays = {name: ["Multiline", [f"actors/[^/]+/{name}$"]] for name in _OVERLAID}
        self._write(file_version="brain.Event:2")
        self._write(summary=custom_scalars({"All actors": overlays}), step=frames)

    def add(self, frames: int, learner: dict[str, float], actors: dict[str, dict[str, float]]) -> None:
        scalars = {f"learner/{name}": value for name, value in learner.items()}
        for actor, figures in actors.items():
            if actor in self._charted or len(self._charted) < MAX_CHARTED_ACTORS:
                self._charted.add(actor)
                scalars |= {f"actors/{actor}/{name}": value for name, value in figures.items()}
        self.add_scalars(frames, scalars)

    def add_scalars(self, frames: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(summary=Summary(value=values), step=frames)

    def _write(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        length = _LENGTH.pack(len(event))
        with self._path.open("ab") as file:
            file.write(length + _CRC.pack(masked_crc32c(length)) + event + _CRC.pack(masked_crc32c(event)))


def _bytes_up_to(path: Path, frames: int) -> int:
    """Count the bytes before the first event that is torn or later than `frames`."""
    size, keep = path.stat().st_size, 0
    with path.open("rb") as file:
        while keep + (head := _LENGTH.size + _CRC.size) <= size:
            file.seek(keep)
            (length,) = _LENGTH.unpack_from(file.read(head))
            try:
                if keep + head + length + _CRC.size > size or Event.FromString(file.read(length)).step > frames:
                    break
            except DecodeError:
                break
            keep += head + length + _CRC.size
    return keep
