"""The settings of a run. Their defaults are in defaults.toml."""

import os
import tomllib
from typing import Annotated, Any, Literal, get_origin

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from impala.config.defaults import default
from impala.config.units import Count, Duration, parse_count


class Section(BaseModel):
    """A table of settings. Each field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("should not be true or false")
        if not isinstance(value, str):
            return value
        if field.default is None and value.lower() == "none":
            return None
        return value.strip().lower() if get_origin(field.annotation) is Literal else value.strip()


class AtariConfig(Section):
    frame_skip: int = default("atari.frame_skip", ge=1, le=64)
    """Emulator frames for each action. The env's id sets it."""
    sticky: float = default("atari.sticky", ge=0, le=1)
    """The chance that the emulator repeats the last action instead. The env's id sets it."""
    life_loss_terminal: bool = default("atari.life_loss_terminal")
    """End the return, but neither the game nor its score, at each lost life."""
    screen_size: int = default("atari.screen_size", ge=36, le=160)
    """The side of the square, grey frame."""
    full_action_space: bool = default("atari.full_action_space")
    """Offer all 18 actions rather than the game's own."""
    max_game_frames: Count = default("atari.max_game_frames", ge=100, le=10**9)
    """The time limit of a game."""
    mode: int | None = Field(None, ge=0, le=1000)
    """One of the game's variants. With this or a difficulty, the emulator is slower."""
    difficulty: int | None = Field(None, ge=0, le=1000)
    """The setting of the console's difficulty switches."""
    fire_on_reset: bool = default("atari.fire_on_reset")
    """Press FIRE at the start of a game, which some games wait for."""


class ModelConfig(Section):
    torso: str = default("model.torso")
    """The net for images: shallow, nature, deep, small, mlp or module:name. Inputs beside it get an mlp."""
    width: int = default("model.width", ge=0, le=8192)
    """Units in a torso's linear layers; 0 gives each its own: 64 in mlp, 256 in shallow and deep, 512 in nature."""
    core: Literal["none", "lstm"] = default("model.core")
    """An LSTM gives the agent memory. It also sees the previous action and reward."""
    core_size: int = default("model.core_size", ge=1, le=4096)
    """The LSTM's units."""
    normalize_input: bool = default("model.normalize_input")
    """Standardise each input by its running mean and variance; if false, only scale images to 0–1."""
    layer_norm: bool = default("model.layer_norm")
    """Put a LayerNorm on the linear layer of an image torso."""
    center_features: bool = default("model.center_features")
    """Take each feature's running mean from it, so that a step on some states does not shift the policy in all."""
    separate_value: bool = default("model.separate_value")
    """Give the value a torso of its own."""
    scale_value: bool = default("model.scale_value")
    """PopArt: learn the value in units of the returns' running deviation, for rewards of any scale."""
    initial_std: float = default("model.initial_std", ge=0.01, le=7)
    """The deviation that Box actions start with, where their bounds are ±1."""
    precision: Literal["auto", "fp32"] = default("model.precision")
    """With auto, torsos compute in bfloat16 on hardware that has it natively."""
    skip_unchanged: bool = default("model.skip_unchanged")
    """On a CPU, let shallow and nature convolve only what changed since the step before. The result is the same."""
    compile: bool = default("model.compile")
    """Run the learner's torsos through torch.compile, which needs a C++ compiler and takes a minute to start."""


class OptimConfig(Section):
    name: Literal["muon", "muon-rms", "adam", "rmsprop"] = default("optim.name")
    """Muon leaves heads and biases to Adam; muon-rms favours what is rare. RMSProp has its epsilon inside the root."""
    lr: float = default("optim.lr", ge=0)
    """The learning rate at the first frame."""
    schedule: Literal["constant", "linear", "cosine"] = default("optim.schedule")
    """With linear or cosine, the rate falls to zero at the run's last frame."""
    decay_frames: Annotated[int, BeforeValidator(parse_count)] = default("optim.decay_frames", ge=0, le=10**15)
    """Also divide the rate by √(1 + frames ÷ this), so that early steps are bold and later ones steady; 0 does not."""
    eps: float = default("optim.eps", gt=0)
    """The optimiser's epsilon."""
    max_grad_norm: float = default("optim.max_grad_norm", gt=0)
    """Longer gradients are scaled down to this norm."""
    reduction: Literal["mean", "sum"] = default("optim.reduction")
    """How the losses of a minibatch's steps combine."""
    passes: int = default("optim.passes", ge=1, le=100)
    """Passes over each batch."""
    minibatch: Count = default("optim.minibatch")
    """Steps for each gradient step."""
    segment: int = default("optim.segment", ge=1)
    """Minibatches are drawn from unrolls in runs of this many steps, or a few fewer so that they cover an unroll."""
    lstm_segment: int = default("optim.lstm_segment", ge=0)
    """The same for an LSTM, and so how far back its gradients reach; 0 takes whole unrolls."""
    joystick: bool = default("optim.joystick")
    """On Atari, take longer steps on the policy's head, and share them among actions with a direction in common."""
    follow_lag: bool = default("optim.follow_lag")
    """As the lag rises from 2 to 6, widen `impala`'s trust region and V-trace's clips, and fade the joystick out."""
    cuda_graph: bool = default("optim.cuda_graph")
    """On a GPU, launch each gradient step as one CUDA graph. A loss of your own must then keep its state in tensors."""


