"""Torsos: each maps one input, [N, *shape], to [N, features].

Images arrive as [N, C, H, W], with the channels last in memory.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from impala.config.schema import ModelConfig
from impala.errors import UsageError
from impala.nets.mlp import MLP
from impala.system.plugins import choose

Shape = tuple[int, ...]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_UNPADDED_SIDE = 8  # The grid torso pads only a grid with a shorter side.
_MAX_CELLS = 256  # The grid and board torsos halve a grid with more cells.


def shallow(shape: Shape, config: ModelConfig) -> nn.Module:
    """The IMPALA paper's small network."""
    layers = [
        *_conv_relu(shape[0], 16, kernel=8, stride=4),
        *_conv_relu(16, 32, kernel=4, stride=2),
    ]
    return _image_torso(shape, config, layers, default_width=256)


def nature(shape: Shape, config: ModelConfig) -> nn.Module:
    """The network of DQN (Mnih et al. 2015)."""
    layers = [
        *_conv_relu(shape[0], 32, kernel=8, stride=4),
        *_conv_relu(32, 64, kernel=4, stride=2),
        *_conv_relu(64, 64, kernel=3, stride=1),
    ]
    return _image_torso(shape, config, layers, default_width=512)


def deep(shape: Shape, config: ModelConfig) -> nn.Module:
    """The IMPALA paper's residual network."""
    layers: list[nn.Module] = []
    for in_channels, channels in ((shape[0], 16), (16, 32), (32, 32)):
        layers.append(nn.Conv2d(in_channels, channels, 3, padding=1))
        layers.append(nn.MaxPool2d(3, 2, padding=1))
        layers.append(_Residual(channels))
        layers.append(_Residual(channels))
    layers.append(nn.ReLU())
    return _image_torso(shape, config, layers, default_width=256)


def small(shape: Shape, config: ModelConfig) -> nn.Module:
    """The network of the curiosity paper (Pathak et al. 2017), which makes 288 features of a 42×42 image."""
    layers: list[nn.Module] = []
    for in_channels in (shape[0], 32, 32, 32):
        layers.append(orthogonal(nn.Conv2d(in_channels, 32, 3, stride=2, padding=1), gain=1))
        layers.append(nn.ELU())
    return nn.Sequential(*layers, _FlattenPixels())


def grid(shape: Shape, config: ModelConfig) -> nn.Module:
    """One convolution that keeps every cell of a small grid apart, and more that halve a large grid."""
    channels, height, width = shape
    # On a small board the edges are most of the cells, so they get outputs of their own.
    padding = int(min(height, width) < _UNPADDED_SIDE)
    layers = [*_conv_relu(channels, 16, kernel=3, stride=1, padding=padding), *_halvings(16, height, width)]
    return _image_torso(shape, config, layers, default_width=128)


def board(shape: Shape, config: ModelConfig) -> nn.Module:
    """Three convolutions, which together see seven cells across. A threat is then learned once, wherever it stands."""
    channels, height, width = shape
    layers = [
        *_conv_relu(channels, 32, kernel=3, stride=1, padding=1),
        *_halvings(32, height, width),
        *_conv_relu(32, 32, kernel=3, stride=1, padding=1),
        *_conv_relu(32, 32, kernel=3, stride=1, padding=1),
    ]
    return _image_torso(shape, config, layers, default_width=128)


def mlp(shape: Shape, config: ModelConfig) -> nn.Module:
    """Two linear layers with tanh."""
    width = config.width or 64
    first = nn.Linear(math.prod(shape), width)
    second = orthogonal(nn.Linear(width, width))
    # The first layer keeps its random bias, because a constant observation is normalised to zero and would otherwise
    # leave every feature zero.
    nn.init.orthogonal_(first.weight, math.sqrt(2))
    return MLP(first, second)


TORSOS: dict[str, Callable[[Shape, ModelConfig], nn.Module]] = {
    "shallow": shallow,
    "nature": nature,
    "deep": deep,
    "small": small,
    "grid": grid,
    "board": board,
    "mlp": mlp,
}
GRID_TORSOS = ("grid", "board")
"""The torsos that read a small grid cell by cell."""
PLAIN_TORSOS = ("shallow", "nature")
"""The torsos that suit delta convolution: their convolutions are unpadded, have a ReLU each, and start at stride 4."""


def make_torso(name: str, shape: Shape, config: ModelConfig) -> nn.Module:
    """Build a built-in torso, or a user's `module:name`, which is tried once so that a mistake in it shows at once."""
    if name in TORSOS:
        return TORSOS[name](shape, config)
    factory = choose("model.torso", name, TORSOS)
    try:
        torso: nn.Module = factory(shape)
        output_size(torso, shape)
    except Exception as error:
        raise UsageError(f"model.torso {name!r} fails on inputs of {shape}: {type(error).__name__}: {error}") from error
    return torso


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Give a layer orthogonal weights and a zero bias, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def output_size(module: nn.Module, shape: Shape) -> int:
    """Count the features that a module makes of one input. It is left in evaluation mode, as an encoder runs it."""
    example = torch.zeros(2, *shape[1:], shape[0]).movedim(-1, 1)  # Channels last, as the real inputs will be.
    size: int = module.eval()(example)[0].numel()
    return size


class ImageTorso(nn.Module):
    """Convolutions, and then a linear layer."""

    def __init__(self, convolutions: nn.Sequential, dense: nn.Sequential) -> None:
        super().__init__()
        self.convolutions = convolutions
        self.dense = dense

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.dense(self.convolutions(x))
        return features


def _conv_relu(in_channels: int, channels: int, kernel: int, stride: int, padding: int = 0) -> list[nn.Module]:
    return [orthogonal(nn.Conv2d(in_channels, channels, kernel, stride, padding)), nn.ReLU(inplace=True)]


def _halvings(channels: int, height: int, width: int) -> list[nn.Module]:
    """Return the layers that bring a large grid down to few enough cells for a linear layer."""
    layers = []
    while height * width > _MAX_CELLS:
        layers += _conv_relu(channels, 32, kernel=3, stride=2, padding=1)
        channels = 32
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
    return layers


def _image_torso(shape: Shape, config: ModelConfig, layers: list[nn.Module], default_width: int) -> ImageTorso:
    convolutions = nn.Sequential(*layers, _FlattenPixels())
    width = config.width or default_width
    linear = orthogonal(nn.Linear(output_size(convolutions, shape), width))
    norm = nn.LayerNorm(width) if config.layer_norm else nn.Identity()
    return ImageTorso(convolutions, nn.Sequential(linear, norm, nn.ReLU()))


class _FlattenPixels(nn.Module):
    """Flattens in the order that a channels-last image has in memory, so that nothing is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.branch(x))
