"""Lets Atari's actions learn from one another: what is found out about UP also counts for UPLEFT and UPFIRE.

The policy's head is stepped as if its logits were a fixed mix of other ones. The mix goes into the step and not into
the net, so actors and checkpoints hold plain logits.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

_GAIN = 2.5  # The policy's head otherwise lags the torso, and an update moves the policy very little.


def mixing(names: Sequence[str]) -> Tensor:  # [A, A]
    """Each action counts once for itself, and for the others as far as they push the stick and the button alike."""
    parts = [[("UP" in n) - ("DOWN" in n), ("LEFT" in n) - ("RIGHT" in n), "FIRE" in n] for n in names]
    moves = torch.tensor(parts, dtype=torch.float32)
    moves -= moves.mean(0)
    mix = torch.eye(len(names)) + moves @ moves.T
    return _GAIN * mix / mix.diag().mean().sqrt()


class Joystick:
    """The optimiser is given `stand_ins` in the place of the head's parameters. They are zero between steps."""

    def __init__(self, names: Sequence[str], head: dict[str, Tensor], device: torch.device) -> None:
        self._full, plain = mixing(names).to(device), torch.eye(len(names), device=device)
        # Gradients have one size whether mixed or not, so that the optimiser's memory of it holds as the lag varies.
        self._plain = torch.stack([plain * self._full.square().sum(1).mean().sqrt(), plain])
        self._mixes = self._full.repeat(2, 1, 1)
        self._of_gradients, self._of_steps = self._mixes
        self.stand_ins = {name: torch.zeros_like(parameter) for name, parameter in head.items()}
        self._pairs = list(zip(head.values(), self.stand_ins.values(), strict=True))

    def allow_for_lag(self, staleness: float) -> None:
        """Longer steps carry the policy further from the one that played a stale batch, so those get plain ones."""
        torch.lerp(self._full, self._plain, staleness, out=self._mixes)

    def lend_gradients(self) -> None:
        for parameter, stand_in in self._pairs:
            stand_in.grad = self._of_gradients @ cast(Tensor, parameter.grad)

    def collect_steps(self) -> None:
        for parameter, stand_in in self._pairs:
            parameter.add_(self._of_steps @ stand_in)
            stand_in.zero_()