class FleetConfig(Section):
    unroll: int = default("fleet.unroll", ge=1, le=4096)
    """Steps in an unroll."""
    batch: int = default("fleet.batch", ge=1, le=65536)
    """Unrolls in a batch."""
    envs: int = default("fleet.envs", ge=1, le=1024)
    """Envs in each actor; each gives one unroll for a grant."""
    target_lag: float | None = Field(None, ge=1, le=1024)
    """Fix how many batches may be granted and not yet trained on. With none, as few as keep the learner fed."""
    max_lag: float | None = Field(None, ge=0)
    """Drop unrolls whose weights are more batches old than this."""
    weights: Literal["bf16", "fp32"] = default("fleet.weights")
    """The precision in which parameters travel to actors."""
    overlap_copies: bool = default("fleet.overlap_copies")
    """On a GPU, copy unrolls and weights while it computes, with pinned memory and a second stream."""
    timeout: Duration = default("fleet.timeout", ge=0.5)
    """Silence after which a connection counts as dead, and a stuck actor loses its grants."""
    restart_timeout: Duration = default("fleet.restart_timeout", ge=0.5)
    """An actor that takes longer than this over one step, or over building its envs, is restarted."""


class ReplayConfig(Section):
    ratio: float = default("replay.ratio", ge=0, le=100)
    """Stored unrolls that join a batch for each fresh one. They do not count as frames."""
    frames: Count = default("replay.frames")
    """They are drawn from this many of the latest frames."""
    megabytes: Count = default("replay.megabytes")
    """The most memory that they may take, on the learner's device. It keeps fewer frames if need be."""


class IcmConfig(Section):
    bonus_weight: float = default("icm.bonus_weight", ge=0)
    """The weight of the curiosity bonus."""
    env_reward_weight: float = default("icm.env_reward_weight", ge=0)
    """The weight of the env's own reward beside it; 0 gives pure exploration."""


class EvalConfig(Section):
    every: Duration | None = None
    """Evaluate the newest weights this often, in a process beside the learner."""
    episodes: int = default("eval.episodes", ge=1, le=100_000)
    """Episodes in an evaluation."""
    greedy: bool = default("eval.greedy")
    """Take the best action rather than draw one."""
    max_steps: Count = default("eval.max_steps")
    """Cut an episode short after this many steps."""
    decides: bool = default("eval.decides")
    """Compare `stop_at_score` with the evaluations rather than with the actors' scores."""
    video_every: Duration | None = None
    """Record an episode to videos/ this often."""


class Config(Section):
    """The settings of a run. Those that you leave out get the defaults for the env's family when the run starts."""

    env: str = default("env", min_length=1, max_length=16_384)
    """An Atari game, a Gymnasium id, or module:factory; several with commas between them; or atari57."""
    env_wrapper: list[str] = Field([], max_length=32)
    """The module:name of something that is called with the env, and returns another. The flag repeats."""
    algo: str = default("algo")
    """The agent to train: impala, a3c, ppo, nstep-q, one-step-q, sarsa or module:name."""
    curiosity: Literal["none", "icm"] = default("curiosity")
    """With icm, the agent is also rewarded for what it fails to predict."""
    init_from: str | None = None
    """Start from the agent of this run or checkpoint. A run that resumes ignores it."""
    log_info: list[Annotated[str, Field(pattern=r"^[\w.-]{1,48}$")]] = Field([], max_length=16)
    """Keys of the env's info whose values at the end of each episode are logged. The flag repeats."""
    track: Literal["none", "wandb", "mlflow"] = default("track")
    """Also log the config and the metrics there. Each is an extra, and is set up by its own variables."""
    frames: Count = default("frames")
    """Frames to train on in all, such as 10M."""
    max_time: Duration | None = None
    """Stop this long after each start, such as 15m."""
    stop_at_score: float | None = None
    """Stop when the mean score of the last max(20, number of envs) episodes reaches this, and the weights hold it."""
    seed: int = default("seed", ge=0, lt=2**63)
    """Seeds the net, the envs and the actions."""
    checkpoint_every: Duration = default("checkpoint_every")
    """The most training that a kill should lose. Saves start early enough to be done by then."""
    env_args: dict[str, Any] = {}
    """Keyword arguments for the env."""
    atari: AtariConfig = AtariConfig()
    model: ModelConfig = ModelConfig()
    loss: dict[str, Any] = {}
    """The algorithm's own settings."""
    optim: OptimConfig = OptimConfig()
    fleet: FleetConfig = FleetConfig()
    replay: ReplayConfig = ReplayConfig()
    icm: IcmConfig = IcmConfig()
    eval: EvalConfig = EvalConfig()

    @field_validator("init_from", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("env", mode="before")
    @classmethod
    def _name_factories(cls, value: Any) -> Any:
        names = [_named(each) for each in (value if isinstance(value, list | tuple) else [value])]
        return ",".join(names) if all(isinstance(name, str) for name in names) else value

    @field_validator("env_wrapper", mode="before")
    @classmethod
    def _name_wrappers(cls, value: Any) -> Any:
        return [_named(each) for each in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("env_args")
    @classmethod
    def _as_actors_will_get_them(cls, value: dict[str, Any]) -> dict[str, Any]:
        try:
            return tomllib.loads(tomli_w.dumps(value))
        except (TypeError, RecursionError):
            raise ValueError("should hold only text, numbers, booleans, lists and dicts") from None


def _named(value: Any) -> Any:
    if not callable(value):
        return value
    if not getattr(value, "__qualname__", "").isidentifier():
        raise ValueError("should be a function or class at the top level of a module, so that actors can import it")
    return f"{value.__module__}:{value.__qualname__}"
