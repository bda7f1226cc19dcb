"""Trains on Atari games one after another, and prints their scores beside those of published agents.

    python benchmarks/suite.py --seeds 1 2 3                 # the suite: six games, 2M frames each
    python benchmarks/suite.py --games pong BeamRider --frames 4M
    python benchmarks/suite.py --games all                   # all 57
    python benchmarks/suite.py --frames 10M --chart suite.png

Start it again with the same flags to resume. Flags that it does not know go to `impala train`.

A score is the mean of a run's last 20 games, with sticky actions. Its human-normalised form is
(score − random) ÷ (human − random). A game's row has the mean over the seeds, and the capped mean and the median are
of those rows. The IQM and its 95% interval are those of `impala compare`, over all the runs, and need its extra.

In atari-published.csv, ppo and dreamerv3 are from the score files of github.com/danijar/dreamerv3. iqn, iqn_resnet and
rainbow are from the baselines of github.com/google/dopamine, as the mean over that million frames.
"""

import argparse
import csv
import hashlib
import itertools
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from lib.common import impala, make_parser, read_json, table_head, table_row

from impala.cli.tables import interval_text, writing
from impala.compare.estimates import few_seeds_caution, iqm, iqm_interval
from impala.config.units import format_count, parse_count
from impala.envs.atari.ids import parse_atari_id
from impala.envs.atari.scores import human_normalized, human_ranges
from impala.errors import UsageError
from impala.metrics.plot import read_curves, save_figure
from impala.system.plugins import require
from impala.system.text import suggest

SUITE = ["boxing", "breakout", "qbert", "space_invaders", "ms_pacman", "gopher"]
OURS = "impala-rl"

with Path(__file__).with_name("atari-published.csv").open(newline="") as file:
    PUBLISHED = list(csv.DictReader(file))
MARKS = [column.removeprefix("at_") for column in PUBLISHED[0] if column.startswith("at_")]
RANGES = human_ranges()


def games(name: str) -> list[str]:
    if name.lower() == "all":
        return list(RANGES)
    try:
        found = parse_atari_id(name)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if found is None or found.rom not in RANGES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of the 57 games{suggest(name, RANGES)}")
    return [found.rom]


def chart_file(name: str) -> Path:
    """Check the name now, because the chart is drawn only after hours of training."""
    path = Path(name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"cannot draw to {name!r}; name a .png, .svg or .pdf file")
    return path


def train(game: str, folder: Path, flags: list[str]) -> Path:
    """Return the run's folder. The command resumes a run that was cut short, and leaves a finished one alone."""
    run = folder / hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:8] / game
    command = impala("train", "--env", f"ALE/{game}-v5", "--run", run, *flags)
    code = subprocess.run(command, stdout=sys.stderr).returncode
    if code:
        sys.exit(code)
    return run


def final_scores(runs: list[Path]) -> list[float]:
    scores = [read_json(run / "summary.json")["score"] for run in runs]
    return [score for score in scores if score is not None]


def nearest_published_frames(frames: int) -> str:
    return min(MARKS, key=lambda mark: abs(math.log(parse_count(mark) / frames)))


def capped_mean(percentages: list[float]) -> float:
    return statistics.fmean(min(100, percentage) for percentage in percentages)


def game_cell(game: str, scores: dict[str, float]) -> str:
    if game not in scores:
        return "–"
    return f"{scores[game]:,.1f} ({human_normalized(game, scores[game]):.0f}%)"


def iqm_cell(runs: dict[str, list[float]], has_interval: bool) -> str:
    percentages = [sorted(human_normalized(game, score) for score in runs[game]) for game in sorted(runs)]
    interval = iqm_interval(percentages) if has_interval else None
    return f"{iqm(percentages):.1f}%" + (f" ({interval_text(interval)})" if interval else "")


