"""IMPALA with an auxiliary loss: impala train --env Breakout --algo examples.my_auxiliary_loss:RewardPrediction"""

import torch
from torch import nn

import impala


class RewardPrediction(impala.Impala):
    """Also predicts each reward from the features and the action. It inherits all of IMPALA's defaults."""

    class Settings(impala.Impala.Settings):
        prediction_weight: float = 1.0
        """The weight of the error in the predicted reward."""

    def __init__(self, agent, settings) -> None:
        super().__init__(agent, settings)
        inputs = agent.feature_size + agent.policy.code_size
        self.predictor = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def loss(self, unroll, transitions) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        features = self.agent.encode(unroll)  # [T+1, B, F]
        loss, metrics = super().loss(unroll, transitions, features)

        action = self.agent.policy.code(transitions.action)
        predicted = self.predictor(torch.cat([features[:-1], action], -1)).squeeze(-1)
        error = (predicted - transitions.reward.sign()).square()  # The sign suits rewards of any size.
        return loss + self.settings.prediction_weight * error, metrics | {"prediction_error": error}
