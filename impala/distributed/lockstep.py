"""How ranks keep in step. Rank 0 runs the ordinary loop, and tells the others to do what it does.

An update waits for a batch from each rank that has actors. The rest sit it out, so a rank with none holds nobody up.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.stats import ActorBatchStats, EnvStats, FleetStatus

Taken = tuple[Batch, list[ActorBatchStats]]


class _Rank:
    def __init__(self, group: Group, trainer: LocalLearner, feed: FleetFeed, batch: int) -> None:
        self._group, self._trainer, self._feed = group, trainer, feed
        self._blank = Batch(feed.buffer, np.zeros(batch, int))
        self._held: Taken | None = None
        trainer.join(group)

    def _poll(self, may_wait: bool) -> list[Any]:
        """Return the parts of the batch that it holds, if any; whether one is to be expected; and its actors."""
        is_fed = self._feed.has_players()
        self._held = self._held or self._feed.take(wait=is_fed or may_wait)
        return [self._held and self._held[1], is_fed, self._feed.count_actors()]

    def _train(self, frames: int, lag: float, learners: int) -> None:
        self._group.has_data, self._group.learners = self._held is not None, learners
        list(self._trainer.update(self._held[0] if self._held else self._blank, frames, lag))


class Leader(_Rank):
    """Rank 0, as the loop's feed. `update` stands in for its trainer's."""

    def __init__(
        self, group: Group, trainer: LocalLearner, feed: FleetFeed, batch: int, balancer: Balancer | None
    ) -> None:
        super().__init__(group, trainer, feed, batch)
        self._balancer, self._others = balancer, range(1, group.size)
        self._actors, self._holders, self._is_in_step = 0, 0, False
        self._error: RunError | None = None

    def publish(self, version: int) -> None:
        """Unless an update has just ended, the run has started or gone back, and all must take up this rank's state."""
        self._tell("publish", version, not self._is_in_step)
        if not self._is_in_step:
            self._group.copy_from_first(self._trainer.state())
        self._held, self._is_in_step = None, False
        self._feed.publish(version)

    def take(self) -> Taken | None:
        if self._error:  # Only now, so that a signal which reached every rank counts as that.
            raise self._error
        self._tell("poll")
        try:
            own = self._poll(may_wait=not self._holders)
        finally:
            replies = [self._group.receive(rank) for rank in self._others]
        if failures := [f"learner {rank}: {reply}" for rank, reply in enumerate(replies, 1) if isinstance(reply, str)]:
            self._error = RunError(failures[0])
            return None
        held, is_fed, actors = zip(own, *replies, strict=True)
        self._actors, self._holders = sum(actors), sum(parts is not None for parts in held)
        if self._balancer:
            self._balancer.actors = list(actors)
        if not self._holders or any(fed and parts is None for parts, fed in zip(held, is_fed, strict=True)):
            return None
        return self._blank, [_contribution(part) for parts in held for part in parts or ()]

    def update(self, _: Batch, frames: int, lag: float) -> Iterator[None]:
        """It yields only at its end, for the others could not follow it out of the middle."""
        self._tell("train", frames, lag, self._holders, self._trainer.ramp)
        try:
            self._train(frames, lag, self._holders)
        except BaseException:
            self._group.is_broken = True
            raise
        yield
        self._is_in_step = True  # Only now, for the loop may have gone back instead of asking for more.

    def skip(self) -> None:
        self._tell("skip")
        self._held = None
        self._feed.skip()

    def count_actors(self) -> int:
        return self._actors

    def status(self) -> FleetStatus:
        """The verdict is that of the rank which waits most, for all go at its pace."""
        statuses = [self._feed.status()]
        with contextlib.suppress(RunError):
            self._tell("status")
            statuses += [FleetStatus.model_validate(self._group.receive(rank)) for rank in self._others]
        fed = [status for status in statuses if any(actor.alive for actor in status.actors)]
        whole = max(fed or statuses, key=lambda status: status.learner_wait).model_copy()
        whole.actors = [actor for status in statuses for actor in status.actors]
        whole.refused = dict(sum((Counter(status.refused) for status in statuses), Counter()))
        for name in ("dropped_unrolls", "bytes_received", "bytes_sent"):
            setattr(whole, name, sum(getattr(status, name) for status in statuses))
        if fed and (idle := self._group.size - len(fed)):
            remedy = "each needs an `impala actor` command of its own"
            whole.bottleneck, whole.advice = (
                "actors",
                f"{idle} of the {self._group.size} learners get no unrolls; {remedy}",
            )
        return whole

    def end(self, run_is_over: bool) -> None:
        with contextlib.suppress(RunError):
            self._tell("end", run_is_over)

    def _tell(self, *command: object) -> None:
        if self._group.is_broken:
            raise RunError("a learner has stopped answering; start again with the same --run")
        for rank in self._others:
            self._group.send(rank, command)


class Follower(_Rank):
    def follow(self, is_interrupted: Callable[[], bool]) -> bool:
        """Do as rank 0 says until it ends, and return whether the run is over."""
        group, trainer, feed = self._group, self._trainer, self._feed
        while True:
            match group.receive(0):
                case ["poll"]:
                    try:
                        reply = "it was stopped by a signal" if is_interrupted() else self._poll(may_wait=False)
                    except (RunError, UsageError) as error:
                        reply = str(error)
                    group.send(0, reply)
                case ["train", frames, lag, learners, ramp]:
                    trainer.ramp = tuple(ramp)
                    self._train(frames, lag, learners)
                case ["publish", version, is_reset]:
                    if is_reset:
                        trainer.restore(group.copy_from_first(trainer.state()))
                    self._held = None
                    feed.publish(version)
                case ["skip"]:
                    self._held = None
                    feed.skip()
                case ["status"]:
                    group.send(0, feed.status().model_dump())
                case ["end", run_is_over]:
                    return bool(run_is_over)


def _contribution(fields: Any) -> ActorBatchStats:
    part = ActorBatchStats(*fields)
    return part._replace(by_env=[EnvStats(*share) for share in part.by_env])
