import numpy as np
import pytest
import torch

from impala.learner.data.batcher import Arrival, Batcher, summarize
from tests.builders import Rig
from tests.learner.data.test_buffer import load, loader_of


@pytest.fixture(scope="module")
def rig():
    return Rig("CartPole-v1", fleet={"batch": 6, "unroll": 40})


def batcher_with(rig, unrolls, size):
    """Unroll n comes from actor an, which played it with version n."""
    loader = loader_of(rig)
    batcher = Batcher(size, loader.buffer)
    for version, unroll in enumerate(unrolls):
        batcher.add(Arrival(f"a{version}", load(rig, loader, unroll), version))
    return batcher


def test_batches_split_deliveries_and_lose_nothing(rig):
    unrolls = [rig.unroll() for _ in range(4)]
    batcher = batcher_with(rig, unrolls, size=4)
    batches = [batcher.pop(version=5) for _ in range(3)]
    assert batcher.pop(version=5) is None

    buffer = batches[0].buffer
    slots = np.concatenate([batch.slots for batch in batches])
    [index] = buffer.pick([(0 * slots, slots)], steps=40)
    assert buffer.gather(index).logits.equal(torch.cat([unroll.logits for unroll in unrolls], 1))

    parts = [part for batch in batches for part in batch.stats]
    assert [(part.actor, part.lag) for part in parts[:3]] == [("a0", 5), ("a1", 4), ("a1", 4)]
    assert [[env.env for env in part.envs] for part in parts[:3]] == [[0, 1, 2], [0], [1, 2]]
    assert [batch.lag for batch in batches] == [4.5, 3.5, 2.5]
    assert sum(part.frames for part in parts) == sum(unroll.valid.sum() for unroll in unrolls)
    episodes = sum((unroll.length[1:] > 0).sum() for unroll in unrolls)
    assert sum(len(part.episodes) for part in parts) == episodes > 0


def test_unrolls_of_older_weights_are_dropped(rig):
    batcher = batcher_with(rig, [rig.unroll() for _ in range(3)], size=3)
    assert batcher.drop_older_than(2) == list(range(6))
    assert [part.actor for part in batcher.pop(version=2).stats] == ["a2"]
    assert batcher.pop(version=2) is None


def test_an_outlier_and_the_largest_reward_are_pinned_on_their_envs(rig):
    unroll = rig.unroll()
    unroll.observation["observation"][5, 1, 0] = 1e4
    unroll.reward[7, 2] = -50
    unroll.reward[0, 0] = 99  # The unroll before has reported this one.
    entries = summarize(unroll, range(3), rig.spec)
    assert [entry.outlier for entry in entries] == [0, 1e4, 0]
    assert [entry.largest_reward for entry in entries] == [1, 1, 50]


def test_idle_rows_count_in_no_statistic(rig):
    unroll = rig.unroll()
    unroll.real[:] = False
    unroll.real[:8, 0] = True
    unroll.logits[:] = 0
    unroll.logits[:8, 0] = torch.tensor([0.9, 0.1]).log()
    observation = unroll.observation["observation"]
    observation[:] = 1e-6
    observation[:8, 0] = 1

    entries = summarize(unroll, range(3), rig.spec)
    assert [entry.confidence for entry in entries] == [pytest.approx(0.9), None, None]
    assert [entry.outlier for entry in entries] == [0, 0, 0]
