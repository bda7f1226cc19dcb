"""The value head, and PopArt (van Hasselt et al. 2016, arXiv:1602.07714; Hessel et al. 2018, arXiv:1809.04474)."""

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce
from impala.nets.encoders import orthogonal

_SCALES = 1e-4, 1e6
_LEAST_SPREAD = 0.1  # Of the mean. Once every return is the same, a scale of their deviation would magnify noise.


def popart(mean: Tensor, scale: Tensor, variance: Tensor, middle: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """Move a running mean and deviation toward the targets' variance and their mean, the `middle`."""
    variance = scale.square().lerp(variance, rate) + rate * (1 - rate) * (middle - mean).square()
    mean = mean.lerp(middle, rate)
    return mean, variance.sqrt().maximum(_LEAST_SPREAD * mean.abs()).clamp(*_SCALES)


class Value(nn.Module):
    """Gives values in the units of the reward, and can learn them in units of the returns' running deviation.

    PopArt's shift needs no place in the output: whatever it added, keeping the outputs would take from the bias.
    """

    _MEMORY = 100  # Minibatches. The paper's 3,000 are for runs a hundred times as long.
    _BIAS_GAIN = 30.0  # With centred features the bias alone holds the mean return, and must move faster to reach it.

    all_reduce = AllReduce()
    mean: Tensor
    scale: Tensor
    count: Tensor

    def __init__(self, features: int, adaptive: bool, centered: bool, around_zero: bool = False) -> None:
        """`around_zero` takes the deviation from zero. A Q agent's logits share the scale, and need it that large."""
        super().__init__()
        self._around_zero = around_zero
        self.linear = nn.Linear(features, 1)
        self._bias_gain = self._BIAS_GAIN if centered else 1.0
        # From zero when adaptive, so that only real rewards set the scale.
        orthogonal(self.linear, gain=0.0 if adaptive else 1.0)
        self.adaptive = adaptive
        self.register_buffer("mean", torch.zeros(()), persistent=False)  # The trainer saves it; no actor needs it.
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self._shrink: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:  # [N, features] to [N, 1]
        value = torch.addmm(self.linear.bias, features, self.linear.weight.T, beta=self._bias_gain)
        return value * self.scale if self.adaptive else value

    def in_units(self, amount: Tensor) -> Tensor:
        """Turn an amount of reward into the units that the value is learned in."""
        return amount / self.scale if self.adaptive else amount

    @torch.no_grad()
    def rescale(self, target: Tensor) -> None:
        """Follow the targets' mean and deviation. A loss calls it, and `keep_outputs` follows its backward pass."""
        if self.adaptive:
            target = torch.stack([target, -target]) if self._around_zero else target
            variance, middle = self.all_reduce.moments(*torch.var_mean(target, correction=0))
            self.count += (variance > 0) | (middle != 0)  # Until the first reward there is nothing to follow.
            rate = (self.count > 0) / self.count.clamp(1, self._MEMORY)
            mean, scale = popart(self.mean, self.scale, variance, middle, rate)
            # The first scale is not undone, for until then the outputs are noise of an arbitrary size.
            shrink = (self.scale / scale).masked_fill_(self.count <= 1, 1)
            self._shrink = shrink if self._shrink is None else shrink * self._shrink
            self.mean.copy_(mean)
            self.scale = scale  # Replaced, not changed in place: the pending backward pass needs the old one.

    @torch.no_grad()
    def keep_outputs(self, *others: nn.Module) -> None:
        """Undo in the last layer what `rescale` did to the outputs, and in any others that the scale multiplies."""
        if self._shrink is not None:
            torch._foreach_mul_([p for layer in (self.linear, *others) for p in layer.parameters()], self._shrink)
            self._shrink = None


class TaskValues(nn.Module):
    """As `Value`, with an output and a scale for each task. `select` says whose the next features are."""

    all_reduce = AllReduce()
    mean: Tensor
    scales: Tensor
    count: Tensor

    def __init__(self, features: int, tasks: int, adaptive: bool, centered: bool, around_zero: bool = False) -> None:
        super().__init__()
        self.adaptive, self._around_zero = adaptive, around_zero
        self.linear = nn.Linear(features, tasks)
        self._bias_gain = Value._BIAS_GAIN if centered else 1.0
        orthogonal(self.linear, gain=0.0 if adaptive else 1.0)
        self.register_buffer("mean", torch.zeros(tasks), persistent=False)
        self.register_buffer("scales", torch.ones(tasks))
        self.register_buffer("count", torch.zeros(tasks, dtype=torch.int64))
        self._shrink: Tensor | None = None

    @property
    def scale(self) -> Tensor:  # [B]
        return self.scales[self._task]

    def select(self, task: Tensor, valid: Tensor) -> None:  # [B] and [T, B]
        self._task, self._valid = task, valid

    def forward(self, features: Tensor) -> Tensor:  # [(T+1) × B, features] to [T+1, B]
        rows = features.unflatten(0, (-1, len(self._task)))
        value: Tensor = (rows * self.linear.weight[self._task]).sum(-1) + self._bias_gain * self.linear.bias[self._task]
        return value * self.scale

    def in_units(self, amount: Tensor) -> Tensor:
        return amount / self.scale

    @torch.no_grad()
    def rescale(self, target: Tensor) -> None:
        if not self.adaptive:
            return
        owns = (self._task == torch.arange(len(self.scales), device=target.device)[:, None]).float()  # [tasks, B]
        steps, total = self.all_reduce.sum(torch.stack([self._valid, target * self._valid]).sum(1) @ owns.T)
        middle = total / steps.clamp_(min=1) * (not self._around_zero)
        variance = self.all_reduce.sum(owns @ ((target - middle[self._task]).square() * self._valid).sum(0)) / steps
        has_news = (variance > 0) | (middle != 0)  # A task that is not in this minibatch has none.
        self.count += has_news
        mean, scales = popart(self.mean, self.scales, variance, middle, has_news / self.count.clamp(1, Value._MEMORY))
        shrink = (self.scales / scales).masked_fill_(self.count <= 1, 1)
        self._shrink = shrink if self._shrink is None else shrink * self._shrink
        self.mean.copy_(mean)
        self.scales = scales

    @torch.no_grad()
    def keep_outputs(self, *others: nn.Module) -> None:
        """The others serve all tasks, so no one factor could keep their outputs."""
        if self._shrink is not None:
            self.linear.weight.mul_(self._shrink[:, None])
            self.linear.bias.mul_(self._shrink)
            self._shrink = None
