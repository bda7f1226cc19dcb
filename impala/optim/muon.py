"""Muon steps each layer along its momentum, made orthogonal (Jordan et al. 2024).

Every direction then moves equally far, so rare features, such as a ball in one place, are learned as fast as common
ones.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from impala.optim.adam import Adam
from impala.optim.base import Parameters, gradients_of, merged_state

_NEWTON_SCHULZ_STEPS = 5
# A Newton–Schulz step maps each singular value s to A s + B s³ + C s⁵.
_A = 3.4445
_B = -4.775
_C = 2.0315
# Working on x xᵀ squares the range of the numbers, so bfloat16 must start afresh on the way. Three steps can leave a
# singular value above 1.26, which any later step would blow up. So the three come last.
_WIDE_STAGES = {torch.float32: (_NEWTON_SCHULZ_STEPS,), torch.bfloat16: (2, 3)}

# Up to this many numbers in a group of layers, another call would cost more than the padding does.
_CPU_GROUP_SIZE = 2**15
_GPU_GROUP_SIZE = 2**22


class Muon:
    """Steps `matrices` by Muon, and the other parameters by Adam. The steps are of one size, so one rate suits both."""

    def __init__(
        self,
        parameters: Parameters,
        matrices: Collection[str],
        eps: float,
        dtype: torch.dtype,
        group_type: type["MuonGroup"],
    ) -> None:
        layers = {name: parameter for name, parameter in parameters.items() if name in matrices}
        others = {name: parameter for name, parameter in parameters.items() if name not in matrices}
        self._adam = Adam(others, eps)
        self._groups = [group_type(group, eps, dtype) for group in _group_by_size(layers)]
        self.state = merged_state([self._adam.state, *(group.state for group in self._groups)])

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        self._adam.step(lr)
        for group in self._groups:
            group.step(lr)


class MuonGroup:
    """Steps several layers as one [layers, rows, columns] tensor. The zeros that pad them change nothing.

    As in Adam, a layer's step shrinks with its gradient once the gradient's root mean square is below `eps`. Otherwise
    an agent that has nothing left to learn would take full steps along noise, until its policy broke.
    """

    _MOMENTUM = 0.9
    _ADAM_STEP_SIZE = 0.2  # The root mean square of a typical Adam step (Liu et al. 2025, arXiv:2502.16982).

    def __init__(self, layers: Parameters, eps: float, dtype: torch.dtype) -> None:
        self._parameters = list(layers.values())
        self._dtype = dtype
        self._momentum = self._parameters[0].new_zeros(_padded_shape(self._parameters))
        self._work = torch.zeros_like(self._momentum)  # The gradient, then the direction, and then the step.
        self._work_views = self._unpadded(self._work)
        longer_sides = [max(_matrix_shape(layer)) for layer in self._parameters]
        self._step_sizes = self._per_layer([self._ADAM_STEP_SIZE * math.sqrt(side) for side in longer_sides])
        self._faint_norms = self._per_layer([eps * math.sqrt(layer.numel()) for layer in self._parameters])
        self.state = {"momentum": dict(zip(layers, self._unpadded(self._momentum), strict=True))}

    def step(self, lr: Tensor) -> None:
        torch._foreach_copy_(self._work_views, gradients_of(self._parameters))
        self._momentum.lerp_(self._work, 1 - self._MOMENTUM)
        share = _norm(self._work, (1, 2)).div_(self._faint_norms).clamp_(max=1)
        direction, rate = self._direction_and_rate(self._work, lr * share * self._step_sizes)
        torch.mul(orthogonalize(direction, self._dtype), rate, out=self._work)
        torch._foreach_sub_(self._parameters, self._work_views)

    def _direction_and_rate(self, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Nesterov momentum, which overwrites the gradient, and how far to step along it."""
        return gradient.lerp_(self._momentum, self._MOMENTUM), rate

    def _per_layer(self, values: list[float]) -> Tensor:  # [layers, 1, 1]
        return torch.tensor(values).to(self._work.device).view(-1, 1, 1)

    def _unpadded(self, padded: Tensor) -> list[Tensor]:
        """Return a view of each layer's part, in the layer's own shape."""
        views = []
        for index, layer in enumerate(self._parameters):
            rows, columns = _matrix_shape(layer)
            views.append(padded[index, :rows, :columns].view(layer.shape))
        return views


