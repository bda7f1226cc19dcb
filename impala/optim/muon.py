"""Muon steps each layer along its momentum made orthogonal (Jordan et al. 2024).

Every direction then moves equally far, so rare features, such as a ball in one place, are learned as fast as common
ones. Several layers are stepped as one [layers, rows, columns] tensor. The zeros that pad them change nothing.
"""

import math

import torch
from torch import Tensor

_NEWTON_SCHULZ_STEPS = 5
_A, _B, _C = 3.4445, -4.775, 2.0315  # A step maps each singular value s to A s + B s³ + C s⁵.
_GROUP_NUMBERS = {"cpu": 2**15, "gpu": 2**22}  # Up to here, a call costs more than the padding does.


def alike(layers: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Group layers, smallest first, for as long as a padded group stays small."""
    groups: list[dict[str, Tensor]] = []
    for name, layer in sorted(layers.items(), key=lambda item: item[1].numel()):
        limit = _GROUP_NUMBERS["cpu" if layer.is_cpu else "gpu"]
        if not groups or math.prod(_padded_shape([*groups[-1].values(), layer])) > limit:
            groups.append({})
        groups[-1][name] = layer
    return groups


class MuonLayers:
    _MOMENTUM = 0.9
    _ADAM_STEP_SIZE = 0.2  # Liu et al. 2025, arXiv:2502.16982.

    def __init__(self, layers: dict[str, Tensor], dtype: torch.dtype) -> None:
        self.parameters = list(layers.values())
        self._dtype = dtype
        self._momentum = self.parameters[0].new_zeros(_padded_shape(self.parameters))
        self._work = torch.zeros_like(self._momentum)  # The gradient, then the direction, then the step.
        self._work_views = self._unpadded(self._work)
        self._sizes = self._each([self._ADAM_STEP_SIZE * math.sqrt(max(_matrix_shape(p))) for p in self.parameters])
        self.state = {"momentum": dict(zip(layers, self._unpadded(self._momentum), strict=True))}

    def step(self, gradients: list[Tensor], lr: Tensor) -> None:
        torch._foreach_copy_(self._work_views, gradients)
        self._momentum.lerp_(self._work, 1 - self._MOMENTUM)
        direction, rate = self._aim(self._work, lr * self._sizes)
        torch.mul(orthogonalize(direction, self._dtype), rate, out=self._work)
        torch._foreach_sub_(self.parameters, self._work_views)

    def _aim(self, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        """Return where to step, in the gradient's memory, and how far."""
        return gradient.lerp_(self._momentum, self._MOMENTUM), rate

    def _each(self, values: list[float]) -> Tensor:  # [layers, 1, 1]
        return torch.tensor(values).to(self._work.device).view(-1, 1, 1)

    def _unpadded(self, padded: Tensor) -> list[Tensor]:
        shapes = [(*_matrix_shape(layer), layer.shape) for layer in self.parameters]
        return [padded[index, :rows, :columns].view(shape) for index, (rows, columns, shape) in enumerate(shapes)]


class MuonRMSLayers(MuonLayers):
    """Muon that measures each gradient against running root mean squares, and so favours what is rare.

    An input that is seldom active counts for as much as a common one. And the step, which in Muon is always of one
    size, follows the momentum's: a minibatch with a surprise in it moves the layer further than one of routine play.
    """

    _MEMORY = 200  # Minibatches.
    _FLOOR = 0.05  # Of the columns' mean square, so that an input which is never active does not amplify noise.
    _LONGEST_STEP = 2.5
    _TINY = 1e-30

    def __init__(self, layers: dict[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__(layers, dtype)
        rows, columns = zip(*map(_matrix_shape, self.parameters), strict=True)
        self._rows, self._floors = self._each(list(rows)), self._each([self._FLOOR / count for count in columns])
        self._columns = torch.zeros_like(self._work[:, :1])
        self._usual, self._count = torch.zeros_like(self._sizes), torch.zeros_like(self._sizes)
        self.state |= {
            "column_square": {name: self._columns[index, 0, : columns[index]] for index, name in enumerate(layers)},
            "momentum_square": dict(zip(layers, self._usual.flatten(), strict=True)),
            "count": dict(zip(layers, self._count.flatten(), strict=True)),
        }

    def _aim(self, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        share = self._count.add_(1).clamp_(max=self._MEMORY).reciprocal()
        self._columns.lerp_(gradient.square().sum(1, keepdim=True) / self._rows, share)
        square = self._momentum.square().sum((1, 2), keepdim=True)
        self._usual.lerp_(square, share)
        floored = self._columns.addcmul(self._columns.sum(2, keepdim=True), self._floors)
        direction, rate = super()._aim(gradient, rate)
        surprise = (square / (self._usual + self._TINY)).sqrt_().clamp_(max=self._LONGEST_STEP)
        return direction.mul_(floored.add_(self._TINY).rsqrt_()), rate * surprise


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:  # [N, rows, columns]
    """Bring all but the faintest singular values near 1, by Newton–Schulz steps."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT, dtype).mT
    x: Tensor = (matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    if not x.is_cpu or dtype != torch.float32 or columns < 2 * rows:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x.bmm(x.mT)
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), x, beta=_A)
        return x
    # Each step multiplies by a polynomial of x xᵀ, so a wide matrix need only be touched at the start and the end.
    # That takes more calls, and squares the range of the numbers, which is more than bfloat16 can hold.
    gram = x @ x.mT
    product = factor = _factor(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        product = (factor := _factor(gram)) @ product
    return product @ x


def _factor(gram: Tensor) -> Tensor:
    factor = gram.baddbmm(gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor


def _matrix_shape(layer: Tensor) -> tuple[int, int]:
    return len(layer), layer.numel() // len(layer)


def _padded_shape(layers: list[Tensor]) -> tuple[int, int, int]:
    rows, columns = zip(*map(_matrix_shape, layers), strict=True)
    return len(layers), max(rows), max(columns)
