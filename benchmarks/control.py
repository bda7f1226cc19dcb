"""Trains on bodies and a lander with no flag but the env and the frames, and prints how each run ends.

    python benchmarks/control.py --seeds 1
    python benchmarks/control.py --envs LunarLander-v3 --seeds 1 2 3

It needs `pip install '.[mujoco]' 'gymnasium[box2d]'`. Flags that it does not know go to `impala train`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ENVS = ["HalfCheetah-v5", "Hopper-v5", "Ant-v5", "LunarLander-v3"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--envs", nargs="+", default=ENVS)
    parser.add_argument("--seeds", nargs="+", default=["1"])
    options, flags = parser.parse_known_args()
    print("| Env | Seed | Last score | Over the last tenth | Seconds |\n" + "|---" * 5 + "|")
    for env, seed in ((env, seed) for env in options.envs for seed in options.seeds):
        with tempfile.TemporaryDirectory() as run:
            command = ["-m", "impala", "train", "--env", env, "--frames", "1M", "--seed", seed, "--run", run, *flags]
            subprocess.run([sys.executable, *command], stdout=sys.stderr, check=True)
            summary = json.loads(Path(run, "summary.json").read_text())
            episodes = map(json.loads, Path(run, "episodes.jsonl").read_text().splitlines())
            late = statistics.fmean(line["score"] for line in episodes if line["frames"] > 0.9 * summary["frames"])
        print(f"| {env} | {seed} | {summary['score']:,.0f} | {late:,.0f} | {summary['seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
