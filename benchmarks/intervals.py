"""How often the intervals of `impala compare` hold the true IQM, on simulated scores.

    python benchmarks/intervals.py

Each cell has that share, and in brackets the share for a plain stratified percentile bootstrap. It needs SciPy.
"""

import numpy as np
from lib.common import make_parser, print_head, print_row
from scipy.stats import trim_mean

from impala.compare.estimates import iqm_interval

SEEDS = (2, 3, 5, 10, 20)
RESAMPLES = 1000  # A tenth of what the command draws, to save time.
SCORES = {
    "Normal": lambda generator, shape: generator.normal(size=shape),
    "Log-normal": lambda generator, shape: generator.lognormal(size=shape),
    "3 runs in 10 fail": lambda generator, shape: generator.normal(size=shape) - 8 * (generator.random(shape) < 0.3),
}


def plain_interval(generator: np.random.Generator, scores: np.ndarray) -> np.ndarray:
    resampled = np.hstack([generator.choice(own, (RESAMPLES, len(own))) for own in scores])
    return np.quantile(trim_mean(resampled, 0.25, axis=1), [0.025, 0.975])


def coverage(kind: str, envs: int, seeds: int, experiments: int) -> str:
    generator = np.random.default_rng([envs, seeds])
    offsets = np.arange(envs)[:, None] / 2
    scales = np.linspace(1, 2, envs)[:, None]

    def draw(runs: int) -> np.ndarray:
        return offsets + scales * SCORES[kind](generator, (envs, runs))

    truth = trim_mean(draw(200_000), 0.25, axis=None)
    held = []
    for _ in range(experiments):
        scores = draw(seeds)
        intervals = [iqm_interval(scores, RESAMPLES), plain_interval(generator, scores)]
        held.append([low <= truth <= high for low, high in intervals])
    ours, plain = np.mean(held, axis=0)
    return f"{ours:.0%} ({plain:.0%})"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--experiments", type=int, default=1000)
    experiments = parser.parse_args().experiments
    print_head("Scores", "Envs", *(f"{seeds} seeds" for seeds in SEEDS))
    for kind in SCORES:
        for envs in (1, 5):
            print_row(kind, envs, *(coverage(kind, envs, seeds, experiments) for seeds in SEEDS))


if __name__ == "__main__":
    main()
