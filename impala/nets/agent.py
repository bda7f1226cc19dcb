"""The agent: inputs, torsos, a core and heads. Actors and the learner build the same one."""

from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from impala.config.schema import ModelConfig
from impala.nets.center import Center
from impala.nets.cores import LSTM
from impala.nets.delta_conv.acting import StepByStep
from impala.nets.delta_conv.training import OverTime
from impala.nets.encoders import PLAIN_TORSOS, ImageTorso, make_torso, output_size
from impala.nets.heads import EpsilonGreedy, make_policy
from impala.nets.normalizers import Normalizer, OneHot
from impala.nets.popart import TaskValues, Value
from impala.spec import ILLEGAL, MASK, TASK, EnvSpec
from impala.system import machine
from impala.unroll import Unroll

Shortcut = TypeVar("Shortcut", OverTime, StepByStep)


class Output(NamedTuple):
    logits: Tensor  # [T+1, B, A]
    value: Tensor  # [T+1, B]
    state: Tensor  # [B, S]; after the last row


class Torsos(nn.ModuleList):
    """One for each input."""


class Agent(nn.Module):
    def __init__(self, spec: EnvSpec, config: ModelConfig, device: torch.device, epsilon_greedy: bool = False) -> None:
        super().__init__()
        self.spec = spec
        self._inputs = [
            OneHot(item) if item.kind == "discrete" else Normalizer(item, config.normalize_input)
            for item in spec.inputs.values()
        ]
        self.inputs = nn.ModuleList(self._inputs)
        self.input_shapes = [item.shape for item in self._inputs]
        self.torsos = self._make_torsos(config)
        self.value_torsos = self._make_torsos(config) if config.separate_value else None
        features = sum(map(output_size, self.torsos, self.input_shapes))
        center = Center if config.center_features else nn.Identity
        self.center = center(features)
        self.value_center = center(features) if config.separate_value else nn.Identity()
        memory = config.core_size if config.core == "lstm" else 0
        # The heads see the torso as well as the core, so that an LSTM does not slow the learning of what needs none.
        self.policy = make_policy(features + memory, spec, epsilon_greedy, config.initial_std)
        kind = config.scale_value, config.center_features, epsilon_greedy
        is_one = spec.tasks == 1
        self.value = Value(features + memory, *kind) if is_one else TaskValues(features + memory, spec.tasks, *kind)
        self.core = LSTM(features + self.policy.code_size + 1, memory) if memory else None
        self.state_size = self.core.state_size if self.core else 0

        self.dtype = torch.bfloat16 if config.precision == "auto" and _has_bf16(device) else torch.float32
        has_volumes = any(tensor.ndim == 5 for tensor in self.state_dict().values())  # Which have no such format.
        form = torch.preserve_format if has_volumes else torch.channels_last
        self.to(device, memory_format=form)  # type: ignore[call-overload]

        self._skips = config.skip_unchanged and config.torso in PLAIN_TORSOS
        self._plainly = _plainly
        self._over_time = self._shortcuts(OverTime)
        self._step_by_step: dict[nn.Module, StepByStep] = {}

    def forward(self, unroll: Unroll) -> Output:
        """Evaluate every row of a restacked unroll, starting from its recurrent state."""
        features = value_features = self.center(self.encode(self.torsos, unroll))
        if self.value_torsos is not None:
            value_features = self.value_center(self.encode(self.value_torsos, unroll))
        memory, state = self._remember(features, unroll)
        if isinstance(self.value, TaskValues):
            self.value.select(unroll.observation[TASK][0], unroll.valid)
        logits, value = self._logits([features, *memory], unroll), self.value(_join([value_features, *memory]))
        return Output(logits, value.view(unroll.first.shape), state)

    def policy_logits(self, unroll: Unroll) -> tuple[Tensor, Tensor]:
        """Return the logits and the state after them, with no value computed."""
        features = self.center(self.encode(self.torsos, unroll))
        memory, state = self._remember(features, unroll)
        return self._logits([features, *memory], unroll), state

    def act(self, row: Unroll, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the behaviour logits and the next state for an unroll of one row."""
        logits, state = self.policy_logits(row)
        logits = self.policy.behaviour(logits, generator)
        return self.policy.sample(logits, generator), logits, state

    def observe(self, unroll: Unroll) -> None:
        """Update the running statistics of the inputs."""
        for key, item in zip(self.spec.inputs, self._inputs, strict=True):
            item.update(unroll.observation[key].flatten(0, 1))

    def keep_outputs(self) -> None:
        """Complete a change of the value's scale, which a Q agent's logits are in units of too."""
        self.value.keep_outputs(*[self.policy.linear] if isinstance(self.policy, EpsilonGreedy) else ())

    def for_acting(self) -> Self:
        """Give up training, and keep weights as they are computed with, rather than cast them at every step."""
        self._step_by_step = self._shortcuts(StepByStep)
        self.register_load_state_dict_post_hook(Agent._forget)  # type: ignore[no-untyped-call]
        for module in self.torsos.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.to(self.dtype)
        return self.requires_grad_(False).eval()

    def compile_torsos(self) -> None:
        """Have torch.compile fuse each torso with its normaliser, on their first use."""
        self._plainly = torch.compile(_plainly)

    def encode(self, torsos: nn.ModuleList, unroll: Unroll) -> Tensor:  # [(T+1) × B, features]
        """Give each input to its torso."""
        inputs = zip(torsos, self._inputs, (unroll.observation[key] for key in self.spec.inputs), strict=True)
        return _join([self._encode_one(*parts) for parts in inputs])

    def _logits(self, features: list[Tensor], unroll: Unroll) -> Tensor:
        logits: Tensor = self.policy(_join(features)).view(*unroll.first.shape, -1)
        return logits.where(unroll.observation[MASK], ILLEGAL) if self.spec.masked else logits

    def _encode_one(self, torso: nn.Module, prepare: nn.Module, x: Tensor) -> Tensor:  # [T+1, B, ...]
        may_skip, features = x.is_cpu and not torch.compiler.is_compiling(), None
        if may_skip and len(x) == 1 and torso in self._step_by_step:
            features = self._step_by_step[torso](x)
        if features is not None:
            return features
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            if may_skip and len(x) > 1 and torso in self._over_time:
                features = self._over_time[torso](x)
            if features is None:
                features = self._plainly(torso, prepare, x.flatten(0, 1), self.dtype)
        return features.flatten(1).float()

    def _shortcuts(self, kind: type[Shortcut]) -> dict[nn.Module, Shortcut]:
        return {
            torso: kind(prepare, torso)
            for torsos in (self.torsos, self.value_torsos or nn.ModuleList())
            for torso, prepare, item in zip(torsos, self._inputs, self.spec.inputs.values(), strict=False)
            if self._skips and item.stacked and isinstance(torso, ImageTorso) and isinstance(prepare, Normalizer)
        }

    def _forget(self, _: object) -> None:
        for shortcut in self._step_by_step.values():
            shortcut.forget()

    def _remember(self, features: Tensor, unroll: Unroll) -> tuple[list[Tensor], Tensor]:
        if self.core is None:
            return [], unroll.state
        action = self.policy.code(torch.cat([unroll.previous_action[None], unroll.action[:-1]]))
        before = torch.cat([action, unroll.reward.clamp(-1, 1).unsqueeze(-1)], -1) * ~unroll.first.unsqueeze(-1)
        inputs = torch.cat([features.unflatten(0, unroll.first.shape), before], -1)
        memory, state = self.core(inputs, unroll.first, unroll.state)
        return [memory.flatten(0, 1)], state

    def _make_torsos(self, config: ModelConfig) -> Torsos:
        """The chosen torso takes the images, or everything if there are none."""
        names = [
            config.torso if item.kind == "image" or not self.spec.has_images else "mlp"
            for item in self.spec.inputs.values()
        ]
        return Torsos(make_torso(n, shape, config) for n, shape in zip(names, self.input_shapes, strict=True))


def _plainly(torso: nn.Module, prepare: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    features: Tensor = torso(prepare(x, dtype))
    return features


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return machine.has_native_bf16()
