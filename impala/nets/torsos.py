"""Torsos: each maps [N, *shape] to [N, features]. Images arrive as [N, C, H, W], channels last in memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from impala.config.schema import ModelConfig
from impala.errors import UsageError
from impala.system.plugins import choose

Shape = tuple[int, ...]


def shallow(shape: Shape, config: ModelConfig) -> nn.Module:
    """The IMPALA paper's small net."""
    return _image_torso(shape, config, 256, *_conv(shape[0], 16, 8, 4), *_conv(16, 32, 4, 2))


def nature(shape: Shape, config: ModelConfig) -> nn.Module:
    """The net of DQN (Mnih et al. 2015)."""
    return _image_torso(shape, config, 512, *_conv(shape[0], 32, 8, 4), *_conv(32, 64, 4, 2), *_conv(64, 64, 3, 1))


def deep(shape: Shape, config: ModelConfig) -> nn.Module:
    """The IMPALA paper's residual net."""
    layers: list[nn.Module] = []
    for before, channels in ((shape[0], 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [_Residual(channels), _Residual(channels)]
    return _image_torso(shape, config, 256, *layers, nn.ReLU())


def small(shape: Shape, config: ModelConfig) -> nn.Module:
    """The net of the curiosity paper (Pathak et al. 2017): 288 features from a 42×42 image."""
    layers = [(orthogonal(nn.Conv2d(before, 32, 3, 2, 1), gain=1), nn.ELU()) for before in (shape[0], 32, 32, 32)]
    return nn.Sequential(*(layer for pair in layers for layer in pair), _FlattenPixels())


def mlp(shape: Shape, config: ModelConfig) -> nn.Module:
    width = config.width or 64
    first, second = nn.Linear(math.prod(shape), width), orthogonal(nn.Linear(width, width))
    # It keeps its random bias: a constant observation is normalised to zero, and would leave every feature zero.
    nn.init.orthogonal_(first.weight, math.sqrt(2))
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh())


TORSOS: dict[str, Callable[[Shape, ModelConfig], nn.Module]] = {
    "shallow": shallow,
    "nature": nature,
    "deep": deep,
    "small": small,
    "mlp": mlp,
}
PLAIN_TORSOS = ("shallow", "nature")
"""Those whose convolutions are unpadded, each followed by a ReLU, the first with a stride of 4."""


def make_torso(name: str, shape: Shape, config: ModelConfig) -> nn.Module:
    if name in TORSOS:
        return TORSOS[name](shape, config)
    make = choose("model.torso", name, TORSOS)
    try:
        torso: nn.Module = make(shape)
        output_size(torso, shape)
    except Exception as error:
        raise UsageError(f"model.torso {name!r} fails on inputs of {shape}: {type(error).__name__}: {error}") from error
    return torso


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def output_size(module: nn.Module, shape: Shape) -> int:
    example = torch.zeros(2, *shape[1:], shape[0]).movedim(-1, 1)  # Channels last, as the real inputs will be.
    size: int = module.eval()(example)[0].numel()
    module.train()
    return size


def _conv(before: int, channels: int, kernel: int, stride: int) -> list[nn.Module]:
    return [orthogonal(nn.Conv2d(before, channels, kernel, stride)), nn.ReLU(inplace=True)]


def _image_torso(shape: Shape, config: ModelConfig, features: int, *layers: nn.Module) -> nn.Module:
    convolutions, features = nn.Sequential(*layers, _FlattenPixels()), config.width or features
    linear = orthogonal(nn.Linear(output_size(convolutions, shape), features))
    norm = nn.LayerNorm(features) if config.layer_norm else nn.Identity()
    return ImageTorso(convolutions, nn.Sequential(linear, norm, nn.ReLU()))


class ImageTorso(nn.Module):
    def __init__(self, convolutions: nn.Sequential, dense: nn.Sequential) -> None:
        super().__init__()
        self.convolutions = convolutions
        self.dense = dense

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.dense(self.convolutions(x))
        return features


class _FlattenPixels(nn.Module):
    """Flattens in the order that a channels-last image has in memory, so that nothing is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.branch(x))
