"""What may be published of a checkpoint: its agent, and its settings without secrets or local paths."""

import re
from typing import Any

import gymnasium

from impala.checkpoints.format import Checkpoint
from impala.config.schema import Config, opponent_kind
from impala.config.secrets import redacted_args
from impala.learner.learner import only_agent
from impala.stats import Progress
from impala.system.redaction import PLACEHOLDER

# These name other runs and services of the author's, and do not change how a policy acts.
_PRIVATE_SETTINGS = ("init_from", "track")
_ADDRESS = re.compile(
    r"""
    [0-9]{1,3} (\.[0-9]{1,3}){3} (:[0-9]+)?  # IPv4
    | \[ [0-9a-f:]+ \] :[0-9]+               # IPv6, with a port
    | [a-z][\w.-]* :[0-9]{3,5}               # HOST:PORT, but not cuda:0 or 16:9
    """,
    re.IGNORECASE | re.VERBOSE,
)


def public_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint that plays as this one does, and that has nothing which only training needs."""
    trained = checkpoint.progress
    progress = Progress(frames=trained.frames, updates=trained.updates, episodes=trained.episodes)
    return Checkpoint(public_config(checkpoint.config), checkpoint.spec, progress, only_agent(checkpoint.state))


def public_config(config: Config) -> Config:
    """Withhold paths and addresses as secrets are withheld, so that whoever builds the env is asked for their own."""
    changes = {name: Config.model_fields[name].default for name in _PRIVATE_SETTINGS}
    if opponent_kind(config.opponent) == "run":  # Neither its path nor its weights are this policy's to publish.
        changes["opponent"] = "random"
    changes["env_args"] = _without_locations(redacted_args(config.env_args))
    changes["loss"] = _without_locations(redacted_args(config.loss))
    return config.model_copy(update=changes)


def withheld_arguments(config: Config) -> list[str]:
    """Name the env arguments of a public config that a user has to give."""
    return [name for name, value in config.env_args.items() if PLACEHOLDER in repr(value)]


def _without_locations(table: dict[str, Any]) -> dict[str, Any]:
    return {name: PLACEHOLDER if _holds_a_location(value) else value for name, value in table.items()}


def _holds_a_location(value: object) -> bool:
    if isinstance(value, dict):
        return _holds_a_location(list(value.items()))
    if isinstance(value, list | tuple):
        return any(_holds_a_location(item) for item in value)
    if not isinstance(value, str) or value in gymnasium.registry:  # An id such as ALE/Pong-v5 has a slash too.
        return False
    return "/" in value or "\\" in value or value.startswith("~") or _ADDRESS.fullmatch(value) is not None
