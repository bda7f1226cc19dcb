"""The search space: what a sweep varies, checked before anything starts."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from impala.algorithms.registry import find_algorithm
from impala.build.resolve import resolve, usual_choice
from impala.checkpoints.format import load_checkpoint
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import parse_value, validate
from impala.config.schema import Config
from impala.envs.factory import identify
from impala.envs.gym_family import find_factory
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.nets.torsos import TORSOS
from impala.spec import EnvSpec
from impala.sweep.secrets import with_variables_read
from impala.system.plugins import choose

MAX_POINTS = 10_000
_POINTS_OF_A_RANGE = 4  # In a grid, unless --trials says how many fit.
_POINTS_CHECKED = 4  # Before a sweep is refused because none of its settings can run.

Settings = dict[str, Any]
"""A point of the search space: a value for each dotted key."""


class Dimension(NamedTuple):
    """One setting that a sweep varies."""

    key: str
    values: list[Any]  # For a range, its two ends.
    is_range: bool

    @property
    def is_log(self) -> bool:
        """Whether the range spans a factor of ten or more."""
        low, high = self.values
        return bool(0 < 10 * low <= high * 1.000001)

    @property
    def is_integer(self) -> bool:
        return all(type(value) is int for value in self.values)

    def grid_values(self, count: int) -> list[Any]:
        """Return the listed values, or up to `count` that are spread over the range."""
        if not self.is_range:
            return self.values
        low, high = self.values
        spread = np.geomspace if self.is_log else np.linspace
        values = spread(low, high, count).tolist()
        return _distinct([self.rounded(value) for value in values])

    def allows(self, value: Any) -> bool:
        """Say whether a trial may have this value. A number may be any, because a population's leave their range."""
        return isinstance(value, int | float) or identity(value) in map(identity, self.values)

    def rounded(self, value: Any) -> Any:
        """Round a number from the range so that it reads well, unless that would take it to an end or beyond."""
        if not self.is_range:
            return value
        if self.is_integer:
            return round(value)
        low, high = self.values
        short = float(f"{value:.4g}")
        if low < short < high and value not in self.values:
            return short
        return value


def read_space(texts: list[str], base: Layer) -> list[Dimension]:
    """Parse the values of --vary. `base` holds the settings that all trials share."""
    space: dict[str, Dimension] = {}
    for text in texts:
        dimension = _read_dimension(text, base)
        if dimension.key in space:
            raise UsageError(f"--vary names {dimension.key} twice")
        space[dimension.key] = dimension
    return list(space.values())


def grid_points(space: list[Dimension], most: int | None) -> list[Settings]:
    """List every combination. Given the `most` points that are wanted, ranges get as many values as fit."""
    combinations = math.prod(len(dimension.values) for dimension in space if not dimension.is_range)
    ranges = sum(dimension.is_range for dimension in space)
    count = _POINTS_OF_A_RANGE
    if most and ranges:
        count = max(2, int((most / combinations) ** (1 / ranges) + 1e-9))

    values = [dimension.grid_values(min(count, MAX_POINTS)) for dimension in space]
    size = math.prod(len(own) for own in values)
    if size > MAX_POINTS:
        raise UsageError(f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}; use --method tpe")
    keys = [dimension.key for dimension in space]
    return [dict(zip(keys, point, strict=True)) for point in itertools.product(*values)]


def with_settings(base: Layer, settings: Settings) -> Layer:
    """Lay a point over the shared settings."""
    layer = base
    for key, value in settings.items():
        written = "none" if value is None else value  # TOML has no null.
        table, dot, name = key.partition(".")
        entry = {name: written} if dot else written
        layer = merge(layer, {table: entry})
    return layer


def identity(value: Any) -> str:
    """Return a text that is the same for equal settings, whether or not they were read back from sweep.json."""
    return json.dumps(value, sort_keys=True, default=lambda moment: moment.isoformat())


