"""Config files and presets as layers, which merge so that the later wins."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from impala.config.defaults import Layer, as_stored
from impala.config.schema import Config, Section
from impala.errors import UsageError
from impala.system.text import read_text, suggest

MAX_DEPTH = 8
# tomllib's time and memory grow with the square of a key's parts: gigabytes, for a key that fits in a config file.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")

SectionT = TypeVar("SectionT", bound=Section)


def read_layer(path: Path) -> Layer:
    return parse_layer(read_text(path, "config file"), str(path))


def parse_layer(text: str, source: str) -> Layer:
    try:
        layer = _load(text)
    except RecursionError:
        raise UsageError(f"{source} nests deeper than {MAX_DEPTH} levels") from None
    except ValueError as error:
        hint = 'text needs straight quotes, as in frames = "20k"'
        if "\N{NO-BREAK SPACE}" in text:
            hint = "it has no-break spaces, as text copied from a web page does; retype them"
        raise UsageError(f"{source} is not valid TOML: {error}; {hint}") from None
    except OverflowError:
        raise UsageError(f"{source} has a whole number that does not fit in 64 bits") from None
    return _fold_keys(layer, source)


def parse_value(text: str) -> Any:
    """Read a flag's value as TOML, or else as text. `True` counts as true, for as text `False` would too."""
    try:
        parsed = _load(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")
    except (ValueError, RecursionError, OverflowError):
        return text
    return parsed["value"] if len(parsed) == 1 else text


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def from_toml(text: str) -> Config:
    """Read back a run's config, which an earlier release may have written."""
    return validate(Config, as_stored(parse_layer(text, "the run's config")))


def presets() -> dict[str, str]:
    """Map each preset's name to its TOML text, whose first line says what it is for."""
    found = (files("impala.config") / "presets").iterdir()
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in sorted(found, key=str)}


def preset_layer(name: str) -> Layer:
    known = presets()
    if name.lower() not in known:
        raise UsageError(f"unknown preset {name!r}; choose from {', '.join(known)}")
    return parse_layer(known[name.lower()], name)


def validate(section: type[SectionT], layer: Layer, table: str = "") -> SectionT:
    """Check a layer, and report every mistake in it, one a line."""
    try:
        return section.model_validate(layer)
    except ValidationError as error:
        prefix = f"{table}." if table else ""
        lines = []
        for mistake in error.errors():
            key = prefix + ".".join(map(str, mistake["loc"]))
            if mistake["type"] == "extra_forbidden":
                lines.append(f"unknown setting {key!r}{suggest(key, _keys(section, prefix))}")
            else:
                wanted = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
                wanted = "should be a table" if mistake["type"] in ("model_type", "dict_type") else wanted
                lines.append(f"{key} = {mistake['input']!r:.80}: {wanted}")
        raise UsageError("\n".join(lines)) from None


def _keys(section: type[Section], prefix: str) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.default, Section):
            keys += _keys(type(field.default), f"{prefix}{name}.")
    return keys


def _fold_keys(table: Layer, source: str) -> Layer:
    """Spell keys the one way, whatever their case or dashes. The env's own arguments stay as written."""
    folded: Layer = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in folded:
            raise UsageError(f"{source} sets {key!r} twice")
        folded[key] = _fold_keys(value, source) if isinstance(value, dict) and key != "env_args" else value
    return folded


def _load(text: str) -> Layer:
    """Parse TOML. Raises RecursionError if it nests too deep, and OverflowError for a number that TOML rules out."""
    if _LONG_KEY.search(text):
        raise RecursionError
    _check_limits(layer := tomllib.loads(text), MAX_DEPTH)
    return layer


def _check_limits(value: Any, levels: int) -> None:
    if isinstance(value, int) and value.bit_length() > 64:
        raise OverflowError
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_limits(child, levels - 1)
