"""Trains on bodies and a lander with no flag but the env and the frames, and prints how each run ends.

    python benchmarks/control.py --seeds 1
    python benchmarks/control.py --envs LunarLander-v3 --seeds 1 2 3

A second table has each env's IQM over the seeds, with its 95% interval, as `impala compare` gives them.

It needs `pip install '.[compare,mujoco]' 'gymnasium[box2d]'`. Flags that it does not know go to `impala train`.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from lib.common import impala, make_parser, print_head, print_row, read_json, read_lines

from impala.cli.tables import interval_text
from impala.compare.estimates import few_seeds_caution, iqm, iqm_interval
from impala.system.plugins import require

ENVS = ["HalfCheetah-v5", "Hopper-v5", "Ant-v5", "LunarLander-v3"]


def measure(env: str, seed: str, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run:
        command = impala("train", "--env", env, "--frames", "1M", "--seed", seed, "--run", run, *flags)
        subprocess.run(command, stdout=sys.stderr, check=True)
        summary = read_json(Path(run, "summary.json"))
        episodes = read_lines(Path(run, "episodes.jsonl"))
    late = statistics.fmean(episode["score"] for episode in episodes if episode["frames"] > 0.9 * summary["frames"])
    print_row(env, seed, f"{summary['score']:,.0f}", f"{late:,.0f}", f"{summary['seconds']:.0f}")
    return summary["score"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--envs", nargs="+", default=ENVS)
    parser.add_argument("--seeds", nargs="+", default=["1"])
    options, flags = parser.parse_known_args()
    require("compare", "scipy")
    seeds = dict.fromkeys(options.seeds)
    print_head("Env", "Seed", "Last score", "Over the last tenth", "Seconds")
    scores = {env: sorted(measure(env, seed, flags) for seed in seeds) for env in options.envs}

    print()
    print_head("Env", "IQM of the last scores", "95% interval")
    for env, own in scores.items():
        print_row(env, f"{iqm([own]):,.0f}", interval_text(iqm_interval([own])))
    caution = few_seeds_caution(len(seeds))
    if caution:
        print(f"\nNote that {caution}.")


if __name__ == "__main__":
    main()