def first_valid_config(base: Layer, space: list[Dimension], device: str, folder: Path) -> Config:
    """Resolve a few points until one can run.

    A point that cannot run is only a failed trial. If none of these can, the command has a mistake.
    """
    longest = max(len(dimension.values) for dimension in space)
    mistakes = []
    for spec in _specs_to_try(folder, base):
        for index in range(min(_POINTS_CHECKED, longest)):
            settings = {dimension.key: dimension.values[index % len(dimension.values)] for dimension in space}
            try:
                return resolve(with_settings(base, settings), device, spec=spec).config
            except UsageError as error:
                mistakes.append(error)
    raise mistakes[0]


def checked_value(key: str, value: Any, base: Layer) -> Any:
    """Return the value as a run's config would hold it. Raises UsageError if a run would refuse it."""
    layer = with_settings(base, {key: value})
    if key.startswith("loss."):
        algorithm = find_algorithm(usual_choice(layer.get("algo", Config().algo)))
        loss = validate(algorithm.Settings, layer["loss"], "loss")
        return getattr(loss, key.removeprefix("loss."))
    return flatten(validate(Config, layer).model_dump())[key]


def _specs_to_try(folder: Path, base: Layer) -> Iterator[EnvSpec | None]:
    """Yield None, as for a new run, and then a stored trial's spec, because stored runs go on where new ones cannot."""
    yield None
    checkpoint = next(folder.glob("trials/*/checkpoints/*"), None)
    if checkpoint:
        with contextlib.suppress(UsageError):
            yield load_checkpoint(checkpoint, named=base).spec


def _read_dimension(text: str, base: Layer) -> Dimension:
    written_key, _, given = text.partition("=")
    key = _spelled(written_key.strip())
    is_range = given.count("..") == 1 and "," not in given and "/" not in given
    pieces = given.split("..") if is_range else _split_list(given)
    words = [piece.strip() for piece in pieces]

    name = key.rpartition(".")[2]
    if not name or not all(words):
        raise UsageError(f"--vary {written_key!r} should be KEY=A,B or KEY=LOW..HIGH")
    if key == "seed":
        raise UsageError("for several seeds, use --seeds N")

    values = [_read_value(key, word, base) for word in words]
    if is_range:
        are_numbers = all(type(end) in (int, float) for end in values)
        if not (are_numbers and values[0] < values[1]):
            raise UsageError(f"--vary {key} should go from a lower number to a higher")
    return Dimension(key, _distinct(values), is_range)


def _spelled(key: str) -> str:
    """Spell a key as a config file does. The name of an env's argument stays as it was written."""
    table, dot, name = key.lstrip("-").partition(".")
    table = table.lower().replace("-", "_")
    if table in ("env_arg", "env_args"):
        return f"env_args.{name}"
    return table + dot + name.lower().replace("-", "_")


def _split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    words: list[str] = []
    open_brackets = 0
    for piece in text.split(","):
        if open_brackets > 0:
            words[-1] += f",{piece}"
        else:
            words.append(piece)
            open_brackets = 0
        open_brackets += piece.count("[") + piece.count("{") - piece.count("]") - piece.count("}")
    return words


def _read_value(key: str, word: str, base: Layer) -> Any:
    # The schema takes any name for these, so look up what they name.
    if key == "algo":
        find_algorithm(usual_choice(word))
    elif key == "model.torso":
        choose(key, usual_choice(word), TORSOS)
    elif key in ("model.encoder", "model.core") and ":" in word:
        choose(key, word.strip(), {})
    elif key == "env" and identify(word)[0] == "gymnasium" and len(task_names(word)) == 1:
        find_factory(word)
    if not key.startswith("env_args."):
        return checked_value(key, word, base)
    value = checked_value(key, parse_value(word), base)
    with_variables_read(with_settings({}, {key: value}))  # A variable that is not set is refused here.
    return value


def _distinct(values: list[Any]) -> list[Any]:
    return list({identity(value): value for value in values}.values())
