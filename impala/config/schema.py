"""The settings of a run. Their defaults are in defaults.toml."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from impala.config.defaults import default
from impala.config.secrets import redacted_args
from impala.config.units import Count, CountOrZero, Duration

_OPPONENTS = ("none", "pool", "self", "random")


class Section(BaseModel):
    """A table of settings. Each field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept stray spaces, a choice in any case, and `none` for a setting that may be unset."""
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("should not be true or false")  # pydantic would take it for 1 or 0.
        if not isinstance(value, str):
            return value
        if field.default is None and value.lower() == "none":
            return None
        if get_origin(field.annotation) is Literal:
            return value.strip().lower()
        return value.strip()


class AtariConfig(Section):
    frame_skip: int = default("atari.frame_skip", ge=1, le=64)
    """For how many emulator frames each action is repeated. The env's id sets the default."""
    sticky: float = default("atari.sticky", ge=0, le=1)
    """The chance that the emulator repeats the last action instead of the new one. The env's id sets the default."""
    life_loss_terminal: bool = default("atari.life_loss_terminal")
    """Learn as if each lost life ended the episode. The game goes on, and scores are those of whole games."""
    screen_size: int = default("atari.screen_size", ge=36, le=160)
    """The width and height, in pixels, of the grey frames that the agent sees."""
    full_action_space: bool = default("atari.full_action_space")
    """Offer all 18 joystick actions, and not only those that the game uses."""
    max_game_frames: Count = default("atari.max_game_frames", ge=100, le=10**9)
    """Cut a game short after this many emulator frames."""
    mode: int | None = Field(None, ge=0, le=1000)
    """Which of the game's variants to play."""
    difficulty: int | None = Field(None, ge=0, le=1000)
    """The position of the console's difficulty switches."""
    fire_on_reset: bool = default("atari.fire_on_reset")
    """Press FIRE at the start of each game, because some games wait for it."""


class ModelConfig(Section):
    torso: str = default("model.torso")
    """The network that encodes images or, if there are none, small grids: shallow, nature, deep, small, grid, board,
    mlp or module:name. Other inputs get an mlp."""
    encoder: str = default("model.encoder")
    """With auto, each part of an observation gets a torso that suits it. A module:name replaces them all: it is called
    with the observation space, and returns a module that maps whole observations to features."""
    width: int = default("model.width", ge=0, le=8192)
    """Units in each linear layer of a torso. With 0: 64 in mlp, 128 in grid and board, 256 in shallow and deep, and
    512 in nature."""
    join_inputs: bool = default("model.join_inputs")
    """If the observation has several parts, join them in hidden layers, so that they can interact."""
    core: str = default("model.core")
    """The agent's memory: none, lstm or module:name. A core also sees the previous action and reward."""
    core_size: int = default("model.core_size", ge=1, le=4096)
    """Units in the LSTM."""
    normalize_input: bool = default("model.normalize_input")
    """Standardise each input by its running mean and variance. If false, images are only scaled to 0–1."""
    layer_norm: bool = default("model.layer_norm")
    """Put a LayerNorm after the linear layer of an image torso."""
    center_features: bool = default("model.center_features")
    """Subtract each feature's running mean, so that learning in some states does not shift the policy in all.
    The Atari recipe turns it on for a fleet whose unrolls may be stale."""
    per_task: bool = default("model.per_task")
    """With several tasks, standardise images and centre features for each task by itself. The policy must then be told
    which task it plays."""
    separate_value: bool = default("model.separate_value")
    """Give the value function a torso of its own, instead of sharing the policy's."""
    scale_value: bool = default("model.scale_value")
    """Use PopArt: learn values in units of the returns' running deviation, so that rewards may have any scale."""
    initial_std: float = default("model.initial_std", ge=0.01, le=7)
    """The initial standard deviation of continuous (Box) actions, on a scale where their bounds are ±1."""
    precision: Literal["auto", "fp32"] = default("model.precision")
    """With auto, torsos compute in bfloat16 on hardware that supports it natively."""
    skip_unchanged: bool = default("model.skip_unchanged")
    """On a CPU, shallow and nature convolve only the pixels that changed since the last step, with the same result."""
    compile: bool = default("model.compile")
    """Run the learner's torsos through torch.compile, which needs a C++ compiler and takes a minute to start."""

    @field_validator("encoder", "core")
    @classmethod
    def _built_in_or_import_name(cls, value: str, info: ValidationInfo) -> str:
        if ":" in value:
            return value
        choices = ("auto",) if info.field_name == "encoder" else ("none", "lstm")
        if value.lower() not in choices:
            raise ValueError(f"should be {', '.join(choices)} or module:name")
        return value.lower()


