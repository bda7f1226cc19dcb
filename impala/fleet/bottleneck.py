"""Names what limits a run's speed, from the time that each side waits."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from impala.config.schema import FleetConfig
from impala.fleet.records import FULL_LOAD, ActorRecord
from impala.stats import Bottleneck

_BUSY = 0.15  # A side that waits for less than this share of its time is working flat out.


class Waits(NamedTuple):
    """Shares of time. Those of actors are means over the ones that are ready."""

    learner: float  # Waiting for unrolls.
    actors: float  # With nothing to do, as they report it.
    ungranted: float  # With no grant, as the learner sees it. They spend the rest of their wait on the network.
    load: float  # The busy share of the cores of the actors' machines.


def mean_waits(learner_wait: float, actors: Iterable[ActorRecord]) -> Waits | None:
    """Return None if no actor is ready."""
    ready = [actor for actor in actors if actor.is_ready]
    if not ready:
        return None
    return Waits(
        learner=learner_wait,
        actors=fmean(actor.idle_share.value for actor in ready),
        ungranted=fmean(actor.ungranted_share.value for actor in ready),
        load=fmean(actor.host.load for actor in ready),
    )


def diagnose(waits: Waits | None, config: FleetConfig) -> tuple[Bottleneck, str]:
    """Return the bottleneck, and advice on what would help."""
    if waits is None:
        return "actors", "no actor is playing; start one with `impala actor`, or wait for those that are starting"
    if waits.learner < _BUSY:
        return "learner", "use a GPU (--device cuda), fewer --optim.passes, or a smaller --model.torso"
    if waits.actors < _BUSY:
        return "actors", "they step their envs flat out; add more with --actors, --procs or another machine"
    in_transit = waits.actors - waits.ungranted
    if in_transit > waits.ungranted:
        return "network", f"actors wait on the link; {_network_remedy(config)} hides more of it"
    if waits.load > FULL_LOAD:
        return "actors", "their machines have no idle cores; add actors on another machine"
    return "lag window", f"both sides wait for grants; {_window_remedy(config)}"


def _network_remedy(config: FleetConfig) -> str:
    if config.target_lag:
        return f"a --fleet.target-lag above {config.target_lag:g}"
    return "a longer --fleet.unroll, or more --fleet.envs,"


def _window_remedy(config: FleetConfig) -> str:
    if config.target_lag:
        return f"raise --fleet.target-lag above {config.target_lag:g}, or set it to none"
    if config.max_lag is not None:
        return "raise --fleet.max-lag, which bounds them"
    return "the window is still widening"
