"""The files that a sweep ends with: the winner's settings, and the best curves."""

from pathlib import Path
from typing import NamedTuple

import tomli_w

from impala.checkpoints.folder import RunFolder
from impala.config.layers import read_layer
from impala.errors import RunError
from impala.metrics.plot import draw, read_curves
from impala.sweep.ranking import Ranking, best_trial, overall_winner
from impala.sweep.secrets import without_secrets

_PLOTTED_POINTS = 8


class Results(NamedTuple):
    config: Path
    best_run: Path
    curves: Path


def write_results(folder: Path, rankings: list[Ranking]) -> Results:
    """Raises RunError if no trial has a score."""
    winner = overall_winner(rankings)
    if winner is None:
        raise RunError(f"no trial has a score; their logs are in {folder / 'trials'}")

    files = RunFolder(folder)
    # A run that was trained in this same folder keeps its own config.
    config = folder / "best-config.toml" if files.holds_a_run() else files.config
    results = Results(config, Path(best_trial(winner).run), folder / "curves.png")
    settings = without_secrets(read_layer(RunFolder(results.best_run).config))
    with files.writing():
        files.replace(results.config, tomli_w.dumps(settings).encode())
        draw(read_curves(_plotted_runs(rankings), "frames"), "frames", results.curves, "score")
    return results


def _plotted_runs(rankings: list[Ranking]) -> list[Path]:
    points_of_each_env = max(1, _PLOTTED_POINTS // len(rankings))
    runs = []
    for ranking in rankings[:_PLOTTED_POINTS]:
        for point in ranking.points[:points_of_each_env]:
            runs += [Path(trial.run) for trial in point if trial.score is not None]
    return runs
