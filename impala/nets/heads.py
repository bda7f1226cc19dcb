"""Heads: from features to a policy and a value, always in fp32."""

import torch
from torch import Tensor, nn

from impala.nets.torsos import orthogonal


class CategoricalPolicy(nn.Module):
    """Makes logits, and knows what they mean."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(features, actions), gain=0.01)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features)
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Draw by the Gumbel-max trick, which gives an action in range whatever the logits hold."""
        return (logits - torch.empty_like(logits).exponential_(generator=generator).log_()).argmax(-1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)


class Value(nn.Module):
    """Gives values in the units of the reward, and can learn them in units of the returns' running size."""

    _MEMORY = 100  # Minibatches.
    _LEAST_SCALE = 1e-4

    scale: Tensor
    count: Tensor

    def __init__(self, features: int, adaptive: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        # From zero when adaptive, so that only real rewards set the scale.
        orthogonal(self.linear, gain=0.0 if adaptive else 1.0)
        self._adaptive = adaptive
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, features: Tensor) -> Tensor:
        value: Tensor = self.linear(features).squeeze(-1) * self.scale
        return value

    @torch.no_grad()
    def rescale(self, target: Tensor) -> None:
        """Follow the root mean square of the targets."""
        if self._adaptive:
            size = target.square().mean()
            self.count += size > 0  # Until the first reward there is nothing to follow.
            share = (self.count > 0) / self.count.clamp(1, self._MEMORY)
            # Replaced, not changed in place: the pending backward pass needs the old one.
            self.scale = self.scale.square().lerp(size, share).sqrt().clamp(min=self._LEAST_SCALE)
