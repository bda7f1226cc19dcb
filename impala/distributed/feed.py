"""The `Feed` of data parallelism.

A batch is ready when every rank that has actors holds its share. A rank with no actors has an empty share, so it holds
nobody up. The unrolls stay on the rank that received them, and only their statistics travel to rank 0.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group
from impala.distributed.messages import AskStatus, Failure, Poll, Publish, ShareReport, StatusReport
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.learner.data.buffer import Batch
from impala.learner.interface import Weights
from impala.stats import FleetStatus


class ShareFeed:
    """One rank's feed. It holds a share from its own actors until the other ranks have theirs too."""

    def __init__(self, feed: FleetFeed) -> None:
        self._feed = feed
        self._held: Batch | None = None

    def poll(self, wait: bool = False) -> ShareReport:
        """Try to take a share, unless one is held. It waits briefly if it has actors, or if `wait` is set."""
        has_players = self._feed.has_players()
        if self._held is None:
            self._held = self._feed.take(wait=wait or has_players)
        stats = None if self._held is None else list(self._held.stats)
        return ShareReport(stats=stats, has_players=has_players, actors=self._feed.count_actors())

    def share(self) -> Batch:
        """Return the unrolls that it holds, which may be none."""
        if self._held is None:
            return Batch(self._feed.buffer, slots=np.zeros(0, int))
        return self._held

    def publish(self, weights: Weights) -> None:
        self._held = None
        self._feed.publish(weights)

    def status(self) -> FleetStatus:
        return self._feed.status()


class GatheringFeed:
    """Rank 0's feed. Each of its batches has rank 0's unrolls, and the statistics of every rank's."""

    def __init__(self, feed: FleetFeed, group: Group, balancer: Balancer) -> None:
        self._own = ShareFeed(feed)
        self._group = group
        self._balancer = balancer
        self._any_was_held = False
        self._failure: Failure | None = None

    def take(self) -> Batch | None:
        # A failure is raised one call late. A signal that reached every rank then counts as a signal, and not as the
        # failure of whichever rank noticed it first.
        if self._failure:
            kind = UsageError if self._failure.is_refusal else RunError
            raise kind(f"learner {self._failure.rank}: {self._failure.text}")
        reports = self._poll_all()
        if self._failure:
            return None

        self._balancer.note_actors([report.actors for report in reports])
        held = [report.stats for report in reports if report.stats is not None]
        self._any_was_held = bool(held)
        is_awaited = any(report.has_players and report.stats is None for report in reports)
        if is_awaited or not held:
            return None
        stats = [part for share in held for part in share]
        lag = fmean(part.lag for part in stats)
        return self._own.share()._replace(stats=stats, lag=lag, actors=sum(report.actors for report in reports))

    def publish(self, weights: Weights) -> None:
        """Have each rank publish its own weights, which are equal to these."""
        self._group.tell_others(Publish(opponent=weights.opponent))
        self._own.publish(weights)

    def status(self) -> FleetStatus:
        statuses = [self._own.status()]
        with contextlib.suppress(RunError):  # The last status of a run is written after a rank has been lost.
            self._group.tell_others(AskStatus())
            statuses += [reply.status for reply in self._group.hear_others() if isinstance(reply, StatusReport)]
        return merge_statuses(statuses, self._group.size)

    def _poll_all(self) -> list[ShareReport]:
        self._group.tell_others(Poll())
        try:
            # If no rank has actors, nothing else waits, and the loop would spin.
            reports = [self._own.poll(wait=not self._any_was_held)]
        finally:
            replies = self._group.hear_others()  # Even after an error here, or they could hear no more commands.
        for reply in replies:
            if isinstance(reply, ShareReport):
                reports.append(reply)
            elif isinstance(reply, Failure) and self._failure is None:
                self._failure = reply
        return reports


def merge_statuses(statuses: Sequence[FleetStatus], ranks: int) -> FleetStatus:
    """Add up the ranks' counts. The bottleneck is that of the rank which waits most, because all go at its pace."""
    with_actors = [status for status in statuses if any(actor.alive for actor in status.actors)]
    slowest = max(with_actors or statuses, key=lambda status: status.learner_wait)
    refused: Counter[str] = Counter()
    for status in statuses:
        refused.update(status.refused)
    changes: dict[str, object] = {
        "actors": [actor for status in statuses for actor in status.actors],
        "refused": dict(refused),
        "dropped_unrolls": sum(status.dropped_unrolls for status in statuses),
        "steps_played": sum(status.steps_played for status in statuses),
        "bytes_received": sum(status.bytes_received for status in statuses),
        "bytes_sent": sum(status.bytes_sent for status in statuses),
    }
    idle = ranks - len(with_actors)
    if with_actors and idle:
        remedy = "each needs an `impala actor` command of its own"
        changes["bottleneck"] = "actors"
        changes["advice"] = f"{idle} of the {ranks} learners get no unrolls; {remedy}"
    return slowest.model_copy(update=changes)
