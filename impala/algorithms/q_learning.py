"""What the Q agents share (Mnih et al. 2016, arXiv:1602.01783). Each only says what its target is.

The paper's workers shipped gradients; these ship unrolls. Q is in the duelling form (Wang et al. 2016): the agent's
value plus its logits, so an actor needs the logits alone.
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
from impala.spec import ILLEGAL
from impala.unroll import Transitions, Unroll


class QSettings(LossSettings):
    target_frames: Count = default("loss.target_frames")
    """Frames between copies of the agent to the target network."""
    anneal_frames: Count = default("loss.anneal_frames")
    """Frames over which each env's ε falls from 1 to its own final value: 0.1, 0.01 or 0.5."""
    double: bool = default("loss.double")
    """Let the agent choose the best next action, and the target network only value it."""


class QLearning(Algorithm):
    Settings = QSettings
    epsilon_greedy = True
    defaults = algorithm_defaults("q")

    copied_at: Tensor

    def __init__(self, agent: Agent, settings: QSettings) -> None:
        super().__init__(agent, settings)
        self.target = copy.deepcopy(agent).requires_grad_(False).eval()
        self._copied_at = -(10**15)  # So that the first batch makes a copy.
        self.register_buffer("copied_at", torch.tensor(self._copied_at))
        self.register_load_state_dict_post_hook(QLearning._note_copy)  # type: ignore[no-untyped-call]

    def _note_copy(self, _: object) -> None:
        """Keep the number at hand as well, for reading it from a GPU at each batch would wait for the GPU."""
        self._copied_at = int(self.copied_at)

    def begin_batch(self, frames: int) -> None:
        cast(EpsilonGreedy, self.agent.policy).annealed.fill_(min(1.0, frames / self.settings.anneal_frames))
        if frames - self._copied_at >= self.settings.target_frames:
            self.target.load_state_dict(self.agent.state_dict())
            self.copied_at.fill_(frames)
            self._copied_at = frames

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        q = action_values(self.agent, unroll)
        with torch.no_grad():
            frozen = action_values(self.target, unroll)
            best = pick(frozen, (q if self.settings.double else frozen).argmax(-1))
            target = self.td_target(transitions, best, taken=pick(frozen, unroll.action))
        self.agent.value.rescale(target)
        loss = 0.5 * self.agent.value.in_units(target - pick(q[:-1], transitions.action)).square()
        return loss, {"value_loss": loss, "value_target": target}

    def td_target(self, transitions: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        """Return [T, B] targets, from the target network's [T+1, B] values of the best action and of the one taken."""
        raise NotImplementedError


def action_values(agent: Agent, unroll: Unroll) -> Tensor:  # [T+1, B, A]
    logits, value, _ = agent(unroll)
    if agent.spec.masked:
        legal = logits > ILLEGAL
        usual = (logits * legal).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True)
    else:
        usual = logits.mean(-1, keepdim=True)
    q: Tensor = value.unsqueeze(-1) + agent.value.scale.unsqueeze(-1) * (logits - usual)
    return q


def pick(q: Tensor, action: Tensor) -> Tensor:
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)
