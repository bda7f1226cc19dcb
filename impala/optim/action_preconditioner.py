"""Lets Atari's actions learn from one another: what is found out about UP also counts for UPLEFT and UPFIRE.

The policy head is stepped as if its logits were a fixed mix of other logits. The mix is part of the optimiser's step
and not of the network, so actors and checkpoints hold plain logits. The setting is `optim.joystick`.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from impala.optim.base import Parameters, zeros_like

_GAIN = 2.5  # Without it the policy head lags behind the torso, and an update moves the policy very little.


def mixing_matrix(action_names: Sequence[str]) -> Tensor:  # [A, A]
    """Each action counts once for itself, and for the others as far as they push the stick and the button alike."""
    controls = torch.tensor([_controls(name) for name in action_names], dtype=torch.float32)
    controls -= controls.mean(0)
    mix = torch.eye(len(action_names)) + controls @ controls.T
    return _GAIN * mix / mix.diag().mean().sqrt()


def _controls(action_name: str) -> list[int]:
    vertical = ("UP" in action_name) - ("DOWN" in action_name)
    horizontal = ("LEFT" in action_name) - ("RIGHT" in action_name)
    return [vertical, horizontal, "FIRE" in action_name]


class ActionPreconditioner:
    """Mixes the head's gradients before the optimiser's step, and its steps afterwards.

    The optimiser is given `proxies` in place of the head's parameters. They are zero between steps, so after a step
    they hold that step.
    """

    def __init__(self, action_names: Sequence[str], head: Parameters, device: torch.device) -> None:
        self.proxies = zeros_like(head)
        self._pairs = list(zip(head.values(), self.proxies.values(), strict=True))
        self._mix = mixing_matrix(action_names).to(device)

        # Unmixed gradients are scaled to the size of mixed ones, so that the optimiser's memory of their size holds
        # while the lag varies.
        identity = torch.eye(len(action_names), device=device)
        mixed_size = self._mix.square().sum(1).mean().sqrt()
        self._unmixed = torch.stack([identity * mixed_size, identity])
        self._current = self._mix.repeat(2, 1, 1)
        self._gradient_mix, self._step_mix = self._current

    def allow_for_lag(self, staleness: float) -> None:
        """Fade the mix out for a stale batch, because longer steps take the policy further from the one that played."""
        torch.lerp(self._mix, self._unmixed, staleness, out=self._current)

    def before_step(self) -> None:
        for parameter, proxy in self._pairs:
            proxy.grad = self._gradient_mix @ cast(Tensor, parameter.grad)

    def after_step(self) -> None:
        for parameter, proxy in self._pairs:
            parameter.add_(self._step_mix @ proxy)
            proxy.zero_()
