"""A self-predictive loss, after SPR (Schwarzer et al. 2021, arXiv:2007.05929) and MR.Q (arXiv:2501.16142).

Rewards are rare, and say little about what is on the screen. Having to predict its own later features, and the rewards
on the way there, teaches the encoder at every step what moves and what the actions do.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

HORIZON = 4  # In steps.
_HIDDEN = 256
_ACTION_DEVIATION = 0.3  # An action's code is sparse, so it needs larger weights than the features to count at all.


class Predictor(nn.Module):
    """From a step's features and the next actions, predicts the features after those actions and their rewards."""

    def __init__(self, features: int, action_size: int) -> None:
        super().__init__()
        self.of_features = nn.Linear(features, _HIDDEN)
        self.of_actions = nn.Linear(action_size * HORIZON, _HIDDEN, bias=False)
        self.output = nn.Linear(_HIDDEN, 1 + features)
        nn.init.normal_(self.of_actions.weight, std=_ACTION_DEVIATION)

    def forward(
        self,
        features: Tensor,  # [T+1, B, features]
        action: Tensor,  # [T, B, action_size]; the actions' codes
        reward: Tensor,  # [T, B]
        valid: Tensor,  # [T, B]
    ) -> Tensor:
        """Return each step's loss, [T, B]. It is zero where the episode or the segment ends within the horizon."""
        hidden = self.of_features(features[:-1]) + self.of_actions(_windows(action).flatten(2))
        predicted = self.output(hidden.relu())
        # Rewards are clipped, so that large ones cannot drown the other losses.
        reward_error = (predicted[..., 0] - _windows(reward.clamp(-1, 1)).sum(-1)).square()
        # The target is detached. Otherwise the encoder would learn to make every observation look the same.
        later = _windows(features[1:].detach())[..., -1]
        feature_error = 1 - functional.cosine_similarity(predicted[..., 1:], later, dim=-1)
        return torch.where(_windows(valid).all(-1), reward_error + feature_error, 0)


def _windows(rows: Tensor) -> Tensor:  # [T, ...] to [T, ..., HORIZON]
    """Give each row the ones that follow it. Beyond the last row they are zero."""
    padding = rows.new_zeros(HORIZON - 1, *rows.shape[1:])
    return torch.cat([rows, padding]).unfold(0, HORIZON, 1)
