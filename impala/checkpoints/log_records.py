"""Finds where a run's logs pass a checkpoint, in files of JSON lines and in TensorBoard's event files.

Logs are in order, so the place is found by bisection, which is as quick in gigabytes as in kilobytes. Bisection lands
in the middle of records, so each reader can start at any byte.
"""

import bisect
import json
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from impala.stats import Progress

# An event is framed as its length, a checksum of that length, the event, and a checksum of the event.
_HEADER = struct.Struct("<QI")
_LENGTH_BYTES = 8
_FOOTER_BYTES = 4
# No event reaches 16 MiB, so only the first three bytes of a length can differ from zero.
_USED_LENGTH_BYTES = 3
_UNUSED_LENGTH = bytes(_LENGTH_BYTES - _USED_LENGTH_BYTES)

_LONGEST_BLANK_END = 4096


class Record(NamedTuple):
    end: int  # The offset of the byte after it.
    frames: int
    seconds: float


Reader = Callable[[mmap.mmap, int], Iterator[Record]]
"""Yields each whole record that starts at an offset or later, and skips whatever is not one."""


def offset_after(path: Path, read: Reader, progress: Progress) -> int | None:
    """Return the offset at which a log goes beyond `progress`, or None if it never does."""
    if path.stat().st_size == 0:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def is_later(offset: int) -> bool:
            record = next(read(data, offset), None)
            return record is None or record.frames > progress.frames or record.seconds > progress.seconds

        first_later = bisect.bisect_left(range(len(data)), True, key=is_later)
        end = next(read(data, first_later - 1)).end if first_later else 0
        rest_is_blank = len(data) - end < _LONGEST_BLANK_END and not data[end:].strip()
    return None if rest_is_blank else end


def read_lines(data: mmap.mmap, offset: int) -> Iterator[Record]:
    """Read a file with a JSON object on each line."""
    if offset > 0:
        line_break = data.find(b"\n", offset - 1)
        if line_break < 0:
            return
        offset = line_break + 1
    data.seek(offset)
    for line in iter(data.readline, b""):
        try:
            fields = json.loads(line)
            record = Record(data.tell(), int(fields["frames"]), float(fields["seconds"]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            continue
        yield record


def read_events(data: mmap.mmap, offset: int) -> Iterator[Record]:
    """Read an event file. An event's step is the run's frames, and it does not record the run's seconds."""
    while True:
        zeros = data.find(_UNUSED_LENGTH, offset + _USED_LENGTH_BYTES)
        if zeros < 0:
            return
        start = zeros - _USED_LENGTH_BYTES
        record = _event_at(data, start)
        if record is None:
            offset = start + 1
        else:
            yield record
            offset = record.end


def _event_at(data: mmap.mmap, start: int) -> Record | None:
    """Return the event that starts here, if the checksum of its length shows that one does, and it is whole."""
    body = start + _HEADER.size
    if body > len(data):
        return None
    length, checksum = _HEADER.unpack_from(data, start)
    end = body + length + _FOOTER_BYTES
    if end > len(data) or checksum != masked_crc32c(data[start : start + _LENGTH_BYTES]):
        return None
    try:
        event = Event.FromString(data[body : body + length])
    except DecodeError:
        return None
    return Record(end, event.step, seconds=0.0)
