"""RMSProp as in the IMPALA paper."""

import torch
from torch import Tensor

from impala.optim.base import Parameters, gradients_of, zeros_like

_DECAY = 0.99


class RMSProp:
    """Its ε is inside the square root, where torch's is outside. The mean square starts at zero."""

    def __init__(self, parameters: Parameters, eps: float) -> None:
        self._parameters = list(parameters.values())
        self._eps = eps
        self.state = {"square": zeros_like(parameters)}

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        gradients = gradients_of(self._parameters)
        mean_squares = list(self.state["square"].values())
        torch._foreach_lerp_(mean_squares, list(torch._foreach_mul(gradients, gradients)), 1 - _DECAY)
        divisors = list(torch._foreach_add(mean_squares, self._eps))
        torch._foreach_sqrt_(divisors)
        torch._foreach_div_(divisors, lr)
        torch._foreach_addcdiv_(self._parameters, gradients, divisors, value=-1)
