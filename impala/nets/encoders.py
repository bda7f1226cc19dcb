"""The encoder, which turns a whole observation into one vector of features."""

from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn

from impala import native
from impala.config.schema import ModelConfig
from impala.nets.delta_conv import OverTime, StepByStep
from impala.nets.normalizers import Inputs, Normalizer, Reader, TaskNormalizer
from impala.nets.readers import make_reader
from impala.nets.torsos import GRID_TORSOS, PLAIN_TORSOS, ImageTorso, make_torso, mlp, orthogonal, output_size
from impala.spec import TASK, Input
from impala.unroll import Unroll

DeltaConv = TypeVar("DeltaConv", OverTime, StepByStep)


class InEvaluationMode(nn.Module):
    """A module that never leaves evaluation mode, so that the learner computes the policy that the actors played.

    In a user's module, Dropout is therefore off, and BatchNorm keeps the statistics that it came with. Its weights are
    trained as usual unless they are frozen.
    """

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for module in self.modules():
            # cuDNN has no backward pass in evaluation mode. With no dropout, both modes compute the same.
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()
        return self


class Encoder(InEvaluationMode):
    """Maps an unroll to float32 features, [(T+1) × B, size]."""

    size: int
    methods: dict[str, str]  # How each input is read, in a few words for the user.

    def compile_torsos(self) -> None:
        """Run through torch.compile from the next use on."""
        raise NotImplementedError

    def prepare_for_acting(self) -> None:
        """Give up training, if that makes a step faster."""


