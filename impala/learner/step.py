"""One gradient step. Its shapes are fixed, it reads nothing back, and what changes between steps is in tensors."""

from collections import defaultdict
from collections.abc import Container
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.curiosity import Curiosity
from impala.algorithms.vtrace import clip_reward
from impala.config.schema import Config
from impala.errors import UsageError
from impala.nets.agent import Torsos
from impala.nets.all_reduce import AllReduce
from impala.optim.action_preconditioner import Joystick
from impala.optim.optimizers import make_optimizer
from impala.stats import metric_name
from impala.unroll import Transitions, Unroll

SPREADS = {"value_target": "value_target²", "value_error": "value_error²"}  # For the explained variance.


class StepMetrics(NamedTuple):
    names: tuple[str, ...]
    values: Tensor  # One for each name, and then the gradient's norm for each net.


class GradientStep:
    def __init__(self, algorithm: Algorithm, config: Config, device: torch.device, saved: Container[str]) -> None:
        """`saved` names the tensors of the checkpoint that will be restored, if any."""
        self.all_reduce = AllReduce()
        self.lr = torch.zeros((), device=device)
        self._algorithm = algorithm.to(device)
        self._curiosity = Curiosity(algorithm.agent, config.icm).to(device) if config.curiosity == "icm" else None
        self._optim = config.optim
        self.nets = nn.ModuleDict({"algorithm": algorithm} | ({"icm": self._curiosity} if self._curiosity else {}))
        trained = {name: parameter for name, parameter in self.nets.named_parameters() if parameter.requires_grad}
        # Muon takes the torsos' matrices, and a resumed run keeps whichever it had.
        in_torsos = {p for m in self.nets.modules() if isinstance(m, Torsos) for p in m.parameters() if p.ndim > 1}
        hidden = [n for n, p in trained.items() if (f"optimizer.momentum.{n}" in saved if saved else p in in_torsos)]
        stepped, self._joystick = dict[str, Tensor](trained), None
        if config.optim.joystick and (actions := algorithm.agent.spec.joystick):
            head = {name: p for name, p in stepped.items() if name.startswith("algorithm.agent.policy.linear.")}
            self._joystick = Joystick(actions, head, device)
            stepped |= self._joystick.stand_ins
        self.optimizer = make_optimizer(config.optim, stepped, hidden, algorithm.agent.dtype)
        # Clipped apart, so that curiosity's large gradient does not shrink the agent's.
        self._gradients = [_joined_gradients(net) for net in self.nets.values()]
        self._own_gradients = {parameter: parameter.grad for parameter in trained.values()}

    def __call__(self, minibatch: Unroll) -> StepMetrics:
        transitions = self.transitions(minibatch)
        losses, metrics = self.loss(minibatch, transitions)
        metrics = {"loss": losses} | {metric_name(name): value for name, value in metrics.items()}
        if wrong := [
            name for name, value in metrics.items() if getattr(value, "shape", None) != transitions.valid.shape
        ]:
            raise UsageError(f"the algorithm's {wrong[0]!r} should be a tensor with a value for each step, [T, B]")
        if metrics.keys() >= SPREADS.keys():
            metrics |= {square: metrics[name].square() for name, square in SPREADS.items()}
        shares = transitions.valid / self.all_reduce.sum(transitions.valid.sum()).clamp_(min=1)

        for parameter, gradient in self._own_gradients.items():
            parameter.grad = gradient  # A user's `zero_grad` would have taken it away.
        torch._foreach_zero_([gradient for of_net in self._gradients for gradient in of_net])
        losses.backward(shares if self._optim.reduction == "mean" else transitions.valid.float())
        with torch.no_grad():
            norms = [self._clip([self.all_reduce.sum(part) for part in of_net]) for of_net in self._gradients]
            self._algorithm.agent.keep_outputs()
            if self._joystick:
                self._joystick.lend_gradients()
            self.optimizer.step(self.lr)
            if self._joystick:
                self._joystick.collect_steps()
            means = torch.stack(list(metrics.values())).masked_fill_(minibatch.first[1:], 0).mul_(shares).sum((1, 2))
            return StepMetrics(tuple(metrics), torch.cat([self.all_reduce.sum(means), *norms]))

    def allow_for_lag(self, staleness: float) -> None:
        self._algorithm.allow_for_lag(staleness)
        if self._joystick:
            self._joystick.allow_for_lag(staleness)

    def transitions(self, unroll: Unroll) -> Transitions:
        settings = self._algorithm.settings
        transitions = unroll.transitions(settings.discount)
        if settings.reward_ends_return:
            transitions = transitions._replace(discount=transitions.discount * (transitions.reward == 0))
        return transitions._replace(reward=clip_reward(transitions.reward, settings.reward_clip))

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        if self._curiosity is None:
            return self._algorithm.loss(unroll, transitions)
        reward, (own_loss, own_metrics) = self._curiosity(self._algorithm.agent, unroll, transitions)
        loss, metrics = self._algorithm.loss(unroll, transitions._replace(reward=reward))
        return loss + own_loss, metrics | own_metrics

    def _clip(self, gradients: list[Tensor]) -> Tensor:
        norm: Tensor = reduce(torch.hypot, [torch.linalg.vector_norm(part, dim=0, keepdim=True) for part in gradients])
        excess = (norm / self._optim.max_grad_norm).clamp_(min=1)
        for gradient in gradients:
            gradient.div_(excess).nan_to_num_()  # So that the weights stay finite until the norm is read.
        return norm


def _joined_gradients(net: nn.Module) -> list[Tensor]:
    """Give the parameters gradients that lie end to end, a tensor for each type, so that one operation serves all."""
    by_type = defaultdict(list)
    for parameter in net.parameters():
        if parameter.requires_grad:
            by_type[parameter.dtype].append(parameter)
    joined = [group[0].new_zeros(sum(p.numel() for p in group)) for group in by_type.values()]
    for group, gradients in zip(by_type.values(), joined, strict=True):
        for parameter, part in zip(group, gradients.split([p.numel() for p in group]), strict=True):
            parameter.grad = part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
    return joined
