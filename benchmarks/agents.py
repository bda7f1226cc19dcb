"""Trains agents on small envs with no flag but the ones shown, and scores the greedy policy that results.

python benchmarks/agents.py classic     # every agent on CartPole and Acrobot
python benchmarks/agents.py pendulum recall rooms waypoints
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import impala
from impala.algorithms.registry import ALGORITHMS
from impala.evaluation.play import evaluate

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


def measure(flags: str, episodes: int) -> str:
    with tempfile.TemporaryDirectory() as run:
        subprocess.run(
            [sys.executable, "-m", "impala", "train", "--run", run, *flags.split()], check=True, capture_output=True
        )
        seconds = json.loads(Path(run, "summary.json").read_text())["seconds"]
        policy = impala.load_policy(run)
    result = evaluate(policy, policy.make_env(), episodes, greedy=True, max_steps=1000, seed=0)
    return f"| `{flags}` | {result.mean:.4g} ± {result.stderr:.2g} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    suites = parser.parse_args().suites
    torch.set_num_threads(1)
    print("| Flags | Greedy score | Seconds |\n|---|---|---|")
    for suite in suites:
        for flags in SUITES[suite]:
            print(measure(flags, EPISODES.get(suite, 20)), flush=True)


if __name__ == "__main__":
    main()
