"""V-trace, λ-returns and reward clipping, as pure functions of time-major tensors."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from impala import native

RewardClip = Literal["sign", "unit", "soft", "none"]

_LONGEST_TABLE = 128  # In steps. The table's memory grows with their square.


@torch.no_grad()
def vtrace(
    log_ratio: Tensor,  # [T, B]; log π − log μ of the action taken
    reward: Tensor,  # [T, B]
    discount: Tensor,  # [T, B]; zero where the episode terminated
    value: Tensor,  # [T+1, B]; the last row only bootstraps
    valid: Tensor | None = None,  # [T, B]; false from a final observation to the next episode's first
    lam: float | Tensor = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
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

    invalid = valid.logical_not()
    ratio = log_ratio.exp()
    rho = ratio.clamp(max=rho_max)
    current_value = value[:-1]
    delta = (rho * (reward + discount * value[1:] - current_value)).masked_fill_(invalid, 0)

    discounted_rho = rho * discount
    discounted_c = discounted_rho if c_max == rho_max else ratio.clamp(max=c_max) * discount
    trace = (lam * discounted_c).masked_fill_(invalid, 0)
    correction = _discounted_sum(delta, trace)  # v − V

    target = current_value + correction
    advantage = delta.addcmul(discounted_rho, _next_rows(correction)).masked_fill_(invalid, 0)
    return target, advantage


def _discounted_sum(term: Tensor, decay: Tensor) -> Tensor:
    """Solve x[t] = term[t] + decay[t] × x[t+1], with x[T] = 0."""
    if native.IS_BUILT and term.is_cpu and term.dtype == decay.dtype == torch.float32:
        sums = term.clone(memory_format=torch.contiguous_format)
        native.kernels.discount(sums.numpy(), decay.contiguous().numpy(), math.prod(term.shape[1:]))
        return sums
    return _sum_as_table(term, decay)


def _sum_as_table(term: Tensor, decay: Tensor) -> Tensor:
    """Sum over every pair of steps. That takes a dozen operations, where a loop takes one for each step."""
    steps = len(term)
    if steps > _LONGEST_TABLE:
        half = steps // 2
        later = _sum_as_table(term[half:], decay[half:])
        earlier_terms = term[:half].clone()
        earlier_terms[-1] += decay[half - 1] * later[0]
        return torch.cat([_sum_as_table(earlier_terms, decay[:half]), later])

    batch_axes = (1,) * (term.ndim - 1)
    row = torch.arange(steps, device=term.device)
    is_past = row.view(-1, 1, *batch_axes) > row.view(-1, *batch_axes)  # [t, s, 1]; whether s is before t
    products = decay.masked_fill(is_past, 1).cumprod(1)  # [t, s, B]; decay[t] × … × decay[s]
    return term + (products * _next_rows(term)).masked_fill_(is_past, 0).sum(1)


def _next_rows(rows: Tensor) -> Tensor:
    """Move each row up by one, and end with zeros."""
    no_padding = (0, 0) * (rows.ndim - 1)
    return functional.pad(rows, (*no_padding, -1, 1))


def lambda_return(value: Tensor, reward: Tensor, discount: Tensor, valid: Tensor, lam: float) -> Tensor:
    """Return targets that blend one-step bootstraps (λ = 0) with sampled returns (λ = 1). This is on-policy V-trace."""
    target, _ = vtrace(torch.zeros_like(reward), reward, discount, value, valid, lam)
    return target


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
