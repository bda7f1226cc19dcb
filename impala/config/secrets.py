"""Separates the env arguments that must not be stored or shown from the rest of a config.

A value in `env_args`, at any depth, has one of these forms:

    8                       An ordinary value. It is stored as it is.
    "abc", named api_key    A secret, going by its name. It is stored as "<secret>", and a later start needs it again.
    "from-env:NAME"         Read from the environment variable NAME. Only this reference is stored.
    "from-env:NAME=abc"     The same, as it travels to another process, which may not have the variable.

`redacted` and `secret_args` split a config in two, and `with_secrets` joins the halves again.
"""

import os
import tomllib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from impala.config.secret_names import is_secret, secrets_within
from impala.errors import UsageError
from impala.system.processes import SECRETS_VARIABLE
from impala.system.redaction import PLACEHOLDER

if TYPE_CHECKING:
    from impala.config.schema import Config

REFERENCE_PREFIX = "from-env:"


def redacted(config: "Config") -> "Config":
    """Return the config as it may be stored or shown."""
    return config.model_copy(update={"env_args": redacted_args(config.env_args)})


def redacted_args(env_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return env arguments as they may be stored or shown."""
    return {name: map_values(_hide, name, value) for name, value in env_args.items()}


def secret_args(config: "Config") -> dict[str, Any]:
    """Return the env arguments that `redacted` leaves incomplete, with environment variables read."""
    secrets = {}
    for name, value in config.env_args.items():
        complete = map_values(_attach_variable, name, value)
        # Their texts are compared, because NaN differs from itself.
        if repr(complete) != repr(map_values(_hide, name, value)):
            secrets[name] = complete
    return secrets


def with_secrets(config: "Config", secrets: Mapping[str, Any]) -> "Config":
    """Put back what `secret_args` returned."""
    return config.model_copy(update={"env_args": {**config.env_args, **secrets}})


def inherited_secrets() -> dict[str, Any]:
    """Return the secrets that this process's parent gave to `Child`."""
    return tomllib.loads(os.environ.get(SECRETS_VARIABLE, ""))


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith(REFERENCE_PREFIX)


def read_reference(reference: str) -> str:
    """Return the text of the environment variable that a `from-env:` reference names."""
    variable, has_text, text = reference.removeprefix(REFERENCE_PREFIX).partition("=")
    if has_text:
        return text
    if not os.environ.get(variable):
        raise UsageError(f"an env argument is read from the environment variable {variable!r}, which is not set")
    return os.environ[variable]


def map_values(change: Callable[[Any, bool], Any], name: str, value: Any, in_secret: bool = False) -> Any:
    """Call `change(value, is_secret)` on each value in an argument, going down through its tables and lists."""
    if isinstance(value, list | tuple):
        return [map_values(change, name, item, in_secret) for item in value]
    secret = in_secret or is_secret(name, value)
    if isinstance(value, dict):
        return {key: map_values(change, str(key), item, secret) for key, item in value.items()}
    if isinstance(value, str) and not is_reference(value) and secrets_within(value):
        secret = True
    return change(value, secret and value != "")


def _hide(value: Any, secret: bool) -> Any:
    if is_reference(value):
        return value.partition("=")[0]
    return PLACEHOLDER if secret else value


def _attach_variable(value: Any, secret: bool) -> Any:
    if is_reference(value):
        return f"{value.partition('=')[0]}={read_reference(value)}"
    return value
