"""Reads defaults.toml, which holds every default, and merges layers of settings."""

import tomllib
from importlib.resources import files
from typing import Any

from pydantic import Field

Layer = dict[str, Any]
"""The settings that one source gives, such as a preset, a config file or the flags. They are not yet checked."""

DEFAULTS = tomllib.loads((files("impala.config") / "defaults.toml").read_text("utf-8"))

_PARENTS = {"arcade": "atari", "control": "vector", "game": "vector", "grid": "vector", "memory": "vector"}


def default(key: str, **limits: Any) -> Any:
    """Declare a setting whose default is the dotted `key` of the table [all]. `limits` are those of pydantic."""
    value = DEFAULTS["all"]
    for part in key.split("."):
        value = value[part]
    return Field(value, **limits)


def algorithm_defaults(*blocks: str) -> dict[str, Layer]:
    """Merge some algorithms' tables of defaults.toml, and return the result for each family of envs."""
    by_family = {}
    for family in DEFAULTS["family"]:
        layers = [DEFAULTS[block].get(family, {}) for block in blocks]
        by_family[family] = merge(*layers)
    return by_family


def family_defaults(family: str, algorithm: dict[str, Layer]) -> Layer:
    """Return a family's defaults, with an algorithm's on top. Some families start from another's."""
    names = [_PARENTS[family], family] if family in _PARENTS else [family]
    defaults: Layer = {}
    for name in names:
        defaults = merge(defaults, DEFAULTS["family"].get(name, {}), algorithm.get(name, {}))
    return defaults


def merge(*layers: Layer) -> Layer:
    """Combine layers so that the later wins. Tables are merged key by key, but a table inside a table is replaced."""
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(key), dict):
                merged[key] = merged[key] | value
            else:
                merged[key] = value
    return merged


def flatten(layer: Layer) -> Layer:
    """Return the settings by their dotted keys, such as optim.lr. Those outside any table come first."""
    flat = {name: value for name, value in layer.items() if not isinstance(value, dict)}
    for name, table in layer.items():
        if isinstance(table, dict):
            for key, value in table.items():
                flat[f"{name}.{key}"] = value
    return flat
