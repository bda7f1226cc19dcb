"""Looks through the wrappers around an env, and into the sub-envs of a vector env."""

from collections.abc import Iterator
from typing import Any


def layers(env: Any) -> Iterator[Any]:
    """Yield the outermost wrapper, each one inside it, and at last the env itself."""
    innermost = getattr(env, "unwrapped", env)
    while env is not innermost:
        yield env
        attributes = vars(env)
        # PettingZoo keeps the turn-based game that it has converted to a parallel one in `aec_env`.
        env = attributes.get("env", attributes.get("aec_env", innermost))
    yield innermost


def sub_env_values(env: Any, name: str) -> tuple[Any, ...]:
    """Return an attribute of each sub-env, or the result of calling it. It is empty unless they all have it."""
    call = getattr(env.unwrapped, "call", None)
    if call is None or not all(call("has_wrapper_attr", name)):
        return ()
    return tuple(call(name))
