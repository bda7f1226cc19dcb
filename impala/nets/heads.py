"""Policy heads, one for each kind of action. A head makes logits from features, and knows what they mean.

Heads always compute in float32.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from impala.nets.torsos import orthogonal
from impala.spec import ILLEGAL, Actions, EnvSpec


class PolicyHead(nn.Module):
    """What every policy head can do."""

    code_size: int  # The length of an action's code.

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Return the logits that an actor draws its action from."""
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def best(self, logits: Tensor) -> Tensor:
        """Return the most likely action."""
        raise NotImplementedError

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def divergence(self, behaviour: Tensor, logits: Tensor) -> Tensor:
        """Return KL(μ ‖ π), where μ has the logits `behaviour` and π has `logits`."""
        raise NotImplementedError

    def code(self, action: Tensor) -> Tensor:
        """Turn an action into `code_size` numbers that a network can take as an input."""
        raise NotImplementedError

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        """Return what is worth logging for this kind of policy."""
        return {}


class Categorical(PolicyHead):
    """One discrete choice."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(features, classes), gain=0.01)
        self.code_size = classes

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features)
        return logits

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Draw by the Gumbel-max trick, which gives an action in range whatever the logits hold."""
        noise = torch.empty_like(logits).exponential_(generator=generator).log_()
        return self.best(logits - noise)

    def best(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = self._log_probs(logits)
        return -(log_probs.exp() * log_probs).sum(-1)

    def divergence(self, behaviour: Tensor, logits: Tensor) -> Tensor:
        log_probs = self._log_probs(behaviour)
        return (log_probs.exp() * (log_probs - self._log_probs(logits))).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        return functional.one_hot(action, self.code_size).float()

    def _log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1).clamp(min=ILLEGAL)


