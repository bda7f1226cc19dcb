"""The learning rate, as a function of the frames trained on."""

import math

from impala.config.schema import Config
from impala.stats import WarmUp


def learning_rate(config: Config, frames: int, warm_up: WarmUp | None = None) -> float:
    """Return the scheduled rate, or less while a warm-up is still rising to it."""
    rate = _scheduled_rate(config, frames)
    if warm_up is None or frames >= warm_up.start + warm_up.length:
        return rate
    rising = warm_up.lr + (rate - warm_up.lr) * (frames - warm_up.start) / warm_up.length
    return min(rate, rising)


def warm_up_from(config: Config, frames: int, lr: float) -> WarmUp:
    """Plan a rise from `lr`, over a tenth of the frames so far or of those that are left, whichever are fewer."""
    length = min(config.frames - frames, frames) // 10
    return WarmUp(start=frames, length=max(1, length), lr=lr)


def _scheduled_rate(config: Config, frames: int) -> float:
    optim = config.optim
    remaining = max(0.0, 1 - frames / config.frames)
    match optim.schedule:
        case "constant":
            share = 1.0
        case "linear":
            share = remaining
        case "cosine":
            share = (1 - math.cos(math.pi * remaining)) / 2
    rate = optim.lr * share
    if optim.decay_frames:
        rate /= math.sqrt(1 + frames / optim.decay_frames)
    return rate
