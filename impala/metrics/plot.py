"""Learning curves from run folders, with the seeds of one config taken together."""

import csv
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import flatten
from impala.config.layers import read_layer
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.system.text import printable, suggest

log = logging.getLogger(__name__)

Axis = Literal["frames", "seconds"]
_POINTS = 200
_NOT_COMPARED = ("seed", "max_time", "stop_at_score", "checkpoint_every", "eval.", "log_info", "track")


class Curve(NamedTuple):
    label: str
    x: NDArray[Any]  # [points]
    scores: NDArray[Any]  # [runs, points]; NaN before a run's first score, and its last score after it has ended


def read_curves(runs: list[Path], axis: Axis, key: str = "score") -> list[Curve]:
    """Group runs that differ only in their seeds, and label each group by what sets it apart."""
    groups: defaultdict[frozenset[tuple[str, str]], list[NDArray[Any]]] = defaultdict(list)
    seen: set[str] = set()
    for folder in map(RunFolder, runs):
        settings = _settings(folder)
        for task, points in (found := _points(folder, axis, key, seen)).items():
            own = {"env": task, "tasks": str(len(task_names(settings["env"])))} if task else {"tasks": "1"}
            groups[frozenset((settings | own).items())].append(points)
        if not found:
            log.warning("leaving out %s, which has no %s yet", folder.path, key)
    if not groups:
        choices = f"{suggest(key, seen) or '; they have ' + ', '.join(sorted(seen))}" if key != "score" and seen else ""
        raise UsageError(f"none of the runs has {'a score' if key == 'score' else repr(key)} yet{choices}")
    shared = frozenset.intersection(*groups)
    curves = []
    for group, members in groups.items():
        own = dict(sorted(group - shared))
        # Another env or algorithm brings defaults of its own, which would only lengthen the label.
        names = [dict(group)["env"], dict(group)["algo"]]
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


def draw(curves: list[Curve], axis: Axis, path: Path, key: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for label, x, scores in curves:
        lines += axes.plot(x, np.nanmean(scores, 0))
        axes.fill_between(x, np.nanmin(scores, 0), np.nanmax(scores, 0), color=lines[-1].get_color(), alpha=0.2, lw=0)
        labels.append(label[:100].replace("$", r"\$") + (f" ({len(scores)} runs)" if len(scores) > 1 else ""))
    axes.set(xlabel=axis, ylabel=printable(key).replace("$", r"\$"))
    axes.grid(alpha=0.3)
    axes.legend(lines, labels, frameon=False)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot draw to {path.name!r}; name a .png, .svg or .pdf file")
    figure.savefig(path, dpi=120)


def _settings(folder: RunFolder) -> dict[str, str]:
    flat = {"env": "?", "algo": "?"} | flatten(read_layer(folder.config))
    return {key: str(value) for key, value in flat.items() if not key.startswith(_NOT_COMPARED)}


def _points(folder: RunFolder, axis: Axis, key: str, seen: set[str]) -> dict[str, NDArray[Any]]:
    """Return the means within equal stretches of the axis, which double in width as a long log streams past.

    Each task has its own, and the only one has no name.
    """
    path = folder.episodes if key == "score" and folder.episodes.exists() else folder.metrics
    stretches: dict[tuple[str, int], list[float]] = {}  # The sums of x, y and 1.
    width = 2.0**-10
    for task, x, y in _records(path, axis, key, seen):
        while x >= 2 * _POINTS * width:
            halves, stretches, width = stretches, {}, 2 * width
            for (whose, place), sums in halves.items():
                stretches[whose, place // 2] = list(np.add(stretches.get((whose, place // 2), 0), sums))
        sums = stretches.setdefault((task, int(x / width)), [0.0, 0.0, 0])
        sums[:] = sums[0] + x, sums[1] + y, sums[2] + 1
    points = defaultdict(list)
    for (task, _), (x, y, count) in sorted(stretches.items()):
        points[task].append((x / count, y / count))
    return {task: np.array(own) for task, own in points.items()}


def _records(path: Path, axis: Axis, key: str, seen: set[str]) -> Iterator[tuple[str, float, float]]:
    number = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                if line.endswith(b"\n") and not line.isspace():  # The last may be being written.
                    record = json.loads(line)
                    x, y = float(record[axis]), record.get(key)
                    if y is None:
                        seen.update(record)
                    elif math.isfinite(y) and 0 <= x < math.inf:
                        yield str(record.get("env", "")), x, y
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise UsageError(f"line {number} of {path} is not a record with {axis} and {key}; mend or delete it") from None
