"""The learner loop."""

from collections.abc import Iterator
from typing import Protocol

from impala.report import FleetStatus
from impala.run.recorder import Recorder
from impala.runtime.batching import Batch
from impala.trajectory import Unroll


class Trainer(Protocol):
    def update(self, batch: Unroll, frames: int) -> Iterator[dict[str, float]]: ...


class Feed(Protocol):
    """Where batches come from and weights go: a fleet, or one actor in this process."""

    def publish(self, version: int) -> None:
        """Offer the agent's weights as they are now. Whatever was taken before has been trained on."""

    def take(self) -> Batch | None:
        """Return the next batch, or None after a short wait for one."""

    def count_actors(self) -> int: ...

    def status(self) -> FleetStatus: ...


def learn(trainer: Trainer, feed: Feed, run: Recorder) -> None:
    """Train until the run is over."""
    feed.publish(run.progress.updates)
    while run.outcome() is None:
        if batch := feed.take():
            for figures in trainer.update(batch.unroll, run.progress.frames):
                run.record_step(figures)
                if run.is_interrupted():  # A whole update can outlast the time that a supervisor allows for stopping.
                    break
            feed.publish(run.progress.updates + 1)
            run.record_batch(batch.contributions, feed.count_actors())
        run.keep_up()
