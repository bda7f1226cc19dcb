"""A tanh that is quick to train on any CPU."""

from typing import Any

import torch
from torch import Tensor, nn


class Tanh(nn.Module):
    """Torch's own tanh takes four times as long as a sigmoid on AMD's CPUs. An actor's few rows do not feel that."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and x.is_cpu and x.dtype == torch.float32) or torch.compiler.is_compiling():
            return x.tanh()
        y: Tensor = _FromSigmoid.apply(x)
        return y


class _FromSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = (2 * x).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        [y] = context.saved_tensors
        of_x: Tensor = torch.ops.aten.tanh_backward(gradient, y)
        return of_x
