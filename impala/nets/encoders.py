"""The encoder, which turns a whole observation into one vector of features."""

from collections.abc import Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from impala import native
from impala.config.schema import ModelConfig
from impala.nets.delta_conv import OverTime, StepByStep
from impala.nets.normalizers import Inputs, Normalizer
from impala.nets.torsos import PLAIN_TORSOS, ImageTorso, make_torso, orthogonal, output_size
from impala.unroll import Unroll

DeltaConv = TypeVar("DeltaConv", OverTime, StepByStep)


class Encoder(nn.Module):
    """Gives each input to a torso of its own, and concatenates their features.

    With a `join_width`, the features then pass through a hidden layer of that many units. Without it the heads could
    only add up what each input says, and so could never compare one input with another, such as a state with a goal.

    The torsos compute in `dtype`, and the features are always float32. With `skip_unchanged`, a CPU convolves stacked
    frames only where they changed, which needs one of the `PLAIN_TORSOS`.
    """

    def __init__(
        self,
        inputs: Inputs,
        torsos: Sequence[nn.Module],
        dtype: torch.dtype,
        skip_unchanged: bool = False,
        join_width: int = 0,
    ) -> None:
        super().__init__()
        # A plain list does not register its modules. The agent owns the normalisers, and its encoders share them.
        self._normalizers = list(inputs)
        self._specs = inputs.specs
        self._torsos = list(torsos)
        for index, torso in enumerate(torsos):
            self.add_module(str(index), torso)
        self.size = sum(output_size(torso, shape) for torso, shape in zip(torsos, inputs.shapes, strict=True))
        self.join = None
        if join_width:
            self.join = nn.Sequential(orthogonal(nn.Linear(self.size, join_width)), nn.ReLU())
            self.size = join_width

        self._dtype = dtype
        self._skip_unchanged = skip_unchanged
        self._run_torso = _run_torso
        self._over_time = self._delta_convs(OverTime)
        self._step_by_step: dict[int, StepByStep] = {}
        self.eval()

    def forward(self, unroll: Unroll) -> Tensor:  # [(T+1) × B, size]
        parts = [self._encode(index, unroll.observation[key]) for index, key in enumerate(self._specs)]
        features = concatenate(parts)
        if self.join is not None:
            features = self.join(features)
        return features

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that the learner computes the policy that the actors played.

        In a user's torso, Dropout is therefore off, and BatchNorm keeps the statistics that it came with. Its weights
        are trained as usual unless they are frozen.
        """
        super().train(False)
        for module in self.modules():
            # cuDNN has no backward pass in evaluation mode. With no dropout, both modes compute the same.
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()
        return self

    def compile_torsos(self) -> None:
        """Have torch.compile fuse each torso with its normaliser, on their first use."""
        self._run_torso = torch.compile(_run_torso)

    def prepare_for_acting(self) -> None:
        """Keep the weights in the type that they are computed in, so that they are not cast at every step."""
        self._step_by_step = self._delta_convs(StepByStep)
        self.register_load_state_dict_post_hook(Encoder._forget_activations)  # type: ignore[no-untyped-call]
        for index, torso in enumerate(self._torsos):
            if index in self._step_by_step:
                continue  # Delta convolution is always in float32.
            for module in torso.modules():
                if isinstance(module, nn.Conv2d | nn.Linear):
                    module.to(self._dtype)

    def _encode(self, index: int, x: Tensor) -> Tensor:  # [T+1, B, ...] to [(T+1) × B, features]
        """Use delta convolution where it applies, and the plain layers otherwise."""
        may_skip = x.is_cpu and not torch.compiler.is_compiling()
        if may_skip and len(x) == 1 and index in self._step_by_step:
            return self._step_by_step[index](x)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            if may_skip and index in self._over_time:
                features = self._over_time[index](x)
            else:
                features = self._run_torso(self._torsos[index], self._normalizers[index], x.flatten(0, 1), self._dtype)
        return features.flatten(1).float()

    def _delta_convs(self, kind: type[DeltaConv]) -> dict[int, DeltaConv]:
        """Return one for each input that can use it, by the input's index."""
        if not self._skip_unchanged or not native.IS_BUILT:
            return {}
        found = {}
        for index, spec in enumerate(self._specs.values()):
            normalizer = self._normalizers[index]
            torso = self._torsos[index]
            if spec.stacked and isinstance(normalizer, Normalizer) and isinstance(torso, ImageTorso):
                found[index] = kind(normalizer, torso)
        return found

    def _forget_activations(self, _: object) -> None:
        for delta_conv in self._step_by_step.values():
            delta_conv.forget()


def make_encoder(inputs: Inputs, config: ModelConfig, dtype: torch.dtype) -> Encoder:
    """The chosen torso takes the images, or every input if there is no image. Inputs beside an image get an MLP."""
    has_images = any(spec.kind == "image" for spec in inputs.specs.values())
    torsos = []
    for spec, shape in zip(inputs.specs.values(), inputs.shapes, strict=True):
        name = config.torso if spec.kind == "image" or not has_images else "mlp"
        torsos.append(make_torso(name, shape, config))
    skip_unchanged = config.skip_unchanged and config.torso in PLAIN_TORSOS
    join_width = 0
    if config.join_inputs and len(torsos) > 1:
        join_width = config.width or (256 if has_images else 128)
    return Encoder(inputs, torsos, dtype, skip_unchanged, join_width)


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join tensors along their last axis, without copying if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _run_torso(torso: nn.Module, normalizer: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    features: Tensor = torso(normalizer(x, dtype))
    return features
