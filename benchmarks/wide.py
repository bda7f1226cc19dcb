"""Trains with the defaults on envs of many kinds, and prints each score beside its aim.

    python benchmarks/wide.py --serial                         # every env, with the seeds 801 and 802
    python benchmarks/wide.py --envs hopper ant --seeds 1 2    # tune on other seeds than those
    python benchmarks/wide.py --serial --report                # print what has finished, and train nothing

Start it again with the same flags to resume. Flags that it does not know go to `impala train`. It exits with 1 if a
run has no score. A score is the mean of the episodes in a run's last tenth. The last line has the IQM and the 95%
interval of `impala compare`, over all the runs, with each score as a share of its aim.

It needs `pip install '.[mujoco,compare]' box2d envpool gymnasium-robotics minatar minigrid popgym`.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from lib.common import make_parser, print_head, print_row
from lib.resumable import folder_for, late_score, mean_of_all, score_cell, train

from impala.cli.tables import interval_text
from impala.compare.estimates import few_seeds_caution, iqm, iqm_interval
from impala.system.plugins import require


class Task(NamedTuple):
    env: str
    frames: str
    aim: float | None
    flags: tuple[str, ...] = ()


SUITE = {
    "minatar-breakout": Task("lib.wide_envs:minatar_breakout", "1M", 20),
    "minatar-space-invaders": Task("lib.wide_envs:minatar_space_invaders", "1M", 110),
    "go-to-door": Task("minigrid:MiniGrid-GoToDoor-5x5-v0", "500k", 0.85),
    "key-corridor": Task("minigrid:MiniGrid-KeyCorridorS3R1-v0", "500k", 0.9),
    "repeat-previous": Task("popgym:popgym-RepeatPreviousEasy-v0", "500k", 0.9, ("--model.core", "lstm")),
    "point-maze": Task("gymnasium_robotics:PointMaze_Open-v3", "500k", 160),
    "fetch-reach": Task("lib.wide_envs:fetch_reach", "500k", None),
    "lunar-lander": Task("LunarLander-v3", "500k", 260),
    "hopper": Task("Hopper-v5", "1M", 2600),
    "half-cheetah": Task("HalfCheetah-v5", "1M", 5800),
    "ant": Task("Ant-v5", "1M", 3200),
}


def verdict(score: float | None, aim: float | None) -> str:
    if score is None or aim is None:
        return "–"
    return "yes" if score >= aim else "no"


def iqm_line(scores: dict[str, list[float]]) -> str:
    """Every env here must have an aim."""
    percentages = [[100 * score / SUITE[name].aim for score in by_seed] for name, by_seed in scores.items()]
    line = f"The IQM is {iqm(percentages):.1f}% of the aims"
    interval = iqm_interval(percentages)
    if interval:
        line += f" ({interval_text(interval)})"
    caution = few_seeds_caution(len(percentages[0]))
    return f"{line}; {caution}." if caution else f"{line}."


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--envs", nargs="+", choices=SUITE, default=list(SUITE), metavar="NAME", help=", ".join(SUITE))
    parser.add_argument("--seeds", nargs="+", type=int, default=[801, 802])
    parser.add_argument("--frames", help="Train every env for this long, which the aims are not for.")
    parser.add_argument("--folder", type=Path, default=Path("runs/wide"), help="Each set of flags has a folder in it.")
    parser.add_argument("--report", action="store_true", help="Train nothing.")
    options, flags = parser.parse_known_args()
    require("compare", "scipy")

    scores: dict[str, list[float | None]] = {}
    for name in dict.fromkeys(options.envs):
        task = SUITE[name]
        shared_flags = ["--frames", options.frames or task.frames, *flags]
        scores[name] = []
        for seed in options.seeds:
            run = folder_for(options.folder, shared_flags) / f"{name}-{seed}"
            if not options.report:
                train(run, ["--env", task.env, "--seed", str(seed), *task.flags, *shared_flags])
            scores[name].append(late_score(run))

    print_head("Env", "Steps", *(f"Seed {seed}" for seed in options.seeds), "Mean", "Aim", "Reached")
    for name, by_seed in scores.items():
        task = SUITE[name]
        mean = mean_of_all(by_seed)
        aim = None if options.frames else task.aim
        print_row(name, options.frames or task.frames, *map(score_cell, [*by_seed, mean, aim]), verdict(mean, aim))
    if any(None in by_seed for by_seed in scores.values()):
        sys.exit(1)
    with_aims = {name: by_seed for name, by_seed in scores.items() if SUITE[name].aim}
    if with_aims and not options.frames:
        print(f"\n{iqm_line(with_aims)}")


if __name__ == "__main__":
    main()
