"""Optimisers whose whole state is named tensors, as a checkpoint holds them.

The classes of `torch.optim` import the compiler stack, which costs 1.6 s and 250 MB, so Adam calls their kernel.
Every parameter must have a gradient.
"""

from typing import cast

import torch
from torch import Tensor
from torch.optim.adam import adam

from impala.config.schema import OptimConfig
from impala.optim.muon import MuonLayers, MuonRMSLayers, alike


class Adam:
    def __init__(self, parameters: dict[str, Tensor], eps: float) -> None:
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
            _gradients(self._parameters),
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

    def __init__(self, parameters: dict[str, Tensor], eps: float) -> None:
        self._parameters = list(parameters.values())
        self._eps = eps
        self.state = {"square": _zeros_like(parameters)}

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        gradients, squares = _gradients(self._parameters), list(self.state["square"].values())
        torch._foreach_lerp_(squares, list(torch._foreach_mul(gradients, gradients)), 1 - self._DECAY)
        roots = list(torch._foreach_add(squares, self._eps))
        torch._foreach_sqrt_(roots)
        torch._foreach_div_(roots, lr)
        torch._foreach_addcdiv_(self._parameters, gradients, roots, value=-1)


class Muon:
    """Muon for the torsos' matrices, and Adam for the rest. Their steps are of one size, so one rate serves both."""

    def __init__(self, adam: Adam, groups: list[MuonLayers]) -> None:
        self._adam, self._groups = adam, groups
        self.state = dict(self._adam.state)
        for group in self._groups:
            self.state |= {kind: self.state.get(kind, {}) | values for kind, values in group.state.items()}

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        self._adam.step(lr)
        for group in self._groups:
            group.step(_gradients(group.parameters), lr)


def make_optimizer(
    config: OptimConfig, parameters: dict[str, Tensor], hidden: list[str], dtype: torch.dtype
) -> Muon | Adam | RMSProp:
    if config.name in ("adam", "rmsprop"):
        return (Adam if config.name == "adam" else RMSProp)(parameters, config.eps)
    layers = MuonRMSLayers if config.name == "muon-rms" else MuonLayers
    groups = [layers(group, dtype) for group in alike({name: parameters[name] for name in hidden})]
    return Muon(Adam({name: p for name, p in parameters.items() if name not in hidden}, config.eps), groups)


def _zeros_like(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [cast(Tensor, parameter.grad) for parameter in parameters]
