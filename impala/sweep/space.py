"""What a sweep varies, checked before anything starts."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from impala.algorithms.registry import find_algorithm
from impala.build.resolve import resolve, usual_choice
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import parse_value, validate
from impala.config.schema import Config
from impala.envs.factory import identify
from impala.envs.gym_family import find_factory
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.nets.encoders import TORSOS
from impala.system.plugins import choose

MAX_TRIALS = 10_000
_POINTS = 4  # Of a range, in a grid.

Settings = dict[str, Any]  # By dotted key.


class Axis(NamedTuple):
    key: str
    values: list[Any]  # Of a range, its two ends.
    is_range: bool

    @property
    def is_log(self) -> bool:
        return bool(0 < 10 * self.values[0] <= self.values[1] * 1.000001)

    @property
    def is_whole(self) -> bool:
        return all(type(value) is int for value in self.values)

    def points(self, count: int) -> list[Any]:
        if not self.is_range:
            return self.values
        spread = (np.geomspace if self.is_log else np.linspace)(self.values[0], self.values[1], count).tolist()
        return list(dict.fromkeys(round(x) if self.is_whole else self.tidy(x) for x in spread))

    def tidy(self, value: Any) -> Any:
        """Round a number that was drawn from the range to what reads well."""
        if not self.is_range or self.is_whole:
            return value
        rounded = float(f"{value:.4g}")
        return rounded if self.values[0] < rounded < self.values[1] and value not in self.values else value


def read_axes(texts: list[str], base: Layer) -> list[Axis]:
    axes: dict[str, Axis] = {}
    for text in texts:
        written, _, given = (part.strip() for part in text.partition("="))
        table, dot, name = written.lstrip("-").partition(".")
        table = table.lower().replace("-", "_")
        key = f"env_args.{name}" if table in ("env_arg", "env_args") else table + dot + name.lower().replace("-", "_")
        is_range = given.count("..") == 1 and "," not in given and "/" not in given
        words = [word.strip() for word in (given.split("..") if is_range else _split(given))]
        if not (key.rpartition(".")[2] and all(words)):
            raise UsageError(f"--vary {text!r} should be KEY=A,B or KEY=LOW..HIGH")
        if key in axes or key == "seed":
            raise UsageError(f"--vary names {key} twice" if key in axes else "for several seeds, use --seeds N")
        values = [_typed(key, word, base) for word in words]
        if is_range and not (all(type(end) in (int, float) for end in values) and values[0] < values[1]):
            raise UsageError(f"--vary {text!r} should go from a lower number to a higher")
        axes[key] = Axis(key, [value for n, value in enumerate(values) if value not in values[:n]], is_range)
    return list(axes.values())


def grid(axes: list[Axis], trials: int | None) -> list[Settings]:
    """With a number of `trials`, the ranges get as many points as fit in it."""
    listed, ranges = math.prod(len(axis.values) for axis in axes if not axis.is_range), sum(a.is_range for a in axes)
    count = max(2, int((trials / listed) ** (1 / ranges) + 1e-9)) if trials and ranges else _POINTS
    points = [axis.points(min(count, MAX_TRIALS)) for axis in axes]
    if (size := math.prod(map(len, points))) > MAX_TRIALS:
        raise UsageError(f"the grid has {size:,} points, and the limit is {MAX_TRIALS:,}; use --method tpe")
    return [dict(zip((axis.key for axis in axes), values, strict=True)) for values in itertools.product(*points)]


def laid_over(base: Layer, settings: Settings) -> Layer:
    parts = ((*key.partition("."), "none" if value is None else value) for key, value in settings.items())
    return merge(base, *({table: {name: value} if dot else value} for table, dot, name, value in parts))


def first_that_works(base: Layer, axes: list[Axis], device: str) -> Config:
    """A few settings that cannot run are failed trials. If none can, it is a mistake."""
    mistakes = []
    for turn in range(min(4, max(len(axis.values) for axis in axes))):
        try:
            settings = {axis.key: axis.values[turn % len(axis.values)] for axis in axes}
            return resolve(laid_over(base, settings), device).config
        except UsageError as error:
            mistakes.append(error)
    raise mistakes[0]


def checked_value(key: str, value: Any, base: Layer) -> Any:
    """Return it as a run's config would hold it. Raises UsageError."""
    layer = laid_over(base, {key: value})
    if key.startswith("loss."):
        settings = find_algorithm(usual_choice(layer.get("algo", Config().algo))).Settings
        return getattr(validate(settings, layer["loss"], "loss"), key.removeprefix("loss."))
    return flatten(validate(Config, layer).model_dump())[key]


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets."""
    words = [""]
    for piece in text.split(","):
        is_open = sum(map(words[-1].count, "[{")) > sum(map(words[-1].count, "]}"))
        words[-1:] = [f"{words[-1]},{piece}"] if is_open else [words[-1], piece]
    return words[1:]


def _typed(key: str, word: str, base: Layer) -> Any:
    if key == "algo":
        find_algorithm(usual_choice(word))
    elif key == "model.torso":
        choose(key, usual_choice(word), TORSOS)
    elif key == "env" and identify(word)[0] == "gymnasium" and len(task_names(word)) == 1:
        find_factory(word)
    return checked_value(key, parse_value(word) if key.startswith("env_args.") else word, base)
