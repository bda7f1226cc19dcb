"""The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363). It works beside any algorithm.

Its encoder learns features from which the action between two observations can be told, and so ignores what the agent
cannot affect. The bonus is the error in predicting the next features.
"""

import torch
from torch import Tensor, nn

from impala.algorithms.base import Loss
from impala.config.schema import IcmConfig, ModelConfig
from impala.nets.agent import Agent
from impala.nets.encoders import mlp, output_size, small
from impala.unroll import Transitions, Unroll

_HIDDEN = 256


class Curiosity(nn.Module):
    def __init__(self, agent: Agent, config: IcmConfig) -> None:
        super().__init__()
        self._config = config
        shapes = agent.input_shapes
        self.encoders = nn.ModuleList((small if len(shape) == 3 else mlp)(shape, ModelConfig()) for shape in shapes)
        features, action = sum(map(output_size, self.encoders, shapes)), agent.policy.code_size
        self.inverse = nn.Sequential(nn.Linear(2 * features, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, action))
        self.ahead = nn.Sequential(nn.Linear(features + action, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, features))

    def forward(self, agent: Agent, unroll: Unroll, transitions: Transitions) -> tuple[Tensor, Loss]:
        """Return the rewards to learn from instead, and this module's own loss; all [T, B]."""
        features = agent.encode(self.encoders, unroll).unflatten(0, unroll.first.shape)
        action = agent.policy.code(transitions.action)

        guess = self.inverse(torch.cat([features[:-1], features[1:]], -1))
        if agent.spec.actions.continuous:
            inverse_loss = 0.5 * (guess - action).square().sum(-1)
        else:
            inverse_loss = -agent.policy.log_prob(guess, transitions.action)
        # Detached, or the encoder would learn to make every observation look the same.
        known = features.detach()
        surprise = 0.5 * (self.ahead(torch.cat([known[:-1], action], -1)) - known[1:]).square().sum(-1)

        bonus = self._config.bonus_weight * surprise.detach() * transitions.valid
        loss = 10 * (0.8 * inverse_loss + 0.2 * surprise)
        metrics = {"curiosity_bonus": bonus, "curiosity_inverse_loss": inverse_loss}
        return self._config.env_reward_weight * transitions.reward + bonus, (loss, metrics)
