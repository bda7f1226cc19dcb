"""Trains agents on small envs with no flag but the ones shown, and scores the greedy policy that results.

python benchmarks/agents.py classic     # every agent on CartPole and Acrobot
python benchmarks/agents.py pendulum recall rooms waypoints
"""

import subprocess
import tempfile
from pathlib import Path

import torch
from lib.common import impala, make_parser, print_head, print_row, read_json
from lib.scoring import score_run

from impala.algorithms.registry import ALGORITHMS

SUITES = {
    "classic": [f"--env {env} --algo {algo}" for env in ("CartPole-v1", "Acrobot-v1") for algo in ALGORITHMS],
    "pendulum": ["--env Pendulum-v1 --algo ppo", "--env Pendulum-v1 --algo ppo --model.core lstm"],
    "recall": [f"--env impala/Recall-v0 --frames 100k --model.core {core}" for core in ("lstm", "none")],
    "rooms": [
        f"--env impala/Rooms-v0 --frames 100k --serial --curiosity {curiosity} --seed {seed}"
        for curiosity in ("icm", "none")
        for seed in range(1, 6)
    ],
    "waypoints": [f"--env impala/Waypoints-v0 --frames 150k --algo {algo}" for algo in ("a3c", "nstep-q")],
}
EPISODES = {"recall": 1000, "waypoints": 1000}
USUAL_EPISODES = 20


def measure(flags: str, episodes: int) -> None:
    with tempfile.TemporaryDirectory() as run:
        subprocess.run(impala("train", "--run", run, *flags.split()), check=True, capture_output=True)
        seconds = read_json(Path(run, "summary.json"))["seconds"]
        result = score_run(Path(run), episodes, greedy=True)
    print_row(f"`{flags}`", f"{result.mean:.4g} ± {result.stderr:.2g}", f"{seconds:.0f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    suites = parser.parse_args().suites
    torch.set_num_threads(1)
    print_head("Flags", "Greedy score", "Seconds")
    for suite in suites:
        for flags in SUITES[suite]:
            measure(flags, EPISODES.get(suite, USUAL_EPISODES))


if __name__ == "__main__":
    main()
