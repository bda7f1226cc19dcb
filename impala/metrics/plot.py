"""Learning curves from run folders. Runs that differ only in their seeds make one curve."""

import csv
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import Layer, flatten
from impala.config.layers import read_layer
from impala.config.secrets import redacted_args
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.stats import counts_in_score
from impala.system.text import printable, suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Axis = Literal["frames", "seconds"]

_POINTS = 200
_LABEL_LENGTH = 100
# Runs that differ only in settings that start like this still share a curve.
_NOT_COMPARED = ("seed", "max_time", "stop_at_score", "checkpoint_every", "eval.", "log_info", "track")

_Settings = frozenset[tuple[str, str]]  # Dotted keys, with their values as text.


class Curve(NamedTuple):
    label: str
    x: NDArray[Any]  # [points]
    scores: NDArray[Any]  # [runs, points]. NaN before a run's first score, and its last score after it has ended.


def read_curves(runs: list[Path], axis: Axis, key: str = "score") -> list[Curve]:
    """Return a curve of the metric `key` for each config and task, labelled by what sets it apart."""
    groups: defaultdict[_Settings, list[NDArray[Any]]] = defaultdict(list)
    other_keys: set[str] = set()
    for run in runs:
        folder = RunFolder(run)
        settings = {name: str(value) for name, value in compared_settings(read_layer(folder.config)).items()}
        by_task = _read_points(folder, axis, key, other_keys)
        if not by_task:
            log.warning("leaving out %s, which has no %s yet", run, key)
        for task, points in by_task.items():
            own = {"env": task or settings["env"], "tasks": str(len(task_names(settings["env"])) if task else 1)}
            groups[frozenset((settings | own).items())].append(points)
    if not groups:
        raise UsageError(_nothing_found(key, other_keys))
    return [_curve(_label(settings, list(groups)), members) for settings, members in groups.items()]


def write_csv(curves: list[Curve], axis: Axis, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["label", axis, "mean", "min", "max", "runs"])
        for label, x, scores in curves:
            runs = np.count_nonzero(~np.isnan(scores), axis=0)
            columns = [x, np.nanmean(scores, axis=0), np.nanmin(scores, axis=0), np.nanmax(scores, axis=0), runs]
            for row in zip(*columns, strict=True):
                writer.writerow([without_formula(label), *(f"{value:.10g}" for value in row)])


def draw(curves: list[Curve], axis: Axis, path: Path, key: str) -> None:
    """Draw each curve's mean, in a band from its lowest run to its highest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = []
    labels = []
    for label, x, scores in curves:
        (line,) = axes.plot(x, np.nanmean(scores, axis=0))
        lowest = np.nanmin(scores, axis=0)
        highest = np.nanmax(scores, axis=0)
        axes.fill_between(x, lowest, highest, color=line.get_color(), alpha=0.2, linewidth=0)
        runs = f" ({len(scores)} runs)" if len(scores) > 1 else ""
        lines.append(line)
        labels.append(without_maths(label[:_LABEL_LENGTH]) + runs)
    axes.set(xlabel=axis, ylabel=without_maths(printable(key)))
    axes.grid(alpha=0.3)
    axes.legend(lines, labels, frameon=False)
    save_figure(figure, path, dpi=120)


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    import matplotlib

    formats = figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # That one would run LaTeX on the labels.
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"cannot draw to {path.name!r}; name a .png, .svg or .pdf file")
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, which is Type 3.
        figure.savefig(path, dpi=dpi)


def without_formula(text: str) -> str:
    """The quote keeps a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def without_maths(text: str) -> str:
    """Matplotlib would typeset what is between dollar signs."""
    return text.replace("$", r"\$")


def _nothing_found(key: str, other_keys: set[str]) -> str:
    if key == "score":
        return "none of the runs has a score yet"
    hint = suggest(key, other_keys)
    if other_keys and not hint:
        hint = f"; they have {', '.join(sorted(other_keys))}"
    return f"none of the runs has {key!r} yet{hint}"


