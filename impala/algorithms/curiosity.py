"""The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363). It works beside any algorithm.

Its encoder learns features from which the action between two observations can be told, and so ignores whatever the
agent cannot affect. The bonus is the error in predicting the next features.
"""

import torch
from torch import Tensor, nn

from impala.algorithms.base import Loss
from impala.config.schema import IcmConfig, ModelConfig
from impala.nets.agent import Agent
from impala.nets.encoders import TorsoEncoder
from impala.nets.heads import PolicyHead
from impala.nets.readers import make_reader
from impala.nets.torsos import mlp, small
from impala.unroll import Transitions, Unroll

# As in the paper.
_HIDDEN = 256
_LOSS_WEIGHT = 10
_INVERSE_SHARE = 0.8
_FORWARD_SHARE = 0.2


class Curiosity(nn.Module):
    def __init__(self, agent: Agent, config: IcmConfig) -> None:
        super().__init__()
        self._config = config
        self._has_continuous_actions = agent.spec.actions.continuous > 0
        readers = []
        torsos = []
        for spec, normalizer in zip(agent.inputs.specs.values(), agent.inputs, strict=True):
            reader = make_reader(spec, normalizer, torso=None)
            make_torso = small if spec.kind == "image" else mlp
            readers.append(reader)
            torsos.append(make_torso(reader.shape, ModelConfig()))
        self.encoders = TorsoEncoder(agent.inputs, readers, torsos, agent.dtype)

        features = self.encoders.size
        action_size = agent.policy.code_size
        self.inverse = _two_layers(2 * features, action_size)  # The inverse model, which predicts the action.
        self.ahead = _two_layers(features + action_size, features)  # The forward model, which predicts the features.

    def forward(self, policy: PolicyHead, unroll: Unroll, transitions: Transitions) -> tuple[Tensor, Loss]:
        """Return the rewards to learn from in place of the env's, and this module's own loss. All are [T, B]."""
        features = self.encoders(unroll).unflatten(0, unroll.first.shape)
        action = policy.code(transitions.action)

        predicted_action = self.inverse(torch.cat([features[:-1], features[1:]], -1))
        if self._has_continuous_actions:
            inverse_loss = 0.5 * (predicted_action - action).square().sum(-1)
        else:
            inverse_loss = -policy.log_prob(predicted_action, transitions.action)

        # Detach the features. Otherwise the encoder would learn to make every observation look the same.
        fixed = features.detach()
        predicted_features = self.ahead(torch.cat([fixed[:-1], action], -1))
        forward_loss = 0.5 * (predicted_features - fixed[1:]).square().sum(-1)

        bonus = self._config.bonus_weight * forward_loss.detach() * transitions.valid
        loss = _LOSS_WEIGHT * (_INVERSE_SHARE * inverse_loss + _FORWARD_SHARE * forward_loss)
        reward = self._config.env_reward_weight * transitions.reward + bonus
        metrics = {"curiosity_bonus": bonus, "curiosity_inverse_loss": inverse_loss}
        return reward, (loss, metrics)


def _two_layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
