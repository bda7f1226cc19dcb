"""Names what limits a run's speed, from the time that each side waits."""

from typing import NamedTuple

from impala.config.schema import FleetConfig
from impala.fleet.records import FULL_LOAD
from impala.stats import Bottleneck

_BUSY = 0.15  # A side that waits for less than this share of its time is working flat out.


class Waits(NamedTuple):
    """Shares of time. Those of actors are means over the working ones."""

    learner: float
    actors: float  # With nothing to do, by their own account.
    ungranted: float  # With no grant, by the learner's account. The rest of their wait is spent in transit.
    load: float  # Of the actors' machines.


def diagnose(waits: Waits | None, config: FleetConfig) -> tuple[Bottleneck, str]:
    """Return the bottleneck and what helps. `waits` is None when no actor is working."""
    if waits is None:
        return "actors", "no actor is playing; start one with `impala actor`, or wait for those that are starting"
    if waits.learner < _BUSY:
        return "learner", "use a GPU (--device cuda), fewer --optim.passes, or a smaller --model.torso"
    if waits.actors < _BUSY:
        return "actors", "they step their envs flat out; add more with --actors, --procs or another machine"
    fixed = config.target_lag
    if waits.actors - waits.ungranted > waits.ungranted:
        remedy = f"a --fleet.target-lag above {fixed:g}" if fixed else "a longer --fleet.unroll, or more --fleet.envs,"
        return "network", f"actors wait on the link; {remedy} hides more of it"
    if waits.load > FULL_LOAD:
        return "actors", "their machines have no idle cores; add actors on another machine"
    if fixed:
        return "lag window", f"both sides wait for grants; raise --fleet.target-lag above {fixed:g}, or set it to none"
    remedy = "the window is still widening" if config.max_lag is None else "raise --fleet.max-lag, which bounds them"
    return "lag window", f"both sides wait for grants; {remedy}"
