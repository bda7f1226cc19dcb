"""What policy lag does to learning, with V-trace and without.

    python benchmarks/lag.py --env CartPole-v1 --frames 100k --seeds 1 2 3 4 5

Each run is serial, and its actor gets the weights exactly so many batches late. It takes the options of `impala train`.
The defaults are those of a real fleet with that lag, which is one whose `--fleet.target-lag` is one higher.
Runs without V-trace have no trust region or KL penalty either; `--loss.trust-region 0 --loss.kl-weight 0` takes those
from both. Runs that are already in the folder are only read.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from lib.common import make_parser, print_head, print_row, read_lines

from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.launch.session import MonitoredFeed, Request, Session
from impala.learner.data.buffer import Batch
from impala.learner.interface import Weights
from impala.stats import FleetStatus
from impala.system import machine
from impala.system.processes import StopSignals

CORRECTIONS = {"vtrace": "With V-trace", "none": "Without"}


class Scores(NamedTuple):
    overall: float  # The mean over all the run's steps, which shows how fast it learned.
    last: float


class LateFeed:
    """A `Feed` whose actors get each version of the weights `lag` batches late."""

    def __init__(self, feed: MonitoredFeed, lag: int) -> None:
        self._feed = feed
        self._versions: deque[Weights] = deque(maxlen=lag + 1)

    def take(self) -> Batch | None:
        batch = self._feed.take()
        if batch is None:
            return None
        return batch._replace(lag=len(self._versions) - 1)

    def publish(self, weights: Weights) -> None:
        copies = {name: tensor.clone() for name, tensor in weights.tensors.items()}
        self._versions.append(weights._replace(tensors=copies))
        self._feed.publish(self._versions[0])

    def status(self) -> FleetStatus:
        return self._feed.status()


def train(request: Request, lag: int) -> Scores:
    with contextlib.ExitStack() as stack:
        session = Session(request._replace(began=time.monotonic()), stack)
        summary = session.earlier_result()
        if summary is None:
            feed = LateFeed(session.serial_feed(), lag)
            summary = session.train(session.learner, feed, stack.enter_context(StopSignals()))
    episodes = read_lines(request.run / "episodes.jsonl")
    scores = [episode["score"] for episode in episodes]
    lengths = [episode["length"] for episode in episodes]
    return Scores(statistics.fmean(scores, weights=lengths), summary["score"])


def jobs(options: argparse.Namespace, lag: int, correction: str) -> list[tuple[Request, int]]:
    """List the arguments of `train` for each seed."""
    request = read_request(options)
    fleet = {"fleet": {"target_lag": lag + 1}}
    found = []
    for seed in options.seeds:
        settings = merge(fleet, request.settings, {"seed": seed, "loss": {"correction": correction}})
        run = options.folder / f"{lag} {correction} {seed}"
        found.append((request._replace(settings=settings, run=run), lag))
    return found


def mean_and_error(scores: list[float]) -> str:
    text = f"{statistics.fmean(scores):.3g}"
    if len(scores) > 1:
        text += f" ± {statistics.stdev(scores) / len(scores) ** 0.5:.2g}"
    return text


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--lags", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--folder", type=Path, default=Path("runs/lag"))
    add_run_options(parser)
    options = parser.parse_args()

    headings = ["Lag"]
    for name in CORRECTIONS.values():
        headings += [f"{name}, over the run", f"{name}, at its end"]
    print_head(*headings)
    with multiprocessing.get_context("spawn").Pool(machine.cores()) as pool:
        pending = {}
        for lag in options.lags:
            pending[lag] = [pool.starmap_async(train, jobs(options, lag, name), chunksize=1) for name in CORRECTIONS]
        for lag, results in pending.items():
            cells = []
            for result in results:
                runs = result.get()
                cells.append(mean_and_error([scores.overall for scores in runs]))
                cells.append(mean_and_error([scores.last for scores in runs]))
            print_row(lag, *cells)


if __name__ == "__main__":
    main()
