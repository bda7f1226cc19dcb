"""A network's gradients, kept end to end so that one operation zeroes, sums or clips them all."""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce


class FlatGradients:
    """Each trained parameter's gradient is a view of one flat tensor, of which there is one for each dtype."""

    def __init__(self, net: nn.Module, all_reduce: AllReduce) -> None:
        self._all_reduce = all_reduce
        by_dtype = defaultdict(list)
        for parameter in net.parameters():
            if parameter.requires_grad:
                by_dtype[parameter.dtype].append(parameter)

        self._flat: list[Tensor] = []
        self._views: dict[Tensor, Tensor] = {}
        for parameters in by_dtype.values():
            sizes = [parameter.numel() for parameter in parameters]
            flat = parameters[0].new_zeros(sum(sizes))
            self._flat.append(flat)
            for parameter, part in zip(parameters, flat.split(sizes), strict=True):
                # The gradient has the parameter's memory format, which is channels-last for a convolution.
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views[parameter] = part.as_strided(parameter.shape, strides)

    def zero(self) -> None:
        """Zero the gradients. They are attached anew, because a user's call of `zero_grad` would have removed them."""
        for parameter, view in self._views.items():
            parameter.grad = view
        torch._foreach_zero_(self._flat)

    @torch.no_grad()
    def reduce_and_clip(self, max_norm: float) -> Tensor:  # [1]
        """Sum the gradients over all learners, scale them down to at most `max_norm`, and return their former norm."""
        for flat in self._flat:
            self._all_reduce.sum(flat)
        norms = [torch.linalg.vector_norm(flat, dim=0, keepdim=True) for flat in self._flat]
        norm: Tensor = reduce(torch.hypot, norms)
        excess = (norm / max_norm).clamp_(min=1)
        for flat in self._flat:
            # A gradient that is not finite is noticed only when its norm is read. The weights stay finite till then.
            flat.div_(excess).nan_to_num_()
        return norm
