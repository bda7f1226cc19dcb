"""Makes the learning rate follow the size of a gradient step (Hilton et al. 2021, arXiv:2110.00641).

A gradient step on k times the frames has 1/√k of the noise, so its learning rate can be √k times as high. The default
rate falls with the square root of the frames. Stretching that fall k times therefore gives the higher rate in the long
run, and never a rate above the initial one.
"""

from impala.config.defaults import DEFAULTS, Layer, merge
from impala.config.schema import Config


def stretch_decay(config: Config, defaults: Layer, asked: Layer) -> Config:
    """Unless it was asked for, stretch `optim.decay_frames` if gradient steps are larger than under `defaults`."""
    default_optim = merge(DEFAULTS["all"], defaults)["optim"]
    if not default_optim["decay_frames"] or "decay_frames" in asked.get("optim", {}):
        return config
    stretch = max(1.0, _fresh_steps_per_gradient_step(config) * default_optim["passes"] / default_optim["minibatch"])
    optim = config.optim.model_copy(update={"decay_frames": round(config.optim.decay_frames * stretch)})
    return config.model_copy(update={"optim": optim})


def _fresh_steps_per_gradient_step(config: Config) -> float:
    fresh_in_minibatch = config.optim.minibatch / (1 + config.replay.ratio)
    fresh_in_batch = config.fleet.batch * config.fleet.unroll
    return min(fresh_in_minibatch, fresh_in_batch) / config.optim.passes
