"""Learning curves from run folders, with the seeds of one config taken together."""

import csv
import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impala.config.defaults import flatten
from impala.config.layers import read_layer
from impala.errors import UsageError
from impala.run.folder import RunFolder
from impala.text import printable

log = logging.getLogger(__name__)

Axis = Literal["frames", "seconds"]
_POINTS = 200
_NOT_COMPARED = ("seed", "max_time", "stop_at_score", "checkpoint_every", "eval.", "log_info")


class Curve(NamedTuple):
    label: str
    x: NDArray[Any]  # [points]
    scores: NDArray[Any]  # [runs, points]; NaN before a run's first score, and its last score after it has ended


def read_curves(runs: list[Path], axis: Axis) -> list[Curve]:
    """Group runs that differ only in their seeds, and label each group by what sets it apart."""
    groups: defaultdict[frozenset[tuple[str, str]], list[NDArray[Any]]] = defaultdict(list)
    for folder in map(RunFolder, runs):
        settings = _settings(folder)
        if len(points := _points(folder, axis)):
            groups[settings].append(points)
        else:
            log.warning("leaving out %s, which has no score yet", folder.path)
    if not groups:
        raise UsageError("none of the runs has a score yet")
    shared = frozenset.intersection(*groups)
    curves = []
    for settings, members in groups.items():
        own = dict(sorted(settings - shared))
        # Another env or algorithm brings defaults of its own, which would only lengthen the label.
        names = [dict(settings)["env"], dict(settings)["algo"]]
        alike = [other for other in groups if [dict(other)["env"], dict(other)["algo"]] == names]
        names += [f"{key}={value}" for key, value in own.items() if any((key, value) not in other for other in alike)]
        x = np.linspace(min(points[0, 0] for points in members), max(points[-1, 0] for points in members), _POINTS)
        scores = np.stack([np.interp(x, points[:, 0], points[:, 1], left=np.nan) for points in members])
        curves.append(Curve(printable(" ".join(names)), x, scores))
    return curves


def write_csv(curves: list[Curve], axis: Axis, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["label", axis, "mean", "min", "max", "runs"])
        for label, x, scores in curves:
            text = f"'{label}" if label.startswith(("=", "+", "-", "@")) else label  # Or a spreadsheet would run it.
            columns = x, np.nanmean(scores, 0), np.nanmin(scores, 0), np.nanmax(scores, 0), (~np.isnan(scores)).sum(0)
            writer.writerows([text, *(f"{value:.10g}" for value in row)] for row in zip(*columns, strict=True))


def draw(curves: list[Curve], axis: Axis, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for label, x, scores in curves:
        lines += axes.plot(x, np.nanmean(scores, 0))
        axes.fill_between(x, np.nanmin(scores, 0), np.nanmax(scores, 0), color=lines[-1].get_color(), alpha=0.2, lw=0)
        labels.append(label[:100].replace("$", r"\$") + (f" ({len(scores)} runs)" if len(scores) > 1 else ""))
    axes.set(xlabel=axis, ylabel="score")
    axes.grid(alpha=0.3)
    axes.legend(lines, labels, frameon=False)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot draw to {path.name!r}; name a .png, .svg or .pdf file")
    figure.savefig(path, dpi=120)


def _settings(folder: RunFolder) -> frozenset[tuple[str, str]]:
    flat = {"env": "?", "algo": "?"} | flatten(read_layer(folder.config))
    return frozenset((key, str(value)) for key, value in flat.items() if not key.startswith(_NOT_COMPARED))


def _points(folder: RunFolder, axis: Axis) -> NDArray[Any]:
    try:
        # The last piece is empty, or a line that is being written.
        lines = [json.loads(line) for line in folder.metrics.read_bytes().split(b"\n")[:-1]]
        points = np.array([(line[axis], line["score"]) for line in lines if line["score"] is not None], float)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {folder.metrics}: {error}") from None
    return points
