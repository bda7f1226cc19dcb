"""Heads: from features to a policy and a value, always in fp32. A policy makes logits, and knows what they mean."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from impala.nets.encoders import orthogonal
from impala.spec import ILLEGAL, Actions, EnvSpec


class Categorical(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(features, classes), gain=0.01)
        self.code_size = classes

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features)
        return logits

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Return the logits to act on."""
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Draw by the Gumbel-max trick, which gives an action in range whatever the logits hold."""
        return self.best(logits - torch.empty_like(logits).exponential_(generator=generator).log_())

    def best(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = self._log_probs(logits)
        return -(log_probs.exp() * log_probs).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        """Turn an action into `code_size` numbers that a net can take."""
        return functional.one_hot(action, self.code_size).float()

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        """What is worth logging of this kind of policy."""
        return {}

    def _log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1).clamp(min=ILLEGAL)


class MultiCategorical(Categorical):
    """Several independent choices, whose logits lie end to end."""

    def __init__(self, features: int, classes: tuple[int, ...]) -> None:
        super().__init__(features, sum(classes))
        self._classes = list(classes)

    def best(self, logits: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in logits.split(self._classes, -1)], -1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return (self._log_probs(logits) * self.code(action)).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        parts = zip(action.unbind(-1), self._classes, strict=True)
        return torch.cat([functional.one_hot(part, classes) for part, classes in parts], -1).float()

    def _log_probs(self, logits: Tensor) -> Tensor:
        return torch.cat([part.log_softmax(-1) for part in logits.split(self._classes, -1)], -1).clamp(min=ILLEGAL)


class EpsilonGreedy(Categorical):
    """For Q agents: the logits rank the actions, and each env explores with an ε of its own (Mnih et al. 2016)."""

    _FINAL_EPSILONS = (0.1, 0.01, 0.5)
    _ODDS = (0.4, 0.3, 0.3)

    annealed: Tensor

    def __init__(self, features: int, classes: int, masked: bool) -> None:
        super().__init__(features, classes)
        self._masked = masked
        # From 0 to 1. The learner sets it and it travels with the weights, so a new actor does not start again at ε 1.
        self.register_buffer("annealed", torch.zeros(()))
        self.final_epsilon: Tensor | None = None  # [B, 1]; drawn at the first step

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self.final_epsilon is None:
            drawn = torch.tensor(self._ODDS).multinomial(logits.shape[-2], replacement=True, generator=generator)
            self.final_epsilon = torch.tensor(self._FINAL_EPSILONS)[drawn, None]
        epsilon = 1 - self.annealed * (1 - self.final_epsilon)
        if self._masked:
            legal = logits > ILLEGAL
            explored = epsilon * legal / legal.sum(-1, keepdim=True)
        else:
            explored = epsilon / self.code_size
        return torch.addcmul(explored, self.code(self.best(logits)), 1 - epsilon).log_()


class Gaussian(nn.Module):
    """Its logits are means and then log deviations, in units where an action's bounds are ±1."""

    _LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

    def __init__(self, features: int, size: int, std: float = 1.0) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(features, size), gain=0.01)
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))
        self.code_size = size

    def forward(self, features: Tensor) -> Tensor:
        mean = self.linear(features)
        return torch.cat([mean, self.log_std.clamp(-5, 2).expand_as(mean)], -1)

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """The sample is not clipped here, for a clipped one would not have the probability that `log_prob` gives."""
        mean, log_std = logits.chunk(2, -1)
        return mean + log_std.exp() * torch.randn(mean.shape, generator=generator)

    def best(self, logits: Tensor) -> Tensor:
        return logits[..., : self.code_size]

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        mean, log_std = logits.chunk(2, -1)
        return (-0.5 * ((action - mean) / log_std.exp()).square() - log_std - self._LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        return (logits[..., self.code_size :] + 0.5 + self._LOG_ROOT_TWO_PI).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        return action.clamp(-1, 1)

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        return {"action_std": logits[..., self.code_size :].exp().mean(-1)}


class Mixed(nn.Module):
    """Choices and amounts. Its logits and its actions are those of the one and then those of the other."""

    def __init__(self, features: int, actions: Actions, std: float) -> None:
        super().__init__()
        self.choices, self.amounts = (
            MultiCategorical(features, actions.discrete),
            Gaussian(features, actions.continuous, std),
        )
        self.code_size = self.choices.code_size + self.amounts.code_size
        self._count = len(actions.discrete)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.choices(features), self.amounts(features)], -1)

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        return torch.cat([head.sample(part, generator).float() for head, part in self._each(logits)], -1)

    def best(self, logits: Tensor) -> Tensor:
        return torch.cat([head.best(part).float() for head, part in self._each(logits)], -1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        (_, choices), (_, amounts), (chosen, drawn) = *self._each(logits), self._split(action)
        return self.choices.log_prob(choices, chosen) + self.amounts.log_prob(amounts, drawn)

    def entropy(self, logits: Tensor) -> Tensor:
        return torch.add(*(head.entropy(part) for head, part in self._each(logits)))

    def code(self, action: Tensor) -> Tensor:
        chosen, drawn = self._split(action)
        return torch.cat([self.choices.code(chosen), self.amounts.code(drawn)], -1)

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        return self.amounts.metrics(logits[..., self.choices.code_size :])

    def _each(self, logits: Tensor) -> list[tuple[Categorical | Gaussian, Tensor]]:
        options = self.choices.code_size
        return [(self.choices, logits[..., :options]), (self.amounts, logits[..., options:])]

    def _split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        return action[..., : self._count].long(), action[..., self._count :]


def make_policy(features: int, spec: EnvSpec, epsilon_greedy: bool, std: float) -> Categorical | Gaussian | Mixed:
    match (actions := spec.actions).kind:
        case "Discrete" if epsilon_greedy:
            return EpsilonGreedy(features, actions.logits, spec.masked)
        case "Discrete":
            return Categorical(features, actions.logits)
        case "MultiDiscrete":
            return MultiCategorical(features, actions.sizes)
        case "Box":
            return Gaussian(features, actions.continuous, std)
        case "Mixed":
            return Mixed(features, actions, std)
