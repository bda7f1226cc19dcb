"""Serves a run's latest report to Prometheus.

Anyone who can reach the port may read it. So it holds only numbers, fixed words and the actors' names, and no text that
comes from the env or the config.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impala.errors import UsageError
from impala.stats import ActorState, ActorStatus, Bottleneck, Progress, Row, Status
from impala.wire.address import Address
from impala.wire.messages import Cause

log = logging.getLogger(__name__)

MAX_NAMED_ACTORS = 64
"""Only the first actors to join have series of their own. Choosing by rank would start new series at every scrape."""

_ROW_COUNTERS = {"updates": "Batches trained on.", "episodes": "Episodes trained on."}
_ROW_GAUGES = {
    "episode_length": "The mean length of the latest episodes, in steps.",
    "success_rate": "The share of the latest episodes that succeeded.",
    "win_rate": "The share of the latest scored games that were won.",
    "rating": "The policy's rating against its pool.",
    "loss": "The loss.",
    "policy_loss": "The policy's part of the loss.",
    "value_loss": "The value function's part of the loss.",
    "entropy": "The policy's entropy.",
    "kl": "The KL divergence between the actors' policy and the learner's.",
    "explained_variance": "The share of the value targets' variance that the value function explains.",
    "grad_norm": "The gradient's norm, before clipping.",
    "lr": "The learning rate.",
}

Value = float | None
Family = type[CounterMetricFamily] | type[GaugeMetricFamily]


class RunCollector(Collector):
    """The learner's thread only replaces the two records here, and a scrape's own thread makes metrics of them."""

    def __init__(self, start: Progress) -> None:
        self._first_frames = start.frames
        self._row: Row = {"updates": start.updates, "episodes": start.episodes}
        self._status: Status | None = None

    def note_status(self, status: Status) -> None:
        self._status = status

    def note_row(self, row: Row) -> None:
        self._row = dict(row)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        row = self._row
        yield _counter("frames", "Frames trained on.", status.frames if status else self._first_frames)
        for key, meaning in _ROW_COUNTERS.items():
            yield _counter(key, meaning, row[key])
        for key, meaning in _ROW_GAUGES.items():
            yield _gauge(key, meaning, row.get(key))
        if status is not None:
            yield from _learner_metrics(status)
            yield from _fleet_metrics(status)
            yield from _actor_metrics(status.actors[:MAX_NAMED_ACTORS])


@contextlib.contextmanager
def serving(collector: RunCollector, address: Address) -> Iterator[Address]:
    """Serve /metrics from a thread. The result has the port that was bound, which differs if 0 was asked for."""
    found = address.resolve()
    if not found:
        raise UsageError(f"cannot serve metrics on {address}: unknown host; use 0.0.0.0 for every interface")
    registry = CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(address.port, found[0].host, registry)
    except OSError as error:
        raise UsageError(f"cannot serve metrics on {address}: {error.strerror}; check --prometheus") from None
    with server:
        bound = address._replace(port=server.server_port)
        log.info("metrics for Prometheus are at http://%s/metrics", bound)
        try:
            yield bound
        finally:
            server.shutdown()


def _learner_metrics(status: Status) -> Iterator[Metric]:
    yield _gauge("last_report_timestamp_seconds", "When the learner last reported.", status.time)
    yield _gauge("frames_per_second", "Frames trained on in each second.", status.frames_per_second)
    yield _gauge("score", "The training score.", status.score)
    yield _gauge("lag_batches", "How far the actors' weights are behind the learner's.", status.lag)
    yield _gauge("unwell", "1 if `impala status` says that something is wrong with the learning.", bool(status.health))
    yield _gauge("learner_wait_ratio", "The share of its time that the learner waits.", status.learner_wait)
    causes = {cause: cause == status.bottleneck for cause in get_args(Bottleneck)}
    yield _labelled(GaugeMetricFamily, "bottleneck", "1 for what limits the speed.", "cause", causes)


def _fleet_metrics(status: Status) -> Iterator[Metric]:
    counts = Counter(actor.state for actor in status.actors)
    states = {state: counts[state] for state in get_args(ActorState)}
    yield _labelled(GaugeMetricFamily, "actors", "Actors in each state.", "state", states)
    yield _counter("fleet_restarts", "Restarts of all the actors.", sum(actor.restarts for actor in status.actors))
    lags = [actor.lag for actor in status.actors if actor.alive and actor.lag is not None]
    yield _gauge("fleet_highest_lag_batches", "The lag of the actor that is furthest behind.", max(lags, default=None))
    yield _gauge("fleet_wait_ratio", "The share of their time that the actors wait.", status.actor_wait)
    yield _gauge("window_batches", "How far the actors may play ahead.", status.window)
    yield _counter("steps_played", "Env steps played, trained on or not.", status.steps_played)
    yield _counter("dropped_unrolls", "Unrolls that were later than fleet.max_lag.", status.dropped_unrolls)
    yield _counter("received_bytes", "Bytes from the actors.", status.bytes_received)
    yield _counter("sent_bytes", "Bytes to the actors.", status.bytes_sent)
    refused = {cause: status.refused.get(cause, 0) for cause in get_args(Cause)}
    yield _labelled(CounterMetricFamily, "refused", "Refused messages and connections.", "cause", refused)


def _actor_metrics(actors: list[ActorStatus]) -> Iterator[Metric]:
    def by_actor(family: Family, name: str, meaning: str, field: str) -> Metric:
        return _labelled(family, name, meaning, "actor", {actor.name: getattr(actor, field) for actor in actors})

    yield by_actor(GaugeMetricFamily, "actor_up", "1 if the actor is alive.", "alive")
    yield by_actor(GaugeMetricFamily, "actor_frames_per_second", "The actor's speed.", "frames_per_second")
    yield by_actor(GaugeMetricFamily, "actor_lag_batches", "How far the actor's weights are behind.", "lag")
    yield by_actor(GaugeMetricFamily, "actor_score", "The mean score of the actor's latest episodes.", "score")
    yield by_actor(CounterMetricFamily, "actor_restarts", "Restarts of the actor.", "restarts")


def _gauge(name: str, meaning: str, value: Value) -> Metric:
    """With a value of None, the metric has no sample."""
    return GaugeMetricFamily(f"impala_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"impala_{name}", meaning, value)


def _labelled(family: Family, name: str, meaning: str, label: str, values: Mapping[str, Value]) -> Metric:
    metric = family(f"impala_{name}", meaning, labels=[label])
    for text, value in values.items():
        if value is not None:
            metric.add_metric([text], value)
    return metric
