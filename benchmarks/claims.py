"""Checks what runs claim of their checkpoints, by scoring those afresh.

python benchmarks/claims.py best     # CartPole at a rate that makes it collapse, and `impala eval --best`
python benchmarks/claims.py solved   # a memory task with a goal, and `impala eval`
"""

import logging
import tempfile
from pathlib import Path

from lib.common import make_parser, print_head, print_row
from lib.scoring import score_run

import impala

# With the defaults, even a rate of 0.02 seldom collapses.
UNGUARDED = {"loss": {"trust_region": 0}, "fleet": {"unroll": 32}}
TASKS = {
    "best": {"env": "CartPole-v1", "frames": 150_000, "optim": {"lr": 0.02, "schedule": "constant"}, **UNGUARDED},
    "solved": {"env": "impala/Recall-v0", "model": {"core": "lstm"}, "stop_at_score": 0.95},
}
EPISODES = {"best": 20, "solved": 400}
CLAIMS = {"best": "best_score", "solved": "own_score"}  # Keys of summary.json.


def check(task: str, seed: int, actors: int | None) -> None:
    config = impala.Config(seed=seed, **TASKS[task])
    with tempfile.TemporaryDirectory() as run:
        summary = impala.train(config, run, actors or 1, serial=not actors)
        fresh = score_run(Path(run), EPISODES[task], greedy=False, best=task == "best")
    claimed = summary[CLAIMS[task]]
    print_row(
        seed,
        summary["status"],
        f"{summary['score']:.3g}",
        "none" if claimed is None else f"{claimed:.3g}",
        f"{fresh.mean:.3g} ± {fresh.stderr:.2g}",
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 11))
    parser.add_argument("--actors", type=int, help="Default: a serial run.")
    options = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    print_head("Seed", "Status", "Last score", "Claimed", "Scored afresh")
    for seed in options.seeds:
        check(options.task, seed, options.actors)


if __name__ == "__main__":
    main()
