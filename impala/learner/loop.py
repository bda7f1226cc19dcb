"""The learner loop."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from impala.errors import Diverged
from impala.learner.data.buffer import Batch
from impala.learner.interface import Feed, Learner

if TYPE_CHECKING:
    from impala.run.state import Run


def learn(learner: Learner, feed: Feed, run: "Run") -> None:
    """Train until the run is over."""
    feed.publish(learner.weights())
    for batch in _batches(feed, run):
        metrics = learner.update(batch, run.progress, run.heartbeat)
        feed.publish(learner.weights())
        run.record(batch, metrics)


def learn_with_rollback(learner: Learner, feed: Feed, run: "Run") -> None:
    """Train until the run is over, and go back to the last checkpoint whenever training diverges."""
    while True:
        try:
            learn(learner, feed, run)
            run.check_for_divergence()
            return
        except Diverged as error:
            learner.restore(run.roll_back(error))


def _batches(feed: Feed, run: "Run") -> Iterator[Batch]:
    """Yield batches until the run is over. The run reports, saves and evaluates in between, even if none comes."""
    while not run.is_over():
        batch = feed.take()
        if batch is not None:
            yield batch
        run.do_what_is_due()
