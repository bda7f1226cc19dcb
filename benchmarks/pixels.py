"""Trains with the defaults for images on a Procgen game and a ViZDoom scenario, beside Stable-Baselines3's PPO.

    python benchmarks/pixels.py --serial
    python benchmarks/pixels.py --envs starpilot --seeds 1 --frames 500k

Start it again with the same flags to resume; a PPO run that was cut short starts again. Flags that it does not know go
to `impala train`. Both agents play the same EnvPool env for as many steps, and a score is the mean of the episodes in a
run's last tenth. It exits with 1 if a run has no score.

It needs `pip install envpool stable-baselines3`, and Procgen needs the libraries of Qt 5.
"""

import subprocess
import sys
from pathlib import Path

from lib.common import BENCHMARKS, make_parser, print_head, print_row, python
from lib.resumable import folder_for, has_finished, late_score, mean_of_all, score_cell, train

from impala.config.units import parse_count

ENVS = ["starpilot", "defend_the_center"]


def train_ppo(run: Path, env: str, seed: int, frames: int) -> None:
    if not has_finished(run):
        subprocess.run(python("-m", "lib.sb3_pixels", run, env, seed, frames), stdout=sys.stderr, cwd=BENCHMARKS)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=ENVS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[801, 802])
    parser.add_argument("--frames", type=parse_count, default=1_000_000)
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/pixels"), help="Each set of flags has a folder in it."
    )
    options, flags = parser.parse_known_args()
    flags = [f"--frames={options.frames}", *flags]

    scores: dict[tuple[str, str], list[float | None]] = {}
    for env in dict.fromkeys(options.envs):
        for seed in options.seeds:
            ours = folder_for(options.folder, flags) / f"{env}-{seed}"
            train(ours, ["--env", f"lib.wide_envs:{env}", "--seed", str(seed), *flags])
            scores.setdefault((env, "impala-rl"), []).append(late_score(ours))
            theirs = options.folder.absolute() / f"ppo-{options.frames}" / ours.name
            train_ppo(theirs, env, seed, options.frames)
            scores.setdefault((env, "PPO"), []).append(late_score(theirs))

    print_head("Env", "Agent", *(f"Seed {seed}" for seed in options.seeds), "Mean")
    for names, by_seed in scores.items():
        print_row(*names, *map(score_cell, [*by_seed, mean_of_all(by_seed)]))
    if any(None in by_seed for by_seed in scores.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
