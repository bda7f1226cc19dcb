"""What the Q agents share (Mnih et al. 2016, arXiv:1602.01783). Each subclass only says what its target is.

The paper's workers send gradients, while these actors send unrolls. Q is the agent's value plus its centred logits,
so an actor needs only the logits to choose an action.
"""

import copy
from typing import cast

import torch
from torch import Tensor

from impala.algorithms.base import Algorithm, Loss, LossSettings
from impala.config.defaults import algorithm_defaults, default
from impala.config.units import Count
from impala.nets.agent import Agent
from impala.nets.heads import EpsilonGreedy
from impala.unroll import Transitions, Unroll

_NEVER = -(10**15)  # A frame so long ago that the first batch copies the agent.


class QSettings(LossSettings):
    target_frames: Count = default("loss.target_frames")
    """The frames between copies of the agent to the target network."""
    anneal_frames: Count = default("loss.anneal_frames")
    """The frames over which each env's ε falls from 1 to its own final value: 0.1, 0.01 or 0.5."""
    double: bool = default("loss.double")
    """Let the agent choose the best next action, and the target network only value it."""


class QLearning(Algorithm):
    Settings = QSettings
    epsilon_greedy = True
    defaults = algorithm_defaults("q")

    copied_at: Tensor  # The frame at which the target network was last copied.

    def __init__(self, agent: Agent, settings: QSettings) -> None:
        super().__init__(agent, settings)
        self.target = copy.deepcopy(agent).requires_grad_(False).eval()
        # The host keeps the number too, because reading the buffer at each batch would wait for a GPU.
        self._copied_at = _NEVER
        self.register_buffer("copied_at", torch.tensor(_NEVER))
        self.register_load_state_dict_post_hook(QLearning._after_loading)  # type: ignore[no-untyped-call]

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        q = self.agent.action_values(unroll)
        with torch.no_grad():
            target_q = self.target.action_values(unroll)
            ranking = q if self.settings.double else target_q
            best = _value_of(target_q, ranking.argmax(-1))
            taken = _value_of(target_q, unroll.action)
            target = self.td_target(transitions, best, taken)
        self.agent.value.rescale(target)
        error = target - _value_of(q[:-1], transitions.action)
        loss = 0.5 * self.agent.value.normalize(error).square()
        return loss, {"value_loss": loss, "value_target": target}

    def td_target(self, transitions: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        """Return [T, B] targets, from the target network's [T+1, B] values of the best action and of the one taken."""
        raise NotImplementedError

    def begin_batch(self, frames: int) -> None:
        policy = cast(EpsilonGreedy, self.agent.policy)
        policy.anneal(min(1.0, frames / self.settings.anneal_frames))
        if frames - self._copied_at >= self.settings.target_frames:
            self.target.load_state_dict(self.agent.state_dict())
            self.copied_at.fill_(frames)
            self._copied_at = frames

    def _after_loading(self, _: object) -> None:
        self._copied_at = int(self.copied_at)


def _value_of(q: Tensor, action: Tensor) -> Tensor:
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)