class OptimConfig(Section):
    name: Literal["muon", "muon-rms", "adam", "rmsprop"] = default("optim.name")
    """The optimiser. Muon steps the hidden layers' weights, and leaves heads and biases to Adam. muon-rms gives rare
    features longer steps. RMSProp has its epsilon inside the square root, as in the IMPALA paper."""
    lr: float = default("optim.lr", ge=0)
    """The learning rate at the start of the run."""
    policy_lr_factor: float = default("optim.policy_lr_factor", gt=0, le=1000)
    """The policy head's learning rate is this many times as high."""
    schedule: Literal["constant", "linear", "cosine"] = default("optim.schedule")
    """With linear or cosine, the learning rate falls to zero at the run's last frame."""
    decay_frames: CountOrZero = default("optim.decay_frames")
    """Also divide the learning rate by √(1 + frames ÷ this), so that it starts high and falls early. 0 is off."""
    eps: float = default("optim.eps", gt=0)
    """The optimiser's epsilon. Steps shrink where the gradient is smaller than this, in Muon too."""
    max_grad_norm: float = default("optim.max_grad_norm", gt=0)
    """A gradient with a larger norm is scaled down to this norm."""
    reduction: Literal["mean", "sum"] = default("optim.reduction")
    """Whether a minibatch's loss is the mean or the sum over its env steps."""
    passes: int = default("optim.passes", ge=1, le=100)
    """How many times the learner trains on each batch. PPO calls these epochs."""
    minibatch: Count = default("optim.minibatch")
    """Env steps in each gradient step."""
    segment: int = default("optim.segment", ge=1)
    """A minibatch consists of segments of this many consecutive env steps, or a few fewer to fit an unroll."""
    lstm_segment: int = default("optim.lstm_segment", ge=0)
    """The segment length with a core, which is how far back its gradients reach. 0 takes whole unrolls."""
    cuda_graph: bool = default("optim.cuda_graph")
    """On a GPU, launch each gradient step as one CUDA graph. A loss of your own must then keep its state in tensors."""


class FleetConfig(Section):
    unroll: int = default("fleet.unroll", ge=1, le=4096)
    """Env steps in an unroll, which is the piece of one env's play that an actor sends to the learner."""
    batch: int = default("fleet.batch", ge=1, le=65536)
    """Unrolls in a batch. The learner publishes new weights after each batch."""
    envs: int = default("fleet.envs", ge=1, le=1024)
    """Envs in each actor. The actor steps them together, and sends one unroll for each."""
    target_lag: float | None = Field(None, ge=1, le=1024)
    """How many batches the actors may play ahead of the learner. With none, it is as few as keep the learner busy."""
    max_lag: float | None = Field(None, ge=0)
    """Drop an unroll if the weights that played it are more than this many batches old."""
    weights: Literal["bf16", "fp32"] = default("fleet.weights")
    """The precision in which weights are sent to actors."""
    overlap_copies: bool = default("fleet.overlap_copies")
    """On a GPU, copy unrolls and weights while it computes, with pinned memory and a second stream."""
    timeout: Duration = default("fleet.timeout", ge=0.5)
    """After this long in silence, a connection counts as dead, and a stuck actor's work goes to other actors."""
    restart_timeout: Duration = default("fleet.restart_timeout", ge=0.5)
    """Restart an actor that takes longer than this for one step, or to build its envs."""


class ReplayConfig(Section):
    ratio: float = default("replay.ratio", ge=0, le=100)
    """How many replayed unrolls join a batch for each fresh one. They do not count as frames."""
    frames: Count = default("replay.frames")
    """Replay draws from this many of the latest frames."""
    megabytes: Count = default("replay.megabytes")
    """The most memory that replay may take on the learner's device. It keeps fewer frames if it must."""


class IcmConfig(Section):
    bonus_weight: float = default("icm.bonus_weight", ge=0)
    """The weight of the curiosity bonus in the reward."""
    env_reward_weight: float = default("icm.env_reward_weight", ge=0)
    """The weight of the env's own reward. With 0, the agent only explores."""


class EvalConfig(Section):
    every: Duration | None = None
    """Evaluate this often, such as 10m. An evaluation scores a frozen copy of the weights, while training goes on."""
    episodes: int = default("eval.episodes", ge=1, le=100_000)
    """Episodes in each periodic evaluation. With several tasks, each task gets this many."""
    greedy: bool = default("eval.greedy")
    """In periodic evaluations, take the most likely action instead of sampling one."""
    max_steps: Count = default("eval.max_steps")
    """Cut an evaluation's episode short after this many env steps."""
    decides: bool = default("eval.decides")
    """Let the periodic evaluations alone decide which checkpoint is best, and when `stop_at_score` is reached."""
    video_every: Duration | None = None
    """Record an episode to the run's videos/ folder this often."""


