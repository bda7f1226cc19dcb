"""A feed whose first batch is compared with the learner, before anything is trained on it."""

from impala.config.schema import Config
from impala.evaluation.agreement import check_agreement
from impala.learner.data.buffer import Batch
from impala.learner.interface import Feed, Weights
from impala.nets.agent import Agent


class CheckedFeed:
    """Only the first batch of a start is sure to have been played with the agent's present weights."""

    def __init__(self, feed: Feed, agent: Agent, config: Config) -> None:
        self._feed = feed
        self._agent = agent
        self._config = config
        self._has_checked = False

    def take(self) -> Batch | None:
        batch = self._feed.take()
        if batch is not None and not self._has_checked:
            self._has_checked = True
            if len(batch.slots):  # With several learners, this one may have no share of it.
                check_agreement(self._agent, batch, self._config)
        return batch

    def publish(self, weights: Weights) -> None:
        self._feed.publish(weights)
