"""Turns an algorithm's loss into gradient steps."""

from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from impala.algorithms.optimizers import OPTIMIZERS
from impala.config.schema import Config, Family, Layer, Section
from impala.errors import RunError
from impala.nets.agent import Agent
from impala.trajectory import Unroll


class Algorithm(Protocol):
    Settings: ClassVar[type[Section]]  # The [loss] table.
    defaults: ClassVar[dict[Family, Layer]]  # Where this algorithm departs from a family's defaults.
    agent: Agent

    def __init__(self, agent: Agent, settings: Any) -> None: ...

    def loss(self, unroll: Unroll) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and the figures to log, all [T, B]. The trainer leaves out the invalid transitions."""


class Trainer:
    def __init__(self, algorithm: Algorithm, config: Config) -> None:
        self.agent = algorithm.agent
        self._algorithm = algorithm
        self._optim = config.optim
        self._total_frames = config.frames
        self._parameters: list[Tensor] = list(self.agent.parameters())
        self._optimizer = OPTIMIZERS[config.optim.name](
            dict(self.agent.named_parameters()), config.optim.eps, self.agent.dtype
        )
        self._shuffler = torch.Generator().manual_seed(config.seed)

    def update(self, batch: Unroll, frames: int) -> Iterator[dict[str, float]]:
        """Train on a batch, given the frames trained on before it. Yields the figures of each gradient step."""
        batch = batch.to(self._parameters[0].device).restacked(self.agent.layout)
        self.agent.observe(batch)
        remaining = max(0.0, 1 - frames / self._total_frames)
        lr = self._optim.lr * (remaining if self._optim.schedule == "linear" else 1)
        for _ in range(self._optim.passes):
            for minibatch in self._minibatches(batch):
                yield self._step(minibatch, lr)

    def state(self) -> dict[str, Tensor]:
        """Name every tensor that training changes. They are the live ones, not copies."""
        state = {f"agent/{name}": value for name, value in self.agent.state_dict().items()}
        for kind, values in self._optimizer.state.items():
            state |= {f"optimizer/{kind}/{name}": value for name, value in values.items()}
        return state

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, value in self.state().items():
            value.copy_(saved[name])
        self.agent.load_state_dict(self.agent.state_dict())  # So that modules derive what they do not save.

    def _minibatches(self, batch: Unroll) -> Iterator[Unroll]:
        """Deal the batch out in short runs of steps: they mix more envs and moments than whole unrolls do."""
        steps = len(batch.valid)
        segment = next(length for length in range(min(steps, self._optim.segment), 0, -1) if steps % length == 0)
        order = torch.randperm(steps // segment * batch.width, generator=self._shuffler).to(batch.first.device)
        count = max(1, round(steps * batch.width / self._optim.minibatch))
        for chosen in order.tensor_split(min(count, len(order))):
            yield batch.segments(chosen // batch.width * segment, chosen % batch.width, segment)

    def _step(self, minibatch: Unroll, lr: float) -> dict[str, float]:
        losses, figures = self._algorithm.loss(minibatch)
        valid = minibatch.valid
        count = valid.sum().clamp(min=1)
        loss = torch.where(valid, losses, 0).sum() / (count if self._optim.reduction == "mean" else 1)

        self.agent.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._optim.max_grad_norm, foreach=True)
        # Checked before the step, so that the weights are never anything but finite.
        if not norm.isfinite():
            raise RunError("the gradient is not finite; lower --optim.lr, or clip rewards with --loss.reward-clip")
        self._optimizer.step(lr)

        with torch.no_grad():
            means = torch.where(valid, torch.stack(list(figures.values())), 0).sum((1, 2)) / count
        return dict(zip(figures, means.tolist(), strict=True)) | {"grad_norm": norm.item(), "lr": lr}