class Config(Section):
    """The settings of a run. Those that you leave out get the defaults for the env's family when the run starts."""

    model_config = ConfigDict(hide_input_in_errors=True)  # The input may hold a secret.

    env: str = default("env", min_length=1, max_length=16_384)
    """What to train on: an Atari game, a Gymnasium id or module:factory. Or several, with commas, or atari57."""
    env_wrapper: list[str] = Field([], max_length=32)
    """The module:name of a wrapper, which is called with the env and returns another. Repeat the flag for more."""
    env_ignore: list[str] = Field([], max_length=256)
    """A part of a Dict or Tuple observation that the agent should not see, such as mission, or a.b for a nested part.
    Repeat the flag for more."""
    opponent: str = default("opponent", min_length=1, max_length=4096)
    """Who takes the other seats of a PettingZoo game: pool, self, random, a run or module:name. With none, the agents
    are partners. It is pool for a game whose players take turns."""
    env_max_length: int | None = Field(None, ge=1, le=65_536)
    """The most items that a Sequence may hold, which is otherwise 64. It also makes room for texts of this many bytes.
    A run may be resumed with another value."""
    algo: str = default("algo")
    """The algorithm: impala, a3c, ppo, nstep-q, one-step-q, sarsa or module:name."""
    curiosity: Literal["none", "icm"] = default("curiosity")
    """With icm, the agent is also rewarded for what it fails to predict, which helps where rewards are rare."""
    init_from: str | None = None
    """Start a new run from the weights of this run, checkpoint or hf://USER/NAME. A run that resumes ignores it."""
    log_info: list[Annotated[str, Field(pattern=r"^[\w.-]{1,48}$")]] = Field([], max_length=16)
    """A key of the env's info, whose value is logged at the end of each episode. Repeat the flag for more."""
    track: Literal["none", "wandb", "mlflow"] = default("track")
    """Also log the settings and metrics to this tracker. It needs its extra, and reads its own usual variables."""
    frames: Count = default("frames")
    """How many frames to train on in all, such as 10M. A frame is one env step, or on Atari one emulator frame."""
    max_time: Duration | None = None
    """Save and stop this long after each start, such as 15m."""
    stop_at_score: float | None = None
    """Stop at this score. When the training score reaches it, an evaluation of frozen weights must confirm it."""
    seed: int = default("seed", ge=0, lt=2**63)
    """The seed for the initial weights, the envs and the sampling of actions."""
    checkpoint_every: Duration = default("checkpoint_every")
    """Save a checkpoint this often. A run that is killed loses no more than this much training."""
    env_args: dict[str, Any] = {}
    """Keyword arguments for the env; the flag is `--env-arg KEY=VALUE`. The value `from-env:NAME` is read from the
    environment variable NAME. A key, token, secret or password is never stored."""
    atari: AtariConfig = AtariConfig()
    model: ModelConfig = ModelConfig()
    loss: dict[str, Any] = {}
    """The algorithm's own settings."""
    optim: OptimConfig = OptimConfig()
    fleet: FleetConfig = FleetConfig()
    replay: ReplayConfig = ReplayConfig()
    icm: IcmConfig = IcmConfig()
    eval: EvalConfig = EvalConfig()

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leave secrets out of `repr` and `str`."""
        for name, value in super().__repr_args__():
            yield name, redacted_args(value) if name == "env_args" else value

    @field_validator("init_from", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("opponent", mode="before")
    @classmethod
    def _name_opponent(cls, value: Any) -> Any:
        """Accept a path, a function, and a built-in choice in any case."""
        if isinstance(value, str) and value.strip().lower() in _OPPONENTS:
            return value.strip().lower()
        return str(Path(value).absolute()) if isinstance(value, os.PathLike) else _import_name(value)

    @field_validator("env", mode="before")
    @classmethod
    def _name_factories(cls, value: Any) -> Any:
        """Accept a function or a class, and a list of several envs."""
        names = [_import_name(item) for item in _as_list(value)]
        if all(isinstance(name, str) for name in names):
            return ",".join(names)
        return value

    @field_validator("env_wrapper", mode="before")
    @classmethod
    def _name_wrappers(cls, value: Any) -> Any:
        return [_import_name(item) for item in _as_list(value)]

    @field_validator("env_ignore", mode="before")
    @classmethod
    def _parts_as_text(cls, value: Any) -> Any:
        """Accept a single part, and a number for a part of a Tuple."""
        return [str(item) if type(item) is int else item for item in _as_list(value)]

    @field_validator("env_args")
    @classmethod
    def _as_actors_will_get_them(cls, value: dict[str, Any]) -> dict[str, Any]:
        """Pass the arguments through TOML, so that every process builds its envs from the same values."""
        try:
            return tomllib.loads(tomli_w.dumps(value))
        except (TypeError, RecursionError):
            raise ValueError("should hold only text, numbers, booleans, lists and dicts") from None


def opponent_kind(opponent: str) -> str:
    """Return a built-in choice as it is, "function" for a module:name, and "run" for anything else."""
    if opponent in _OPPONENTS:
        return opponent
    return "function" if re.fullmatch(r"[\w.]+:\w+", opponent) else "run"


def scored_against(opponent: str) -> str:
    """Return the fixed opponent that a run with this `opponent` measures its score against."""
    return "random" if opponent in ("pool", "self") else opponent


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _import_name(value: Any) -> Any:
    """Return the module:name of a function or a class. Anything else is returned as it is."""
    if not callable(value):
        return value
    if not getattr(value, "__qualname__", "").isidentifier():
        raise ValueError("should be a function or class at the top level of a module, so that actors can import it")
    return f"{value.__module__}:{value.__qualname__}"
