"""Records what a learner process trains on and publishes, without changing what it does."""

import os
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from impala.algorithms.impala import Impala
from impala.learner.learner import LocalLearner
from impala.unroll import Transitions, Unroll
from tests.matrix.scripted import JOURNAL_VARIABLE


class Update(NamedTuple):
    weights: dict  # The agent's, before the update.
    batch: Unroll
    minibatches: list[tuple[Unroll, Transitions]]  # As the loss was given them.


def whole_batch(batch):
    (index,) = batch.buffer.pick([(np.zeros_like(batch.slots), batch.slots)], steps=batch.buffer.steps)
    return batch.buffer.gather(index)


def install():
    """Patch the learner, for good. Only a run's own process calls this."""
    real_update = LocalLearner.update
    real_loss = Impala.loss
    minibatches = []

    def loss(algorithm, unroll, transitions):
        minibatches.append((unroll, transitions))
        return real_loss(algorithm, unroll, transitions)

    def update(learner, batch, *arguments):
        weights = {name: tensor.clone() for name, tensor in learner.agent.state_dict().items()}
        minibatches.clear()
        metrics = real_update(learner, batch, *arguments)
        # A rank with no share goes through an update on a placeholder, which repeats one slot.
        has_share = len(set(batch.slots)) == len(batch.slots)
        record = Update(weights, whole_batch(batch), minibatches if has_share else [])
        with Path(os.environ[JOURNAL_VARIABLE], f"updates-{os.getpid()}").open("ab") as file:
            pickle.dump(record, file)
        return metrics

    Impala.loss = loss
    LocalLearner.update = update


def read_updates(folder):
    """Return the updates of each learner process."""
    learners = []
    for path in sorted(folder.glob("updates-*")):
        updates = []
        with path.open("rb") as file:
            while file.peek(1):
                updates.append(pickle.load(file))
        learners.append(updates)
    return learners