class MultiCategorical(Categorical):
    """Several independent discrete choices, whose logits lie end to end."""

    def __init__(self, features: int, classes: tuple[int, ...]) -> None:
        super().__init__(features, sum(classes))
        self._classes = list(classes)

    def best(self, logits: Tensor) -> Tensor:
        parts = logits.split(self._classes, -1)
        return torch.stack([part.argmax(-1) for part in parts], -1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return (self._log_probs(logits) * self.code(action)).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        parts = zip(action.unbind(-1), self._classes, strict=True)
        return torch.cat([functional.one_hot(part, classes) for part, classes in parts], -1).float()

    def _log_probs(self, logits: Tensor) -> Tensor:
        parts = logits.split(self._classes, -1)
        return torch.cat([part.log_softmax(-1) for part in parts], -1).clamp(min=ILLEGAL)


class EpsilonGreedy(Categorical):
    """The head of a Q agent. Its logits rank the actions, and each env explores with its own ε (Mnih et al. 2016)."""

    _FINAL_EPSILONS = (0.1, 0.01, 0.5)
    _PROBABILITIES = (0.4, 0.3, 0.3)  # With which an env gets each of those.

    annealed: Tensor

    def __init__(self, features: int, classes: int, masked: bool) -> None:
        super().__init__(features, classes)
        self._masked = masked
        self._final_epsilon: Tensor | None = None  # [B, 1]; drawn at the first step
        # It is a buffer so that it travels with the weights. Otherwise a new actor would start again at an ε of 1.
        self.register_buffer("annealed", torch.zeros(()))

    def anneal(self, share: float) -> None:
        """Set how far ε has fallen: 0 gives an ε of 1, and 1 gives each env's final ε."""
        self.annealed.fill_(share)

    def fix_epsilon(self, epsilon: float) -> None:
        """Explore with this ε in every env."""
        self.anneal(1.0)
        self._final_epsilon = torch.tensor([[epsilon]])

    def behaviour(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self._final_epsilon is None:
            envs = logits.shape[-2]
            drawn = torch.tensor(self._PROBABILITIES).multinomial(envs, replacement=True, generator=generator)
            self._final_epsilon = torch.tensor(self._FINAL_EPSILONS)[drawn, None]
        epsilon = 1 - self.annealed * (1 - self._final_epsilon)
        if self._masked:
            legal = logits > ILLEGAL
            exploring = epsilon * legal / legal.sum(-1, keepdim=True)
        else:
            exploring = epsilon / self.code_size
        greedy = self.code(self.best(logits))
        return torch.addcmul(exploring, greedy, 1 - epsilon).log_()


class Gaussian(PolicyHead):
    """Continuous actions. The logits are means and then log deviations, in units where an action's bounds are ±1."""

    _LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

    def __init__(self, features: int, size: int, std: float = 1.0) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(features, size), gain=0.01)
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))
        self.code_size = size

    def forward(self, features: Tensor) -> Tensor:
        mean = self.linear(features)
        return torch.cat([mean, self.log_std.clamp(-5, 2).expand_as(mean)], -1)

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """The sample is not clipped here, because a clipped one would not have the probability of `log_prob`."""
        mean, log_std = logits.chunk(2, -1)
        return mean + log_std.exp() * torch.randn(mean.shape, generator=generator)

    def best(self, logits: Tensor) -> Tensor:
        return logits[..., : self.code_size]

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        mean, log_std = logits.chunk(2, -1)
        standardized = (action - mean) / log_std.exp()
        return (-0.5 * standardized.square() - log_std - self._LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_std = logits[..., self.code_size :]
        return (log_std + 0.5 + self._LOG_ROOT_TWO_PI).sum(-1)

    def divergence(self, behaviour: Tensor, logits: Tensor) -> Tensor:
        behaviour_mean, behaviour_log_std = behaviour.chunk(2, -1)
        mean, log_std = logits.chunk(2, -1)
        log_std_ratio = behaviour_log_std - log_std
        distance = (behaviour_mean - mean) / log_std.exp()
        return (0.5 * ((2 * log_std_ratio).expm1() + distance.square()) - log_std_ratio).sum(-1)

    def code(self, action: Tensor) -> Tensor:
        return action.clamp(-1, 1)

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        log_std = logits[..., self.code_size :]
        return {"action_std": log_std.exp().mean(-1)}


class Mixed(PolicyHead):
    """Discrete choices beside continuous amounts. In both the logits and the action, the discrete part comes first."""

    def __init__(self, features: int, actions: Actions, std: float) -> None:
        super().__init__()
        self.choices = MultiCategorical(features, actions.discrete)
        self.amounts = Gaussian(features, actions.continuous, std)
        self.code_size = self.choices.code_size + self.amounts.code_size
        self._choice_count = len(actions.discrete)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.choices(features), self.amounts(features)], -1)

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        discrete, continuous = self._split_logits(logits)
        choices = self.choices.sample(discrete, generator)
        amounts = self.amounts.sample(continuous, generator)
        return torch.cat([choices.float(), amounts], -1)

    def best(self, logits: Tensor) -> Tensor:
        discrete, continuous = self._split_logits(logits)
        return torch.cat([self.choices.best(discrete).float(), self.amounts.best(continuous)], -1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        discrete, continuous = self._split_logits(logits)
        choices, amounts = self._split_action(action)
        return self.choices.log_prob(discrete, choices) + self.amounts.log_prob(continuous, amounts)

    def entropy(self, logits: Tensor) -> Tensor:
        discrete, continuous = self._split_logits(logits)
        return self.choices.entropy(discrete) + self.amounts.entropy(continuous)

    def divergence(self, behaviour: Tensor, logits: Tensor) -> Tensor:
        discrete, continuous = zip(self._split_logits(behaviour), self._split_logits(logits), strict=True)
        return self.choices.divergence(*discrete) + self.amounts.divergence(*continuous)

    def code(self, action: Tensor) -> Tensor:
        choices, amounts = self._split_action(action)
        return torch.cat([self.choices.code(choices), self.amounts.code(amounts)], -1)

    def metrics(self, logits: Tensor) -> dict[str, Tensor]:
        _, continuous = self._split_logits(logits)
        return self.amounts.metrics(continuous)

    def _split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        options = self.choices.code_size
        return logits[..., :options], logits[..., options:]

    def _split_action(self, action: Tensor) -> tuple[Tensor, Tensor]:
        return action[..., : self._choice_count].long(), action[..., self._choice_count :]


def make_policy(features: int, spec: EnvSpec, epsilon_greedy: bool, std: float) -> PolicyHead:
    """Build the head for an env's actions. `std` is the deviation that continuous actions start with."""
    actions = spec.actions
    match actions.kind:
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
