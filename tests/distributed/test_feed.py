"""How rank 0 gathers the ranks' shares of a batch, and their statuses."""

import math

import numpy as np
import pytest

from impala.build.resolve import resolve
from impala.distributed.feed import merge_statuses
from impala.errors import RunError, UsageError
from impala.learner.data.buffer import Batch
from impala.stats import ActorBatchStats, ActorStatus, EnvStats, Episode, FleetStatus
from tests.distributed.threads import ScriptedFeed, running_ranks


@pytest.fixture(scope="module")
def plan():
    return resolve({"env": "CartPole-v1"}, "cpu")


def share(actor, lag, slot):
    episode = Episode(score=7.0, length=3, info=(math.nan, 2.0))
    stats = ActorBatchStats(actor, lag, [EnvStats(env=0, task=1, frames=16, episodes=[episode])], rewarded=True)
    return Batch(None, np.array([slot]), [stats], lag)


def test_a_batch_waits_for_every_rank_that_has_actors_and_has_the_statistics_of_all(plan):
    prompt = ScriptedFeed(None, [share("a", lag=1.0, slot=5), share("later", lag=0.0, slot=6)])
    slow = ScriptedFeed(None, [None, None, share("b.1", lag=4.0, slot=9)])
    without_actors = ScriptedFeed(None)

    with running_ranks(plan.config, plan.spec, [prompt, slow, without_actors]) as ranks:
        assert ranks.feed.take() is None
        assert ranks.feed.take() is None
        batch = ranks.feed.take()
        assert ranks.feed.status().bytes_sent == 3

    assert batch.slots.tolist() == [5]
    assert (batch.lag, batch.actors) == (2.5, 2)
    assert [(part.actor, part.frames, part.rewarded) for part in batch.stats] == [("a", 16, True), ("b.1", 16, True)]
    (episode,) = batch.stats[1].episodes
    assert (episode.score, episode.length) == (7.0, 3)
    assert list(episode.info) == pytest.approx([math.nan, 2.0], nan_ok=True)


@pytest.mark.parametrize("kind", [RunError, UsageError])
def test_another_ranks_error_reaches_rank_0_with_its_kind_and_the_ranks_number(plan, kind):
    feeds = [ScriptedFeed(None), ScriptedFeed(None, [kind("every actor has failed")])]
    with running_ranks(plan.config, plan.spec, feeds) as ranks:
        assert ranks.feed.take() is None
        with pytest.raises(kind, match="learner 1: every actor has failed"):
            ranks.feed.take()


def test_statuses_add_up_and_the_bottleneck_is_that_of_the_rank_which_waits_most():
    def status(name, **fields):
        actor = ActorStatus(name=name, alive=True, state="acting")
        return FleetStatus(actors=[actor], refused={"late": 2}, steps_played=10, dropped_unrolls=1, **fields)

    busy = status("a", learner_wait=0.1, bottleneck="learner")
    waiting = status("b.1", learner_wait=0.6, bottleneck="network")

    whole = merge_statuses([busy, waiting], ranks=2)
    assert [actor.name for actor in whole.actors] == ["a", "b.1"]
    assert (whole.bottleneck, whole.learner_wait) == ("network", 0.6)
    assert (whole.refused, whole.steps_played, whole.dropped_unrolls) == ({"late": 4}, 20, 2)

    partly_idle = merge_statuses([busy, FleetStatus(learner_wait=1.0)], ranks=2)
    assert partly_idle.learner_wait == 0.1
    assert "1 of the 2 learners get no unrolls" in partly_idle.advice
