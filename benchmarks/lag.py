"""What policy lag does to learning, with V-trace and without.

    python benchmarks/lag.py --env CartPole-v1 --frames 100k --seeds 1 2 3 4 5

Each run is serial, and its actor gets the weights exactly so many batches late. It takes the options of `impala train`.
Runs without V-trace have no trust region either; `--loss.trust-region 0` takes it from both. Runs that are
already in the folder are only read.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from impala.build.factories import weights_snapshot
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.fleet.feed import Snapshot
from impala.launch import session
from impala.launch.learner import train_with_actors
from impala.launch.session import Request
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.system import machine

CORRECTIONS = {"vtrace": "With V-trace", "none": "Without"}


def train(request: Request, lag: int) -> tuple[float, float]:
    """Return the mean score over all the run's steps, which shows how fast it learned, and its last score."""

    def late_snapshot(*parts: object) -> Snapshot:
        snapshot, line = weights_snapshot(*parts), deque(maxlen=lag + 1)
        return lambda: line.append(snapshot()) or line[0]

    def late_update(trainer: LocalLearner, batch: Batch, frames: int, _: float) -> Iterator[None]:
        return update(trainer, batch, frames, min(lag, next(updates)))

    update, updates = LocalLearner.update, itertools.count()
    with (
        mock.patch.object(session, "weights_snapshot", late_snapshot),
        mock.patch.object(LocalLearner, "update", late_update),
    ):
        summary = train_with_actors(request._replace(began=time.monotonic()), actors=1, serial=True)
    episodes = [json.loads(line) for line in (request.run / "episodes.jsonl").read_text().splitlines()]
    overall = statistics.fmean([line["score"] for line in episodes], [line["length"] for line in episodes])
    return overall, summary["score"]


def cell(scores: tuple[float, ...]) -> str:
    spread = f" ± {statistics.stdev(scores) / len(scores) ** 0.5:.2g}" if len(scores) > 1 else ""
    return f"{statistics.fmean(scores):.3g}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lags", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--folder", type=Path, default=Path("runs/lag"))
    add_run_options(parser)
    options = parser.parse_args(namespace=argparse.Namespace(began=0.0))
    request = read_request(options)

    def jobs(lag: int, correction: str) -> Iterator[tuple[Request, int]]:
        for seed in options.seeds:
            settings = merge(request.settings, {"seed": seed, "loss": {"correction": correction}})
            yield request._replace(settings=settings, run=options.folder / f"{lag} {correction} {seed}"), lag

    headings = [f"{name}, {when}" for name in CORRECTIONS.values() for when in ("over the run", "at its end")]
    print(f"| Lag | {' | '.join(headings)} |\n" + "|---" * 5 + "|")
    with multiprocessing.get_context("spawn").AllReduce(machine.cores()) as pool:
        rows = {
            lag: [pool.starmap_async(train, jobs(lag, correction), 1) for correction in CORRECTIONS]
            for lag in options.lags
        }
        for lag, results in rows.items():
            cells = [cell(scores) for result in results for scores in zip(*result.get(), strict=True)]
            print(f"| {lag} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
