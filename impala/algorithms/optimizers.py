"""Optimisers whose whole state is named tensors, as a checkpoint holds them.

The classes of `torch.optim` import the compiler stack, which costs 1.6 s and 250 MB, so Adam calls their kernel.
"""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam

_NEWTON_SCHULZ_STEPS = 5


class Adam:
    def __init__(self, parameters: dict[str, Tensor], eps: float, dtype: torch.dtype) -> None:
        self._parameters = list(parameters.values())
        self._eps = eps
        self.state = {
            "mean": _zeros_like(parameters),
            "square": _zeros_like(parameters),
            "steps": {name: torch.zeros((), device=parameter.device) for name, parameter in parameters.items()},
        }

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        adam(
            self._parameters,
            [_gradient(parameter) for parameter in self._parameters],
            list(self.state["mean"].values()),
            list(self.state["square"].values()),
            [],
            list(self.state["steps"].values()),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0.0,
            eps=self._eps,
            maximize=False,
        )


class RMSProp:
    """With ε inside the root, as in the IMPALA paper; torch has it outside. The mean square starts at zero."""

    _DECAY = 0.99

    def __init__(self, parameters: dict[str, Tensor], eps: float, dtype: torch.dtype) -> None:
        self._parameters = list(parameters.values())
        self._eps = eps
        self.state = {"square": _zeros_like(parameters)}

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        for parameter, square in zip(self._parameters, self.state["square"].values(), strict=True):
            gradient = _gradient(parameter)
            square.lerp_(gradient.square(), 1 - self._DECAY)
            parameter.addcmul_(gradient / (square + self._eps).sqrt_(), lr, value=-1)


class Muon:
    """Steps each hidden layer along its momentum made orthogonal (Jordan et al. 2024); the rest is left to Adam.

    Every direction then moves equally far, so rare features, such as a ball in one place, are learned as fast as
    common ones. A step is scaled to the size of Adam's (Liu et al. 2025, arXiv:2502.16982), so one rate serves both.
    """

    _MOMENTUM = 0.9
    _ADAM_STEP_SIZE = 0.2

    def __init__(self, parameters: dict[str, Tensor], eps: float, dtype: torch.dtype) -> None:
        self._hidden = {name: p for name, p in parameters.items() if p.ndim > 1 and "torsos." in name}
        self._adam = Adam({name: p for name, p in parameters.items() if name not in self._hidden}, eps, dtype)
        self._dtype = dtype
        self.state = self._adam.state | {"momentum": _zeros_like(self._hidden)}

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        self._adam.step(lr)
        for name, parameter in self._hidden.items():
            gradient, momentum = _gradient(parameter), self.state["momentum"][name]
            momentum.lerp_(gradient, 1 - self._MOMENTUM)
            matrix, rate = self._adapt(name, gradient.lerp(momentum, self._MOMENTUM).flatten(1), lr)
            size = self._ADAM_STEP_SIZE * math.sqrt(max(matrix.shape))
            parameter.addcmul_(orthogonalize(matrix, self._dtype).view(parameter.shape), rate, value=-size)

    def _adapt(self, name: str, matrix: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return matrix, lr


class MuonRMS(Muon):
    """Muon that measures each gradient against running root mean squares, and so favours what is rare.

    An input that is seldom active counts for as much as a common one. And the step, which in Muon is always of one
    size, follows the momentum's: a minibatch with a surprise in it moves the layer further than one of routine play.
    """

    _MEMORY = 200  # Minibatches.
    _FLOOR = 0.05  # Of the columns' mean square, so that an input which is never active does not amplify noise.
    _LONGEST_STEP = 2.5
    _TINY = 1e-30

    def __init__(self, parameters: dict[str, Tensor], eps: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, eps, dtype)
        self.state |= {
            "column_square": {name: p.new_zeros(p[0].numel()) for name, p in self._hidden.items()},
            "momentum_square": {name: p.new_zeros(()) for name, p in self._hidden.items()},
            "count": {name: p.new_zeros(()) for name, p in self._hidden.items()},
        }

    def _adapt(self, name: str, matrix: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        columns, usual, count = (self.state[kind][name] for kind in ("column_square", "momentum_square", "count"))
        share = 1 / count.add_(1).clamp_(max=self._MEMORY)
        columns.lerp_(_gradient(self._hidden[name]).flatten(1).square().mean(0), share)
        square = self.state["momentum"][name].square().sum()
        usual.lerp_(square, share)
        matrix.mul_((columns + self._FLOOR * columns.mean() + self._TINY).rsqrt())
        return matrix, lr * (square / (usual + self._TINY)).sqrt().clamp(max=self._LONGEST_STEP)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring all but the faintest singular values near 1, by Newton–Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    x: Tensor = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    if dtype != torch.float32 or x.shape[1] < 2 * x.shape[0]:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            x = _factor(x @ x.T) @ x
        return x
    # Each step multiplies by a polynomial of x xᵀ, so a wide matrix need only be touched at the start and the end.
    # That squares the range of the numbers, which is more than bfloat16 can hold.
    gram = x @ x.T
    product = factor = _factor(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        product = (factor := _factor(gram)) @ product
    return product @ x


def _factor(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor


def _zeros_like(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


OPTIMIZERS: dict[str, type[Muon | Adam | RMSProp]] = {
    "muon": Muon,
    "muon-rms": MuonRMS,
    "adam": Adam,
    "rmsprop": RMSProp,
}
