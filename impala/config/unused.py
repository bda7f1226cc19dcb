"""Finds the settings that a user changed and that this run will never read."""

from collections.abc import Iterator

from impala.config.defaults import Layer, flatten
from impala.config.schema import AtariConfig, Config
from impala.spec import EnvSpec

# The start of some settings' dotted keys, and what a run needs in order to read them.
Unmet = tuple[str, str]


def unused_settings(config: Config, spec: EnvSpec, defaults: Layer) -> Iterator[str]:
    """Yield a warning for each such setting. `defaults` are what the run would have had if nothing were asked."""
    unmet = [*_env_needs(config, spec), *_model_needs(config, spec), *_training_needs(config, defaults)]
    default_values = flatten(defaults)
    for key, value in flatten(config.model_dump()).items():
        if value == default_values.get(key, value):
            continue
        for prefix, need in unmet:
            if key.startswith(prefix):
                yield f"--{key.replace('_', '-')} has no effect here: it needs {need}"


def _env_needs(config: Config, spec: EnvSpec) -> Iterator[Unmet]:
    if not spec.is_atari:
        yield "atari.", "an Atari game"
    elif ":" in config.env.replace("ale_py:", ""):
        # The user's own factory sets up the emulator.
        for name in AtariConfig.model_fields:
            if name != "life_loss_terminal":
                yield f"atari.{name}", "a game's id, not a factory"


def _model_needs(config: Config, spec: EnvSpec) -> Iterator[Unmet]:
    torso = config.model.torso
    if config.model.encoder != "auto":
        torso = "none"
        for name in ("torso", "join_inputs", "normalize_input"):
            yield f"model.{name}", "the built-in encoder"
    if torso not in ("shallow", "nature", "deep", "grid", "board", "mlp"):
        yield "model.width", "a built-in torso with a linear layer"
    if torso not in ("shallow", "nature", "deep", "grid", "board"):
        yield "model.layer_norm", "the torso shallow, nature, deep, grid or board"
    if torso not in ("shallow", "nature"):
        yield "model.skip_unchanged", "the torso shallow or nature"
    if spec.tasks == 1:
        yield "model.per_task", "several tasks"
    if not spec.actions.continuous:
        yield "model.initial_std", "Box actions"
    if config.model.core != "lstm":
        yield "model.core_size", "--model.core lstm"
    if config.model.core == "none":
        yield "optim.lstm_segment", "--model.core lstm"
    elif config.optim.segment != config.optim.lstm_segment:
        yield "optim.segment", "an agent with no LSTM; see --optim.lstm-segment"


def _training_needs(config: Config, defaults: Layer) -> Iterator[Unmet]:
    if config.loss.get("correction", "vtrace") != "vtrace":
        yield "loss.trust_region", "--loss.correction vtrace"
        yield "loss.kl_weight", "--loss.correction vtrace"
    # Whoever turns off a boost that is on by default knows that there is none.
    if config.loss.get("entropy_boost") == defaults["loss"].get("entropy_boost") == 1:
        yield "loss.boost_frames", "a --loss.entropy-boost above 1"
    yield from _advantage_needs(config.loss)
    if config.algo == "sarsa":
        yield "loss.double", "an agent that takes the best next action"
    if config.curiosity != "icm":
        yield "icm.", "--curiosity icm"
    if not config.replay.ratio:
        yield "replay.frames", "a --replay.ratio above 0"
        yield "replay.megabytes", "a --replay.ratio above 0"
    if not config.eval.every and not config.eval.video_every:
        yield "eval.episodes", "--eval.every"
        yield "eval.greedy", "--eval.every"


def _advantage_needs(loss: Layer) -> Iterator[Unmet]:
    if not {"lam", "advantage_lam"} <= loss.keys() or loss["advantage_lam"] < loss["lam"]:
        return
    # A λ of 1 and a count of 0 are how these settings are turned off.
    if loss["lam"] < loss["advantage_lam"] < 1:
        yield "loss.advantage_lam", "a --loss.advantage-lam below --loss.lam"
    elif loss.get("advantage_lam_frames"):
        yield "loss.advantage_lam_frames", "a --loss.advantage-lam below --loss.lam"
