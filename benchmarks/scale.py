"""What a learner takes in, and what it costs, with 10, 100 and 1,000 simulated actors on loopback.

    python benchmarks/scale.py --preset gpu --pace 500k   # an update takes as long as it would at 500,000 frames/s
    python benchmarks/scale.py --preset gpu --pace none   # an update takes no time
    python benchmarks/scale.py                            # the real update

A fleet such as 63x16 is 63 machines with 16 actors each. It takes the options of `impala train`, and every
fleet gets the same settings.
"""

import argparse
import contextlib
import math
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from learner import Swarm, measure, record, without_updates
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from impala.cli.run_options import add_run_options, read_request
from impala.config.units import parse_count
from impala.launch.session import Request
from impala.run.state import Recorder

HEADINGS = "Actors", "Machines", "Frames/s", "Lag", "Fewest turns", "Mean turns", "MB/s sent", "Cores", "MB", "Files"
HEADINGS += "Charts", "Seconds to load them"


def row(request: Request, recording: Path, swarm: Swarm, options: argparse.Namespace) -> list[str]:
    turns, record_batch = Counter(), Recorder.record_batch

    def count_turns(recorder: Recorder, parts: list, actors: int) -> None:
        turns.update(part.actor for part in parts)
        record_batch(recorder, parts, actors)

    # A small fleet has joined sooner, and goes round sooner.
    times = (seconds / (1 if swarm.hosts * swarm.actors > 100 else 3) for seconds in (options.seconds, options.warm_up))
    stand_in = contextlib.nullcontext() if options.pace is None else without_updates(options.pace)
    with stand_in, mock.patch.object(Recorder, "record_batch", count_turns), tempfile.TemporaryDirectory() as folder:
        result = measure(request._replace(run=Path(folder)), recording, swarm, *times)
        began = time.monotonic()
        charts = EventAccumulator(str(Path(folder, "tensorboard"))).Reload().Tags()["scalars"]
        loading = time.monotonic() - began
    status, actors = result.status, swarm.hosts * swarm.actors
    if len(status.actors) != actors or status.refused or any(actor.restarts for actor in status.actors):
        raise RuntimeError(f"{len(status.actors)} of {actors} actors joined, and {status.refused} were refused")
    counts = [turns[actor.name] for actor in status.actors]
    return [
        f"{actors:,}",
        f"{swarm.hosts:,}",
        f"{result.rate:,.0f}",
        f"{result.mean('lag'):.1f}",
        f"{min(counts)}",
        f"{statistics.fmean(counts):.1f}",
        f"{status.bytes_sent / status.frames * result.rate / 1e6:.0f}",
        f"{result.usage.cores:.2f}",
        f"{result.usage.memory / 1e6:,.0f}",
        f"{result.usage.descriptors:,}",
        f"{len(charts)}",
        f"{loading:.1f}",
    ]


def pace(text: str) -> float:
    return math.inf if text == "none" else parse_count(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fleets", nargs="+", default=["10x1", "100x1", "1000x1", "63x16"])
    parser.add_argument("--pace", type=pace, help="frames/s of a stand-in for the update")
    parser.add_argument("--unroll-seconds", type=float, default=0.1, help="how long an actor takes over a grant")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--warm-up", type=float, default=12)
    add_run_options(parser)
    options = parser.parse_args(namespace=argparse.Namespace(began=0.0))
    request = read_request(options)
    print(f"| {' | '.join(HEADINGS)} |\n" + "|---" * len(HEADINGS) + "|")
    with tempfile.TemporaryDirectory() as folder:
        record(request, recording := Path(folder, "unrolls"))
        for fleet in options.fleets:
            swarm = Swarm(*map(int, fleet.split("x")), options.unroll_seconds)
            with multiprocessing.get_context("spawn").AllReduce(1) as fresh:  # So that its memory is its own.
                print(f"| {' | '.join(fresh.apply(row, (request, recording, swarm, options)))} |", flush=True)


if __name__ == "__main__":
    main()
