"""Optimisers whose whole state is named tensors, as a checkpoint holds them.

The classes of `torch.optim` import the compiler stack, which costs 1.6 s and 250 MB, so Adam calls their kernel.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: list[Tensor], eps: float) -> None:
        self._parameters = parameters
        self._eps = eps
        self.state = {
            "mean": [torch.zeros_like(parameter) for parameter in parameters],
            "square": [torch.zeros_like(parameter) for parameter in parameters],
            "steps": [torch.zeros((), device=parameter.device) for parameter in parameters],
        }

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: float) -> None:
        adam(
            self._parameters,
            gradients,
            self.state["mean"],
            self.state["square"],
            [],
            self.state["steps"],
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

    def __init__(self, parameters: list[Tensor], eps: float) -> None:
        self._parameters = parameters
        self._eps = eps
        self.state = {"square": [torch.zeros_like(parameter) for parameter in parameters]}

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: float) -> None:
        for parameter, gradient, square in zip(self._parameters, gradients, self.state["square"], strict=True):
            square.lerp_(gradient.square(), 1 - self._DECAY)
            parameter.addcdiv_(gradient, (square + self._eps).sqrt_(), value=-lr)


OPTIMIZERS: dict[str, type[Adam | RMSProp]] = {"adam": Adam, "rmsprop": RMSProp}
