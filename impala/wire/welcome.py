"""The settings that a learner sends to its actors."""

from typing import Any

import tomli_w

from impala.config.layers import from_toml
from impala.config.schema import Config
from impala.wire.messages import Welcome

# All that an actor reads. It fills in the other settings with defaults, which have no effect there.
_ACTOR_SETTINGS: dict[str, Any] = {
    "env": True,
    "env_args": True,
    "env_wrapper": True,
    "atari": True,
    "log_info": True,
    "algo": True,
    "model": True,
    "fleet": {"unroll", "envs", "weights"},
    "optim": {"lstm_segment"},
}


def config_for_actors(config: Config) -> str:
    """Return the settings that actors read, as TOML."""
    return tomli_w.dumps(config.model_dump(include=_ACTOR_SETTINGS, exclude_none=True))


def config_from_welcome(welcome: Welcome) -> Config:
    return from_toml(welcome.config)
