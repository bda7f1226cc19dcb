"""Returns and rewards, as pure functions of time-major tensors."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

RewardClip = Literal["sign", "unit", "soft", "none"]

_LONGEST_TABLE = 128  # Steps; its memory grows with their square.


@torch.no_grad()
def vtrace(
    log_ratio: Tensor,  # [T, B]; log π − log μ of the action taken
    reward: Tensor,  # [T, B]
    discount: Tensor,  # [T, B]; zero where the episode terminated
    value: Tensor,  # [T+1, B]; the last row only bootstraps
    valid: Tensor | None = None,  # [T, B]; false from a final observation to the next episode's first
    lam: float = 1.0,
    rho_max: float | Tensor = 1.0,
    c_max: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return V-trace's value targets and policy advantages, both [T, B] (Espeholt et al. 2018, section 4).

    Both are detached, and the advantage includes the clipped ρ. An invalid row has its own value as its target and
    an advantage of zero, so a time limit bootstraps from the final observation and never sees the next episode.
    """
    if valid is None:
        valid = torch.ones_like(reward, dtype=torch.bool)
    shapes = [tuple(item.shape) for item in (log_ratio, reward, discount, valid)]
    if set(shapes) != {(len(value) - 1, *value.shape[1:])}:
        raise ValueError(f"value must be [T+1, B] and the rest [T, B], not {tuple(value.shape)} and {shapes}")

    invalid, ratio, now = valid.logical_not(), log_ratio.exp(), value[:-1]
    rho = ratio.clamp(max=rho_max)
    delta = (rho * (reward + discount * value[1:] - now)).masked_fill_(invalid, 0)
    onward = rho * discount
    trace = (lam * (onward if c_max is rho_max else ratio.clamp(max=c_max) * discount)).masked_fill_(invalid, 0)
    gap = _sum_back(delta, trace)  # v − V
    return now + gap, delta.addcmul(onward, _next(gap)).masked_fill_(invalid, 0)


def _sum_back(term: Tensor, decay: Tensor) -> Tensor:
    """Solve x[t] = term[t] + decay[t] × x[t+1], with x[T] = 0.

    It is summed as a table of every pair of steps, which takes a dozen operations where a loop takes one a step.
    """
    if (steps := len(term)) > _LONGEST_TABLE:
        half = steps // 2
        later, earlier = _sum_back(term[half:], decay[half:]), term[:half].clone()
        earlier[-1] += decay[half - 1] * later[0]
        return torch.cat([_sum_back(earlier, decay[:half]), later])
    row = torch.arange(steps, device=term.device)
    past = row.view(-1, *[1] * term.ndim) > row.view(-1, *[1] * (term.ndim - 1))  # [t, s, 1]
    reach = decay.masked_fill(past, 1).cumprod(1)  # [t, s, B]; decay[t] × … × decay[s]
    return term + (reach * _next(term)).masked_fill_(past, 0).sum(1)


def _next(rows: Tensor) -> Tensor:
    """Move each row up by one, and end with zeros."""
    return functional.pad(rows, (0, 0) * (rows.ndim - 1) + (-1, 1))


def lambda_return(value: Tensor, reward: Tensor, discount: Tensor, valid: Tensor, lam: float) -> Tensor:
    """Return targets that blend one-step bootstraps (λ = 0) with sampled returns (λ = 1): V-trace on its own policy."""
    return vtrace(torch.zeros_like(reward), reward, discount, value, valid, lam)[0]


def clip_reward(reward: Tensor, mode: RewardClip) -> Tensor:
    """Clip rewards for learning. `soft` is the paper's optimistic asymmetric clipping."""
    match mode:
        case "sign":
            return reward.sign()
        case "unit":
            return reward.clamp(-1, 1)
        case "soft":
            squashed = 5 * torch.tanh(reward / 5)
            return torch.where(reward < 0, 0.3 * squashed, squashed)
        case "none":
            return reward
