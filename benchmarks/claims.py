"""Checks what runs claim of their checkpoints, by scoring those afresh.

python benchmarks/claims.py best     # CartPole at a rate that makes it collapse, and `impala eval --best`
python benchmarks/claims.py solved   # a memory task with a goal, and `impala eval`
"""

import argparse
import logging
import tempfile

import impala
from impala.evaluation.play import evaluate

# With the defaults, even a rate of 0.02 seldom collapses.
UNGUARDED = {"loss": {"trust_region": 0}, "fleet": {"unroll": 32}}
TASKS = {
    "best": {"env": "CartPole-v1", "frames": 150_000, "optim": {"lr": 0.02, "schedule": "constant"}, **UNGUARDED},
    "solved": {"env": "impala/Recall-v0", "model": {"core": "lstm"}, "stop_at_score": 0.95},
}
EPISODES = {"best": 20, "solved": 400}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 11))
    parser.add_argument("--actors", type=int, help="Default: a serial run.")
    options = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    is_best = options.task == "best"
    print("| Seed | Status | Last score | Claimed | Scored afresh |\n" + "|---" * 5 + "|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as run:
            config = impala.Config(seed=seed, **TASKS[options.task])
            summary = impala.train(config, run, options.actors or 1, serial=not options.actors)
            policy = impala.load_policy(run, best=is_best)
        fresh = evaluate(policy, policy.make_env(), EPISODES[options.task], greedy=False, max_steps=1000, seed=0)
        claimed = summary["best_score" if is_best else "own_score"] or float("nan")
        scores = f"{summary['score']:.3g} | {claimed:.3g} | {fresh.mean:.3g} ± {fresh.stderr:.2g}"
        print(f"| {seed} | {summary['status']} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
