"""Completes the config of a run that is older than some of the settings."""

import tomllib
from importlib.resources import files

from impala.config.defaults import Layer, merge

_ASSUMED = tomllib.loads((files("impala.checkpoints.migrations") / "assumed.toml").read_text("utf-8"))


def assumed_settings(algo: object) -> Layer:
    """Return what a stored run of this algorithm was trained with, wherever its config does not say."""
    return merge(_ASSUMED["all"], _ASSUMED["algo"].get(str(algo), {}))


def migrate_config(stored: Layer) -> Layer:
    return merge(assumed_settings(stored.get("algo")), stored)
