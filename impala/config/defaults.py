"""Reads defaults.toml, which holds every default, and assumed.toml, which holds what stored runs left unsaid."""

import tomllib
from functools import reduce
from importlib.resources import files
from typing import Any

from pydantic import Field

Layer = dict[str, Any]
"""Some of a config's keys, unchecked: one source's share of the settings."""

DEFAULTS = tomllib.loads((files("impala.config") / "defaults.toml").read_text("utf-8"))
_ASSUMED = tomllib.loads((files("impala.config") / "assumed.toml").read_text("utf-8"))


def default(key: str, **limits: Any) -> Any:
    """Declare a setting whose default is `key` of [all]."""
    return Field(reduce(dict.__getitem__, key.split("."), DEFAULTS["all"]), **limits)


def algorithm_defaults(*blocks: str) -> dict[str, Layer]:
    return {family: merge(*(DEFAULTS[block].get(family, {}) for block in blocks)) for family in DEFAULTS["family"]}


def family_defaults(family: str, algorithm: dict[str, Layer]) -> Layer:
    """Lay an algorithm's defaults over a family's. Those of control lie over those of vector."""
    names = ["vector", family] if family == "control" else [family]
    return merge(*(table.get(name, {}) for name in names for table in (DEFAULTS["family"], algorithm)))


def as_stored(layer: Layer) -> Layer:
    """Complete the config of a stored run, or of a learner, that is older than some of the settings."""
    return merge(_ASSUMED["format-1"]["all"], _ASSUMED["format-1"].get(str(layer.get("algo")), {}), layer)


def merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if both_tables else value
    return merged


def flatten(layer: Layer) -> Layer:
    """Give each setting its dotted key."""
    tables = {f"{name}.": table for name, table in layer.items() if isinstance(table, dict)}
    nested = {name + key: value for name, table in tables.items() for key, value in table.items()}
    return {name: value for name, value in layer.items() if not isinstance(value, dict)} | nested
