"""Reads config files, presets and flag values as layers of settings, checks them, and writes a config as TOML."""

import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from impala.config.defaults import Layer
from impala.config.schema import Config, Section
from impala.config.secrets import redacted
from impala.errors import UsageError
from impala.system.text import read_text, suggest

MAX_DEPTH = 8

# A dotted key of 64 parts or more. It is refused before parsing, because tomllib's time and memory grow with the square
# of a key's parts, and reach gigabytes for a key that fits in a config file.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")

SectionT = TypeVar("SectionT", bound=Section)


def read_layer(path: Path) -> Layer:
    return parse_layer(read_text(path, "config file"), str(path))


def parse_layer(text: str, source: str) -> Layer:
    """Parse the TOML of a config file. `source` names it in errors."""
    try:
        layer = _load_toml(text)
    except RecursionError:
        raise UsageError(f"{source} nests deeper than {MAX_DEPTH} levels") from None
    except OverflowError:
        raise UsageError(f"{source} has a whole number that does not fit in 64 bits") from None
    except ValueError as error:
        hint = 'text needs straight quotes, as in frames = "20k"'
        if "\N{NO-BREAK SPACE}" in text:
            hint = "it has no-break spaces, as text copied from a web page does; retype them"
        raise UsageError(f"{source} is not valid TOML: {error}; {hint}") from None
    return _normalize_keys(layer, source)


def parse_value(text: str) -> Any:
    """Read a flag's value as TOML, or else as text."""
    # TOML wants these in lower case. If Python's `False` were kept as text, an env would take it for true.
    toml = text.lower() if text.lower() in ("true", "false", "nan") else text
    try:
        parsed = _load_toml(f"value = {toml}")
    except (ValueError, RecursionError, OverflowError):
        return text
    if len(parsed) > 1:  # The text has several lines, and the later ones look like settings.
        return text
    return parsed["value"]


def to_toml(config: Config) -> str:
    """Return the config as the text of a config file, without its secrets."""
    return tomli_w.dumps(redacted(config).model_dump(exclude_none=True))


def from_toml(text: str) -> Config:
    """Read back what `to_toml` wrote."""
    return validate(Config, parse_layer(text, "the run's config"))


def presets() -> dict[str, str]:
    """Map each preset's name to its TOML text, whose first line says what it is for."""
    folder = files("impala.config") / "presets"
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in sorted(folder.iterdir(), key=str)}


def preset_layer(name: str) -> Layer:
    known = presets()
    if name.lower() not in known:
        raise UsageError(f"unknown preset {name!r}; choose from {', '.join(known)}")
    return parse_layer(known[name.lower()], name)


def validate(section: type[SectionT], layer: Layer, table: str = "") -> SectionT:
    """Check a layer, and raise a UsageError with a line for each mistake. `table` is where it sits in a config."""
    try:
        return section.model_validate(layer)
    except ValidationError as error:
        prefix = f"{table}." if table else ""
        lines = [_describe_mistake(mistake, section, prefix) for mistake in error.errors()]
        raise UsageError("\n".join(lines)) from None


def _describe_mistake(mistake: Mapping[str, Any], section: type[Section], prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in mistake["loc"])
    if mistake["type"] == "extra_forbidden":
        return f"unknown setting {key!r}{suggest(key, _dotted_keys(section, prefix))}"

    if mistake["type"] in ("model_type", "dict_type"):
        wanted = "should be a table"
    else:
        wanted = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if key.startswith("env_args"):  # Its value is not shown, because it may hold a secret.
        return f"{key} {wanted}"
    return f"{key} = {mistake['input']!r:.80}: {wanted}"


def _dotted_keys(section: type[Section], prefix: str) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.default, Section):
            keys += _dotted_keys(type(field.default), f"{prefix}{name}.")
    return keys


def _normalize_keys(table: Layer, source: str) -> Layer:
    """Spell keys in lower case and with underscores. The env's own arguments stay as they were written."""
    normalized: Layer = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in normalized:
            raise UsageError(f"{source} sets {key!r} twice")
        if isinstance(value, dict) and key != "env_args":
            value = _normalize_keys(value, source)
        normalized[key] = value
    return normalized


def _load_toml(text: str) -> Layer:
    """Parse TOML. Raises RecursionError if it nests too deeply, and OverflowError for a number beyond 64 bits."""
    if _LONG_KEY.search(text):
        raise RecursionError
    layer = tomllib.loads(text)
    _check_limits(layer, MAX_DEPTH)
    return layer


def _check_limits(value: Any, levels_left: int) -> None:
    if isinstance(value, int) and value.bit_length() > 64:
        raise OverflowError
    if not isinstance(value, dict | list):
        return
    if levels_left == 0:
        raise RecursionError
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        _check_limits(child, levels_left - 1)
