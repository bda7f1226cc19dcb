"""Gives some parameters a higher learning rate than the rest, under any optimiser."""

from torch import Tensor

from impala.optim.base import Optimizer, merged_state


class TwoRates:
    """Steps `usual` at the given learning rate, and `scaled` at `factor` times that."""

    def __init__(self, usual: Optimizer, scaled: Optimizer, factor: float) -> None:
        self._usual = usual
        self._scaled = scaled
        self._factor = factor
        self.state = merged_state([usual.state, scaled.state])

    def step(self, lr: Tensor) -> None:
        self._usual.step(lr)
        self._scaled.step(lr * self._factor)
