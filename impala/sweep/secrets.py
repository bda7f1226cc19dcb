"""Keeps secret env arguments out of a sweep's record, while its trials still receive them."""

from typing import Any

from impala.config.defaults import Layer
from impala.config.layers import validate
from impala.config.schema import Config
from impala.config.secrets import redacted_args, secret_args


def without_secrets(layer: Layer) -> Layer:
    """Return the settings as they may be stored."""
    env_args = layer.get("env_args")
    if not isinstance(env_args, dict):
        return layer
    return layer | {"env_args": redacted_args(env_args)}


def with_variables_read(layer: Layer) -> Layer:
    """Attach the environment variables that the env's arguments refer to, because a Ray node may not have them."""
    env_args = layer.get("env_args")
    if not env_args:
        return layer
    config = validate(Config, {"env_args": env_args})
    return layer | {"env_args": env_args | secret_args(config)}


def holds_a_secret(key: str, value: Any) -> bool:
    """Say whether this value of a varied setting may not be stored."""
    table, _, name = key.partition(".")
    # Their texts are compared, because NaN differs from itself.
    return table == "env_args" and repr(redacted_args({name: value})[name]) != repr(value)
