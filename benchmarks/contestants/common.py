"""What every contestant is told, and how it reports. Each runs in an environment of its own."""

import argparse
import json
import statistics
import time
from collections.abc import Iterable
from pathlib import Path

SKIP = 4
WINDOW = 20  # Games in a score.


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--began", type=float, required=True, help="when the command started, as Unix time")
    parser.add_argument("--env", default="Pong", help="a game, spelled as in BeamRiderNoFrameskip-v4")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", required=True, help="one of the contestant's ways to arrange its processes")
    parser.add_argument("--recommended", action="store_true", help="its own settings, rather than the common ones")
    return parser.parse_args()


def report(options: argparse.Namespace, frames: int, scores: Iterable[float] = ()) -> None:
    """Log the frames trained on so far, and the mean of the last games, as impala-rl does."""
    last = [float(score) for score in scores][-WINDOW:]
    score = statistics.fmean(last) if last else None
    with (options.run / "metrics.jsonl").open("a") as file:
        print(json.dumps({"frames": int(frames), "seconds": time.time() - options.began, "score": score}), file=file)
