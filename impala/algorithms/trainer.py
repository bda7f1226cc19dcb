"""Turns an algorithm's loss into gradient steps."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.curiosity import Curiosity
from impala.algorithms.optimizers import OPTIMIZERS
from impala.config.schema import Config
from impala.errors import RunError, UsageError
from impala.returns import clip_reward
from impala.trajectory import Unroll


class Trainer:
    def __init__(self, algorithm: Algorithm, config: Config, device: torch.device) -> None:
        self.agent = algorithm.agent
        self.algorithm = algorithm.to(device)
        self._curiosity = Curiosity(self.agent, config.icm).to(device) if config.curiosity == "icm" else None
        if config.model.compile:
            self.agent.compile_torsos()
        self._device = device
        self._optim = config.optim
        self._total_frames = config.frames
        self._nets = nn.ModuleDict({"algorithm": algorithm} | ({"icm": self._curiosity} if self._curiosity else {}))
        trained = {name: parameter for name, parameter in self._nets.named_parameters() if parameter.requires_grad}
        self._optimizer = OPTIMIZERS[config.optim.name](dict(trained), config.optim.eps, self.agent.dtype)
        # Clipped apart, so that curiosity's large gradient does not shrink the agent's.
        self._groups = [[p for p in net.parameters() if p.requires_grad] for net in self._nets.values()]
        self._shuffler = torch.Generator().manual_seed(config.seed)

    def update(self, batch: Unroll, frames: int) -> Iterator[dict[str, float]]:
        """Train on a batch, given the frames trained on before it. Yields the figures of each gradient step.

        A GPU is given the whole update first, for reading a number from it means waiting until it has caught up.
        """
        batch = batch.to(self._device).restacked(self.agent.layout)
        self.agent.observe(batch)
        self.algorithm.begin_batch(frames)
        lr = self._rate(frames)
        steps = (self._step(part, lr) for _ in range(self._optim.passes) for part in self._minibatches(batch))
        for names, values in steps if self._device.type == "cpu" else list(steps):
            *figures, is_finite = values.tolist()
            if not is_finite:
                raise RunError("the gradient is not finite; lower --optim.lr, or clip rewards with --loss.reward-clip")
            yield dict(zip(names, figures, strict=True)) | {"lr": lr}

    def loss(self, unroll: Unroll) -> Loss:
        settings = self.algorithm.settings
        moves = unroll.transitions(settings.discount)
        if settings.reward_ends_return:
            moves = moves._replace(discount=moves.discount * (moves.reward == 0))
        moves = moves._replace(reward=clip_reward(moves.reward, settings.reward_clip))
        if self._curiosity is None:
            return self.algorithm.loss(unroll, moves)
        reward, (own_loss, own_figures) = self._curiosity(self.agent, unroll, moves)
        loss, figures = self.algorithm.loss(unroll, moves._replace(reward=reward))
        return loss + own_loss, figures | own_figures

    def state(self) -> dict[str, Tensor]:
        """Name every tensor that training changes. They are the live ones, not copies."""
        state = dict(self._nets.state_dict())
        for kind, values in self._optimizer.state.items():
            state |= {f"optimizer.{kind}.{name}": value for name, value in values.items()}
        return state

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, value in self.state().items():
            value.copy_(saved[name])
        self._nets.load_state_dict(self._nets.state_dict())  # So that modules derive what they do not save.

    def _rate(self, frames: int) -> float:
        optim = self._optim
        remaining = max(0.0, 1 - frames / self._total_frames) if optim.schedule == "linear" else 1
        return optim.lr * remaining / math.sqrt(1 + frames / (optim.decay_frames or math.inf))

    def _minibatches(self, batch: Unroll) -> Iterator[Unroll]:
        """Deal the batch out in short runs of steps: they mix more envs and moments than whole unrolls do."""
        steps = len(batch.valid)
        longest = steps if self.agent.state_size else self._optim.segment  # The state is known only at row 0.
        segment = next(length for length in range(min(steps, longest), 0, -1) if steps % length == 0)
        order = torch.randperm(steps // segment * batch.width, generator=self._shuffler)
        order = order.to(self._device, non_blocking=True)
        count = max(1, round(steps * batch.width / self._optim.minibatch))
        for chosen in order.tensor_split(min(count, len(order))):
            yield batch.segments(chosen // batch.width * segment, chosen % batch.width, segment)

    def _step(self, minibatch: Unroll, lr: float) -> tuple[list[str], Tensor]:
        """Return the names of the figures, and their values followed by whether the gradient was finite."""
        losses, figures = self.loss(minibatch)
        valid = minibatch.valid
        figures = {"loss": losses} | figures
        if wrong := [name for name, value in figures.items() if getattr(value, "shape", None) != valid.shape]:
            raise UsageError(f"the algorithm's {wrong[0]!r} should be a tensor with a value for each step, [T, B]")
        count = valid.sum().clamp(min=1)
        loss = torch.where(valid, losses, 0).sum() / (count if self._optim.reduction == "mean" else 1)

        self._nets.zero_grad()
        loss.backward()
        norms = [nn.utils.clip_grad_norm_(group, self._optim.max_grad_norm, foreach=True) for group in self._groups]
        for gradient in (p.grad for group in self._groups for p in group if p.grad is not None):
            gradient.nan_to_num_()  # So that the weights stay finite until the error is noticed.
        self._optimizer.step(torch.full((), lr, device=self._device))

        with torch.no_grad():
            means = torch.where(valid, torch.stack(list(figures.values())), 0).sum((1, 2)) / count
        return [*figures, "grad_norm"], torch.cat([means, norms[0][None], torch.stack(norms).sum().isfinite()[None]])
