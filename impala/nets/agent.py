"""The agent: inputs, torsos, a core and heads. Actors and the learner build the same one."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from impala import machine
from impala.config.schema import ModelConfig
from impala.layout import Layout
from impala.nets.heads import Value, make_policy
from impala.nets.inputs import Normalizer, OneHot
from impala.nets.lstm import LSTM
from impala.nets.torsos import make_torso, output_size
from impala.trajectory import Unroll


class Output(NamedTuple):
    logits: Tensor  # [T+1, B, A]
    value: Tensor  # [T+1, B]
    state: Tensor  # [B, S]; after the last row


class Agent(nn.Module):
    def __init__(self, layout: Layout, config: ModelConfig, device: torch.device, epsilon_greedy: bool = False) -> None:
        super().__init__()
        self.layout = layout
        self._inputs = [
            OneHot(item) if item.kind == "discrete" else Normalizer(item, config.normalize_input)
            for item in layout.inputs.values()
        ]
        self.inputs = nn.ModuleList(self._inputs)
        self.input_shapes = [item.shape for item in self._inputs]
        self.torsos = self._make_torsos(config)
        self.value_torsos = self._make_torsos(config) if config.separate_value else None
        features = sum(map(output_size, self.torsos, self.input_shapes))
        memory = config.core_size if config.core == "lstm" else 0
        # The heads see the torso as well as the core, so that an LSTM does not slow the learning of what needs none.
        self.policy = make_policy(features + memory, layout.actions, epsilon_greedy)
        self.value = Value(features + memory, config.scale_value)
        self.core = LSTM(features + self.policy.code_size + 1, memory) if memory else None
        self.state_size = self.core.state_size if self.core else 0

        self.dtype = torch.bfloat16 if config.precision == "auto" and _has_bf16(device) else torch.float32
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, unroll: Unroll) -> Output:
        """Evaluate every row of a restacked unroll, starting from its recurrent state."""
        inputs = self.prepare(unroll)
        features = self.encode(self.torsos, inputs, unroll)
        value_features = features if self.value_torsos is None else self.encode(self.value_torsos, inputs, unroll)
        memory, state = self._remember(features, unroll)
        return Output(self.policy(_join([features, *memory])), self.value(_join([value_features, *memory])), state)

    def think(self, unroll: Unroll) -> tuple[Tensor, Tensor]:
        """Return the logits and the state after them, with no value computed."""
        features = self.encode(self.torsos, self.prepare(unroll), unroll)
        memory, state = self._remember(features, unroll)
        return self.policy(_join([features, *memory])), state

    def act(self, row: Unroll, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the behaviour logits and the next state for an unroll of one row."""
        logits, state = self.think(row)
        logits = self.policy.behaviour(logits, generator)
        return self.policy.sample(logits, generator), logits, state

    def observe(self, unroll: Unroll) -> None:
        """Update the running statistics of the inputs."""
        for key, item in zip(self.layout.inputs, self._inputs, strict=True):
            item.update(unroll.observation[key].flatten(0, 1))

    def for_acting(self) -> Self:
        """Give up training, and keep weights as they are computed with, rather than cast them at every step."""
        for module in self.torsos.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.to(self.dtype)
        return self.requires_grad_(False).eval()

    def prepare(self, unroll: Unroll) -> list[Tensor]:
        """Return what each torso takes, with rows and envs on one axis."""
        pairs = zip(self.layout.inputs, self._inputs, strict=True)
        return [item(unroll.observation[key].flatten(0, 1), self.dtype) for key, item in pairs]

    def encode(self, torsos: nn.ModuleList, inputs: list[Tensor], unroll: Unroll) -> Tensor:  # [T+1, B, features]
        with torch.autocast(unroll.first.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = [torso(x).flatten(1) for torso, x in zip(torsos, inputs, strict=True)]
        return torch.unflatten(_join(features).float(), 0, unroll.first.shape)

    def _remember(self, features: Tensor, unroll: Unroll) -> tuple[list[Tensor], Tensor]:
        if self.core is None:
            return [], unroll.state
        action = self.policy.code(torch.cat([unroll.previous_action[None], unroll.action[:-1]]))
        before = torch.cat([action, unroll.reward.clamp(-1, 1).unsqueeze(-1)], -1) * ~unroll.first.unsqueeze(-1)
        memory, state = self.core(torch.cat([features, before], -1), unroll.first, unroll.state)
        return [memory], state

    def _make_torsos(self, config: ModelConfig) -> nn.ModuleList:
        """The chosen torso takes the images, or everything if there are none."""
        names = [
            config.torso if item.kind == "image" or not self.layout.has_images else "mlp"
            for item in self.layout.inputs.values()
        ]
        return nn.ModuleList(make_torso(n, shape, config) for n, shape in zip(names, self.input_shapes, strict=True))


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return machine.has_native_bf16()
