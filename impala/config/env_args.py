"""Turns a config's `env_args` into the keyword arguments that an env is called with."""

from functools import partial
from typing import Any

from impala.config.layers import parse_value
from impala.config.schema import Config
from impala.config.secret_names import secrets_within
from impala.config.secrets import REFERENCE_PREFIX, is_reference, map_values, read_reference
from impala.errors import UsageError
from impala.system.redaction import PLACEHOLDER, register_secret


def env_arguments(config: Config) -> dict[str, Any]:
    """Return a new copy of the env's arguments, with environment variables read.

    Raises UsageError if a variable is not set, or if a stored run's secret has not been given again.
    """
    return {name: map_values(partial(_real_value, name), name, value) for name, value in config.env_args.items()}


def _real_value(argument: str, value: Any, secret: bool) -> Any:
    if value == PLACEHOLDER:
        raise UsageError(
            f"the env argument {argument!r} holds a secret, so it was not stored; give it again with "
            f"--env-arg {argument}=VALUE, or with --env-arg {argument}={REFERENCE_PREFIX}VARIABLE"
        )
    if is_reference(value):
        text = read_reference(value)
        # A secret stays text even if it is all digits. Anything else is read as the value of a flag is.
        value = text if secret else parse_value(text)
        map_values(_register_text, argument, value)
    elif secret:
        _register_text(value, secret)
    return value


def _register_text(value: Any, secret: bool) -> None:
    if secret or isinstance(value, str):
        for text in (str(value), *secrets_within(str(value))):
            register_secret(text)
