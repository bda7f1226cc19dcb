"""One gradient step on a minibatch.

So that it can be a CUDA graph, its shapes are fixed, it reads nothing back from the device, and whatever changes
between steps is kept in tensors.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.curiosity import Curiosity
from impala.algorithms.vtrace import clip_reward
from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.data.buffer import Batch
from impala.learner.gradients import FlatGradients
from impala.learner.interface import Roles
from impala.learner.metric_sums import SQUARES, StepMetrics
from impala.learner.reward_limit import RewardLimit
from impala.learner.roles import agents_in, bounded_weights, hidden_matrices, trained_parameters
from impala.nets.all_reduce import AllReduce
from impala.optim.registry import make_optimizer
from impala.stats import metric_name
from impala.unroll import Transitions, Unroll


class GradientStep:
    """Computes the loss, backpropagates it, clips the gradient and steps the optimiser.

    `nets` holds every module that training changes. If `stored_roles` are given, Muon steps the matrices that they
    name, so that a resumed run's optimiser state fits.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        config: Config,
        device: torch.device,
        all_reduce: AllReduce,
        stored_roles: Roles | None = None,
    ) -> None:
        agent = algorithm.agent
        self._algorithm = algorithm.to(device)
        self._agents = agents_in(algorithm)
        self._optim = config.optim
        self._all_reduce = all_reduce
        self._lr = torch.zeros((), device=device)

        self.nets = nn.ModuleDict({"algorithm": algorithm})
        self._curiosity = None
        if config.curiosity == "icm":
            self._curiosity = Curiosity(agent, config.icm).to(device)
            self.nets["icm"] = self._curiosity
        # Each network is clipped by itself, so that curiosity's large gradient does not shrink the agent's.
        self._gradients = [FlatGradients(net, all_reduce) for net in self.nets.values()]
        self._reward_limit = RewardLimit(agent.spec.tasks, all_reduce).to(device)
        self.nets["reward_limit"] = self._reward_limit
        if config.model.compile:
            self._compile_torsos()

        self.roles = Roles(
            muon=stored_roles.muon if stored_roles else hidden_matrices(self.nets),
            bounded=bounded_weights(self.nets),
            epsilon_greedy=algorithm.epsilon_greedy,
        )
        parameters = trained_parameters(self.nets)
        policy_head = trained_parameters(self.nets, among=set(agent.policy.parameters()))
        self.optimizer = make_optimizer(config.optim, parameters, self.roles.muon, agent.dtype, policy_head)

    def __call__(self, minibatch: Unroll) -> StepMetrics:
        valid = minibatch.valid
        shares = valid / self._all_reduce.sum(valid.sum()).clamp_(min=1)  # Each step's share in a mean.
        with self._learning_from(minibatch):
            losses, loss_metrics = self.loss(minibatch)
            metrics = _checked_metrics(losses, loss_metrics, valid.shape)
            for gradients in self._gradients:
                gradients.zero()
            losses.backward(shares if self._optim.reduction == "mean" else valid.float())

        with torch.no_grad():
            norms = [gradients.reduce_and_clip(self._optim.max_grad_norm) for gradients in self._gradients]
            self.optimizer.step(self._lr)
            # Invalid steps are overwritten, because their values may be NaN, which a share of zero would not remove.
            values = torch.stack(list(metrics.values())).masked_fill_(minibatch.first[1:], 0)
            means = self._all_reduce.sum(values.mul_(shares).sum((1, 2)))
            return StepMetrics(tuple(metrics), torch.cat([means, *norms]))

    def begin_batch(self, batch: Batch, frames: int, lr: float) -> None:
        """Set what holds for all the steps on one batch."""
        self._lr.fill_(lr)
        if self._algorithm.settings.reward_clip == "none":
            self._reward_limit.update(*batch.buffer.rewards(batch.slots))
        self._algorithm.begin_batch(frames)

    def loss(self, minibatch: Unroll) -> Loss:
        """Return the algorithm's loss, together with curiosity's if that is on."""
        transitions = self.transitions(minibatch)
        if self._curiosity is None:
            return self._algorithm.loss(minibatch, transitions)
        policy = self._algorithm.agent.policy
        reward, (curiosity_loss, curiosity_metrics) = self._curiosity(policy, minibatch, transitions)
        loss, metrics = self._algorithm.loss(minibatch, transitions._replace(reward=reward))
        return loss + curiosity_loss, metrics | curiosity_metrics

    def transitions(self, minibatch: Unroll) -> Transitions:
        """Return the transitions with the rewards and discounts that the loss settings ask for."""
        settings = self._algorithm.settings
        transitions = minibatch.transitions(settings.discount)
        discount = transitions.discount
        if settings.reward_ends_return:
            discount = discount * (transitions.reward == 0)
        if settings.reward_clip == "none":
            reward = self._reward_limit(transitions.reward, minibatch)
        else:
            reward = clip_reward(transitions.reward, settings.reward_clip)
        return transitions._replace(reward=reward, discount=discount)

    @contextlib.contextmanager
    def _learning_from(self, minibatch: Unroll) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for agent in self._agents:
                stack.enter_context(agent.learning_from(minibatch))
            yield

    def _compile_torsos(self) -> None:
        for encoder in self._algorithm.agent.encoders():
            encoder.compile_torsos()
        if self._curiosity is not None:
            self._curiosity.encoders.compile_torsos()


def _checked_metrics(losses: Tensor, loss_metrics: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    """Return all that a step logs, by the names that it is logged under. A user's loss may have got a shape wrong."""
    metrics = {"loss": losses}
    for name, value in loss_metrics.items():
        metrics[metric_name(name)] = value
    for name, value in metrics.items():
        if getattr(value, "shape", None) != shape:
            raise UsageError(f"the algorithm's {name!r} should be a tensor with a value for each step, [T, B]")
    if metrics.keys() >= SQUARES.keys():
        for name, square in SQUARES.items():
            metrics[square] = metrics[name].square()
    return metrics
