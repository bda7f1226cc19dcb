"""The learner loop."""

import copy
import itertools
from collections.abc import Iterator
from statistics import fmean
from typing import Protocol

from impala.checkpoints.format import Checkpoint, agent_tensors
from impala.distributed.lockstep import Leader
from impala.errors import Diverged, RunError
from impala.evaluation.frozen import Audit, Proof
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.run.state import Recorder
from impala.run.stopping import Stopping
from impala.stats import ActorBatchStats, FleetStatus, Outcome


class Feed(Protocol):
    """Where batches come from and weights go: a fleet, or one actor in this process."""

    def publish(self, version: int) -> None:
        """Offer the agent's weights as they are now. Whatever was taken before has been trained on."""

    def take(self) -> tuple[Batch, list[ActorBatchStats]] | None:
        """Return the next batch and who played it, or None after a short wait for one."""

    def skip(self) -> None:
        """Let go of what was taken, which will not be trained on."""

    def count_actors(self) -> int: ...

    def status(self) -> FleetStatus: ...


def learn(trainer: LocalLearner, feed: Feed, run: Recorder, stopping: Stopping) -> Outcome:
    """Train until the run is over."""
    versions = itertools.count(run.progress.updates)  # They go on rising when the run goes back.
    while True:
        try:
            feed.publish(next(versions))
            outcome = _train(trainer, feed, run, stopping, versions)
            trainer.check()
            if outcome == "finished" and not run.progress.frames:
                raise RunError("the time ran out before anything was trained; see the actors, or raise --max-time")
            if run.progress.frames >= stopping.config.frames and (best := run.fallen_from()):
                _audit(best, trainer, feed, run, stopping, next(versions))
            return outcome
        except Diverged as error:
            trainer.restore(run.roll_back(error))


def _train(trainer: LocalLearner, feed: Feed, run: Recorder, stopping: Stopping, versions: Iterator[int]) -> Outcome:
    proof = Proof(stopping.config, run.progress)
    while (outcome := stopping.outcome(run.progress, proof.is_due())) is None:
        if taken := feed.take():
            batch, contributions = taken
            if proof.is_due():
                proof.add(contributions)
                feed.skip()
            else:
                lag = fmean(part.lag for part in contributions)
                for _ in (feed if isinstance(feed, Leader) else trainer).update(batch, run.progress.frames, lag):
                    run.report_if_due()
                    if stopping.is_interrupted():  # A whole update can outlast the time that a supervisor allows.
                        break
                feed.publish(next(versions))
                run.record_batch(contributions, feed.count_actors())
        run.keep_up()
    return outcome


def _audit(
    best: Checkpoint, trainer: LocalLearner, feed: Feed, run: Recorder, stopping: Stopping, version: int
) -> None:
    """Have the actors play the best weights, and label them with what they score."""
    audit = Audit(stopping.config, run.progress, best.progress.own_score or 0.0)
    last = copy.deepcopy(trainer.agent.state_dict())
    try:
        trainer.agent.load_state_dict(agent_tensors(best))
        feed.publish(version)
    finally:
        trainer.agent.load_state_dict(last)
    while not stopping.cut_short():
        if taken := feed.take():
            feed.skip()
            if (score := audit.add(taken[1])) is not None:
                run.relabel(best, score)
                return
        run.report_if_due()
