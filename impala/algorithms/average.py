"""The weights that actors play with: a running average of those that are trained."""

import torch
from torch import Tensor, nn

_WARM_UP = 50  # It spans at most one in this many of the steps so far: early on, fresh weights matter more than calm.


class Average:
    """Bold gradient steps learn fast, but leave the weights jittering around a good policy, which their average is.

    To V-trace it is one more behaviour policy. Over one step, it is the trained weights themselves.
    """

    def __init__(self, agent: nn.Module, steps: int) -> None:
        self._agent = agent
        self._longest = steps
        self.steps = torch.zeros((), dtype=torch.int64)  # On the CPU, where it is read without waiting for a GPU.
        self._trained: dict[str, Tensor] = dict(agent.named_parameters(remove_duplicate=False))
        self._means = {name: parameter.detach().clone() for name, parameter in self._trained.items()}

    @torch.no_grad()
    def follow(self) -> None:
        """Take in one gradient step."""
        span = min(self._longest, 1 + int(self.steps.add_(1)) // _WARM_UP)
        torch._foreach_lerp_(list(self._means.values()), list(self._trained.values()), 1 / span)

    def start_from(self, tensors: dict[str, Tensor]) -> None:
        """Load some of the agent's tensors, and forget what came before."""
        self._agent.load_state_dict(tensors, strict=False)
        for name, mean in self._means.items():
            mean.copy_(self._trained[name].detach())

    def state(self) -> dict[str, Tensor]:
        """The agent's live tensors, with its parameters averaged."""
        return self._agent.state_dict() | self._means
