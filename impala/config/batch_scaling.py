"""Makes the rates follow the size of a gradient step (Hilton et al. 2021, arXiv:2110.00641).

A step on k times the frames has 1/√k of the noise, and can be √k times as long. The default rate falls with the root of
the frames, so stretching its fall k times gives that in the long run, and never a rate above the first.
"""

from impala.config.defaults import DEFAULTS, Layer, merge
from impala.config.schema import Config


def paced(config: Config, usual: Layer, asked: Layer) -> Config:
    """Stretch the schedules that `asked` leaves out, by the frames of a step over those of the `usual` one."""
    optim, loss, tuned = config.optim, config.loss, merge(DEFAULTS["all"], usual)["optim"]
    if not tuned["decay_frames"]:
        return config
    mixed = 1 + config.replay.ratio
    fresh = min(optim.minibatch / mixed, config.fleet.batch * config.fleet.unroll) / optim.passes
    stretch = max(1.0, fresh * tuned["passes"] / tuned["minibatch"])
    if "decay_frames" not in asked.get("optim", {}):
        optim = optim.model_copy(update={"decay_frames": round(optim.decay_frames * stretch)})
    if "boost_frames" not in asked.get("loss", {}) and "boost_frames" in loss and loss.get("entropy_boost") != 1:
        loss = loss | {"boost_frames": round(loss["boost_frames"] * stretch)}
    return config.model_copy(update={"optim": optim, "loss": loss})
