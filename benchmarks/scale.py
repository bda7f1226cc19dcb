"""What a learner takes in, and what it costs, with 10, 100 and 1,000 simulated actors on loopback.

    python benchmarks/scale.py --preset gpu --pace 500k   # an update takes as long as it would at 500,000 frames/s
    python benchmarks/scale.py --preset gpu --pace none   # an update takes no time
    python benchmarks/scale.py                            # the real update

A fleet such as 63x16 is 63 machines with 16 actors each. It takes the options of `impala train`, and every
fleet gets the same settings.
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lib.common import make_parser, print_head, print_row
from lib.simulated import Swarm, measure, recorded_unrolls
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from impala.cli.run_options import add_run_options, read_request
from impala.config.units import parse_count
from impala.launch.session import Request


def measure_fleet(request: Request, recording: Path, swarm: Swarm, options: argparse.Namespace) -> dict[str, str]:
    """Return the cells of a row, by their headings."""
    actors = swarm.hosts * swarm.actors
    share = 1 if actors > 100 else 1 / 3  # A small fleet has joined sooner, and all its actors get a turn sooner.
    with tempfile.TemporaryDirectory() as folder:
        request = request._replace(run=Path(folder))
        result = measure(request, recording, swarm, share * options.seconds, share * options.warm_up, options.pace)
        began = time.monotonic()
        charts = EventAccumulator(str(Path(folder, "tensorboard"))).Reload().Tags()["scalars"]
        loading_seconds = time.monotonic() - began

    status = result.status
    if len(status.actors) != actors or status.refused or any(actor.restarts for actor in status.actors):
        raise RuntimeError(f"{len(status.actors)} of {actors} actors joined, and {status.refused} were refused")
    turns = [result.turns[actor.name] for actor in status.actors]
    return {
        "Actors": f"{actors:,}",
        "Machines": f"{swarm.hosts:,}",
        "Frames/s": f"{result.rate:,.0f}",
        "Lag": f"{result.mean('lag'):.1f}",
        "Fewest turns": f"{min(turns)}",
        "Mean turns": f"{statistics.fmean(turns):.1f}",
        "MB/s sent": f"{status.bytes_sent / status.frames * result.rate / 1e6:.0f}",
        "Cores": f"{result.usage.cores:.2f}",
        "MB": f"{result.usage.memory / 1e6:,.0f}",
        "Files": f"{result.usage.descriptors:,}",
        "Charts": f"{len(charts)}",
        "Seconds to load them": f"{loading_seconds:.1f}",
    }


def pace(text: str) -> float:
    return math.inf if text == "none" else parse_count(text)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--fleets", nargs="+", default=["10x1", "100x1", "1000x1", "63x16"])
    parser.add_argument("--pace", type=pace, help="frames/s of a stand-in for the update")
    parser.add_argument("--unroll-seconds", type=float, default=0.1, help="how long an actor takes over a grant")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--warm-up", type=float, default=12)
    add_run_options(parser)
    options = parser.parse_args()
    request = read_request(options)

    with recorded_unrolls(request) as recording:
        for index, fleet in enumerate(options.fleets):
            hosts, actors = fleet.split("x")
            swarm = Swarm(int(hosts), int(actors), options.unroll_seconds)
            # Each fleet's learner is a new process, so that the memory that it shows is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                cells = fresh.submit(measure_fleet, request, recording, swarm, options).result()
            if index == 0:
                print_head(*cells)
            print_row(*cells.values())


if __name__ == "__main__":
    main()
