"""The settings that a learner sends to its actors. The env's secret arguments travel only on an encrypted link."""

import tomllib
from typing import Any

import tomli_w

from impala.config.layers import from_toml
from impala.config.schema import Config
from impala.config.secrets import REFERENCE_PREFIX, is_reference, map_values, redacted, secret_args, with_secrets
from impala.errors import UsageError
from impala.wire.messages import Welcome

# All that an actor reads. It fills in the other settings with defaults, which have no effect there.
_ACTOR_SETTINGS: dict[str, Any] = {
    "env": True,
    "env_args": True,
    "env_wrapper": True,
    "atari": True,
    "log_info": True,
    "opponent": True,
    "algo": True,
    "model": True,
    "fleet": {"unroll", "envs", "weights"},
    "optim": {"lstm_segment"},
}


def config_for_actors(config: Config) -> str:
    """Return the settings that actors read, without secrets, as TOML."""
    return tomli_w.dumps(redacted(config).model_dump(include=_ACTOR_SETTINGS, exclude_none=True))


def secrets_for_actors(config: Config, is_encrypted: bool) -> str:
    """Return the env's secret arguments as TOML. With no encryption, actors read their own environment variables."""
    return tomli_w.dumps(secret_args(config)) if is_encrypted else ""


def config_from_welcome(welcome: Welcome) -> Config:
    return with_secrets(from_toml(welcome.config), tomllib.loads(welcome.secrets))


def check_needs_no_encryption(config: Config) -> None:
    """Raise UsageError if actors need a secret from the learner, because anyone could then read it, or ask for it."""

    def refuse_secret(value: Any, is_secret: bool) -> None:
        if is_secret and not is_reference(value):
            raise UsageError(
                f"the env argument {name!r} holds a secret, which --insecure would send to anyone who connects; "
                f"leave out --insecure, or write {REFERENCE_PREFIX}NAME in its place and set NAME on every machine"
            )

    for name, argument in config.env_args.items():
        map_values(refuse_secret, name, argument)
