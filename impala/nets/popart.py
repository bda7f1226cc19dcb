"""The value head, with PopArt (van Hasselt et al. 2016, arXiv:1602.07714; Hessel et al. 2018, arXiv:1809.04474)."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from impala.errors import UsageError
from impala.nets.all_reduce import AllReduce
from impala.nets.torsos import orthogonal
from impala.spec import TASK
from impala.unroll import Unroll

_MEMORY = 100  # In minibatches. The paper's 3,000 are for runs that are a hundred times as long.
_MIN_SCALE = 1e-4
_MAX_SCALE = 1e6
# The scale is at least this share of the mean. Once all returns are equal, their deviation would only magnify noise.
_MIN_SHARE_OF_MEAN = 0.1
# With centred features the bias alone holds the mean return, so it has to move faster than the weights.
_CENTRED_BIAS_GAIN = 30.0


def update_statistics(
    mean: Tensor, scale: Tensor, target_mean: Tensor, target_variance: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Move a running mean and deviation toward those of new targets, and return both."""
    variance = scale.square().lerp(target_variance, rate) + rate * (1 - rate) * (target_mean - mean).square()
    mean = mean.lerp(target_mean, rate)
    scale = variance.sqrt().maximum(_MIN_SHARE_OF_MEAN * mean.abs())
    return mean, scale.clamp(_MIN_SCALE, _MAX_SCALE)


@dataclass
class _GradientStep:
    minibatch: Unroll
    old_scales: Tensor | None = None  # Those from before the step, if it has changed them.


class ValueHead(nn.Module):
    """Gives values in the units of the reward, with one output for each task.

    If it is `adaptive`, it learns them in units of each task's running deviation of returns. PopArt's shift has no
    place in the output, because preserving the outputs would take from the bias whatever the shift added.

    With `around_zero` the deviation is measured from zero, not from the mean. A Q agent's logits share the scale, and
    need it to be that large.
    """

    mean: Tensor  # [tasks]
    scales: Tensor  # [tasks]
    count: Tensor  # [tasks]; the minibatches that the statistics have seen

    def __init__(
        self, features: int, tasks: int, all_reduce: AllReduce, *, adaptive: bool, centred: bool, around_zero: bool
    ) -> None:
        super().__init__()
        self._tasks = tasks
        self._all_reduce = all_reduce
        self._adaptive = adaptive
        self._around_zero = around_zero
        self._bias_gain = _CENTRED_BIAS_GAIN if centred else 1.0
        self._step: _GradientStep | None = None
        # An adaptive head starts at zero, so that only real rewards set its scale.
        self.linear = orthogonal(nn.Linear(features, tasks), gain=0.0 if adaptive else 1.0)
        self.register_buffer("mean", torch.zeros(tasks))
        self.register_buffer("scales", torch.ones(tasks))
        self.register_buffer("count", torch.zeros(tasks, dtype=torch.int64))

    def forward(self, features: Tensor, unroll: Unroll) -> Tensor:  # [(T+1) × B, features] to [T+1, B]
        values = torch.addmm(self.linear.bias, features, self.linear.weight.T, beta=self._bias_gain)
        if self._tasks > 1:
            values = values.gather(1, unroll.observation[TASK].reshape(-1, 1))
        values = values.view(unroll.first.shape)
        return values * self.scale_for(unroll) if self._adaptive else values

    @property
    def scale(self) -> Tensor:
        """The running deviation of returns.

        With one task it is a single number. With several, a loss gets one for each column of its minibatch, [B], and
        any other caller gets one for each task.
        """
        if self._step is not None:
            return self.scale_for(self._step.minibatch)
        return self.scales.squeeze(0).clone()

    def scale_for(self, unroll: Unroll) -> Tensor:
        """Return the scale of each column. It is a copy, because a backward pass needs it after `rescale` has run."""
        if self._tasks == 1:
            return self.scales[0].clone()
        return self.scales[unroll.observation[TASK][0]]

    def normalize(self, amount: Tensor) -> Tensor:
        """Convert an amount of reward to the units that the value is learned in."""
        return amount / self.scale if self._adaptive else amount

    @torch.no_grad()
    def rescale(self, target: Tensor) -> None:
        """Follow the mean and deviation of a loss's value targets, [T, B]. Only valid transitions count."""
        if not self._adaptive:
            return
        steps, target_mean, target_variance = self._moments(target)
        # Until a task's first reward there is nothing to follow, and a task with no step here has no news.
        self.count += (target_variance > 0) | (target_mean != 0)
        is_followed = (self.count > 0) & (steps > 0)
        rate = is_followed / self.count.clamp(1, _MEMORY)
        mean, scales = update_statistics(self.mean, self.scales, target_mean, target_variance, rate)

        old_scales = self.scales.clone()
        self.mean.copy_(mean)
        self.scales.copy_(scales)
        if self._step is None:
            self._preserve_outputs(old_scales, scaled_layers=())
        elif self._step.old_scales is None:
            # The weights have to wait, because the loss's backward pass still needs them as they are.
            self._step.old_scales = old_scales

    @contextlib.contextmanager
    def learning_from(self, minibatch: Unroll, scaled_layers: Sequence[nn.Module] = ()) -> Iterator[None]:
        """Enclose a loss and its backward pass, so that `scale` and `rescale` know whose steps they are given.

        On leaving, the last layer is adjusted so that a new scale leaves the values as they were. So are any
        `scaled_layers`, whose outputs the scale multiplies too.
        """
        step = _GradientStep(minibatch)
        self._step = step
        try:
            yield
        finally:
            self._step = None
        if step.old_scales is not None:
            self._preserve_outputs(step.old_scales, scaled_layers)

    def _moments(self, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each task's number of targets, their mean and their variance."""
        weights = self._weights(target)
        totals = torch.stack([weights, weights * target]).flatten(2).sum(2)
        steps, total = self._all_reduce.sum(totals)
        divisor = steps.clamp(min=1)
        mean = torch.zeros_like(total) if self._around_zero else total / divisor
        deviations = target.flatten() - mean[:, None]
        squares = (deviations * weights.flatten(1)).square_().sum(1)
        return steps, mean, self._all_reduce.sum(squares) / divisor

    def _weights(self, target: Tensor) -> Tensor:  # [tasks, *target.shape]
        """Return 1 where a target counts for a task, and 0 elsewhere."""
        minibatch = self._step.minibatch if self._step else None
        if minibatch is None or target.shape != minibatch.reward[1:].shape:
            if self._tasks > 1:
                raise UsageError("with several tasks, call value.rescale inside `loss`, with a target for each step")
            return torch.ones_like(target)[None]
        if self._tasks == 1:
            return minibatch.valid.float()[None]
        tasks = torch.arange(self._tasks, device=target.device).view(-1, 1, 1)
        return ((minibatch.observation[TASK][0] == tasks) & minibatch.valid).float()

    @torch.no_grad()
    def _preserve_outputs(self, old_scales: Tensor, scaled_layers: Sequence[nn.Module]) -> None:
        # The first scale is not undone, because until then the outputs are noise of an arbitrary size.
        factor = (old_scales / self.scales).masked_fill_(self.count <= 1, 1)
        self.linear.weight.mul_(factor[:, None])
        self.linear.bias.mul_(factor)
        # The other layers serve all tasks, so with several tasks no one factor could preserve their outputs.
        if self._tasks == 1:
            for layer in scaled_layers:
                for parameter in layer.parameters():
                    parameter.mul_(factor)
