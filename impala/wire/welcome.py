"""What a run asks of its actors, so that those of an earlier release are turned away only if they cannot play it."""

from typing import Any

import tomli_w

from impala.config.schema import Config
from impala.spec import EnvSpec
from impala.unroll import segment_count


def state_segments(config: Config) -> int:
    """How many times in an unroll an actor sends its recurrent state."""
    steps, longest = config.fleet.unroll, config.optim.lstm_segment
    return segment_count(steps, longest) if config.model.core == "lstm" and longest else 1


def beyond_protocol_1(config: Config, spec: EnvSpec) -> str | None:
    """Name what an actor of the first release could not play, and the remedy; or return None."""
    atari = config.atari
    is_variant = atari.mode is not None or atari.difficulty is not None or not atari.fire_on_reset
    if spec.edition > 1 or config.env_wrapper or (spec.is_atari and is_variant):
        return "env; upgrade it there"
    if config.model.width:
        return "torso; upgrade it there, or start the learner with --model.width 0"
    if state_segments(config) > 1:
        return "LSTM; upgrade it there, or start the learner with --optim.lstm-segment 0"
    return None


def config_for_actors(config: Config, spec: EnvSpec) -> str:
    """An actor refuses what it does not know, so what came after protocol 1 goes only where it matters."""
    unsent: dict[str, Any] = {"replay": True, "track": True, "model": {"initial_std"}}
    unsent["optim"] = {"cuda_graph", "follow_lag", "joystick", "schedule"}
    if not beyond_protocol_1(config, spec):
        unsent["optim"].add("lstm_segment")
        unsent["model"].add("width")
        unsent |= {"env_wrapper": True, "atari": {"mode", "difficulty", "fire_on_reset"}}
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=unsent))
