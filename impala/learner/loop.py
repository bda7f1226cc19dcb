"""The learner loop."""

from collections.abc import Iterator
from typing import Protocol

from impala.learner.store import Batch
from impala.report import Contribution, FleetStatus
from impala.run.recorder import Recorder


class Trainer(Protocol):
    def update(self, batch: Batch, frames: int) -> Iterator[None]: ...


class Feed(Protocol):
    """Where batches come from and weights go: a fleet, or one actor in this process."""

    def publish(self, version: int) -> None:
        """Offer the agent's weights as they are now. Whatever was taken before has been trained on."""

    def take(self) -> tuple[Batch, list[Contribution]] | None:
        """Return the next batch and who played it, or None after a short wait for one."""

    def count_actors(self) -> int: ...

    def status(self) -> FleetStatus: ...


def learn(trainer: Trainer, feed: Feed, run: Recorder) -> None:
    """Train until the run is over."""
    feed.publish(run.progress.updates)
    while run.outcome() is None:
        if taken := feed.take():
            batch, contributions = taken
            for _ in trainer.update(batch, run.progress.frames):
                run.report_if_due()
                if run.is_interrupted():  # A whole update can outlast the time that a supervisor allows for stopping.
                    break
            feed.publish(run.progress.updates + 1)
            run.record_batch(contributions, feed.count_actors())
        run.keep_up()
