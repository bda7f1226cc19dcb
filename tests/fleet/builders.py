"""Shorthand for a fleet's bookkeeping, on a simulated clock."""

from impala.config.schema import FleetConfig
from impala.fleet.credits import Credits
from impala.fleet.registry import Registry
from impala.wire.messages import Heartbeat, Hello, Pulse


def make_fleet(**settings):
    config = FleetConfig(**settings)
    credits = Credits(config)
    return Registry(credits, config.timeout), credits


def join(registry, host_id, name="a", actors=1, had=(), load=0.0):
    """Add a host whose actors are ready."""
    hello = Hello(host=host_id, name=name, actors=actors, had_names=list(had))
    host = registry.join(hello, host_id.encode(), now=0)
    beat(registry, host, steps=0, now=0, load=load)
    return host


def beat(registry, host, steps, now, played=0, load=0.0):
    """Send a heartbeat, and return the actors that it shows to have stalled."""
    pulses = [Pulse(ready=True, steps=steps, waited=0.0, played=played)] * len(host.actors)
    return registry.hear(host, Heartbeat(actors=pulses, load=load), now)
