"""What a run asks of its actors, so that those of an earlier release are turned away only if they cannot play it."""

from typing import Any

import tomli_w

from impala.config.schema import Config
from impala.trajectory import segment_count


def state_segments(config: Config) -> int:
    """How many times in an unroll an actor sends its recurrent state."""
    steps, longest = config.fleet.unroll, config.optim.lstm_segment
    return segment_count(steps, longest) if config.model.core == "lstm" and longest else 1


def protocol_needed(config: Config) -> int:
    return 2 if state_segments(config) > 1 or config.model.width else 1


def config_for_actors(config: Config) -> str:
    """An actor refuses what it does not know, so what came after protocol 1 goes only where it matters."""
    optim, model = (set(), set()) if protocol_needed(config) > 1 else ({"lstm_segment"}, {"width"})
    unsent: dict[str, Any] = {"optim": {"cuda_graph", "schedule", *optim}, "model": {"initial_std", *model}}
    unsent |= dict.fromkeys(("replay", "track"), True)
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=unsent))
