"""Returns and rewards, as pure functions of time-major tensors."""

from typing import Literal

import torch
from torch import Tensor

RewardClip = Literal["sign", "unit", "soft", "none"]


@torch.no_grad()
def vtrace(
    log_ratio: Tensor,  # [T, B]; log π − log μ of the action taken
    reward: Tensor,  # [T, B]
    discount: Tensor,  # [T, B]; zero where the episode terminated
    value: Tensor,  # [T+1, B]; the last row only bootstraps
    valid: Tensor | None = None,  # [T, B]; false from a final observation to the next episode's first
    lam: float = 1.0,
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

    valid = valid.bool()
    ratio = log_ratio.exp()
    rho = ratio.clamp(max=rho_max)
    delta = torch.where(valid, rho * (reward + discount * value[1:] - value[:-1]), 0)
    trace = torch.where(valid, discount * lam * ratio.clamp(max=c_max), 0)

    gap = [torch.zeros_like(delta[0])]  # v − V, from row T backwards
    for delta_t, trace_t in zip(delta.unbind()[::-1], trace.unbind()[::-1], strict=True):
        gap.append(torch.addcmul(delta_t, trace_t, gap[-1]))
    target = value + torch.stack(gap[::-1])

    advantage = torch.where(valid, rho * (reward + discount * target[1:] - value[:-1]), 0)
    return target[:-1], advantage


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
