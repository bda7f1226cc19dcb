"""The learner loop."""

from typing import Protocol

from impala.learner.store import Batch
from impala.learner.trainer import Trainer
from impala.report import Contribution, FleetStatus, Outcome
from impala.run.recorder import Recorder
from impala.run.stopping import Stopping


class Feed(Protocol):
    """Where batches come from and weights go: a fleet, or one actor in this process."""

    def publish(self, version: int) -> None:
        """Offer the agent's weights as they are now. Whatever was taken before has been trained on."""

    def take(self) -> tuple[Batch, list[Contribution]] | None:
        """Return the next batch and who played it, or None after a short wait for one."""

    def count_actors(self) -> int: ...

    def status(self) -> FleetStatus: ...


def learn(trainer: Trainer, feed: Feed, run: Recorder, stopping: Stopping) -> Outcome:
    """Train until the run is over."""
    feed.publish(run.progress.updates)
    while (outcome := stopping.outcome(run.progress)) is None:
        if taken := feed.take():
            batch, contributions = taken
            for _ in trainer.update(batch, run.progress.frames):
                run.report_if_due()
                if stopping.is_interrupted():  # A whole update can outlast the time that a supervisor allows.
                    break
            feed.publish(run.progress.updates + 1)
            run.record_batch(contributions, feed.count_actors())
        run.keep_up()
    return outcome
