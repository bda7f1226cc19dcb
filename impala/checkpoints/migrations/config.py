"""Converts the config of an older run, which lacks some of today's settings and has some that are gone."""

import logging
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from impala.config.defaults import DEFAULTS, Layer, flatten, merge

log = logging.getLogger(__name__)

_ASSUMED = tomllib.loads((files("impala.checkpoints.migrations") / "assumed.toml").read_text("utf-8"))
# These settings of [optim] only steered training, so no stored policy depends on them.
_RETIRED = ("joystick", "follow_lag")
# Every config of format 2 has these, and none of format 1 does.
_MARKS_OF_FORMAT_2 = {"env_ignore", "model.per_task"}


def assumed_settings(algo: object) -> Layer:
    """Return what a stored run of this algorithm was trained with, wherever its config does not say."""
    return merge(_ASSUMED["all"], _ASSUMED["algo"].get(str(algo), {}))


def migrate_config(stored: Layer) -> Layer:
    return merge(assumed_settings(stored.get("algo")), without_retired(stored))


def assumed_for_new_run(asked: Layer) -> Layer:
    """If these settings come from the config of a run of format 1, return what it lacks, apart from its loss's.

    Such a config has every setting of its release. With today's defaults for the rest, it would mix two recipes.
    """
    if flatten(asked).keys() & _MARKS_OF_FORMAT_2:
        return {}
    assumed: Layer = _ASSUMED["all"]
    recipe = flatten({table: DEFAULTS["all"][table] for table in ("model", "optim")})
    is_complete = flatten(merge(assumed, asked)).keys() >= recipe.keys()
    return assumed if is_complete else {}


def without_retired(stored: Layer) -> Layer:
    optim = stored.get("optim")
    if not isinstance(optim, dict):
        return stored
    return stored | {"optim": {name: value for name, value in optim.items() if name not in _RETIRED}}


def retired_in_use(stored: Layer) -> tuple[str, ...]:
    """Name the settings that this config turns on, and that no longer exist."""
    optim = stored.get("optim")
    if not isinstance(optim, dict):
        return ()
    return tuple(f"optim.{name}" for name in _RETIRED if optim.get(name))


def warn_of_retired(source: Path, retired: Sequence[str]) -> None:
    if retired:
        names = " and ".join(retired)
        log.warning("%s has %s, which this release lacks, so training goes without; see CHANGELOG.md", source, names)