class MuonRMSGroup(MuonGroup):
    """Muon that measures each gradient against running root mean squares, and so favours what is rare.

    An input that is seldom active counts for as much as a common one. Plain Muon's steps are all of one size, but
    these follow the momentum's size: a minibatch with a surprise in it moves the layer further than routine play does.
    """

    _MEMORY = 200  # In minibatches.
    _FLOOR = 0.05  # A share of the columns' mean square, so that an input which is never active does not amplify noise.
    _LONGEST_STEP = 2.5  # As a multiple of the usual one.
    _TINY = 1e-30

    def __init__(self, layers: Parameters, eps: float, dtype: torch.dtype) -> None:
        super().__init__(layers, eps, dtype)
        rows, columns = zip(*map(_matrix_shape, self._parameters), strict=True)
        self._rows = self._per_layer(list(rows))
        self._floors = self._per_layer([self._FLOOR / count for count in columns])
        self._column_square = torch.zeros_like(self._work[:, :1])
        self._momentum_square = torch.zeros_like(self._step_sizes)
        self._count = torch.zeros_like(self._step_sizes)

        column_squares = [self._column_square[index, 0, :count] for index, count in enumerate(columns)]
        self.state["column_square"] = dict(zip(layers, column_squares, strict=True))
        self.state["momentum_square"] = dict(zip(layers, self._momentum_square.flatten(), strict=True))
        self.state["count"] = dict(zip(layers, self._count.flatten(), strict=True))

    def _direction_and_rate(self, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        share = self._count.add_(1).clamp_(max=self._MEMORY).reciprocal()
        self._column_square.lerp_(_norm(gradient, 1).square_() / self._rows, share)
        momentum_square = _norm(self._momentum, (1, 2)).square_()
        self._momentum_square.lerp_(momentum_square, share)

        floored = self._column_square.addcmul(self._column_square.sum(2, keepdim=True), self._floors)
        direction, rate = super()._direction_and_rate(gradient, rate)
        direction.mul_(floored.add_(self._TINY).rsqrt_())
        surprise = (momentum_square / (self._momentum_square + self._TINY)).sqrt_().clamp_(max=self._LONGEST_STEP)
        return direction, rate * surprise


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:  # [N, rows, columns]
    """Bring all but the faintest singular values near 1, by Newton–Schulz steps. It overwrites `matrices`."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT, dtype).mT
    x = matrices.div_(_norm(matrices, (1, 2)) + 1e-12).to(dtype)
    if x.is_cpu and columns >= 2 * rows:
        for steps in _WIDE_STAGES[dtype]:
            x = _steps_on_wide(x, steps)
        return x
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _steps_on_wide(x: Tensor, steps: int) -> Tensor:
    """Each step multiplies by a polynomial of x xᵀ, so a wide matrix need only be read at the start and at the end.

    That takes more calls, which a GPU would feel.
    """
    gram = _gram(x)
    factor = _polynomial(gram)
    product = factor
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ x


def _gram(x: Tensor) -> Tensor:
    """Return x xᵀ. For a large matrix in bfloat16, a CPU's batched product would first copy the transpose."""
    if len(x) > 1:
        return x @ x.mT
    return (x[0] @ x[0].T)[None]


def _norm(x: Tensor, axes: int | tuple[int, int]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=axes, keepdim=True)
    return norm


def _polynomial(gram: Tensor) -> Tensor:
    result = gram.baddbmm(gram, gram, beta=_B, alpha=_C)
    result.diagonal(dim1=1, dim2=2).add_(_A)
    return result


def _group_by_size(layers: Parameters) -> list[Parameters]:
    """Group layers, smallest first, for as long as the padded group stays small."""
    groups: list[Parameters] = []
    for name, layer in sorted(layers.items(), key=lambda item: item[1].numel()):
        limit = _CPU_GROUP_SIZE if layer.is_cpu else _GPU_GROUP_SIZE
        if not groups or math.prod(_padded_shape([*groups[-1].values(), layer])) > limit:
            groups.append({})
        groups[-1][name] = layer
    return groups


def _matrix_shape(layer: Tensor) -> tuple[int, int]:
    """A convolution counts as a matrix with a row for each output channel."""
    return len(layer), layer.numel() // len(layer)


def _padded_shape(layers: list[Tensor]) -> tuple[int, int, int]:
    rows, columns = zip(*map(_matrix_shape, layers), strict=True)
    return len(layers), max(rows), max(columns)