def table(ours: dict[str, list[float]], frames: int) -> str:
    """`ours` has each game's scores, with one for each run that has one."""
    mark = nearest_published_frames(frames)
    agents = {OURS: {game: statistics.fmean(scores) for game, scores in ours.items() if scores}}
    for row in PUBLISHED:
        if row["game"] in ours and row[f"at_{mark}"]:
            agents.setdefault(row["agent"], {})[row["game"]] = float(row[f"at_{mark}"])

    lines = [table_head(["Game", *agents])]
    for game in ours:
        lines.append(table_row([game, *(game_cell(game, scores) for scores in agents.values())]))
    for name, statistic in [("Capped mean", capped_mean), ("Median", statistics.median)]:
        cells = [name]
        for scores in agents.values():
            percentages = [human_normalized(game, score) for game, score in scores.items()]
            has_every_game = len(scores) == len(ours)
            cells.append(f"{statistic(percentages):.1f}%" if has_every_game else "–")
        lines.append(table_row(cells))

    cells = ["IQM"]
    for agent, scores in agents.items():
        # The published agents' single runs are not at hand, so each game's mean stands for them.
        runs = ours if agent == OURS else {game: [score] for game, score in scores.items()}
        cells.append(iqm_cell(runs, has_interval=agent == OURS) if len(scores) == len(ours) else "–")
    lines.append(table_row(cells))

    lines.append(
        f"\n{OURS} is at {format_count(frames)} frames, and the others at {mark}. "
        "They were set up for 200M, so a run whose rate falls to zero has an advantage."
    )
    caution = few_seeds_caution(max(1, min(map(len, ours.values()))))
    if caution:
        lines.append(f"Note that {caution}.")
    return "\n".join(lines)


def published_points(game: str, frames: int) -> dict[str, dict[int, float]]:
    """Return each published agent's scores in a game, by their frames, up to `frames`."""
    points = {}
    for row in PUBLISHED:
        if row["game"] == game:
            cells = {parse_count(mark): row[f"at_{mark}"] for mark in MARKS}
            points[row["agent"]] = {mark: float(cell) for mark, cell in cells.items() if cell and mark <= frames}
    return points


def draw(runs: dict[str, list[Path]], frames: int, path: Path) -> None:
    """Draw a panel for each game, with the mean of our runs as a curve and the published scores as points."""
    from matplotlib.figure import Figure

    agents = list(dict.fromkeys(row["agent"] for row in PUBLISHED))
    columns = min(len(runs), 3)
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(1 + 3 * columns, 0.6 + 2.6 * rows), layout="constrained")
    lines = {}
    for index, (game, folders) in enumerate(runs.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=game)
        if final_scores(folders):
            (curve,) = read_curves(folders, "frames")
            (lines[OURS],) = axes.plot(curve.x / 1e6, np.nanmean(curve.scores, axis=0), color="black", linewidth=1)
        for agent, points in published_points(game, frames).items():
            millions = [mark / 1e6 for mark in points]
            (lines[agent],) = axes.plot(millions, list(points.values()), "o:", color=f"C{agents.index(agent)}")
        axes.set(xlabel="million frames", xlim=0)
        axes.grid(alpha=0.3)
    figure.supylabel("score")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2 * columns, frameon=False)
    with writing(path):
        save_figure(figure, path, dpi=110)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--games", nargs="+", type=games, default=[SUITE], metavar="GAME")
    parser.add_argument("--seeds", "--seed", nargs="+", default=["0"])
    parser.add_argument("--frames", type=parse_count, default=2_000_000)
    parser.add_argument("--folder", type=Path, default=Path("runs/suite"), help="Each set of flags has a folder in it.")
    parser.add_argument("--chart", type=chart_file, help="A .png, .svg or .pdf file for the curves.")
    options, flags = parser.parse_known_args()
    require("compare", "scipy")
    if options.chart:
        require("compare", "matplotlib")
    runs = {game: [] for game in itertools.chain.from_iterable(options.games)}
    for seed, game in itertools.product(dict.fromkeys(options.seeds), runs):
        runs[game].append(train(game, options.folder, [f"--frames={options.frames}", "--seed", seed, *flags]))
    print(table({game: final_scores(folders) for game, folders in runs.items()}, options.frames))
    if options.chart:
        draw(runs, options.frames, options.chart)


if __name__ == "__main__":
    main()