def compared_settings(layer: Layer) -> Layer:
    """Return the settings of a stored config that set its run apart from others, by their dotted keys."""
    if isinstance(layer.get("env_args"), dict):
        layer = layer | {"env_args": redacted_args(layer["env_args"])}  # They may end up in a label.
    settings = {"env": "?", "algo": "?"} | flatten(layer)
    return {key: value for key, value in settings.items() if not key.startswith(_NOT_COMPARED)}


def _label(settings: _Settings, groups: list[_Settings]) -> str:
    """Name the env, the algorithm, and the settings that differ among the groups which share those two.

    Another env or algorithm brings defaults of its own, which would only lengthen the label.
    """
    values = dict(settings)
    env_and_algo = {("env", values["env"]), ("algo", values["algo"])}
    shared = frozenset.intersection(*(other for other in groups if env_and_algo <= other))
    differences = [f"{key}={value}" for key, value in sorted(settings - shared)]
    return printable(" ".join([values["env"], values["algo"], *differences]))


def _curve(label: str, members: list[NDArray[Any]]) -> Curve:
    """Put the runs' points, each [N, 2], on one grid."""
    first = min(points[0, 0] for points in members)
    last = max(points[-1, 0] for points in members)
    x = np.linspace(first, last, _POINTS)
    scores = [np.interp(x, points[:, 0], points[:, 1], left=np.nan) for points in members]
    return Curve(label, x, np.stack(scores))


def _read_points(folder: RunFolder, axis: Axis, key: str, other_keys: set[str]) -> dict[str, NDArray[Any]]:
    """Return each task's points, [N, 2]. A run's only task has no name."""
    path = folder.episodes if key == "score" and folder.episodes.exists() else folder.metrics
    bins = _Bins()
    for task, x, y in _read_records(path, axis, key, other_keys):
        bins.add(task, x, y)
    return bins.means()


@dataclass(slots=True)
class _Sums:
    x: float = 0.0
    y: float = 0.0
    count: int = 0

    def add(self, x: float, y: float, count: int) -> None:
        self.x += x
        self.y += y
        self.count += count


class _Bins:
    """Means within equal stretches of x, for each task. The stretches double in width, so any log fits in memory."""

    def __init__(self) -> None:
        self._width = 2.0**-10
        self._sums: defaultdict[tuple[str, int], _Sums] = defaultdict(_Sums)

    def add(self, task: str, x: float, y: float) -> None:
        while x >= 2 * _POINTS * self._width:
            self._widen()
        self._sums[task, int(x / self._width)].add(x, y, 1)

    def means(self) -> dict[str, NDArray[Any]]:
        points = defaultdict(list)
        for task, index in sorted(self._sums):
            sums = self._sums[task, index]
            points[task].append((sums.x / sums.count, sums.y / sums.count))
        return {task: np.array(own) for task, own in points.items()}

    def _widen(self) -> None:
        narrow = self._sums
        self._sums = defaultdict(_Sums)
        self._width *= 2
        for (task, index), sums in narrow.items():
            self._sums[task, index // 2].add(sums.x, sums.y, sums.count)


def _read_records(path: Path, axis: Axis, key: str, other_keys: set[str]) -> Iterator[tuple[str, float, float]]:
    """Yield the task, x and y of each line that has `key`. The keys of the other lines are added to `other_keys`."""
    for number, line in _whole_lines(path):
        try:
            record = json.loads(line)
            x = float(record[axis])
            y = record.get(key)
            is_usable = y is not None and math.isfinite(y) and 0 <= x < math.inf
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            problem = f"line {number} of {path} is not a record with {axis} and {key}"
            raise UsageError(f"{problem}; mend or delete it") from None
        if y is None:
            other_keys.update(record)
        if is_usable and counts_in_score(record.get("opponent")):
            yield str(record.get("env", "")), x, y


def _whole_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Number the lines that are not blank. A last line without its break is left out, for a run may be writing it."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and not line.isspace():
                    yield number, line
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
