"""The agent: inputs, torsos and heads. Actors and the learner build the same one."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from impala import machine
from impala.config.schema import ModelConfig
from impala.layout import Layout
from impala.nets.heads import CategoricalPolicy, Value
from impala.nets.inputs import Normalizer, OneHot
from impala.nets.torsos import TORSOS, mlp, output_size
from impala.trajectory import Unroll


class Output(NamedTuple):
    logits: Tensor  # [T+1, B, A]
    value: Tensor  # [T+1, B]
    state: Tensor  # [B, S]; after the last row


class Agent(nn.Module):
    state_size = 0
    """The length of the recurrent state that actors carry from step to step and ship with each unroll."""

    def __init__(self, layout: Layout, config: ModelConfig, device: torch.device) -> None:
        super().__init__()
        self.layout = layout
        self._inputs = [
            OneHot(item) if item.kind == "discrete" else Normalizer(item, config.normalize_input)
            for item in layout.inputs.values()
        ]
        self.inputs = nn.ModuleList(self._inputs)
        self.torsos = self._make_torsos(config)
        self.value_torsos = self._make_torsos(config) if config.separate_value else None
        features = sum(output_size(torso, item.shape) for torso, item in zip(self.torsos, self._inputs, strict=True))
        self.policy = CategoricalPolicy(features, layout.actions)
        self.value = Value(features, config.scale_value)

        self.dtype = torch.bfloat16 if config.precision == "auto" and _has_bf16(device) else torch.float32
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, unroll: Unroll) -> Output:
        """Evaluate every row of a restacked unroll, starting from its recurrent state."""
        inputs = self._prepare(unroll)
        features = self._encode(self.torsos, inputs, unroll)
        value_features = features if self.value_torsos is None else self._encode(self.value_torsos, inputs, unroll)
        return Output(self.policy(features), self.value(value_features), unroll.state)

    def act(self, row: Unroll, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the logits and the next state for an unroll of one row. No value is computed."""
        logits = self.policy(self._encode(self.torsos, self._prepare(row), row))
        return self.policy.sample(logits, generator), logits, row.state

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

    def _make_torsos(self, config: ModelConfig) -> nn.ModuleList:
        makers = [TORSOS[config.torso] if item.kind == "image" else mlp for item in self.layout.inputs.values()]
        return nn.ModuleList(make(item.shape, config) for make, item in zip(makers, self._inputs, strict=True))

    def _prepare(self, unroll: Unroll) -> list[Tensor]:
        pairs = zip(self.layout.inputs, self._inputs, strict=True)
        return [item(unroll.observation[key].flatten(0, 1), self.dtype) for key, item in pairs]

    def _encode(self, torsos: nn.ModuleList, inputs: list[Tensor], unroll: Unroll) -> Tensor:  # [T+1, B, features]
        with torch.autocast(unroll.first.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = [torso(x) for torso, x in zip(torsos, inputs, strict=True)]
        return torch.cat(features, -1).float().view(*unroll.first.shape, -1)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return machine.has_native_bf16()
