"""Finds the settings that a user changed and that this run will never read."""

from collections.abc import Iterator

from impala.config.defaults import Layer, flatten
from impala.config.schema import AtariConfig, Config
from impala.spec import EnvSpec

_EMULATOR = tuple(f"atari.{name}" for name in AtariConfig.model_fields if name != "life_loss_terminal")


def unread(config: Config, spec: EnvSpec, usual: Layer) -> Iterator[str]:
    """Yield a warning for each. `usual` is the config that the run would have had if nothing were asked."""
    model, loss, evaluated = config.model, config.loss, config.eval.every or config.eval.video_every
    is_segment_used = model.core == "none" or config.optim.segment == config.optim.lstm_segment
    is_vtrace = loss.get("correction", "vtrace") == "vtrace"
    may_follow = (is_vtrace and loss.get("trust_region")) or (config.optim.joystick and spec.joystick)
    needs = {  # By how the keys begin.
        ("atari.",): (spec.is_atari, "an Atari game"),
        _EMULATOR: (not spec.is_atari or ":" not in config.env.replace("ale_py:", ""), "a game's id, not a factory"),
        ("optim.joystick",): (spec.joystick, "an Atari game's screen and actions, with no wrapper"),
        ("optim.follow_lag",): (
            may_follow or not config.optim.follow_lag,
            "a --loss.trust-region, or --optim.joystick",
        ),
        ("icm.",): (config.curiosity == "icm", "--curiosity icm"),
        ("replay.frames", "replay.megabytes"): (config.replay.ratio, "a --replay.ratio above 0"),
        ("model.width",): (model.torso in ("shallow", "nature", "deep", "mlp"), "a built-in torso with a linear layer"),
        ("model.initial_std",): (spec.actions.continuous, "Box actions"),
        ("eval.",): (evaluated, "--eval.every"),
        ("model.core_size", "optim.lstm_segment"): (model.core == "lstm", "--model.core lstm"),
        ("optim.segment",): (is_segment_used, "an agent with no LSTM; see --optim.lstm-segment"),
        ("model.layer_norm",): (model.torso in ("shallow", "nature", "deep"), "the torso shallow, nature or deep"),
        ("model.skip_unchanged",): (model.torso in ("shallow", "nature"), "the torso shallow or nature"),
        ("loss.double",): (config.algo != "sarsa", "an agent that takes the best next action"),
        ("loss.trust_region",): (is_vtrace, "--loss.correction vtrace"),
        ("loss.boost_frames",): (loss.get("entropy_boost") != 1, "a --loss.entropy-boost above 1"),
    }
    defaults = flatten(usual)
    for key, value in flatten(config.model_dump()).items():
        for prefixes, (is_read, need) in needs.items():
            if key.startswith(prefixes) and not is_read and value != defaults.get(key, value):
                yield f"--{key.replace('_', '-')} has no effect here: it needs {need}"
