"""A comparison as a figure, and as a CSV file."""

import csv
import textwrap
from pathlib import Path

import numpy as np

from impala.compare.comparison import MAX_RIVALS, Comparison
from impala.metrics.plot import save_figure, without_formula, without_maths
from impala.system.text import one_line

_COLUMNS = ("group", "run", "env", "seed", "frames", "score", "normalized")
_WIDTH = 5.5  # In inches, which is the width of the text in many papers.
_LABEL_COLUMNS = 34
_LABEL_LINES = 3
_COLOUR = "#0072B2"


def write_csv(comparison: Comparison, path: Path) -> None:
    """Write a row for each run, with its group's settings in the last columns."""
    keys = list(comparison.standings[0].group.settings)
    headings = [f"settings.{key}" if key in _COLUMNS else key for key in keys]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*_COLUMNS, *map(_cell, headings)])
        for standing in comparison.standings:
            for result in standing.group.results:
                row = [standing.group.label, result.run, result.env, result.seed, result.frames, result.score]
                row.append(comparison.scale.normalize(result))
                row += [result.settings.get(key) for key in keys]
                writer.writerow(map(_cell, row))


def draw(comparison: Comparison, path: Path) -> None:
    """Draw a row for each of the best groups: its IQM within its interval, above a dot for each run."""
    from matplotlib.figure import Figure

    standings = comparison.standings[:MAX_RIVALS]
    figure = Figure(figsize=(_WIDTH, 0.8 + 0.5 * len(standings)), layout="constrained")
    axes = figure.subplots()
    # In an ablation, what sets a row apart may be in the part of its label that does not fit.
    do_labels_fit = all(len(textwrap.wrap(own.group.label, _LABEL_COLUMNS)) <= _LABEL_LINES for own in standings)
    labels = []
    for row, (group, scores, iqm, interval) in enumerate(standings):
        if interval:
            width = interval.high - interval.low
            axes.barh(row, width, 0.36, interval.low, color=_COLOUR, alpha=0.4, label="95% interval")
        axes.vlines(iqm, row - 0.18, row + 0.18, color="black", linewidth=1.8, label="IQM")
        runs = np.concatenate(scores)
        axes.plot(runs, np.full(len(runs), row + 0.3), ".", color="0.25", alpha=0.6, markersize=4, label="one run")
        label = group.label if do_labels_fit else group.short_label
        name = textwrap.fill(label, _LABEL_COLUMNS, max_lines=_LABEL_LINES, placeholder=" …")
        labels.append(f"{without_maths(name)} (n={len(runs)})")

    axes.use_sticky_edges = False  # A bar would otherwise end at the frame, as if it went on.
    axes.set_yticks(range(len(standings)), labels)
    axes.set_ylim(len(standings) - 0.45, -0.45)
    axes.set_xlabel(without_maths(textwrap.shorten(one_line(comparison.scale.name), 60)), fontsize=9)
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    handles, names = axes.get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    save_figure(figure, path, dpi=300)


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    return without_formula(one_line(value))
