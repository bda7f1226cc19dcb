import json

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from impala.checkpoints.log_records import offset_after, read_events, read_lines
from impala.stats import Progress


def write_events(path, steps):
    """Write an event for each step with the library's own writer, and return where each ends."""
    writer = RecordWriter(str(path))
    ends = []
    for step in steps:
        # Runs of zeros inside an event look like the start of another.
        writer.write(Event(wall_time=1.0, step=step, graph_def=bytes(step % 40)).SerializeToString())
        writer.flush()
        ends.append(path.stat().st_size)
    writer.close()
    return ends


@pytest.mark.parametrize(("frames", "kept"), [(0, 0), (10, 1), (19, 1), (20, 3), (35, 4)])
def test_an_event_file_passes_a_checkpoint_after_its_last_event_that_is_no_later(tmp_path, frames, kept):
    path = tmp_path / "events"
    ends = [0, *write_events(path, [10, 20, 20, 35, 39])]
    assert offset_after(path, read_events, Progress(frames=frames)) == ends[kept]


@pytest.mark.parametrize("missing", [1, 10, 30])
def test_an_event_that_a_kill_cut_short_lies_beyond_every_checkpoint(tmp_path, missing):
    path = tmp_path / "events"
    ends = write_events(path, [10, 20])
    assert offset_after(path, read_events, Progress(frames=99)) is None
    path.write_bytes(path.read_bytes()[:-missing])
    assert offset_after(path, read_events, Progress(frames=99)) == ends[0]


def test_only_a_few_lines_of_a_long_log_are_read(tmp_path):
    rows = [json.dumps({"frames": frames, "seconds": 1.0}) + "\n" for frames in range(20_000)]
    path = tmp_path / "log"
    path.write_text("".join(rows))
    read = []

    def counting_reader(data, offset):
        for record in read_lines(data, offset):
            read.append(record)
            yield record

    offset = offset_after(path, counting_reader, Progress(frames=12_345, seconds=1.0))
    assert offset == len("".join(rows[:12_346]))
    assert len(read) < 30