class TorsoEncoder(Encoder):
    """Gives each input to a reader and a torso of its own, and concatenates their features.

    `make_join` builds hidden layers for so many features to pass through. Without those the heads could only add up
    what each input says, and so could never compare one input with another, such as a state with a goal.

    The torsos compute in `dtype`, and the features are always float32. With `skip_unchanged`, a CPU convolves stacked
    frames only where they changed, which needs one of the `PLAIN_TORSOS`.
    """

    def __init__(
        self,
        inputs: Inputs,
        readers: Sequence[Reader],
        torsos: Sequence[nn.Module],
        dtype: torch.dtype,
        skip_unchanged: bool = False,
        make_join: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        # A plain list does not register its modules. The agent owns the normalisers, and its encoders share them.
        self._readers = list(readers)
        self._specs = inputs.specs
        self._torsos = list(torsos)
        for index, torso in enumerate(torsos):
            self.add_module(str(index), torso)
        for index, (reader, normalizer) in enumerate(zip(readers, inputs, strict=True)):
            if reader is not normalizer:
                self.add_module(f"reader{index}", reader)
        self.size = sum(output_size(torso, reader.shape) for torso, reader in zip(torsos, readers, strict=True))
        self.join = None
        if make_join is not None:
            self.join = make_join(self.size)
            self.size = output_size(self.join, (self.size,))

        self._dtype = dtype
        self._skip_unchanged = skip_unchanged
        self._run_torso = _run_torso
        self._over_time = self._delta_convs(OverTime)
        self._step_by_step: dict[int, StepByStep] = {}
        self.eval()

    def forward(self, unroll: Unroll) -> Tensor:  # [(T+1) × B, size]
        parts = [self._encode(index, key, unroll) for index, key in enumerate(self._specs)]
        features = concatenate(parts)
        if self.join is not None:
            features = self.join(features)
        return features

    def compile_torsos(self) -> None:
        """Have torch.compile fuse each torso with its reader, on their first use."""
        self._run_torso = torch.compile(_run_torso)

    def prepare_for_acting(self) -> None:
        """Keep the weights in the type that they are computed in, so that they are not cast at every step."""
        self._step_by_step = self._delta_convs(StepByStep)
        self.register_load_state_dict_post_hook(TorsoEncoder._forget_activations)  # type: ignore[no-untyped-call]
        for index, torso in enumerate(self._torsos):
            if index in self._step_by_step:
                continue  # Delta convolution is always in float32.
            for module in torso.modules():
                if isinstance(module, nn.Conv2d | nn.Linear):
                    module.to(self._dtype)

    def _encode(self, index: int, key: str, unroll: Unroll) -> Tensor:  # [(T+1) × B, features]
        """Use delta convolution where it applies, and the plain layers otherwise."""
        x = unroll.observation[key]
        reader = self._readers[index]
        task = unroll.observation[TASK][0] if isinstance(reader, TaskNormalizer) else None
        may_skip = x.is_cpu and not torch.compiler.is_compiling()
        if may_skip and len(x) == 1 and index in self._step_by_step:
            return self._step_by_step[index](x, task)
        if may_skip and index in self._over_time:
            return self._over_time[index](x, task)
        if task is not None:
            x = cast(TaskNormalizer, reader).standardize(x, task)
        arguments = (self._torsos[index], reader, x.flatten(0, 1), self._dtype)
        if self._dtype == torch.float32:
            return self._run_torso(*arguments).flatten(1).float()
        with torch.autocast(x.device.type, self._dtype):
            return self._run_torso(*arguments).flatten(1).float()

    def _delta_convs(self, kind: type[DeltaConv]) -> dict[int, DeltaConv]:
        """Return one for each input that can use it, by the input's index."""
        if not self._skip_unchanged or not native.IS_BUILT:
            return {}
        found = {}
        for index, spec in enumerate(self._specs.values()):
            normalizer = self._readers[index]
            torso = self._torsos[index]
            if spec.stacked and isinstance(normalizer, Normalizer) and isinstance(torso, ImageTorso):
                found[index] = kind(normalizer, torso)
        return found

    def _forget_activations(self, _: object) -> None:
        for delta_conv in self._step_by_step.values():
            delta_conv.forget()


def make_encoder(inputs: Inputs, config: ModelConfig, dtype: torch.dtype) -> Encoder:
    """Build the built-in encoder."""
    has_images = any(spec.kind == "image" for spec in inputs.specs.values())
    names = [_torso_for(spec, config.torso, has_images) for spec in inputs.specs.values()]
    is_joined = config.join_inputs and len(names) > 1
    # A position is much harder to compare with a goal once each has been through layers of its own.
    shares_mlp = is_joined and set(names) == {"mlp"} and not any(spec.is_padded for spec in inputs.specs.values())

    readers = []
    torsos = []
    methods = {}
    for (key, spec), normalizer, name in zip(inputs.specs.items(), inputs, names, strict=True):
        reader = make_reader(spec, normalizer, name)
        readers.append(reader)
        torsos.append(nn.Flatten() if shares_mlp else make_torso(name, reader.shape, config))
        torso = "shared mlp torso" if shares_mlp else f"{name} torso"
        methods[key] = ", ".join(filter(None, [str(spec), reader.method, torso]))

    def make_join(features: int) -> nn.Module:
        if shares_mlp:
            return mlp((features,), config)
        width = config.width or (256 if has_images else 128)
        return nn.Sequential(orthogonal(nn.Linear(features, width)), nn.ReLU())

    skip_unchanged = config.skip_unchanged and config.torso in PLAIN_TORSOS
    encoder = TorsoEncoder(inputs, readers, torsos, dtype, skip_unchanged, make_join if is_joined else None)
    encoder.methods = methods
    return encoder


def _torso_for(spec: Input, chosen: str, has_images: bool) -> str:
    """The chosen torso takes the images. If there are none, it takes every array that it can."""
    if spec.kind == "image":
        return chosen
    if spec.is_padded:
        return "mlp"
    if has_images:
        return "grid" if spec.grid else "mlp"
    if chosen in GRID_TORSOS and not spec.grid:
        return "mlp"
    return chosen


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join tensors along their last axis, without copying if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _run_torso(torso: nn.Module, reader: Reader, x: Tensor, dtype: torch.dtype) -> Tensor:
    features: Tensor = torso(reader(x, dtype))
    return features
