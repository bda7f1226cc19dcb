"""Several learners make the update of one."""

from unittest import mock

import numpy as np
import pytest
import torch

from impala.build.factories import for_one_rank
from impala.build.resolve import resolve
from impala.learner.data.buffer import Batch
from impala.learner.data.replay import Replay, deliveries_held
from impala.learner.interface import LearnerState
from impala.nets.all_reduce import AllReduce
from impala.stats import ActorBatchStats, Progress, WarmUp
from tests.builders import Rig, cue
from tests.distributed.threads import ScriptedFeed, running_ranks

SIZES = {"envs": 4, "batch": 4, "unroll": 16}
OPTIM = {"minibatch": 64, "passes": 2, "name": "rmsprop"}
RUNS = {
    "popart": {"env": "CartPole-v1", "model": {"center_features": True}, "curiosity": "icm"},
    "tasks": {"env": f"{cue('Large')},{cue('Small')}", "model": {"core": "lstm"}},
    # This network has no ReLU, where the last bit of a sum can decide whether a gradient passes.
    "games": {
        "env": "ALE/Boxing-v5,ALE/Breakout-v5",
        "atari": {"screen_size": 44},
        "model": {"torso": "mlp"},
        "loss": {"self_prediction": 0},
    },
    "q": {"env": "Acrobot-v1", "algo": "nstep-q"},
}
SHARES = {
    "two": [[0, 1], [2, 3]],
    "and a first with no actors": [None, [0, 1], [2, 3]],
    "and a last with no actors": [[0, 1], [2, 3], None],
}


def play(rig):
    return rig.batch(rig.unroll())


def feed_of(batches, slots):
    """Return a feed that gives these slots of each batch."""
    if slots is None:
        return ScriptedFeed(batches[0].buffer)
    stats = [ActorBatchStats("actor", 0.0, envs=[])]
    shares = [batch._replace(slots=np.array(slots), stats=stats) for batch in batches]
    return ScriptedFeed(batches[0].buffer, shares)


def copy_of(state):
    return LearnerState({name: tensor.clone() for name, tensor in state.tensors.items()}, state.roles)


def assert_equal_states(learners):
    first = learners[0].state().tensors
    for other in learners[1:]:
        for name, tensor in other.state().tensors.items():
            assert torch.equal(tensor, first[name]), name


def assert_same_update(before, expected, actual):
    for name, tensor in expected.tensors.items():
        moved = (tensor - before.tensors[name]).abs().max()
        assert (actual.tensors[name] - tensor).abs().max() <= 0.002 * moved + 1e-7, name


@pytest.mark.parametrize("shares", SHARES.values(), ids=SHARES)
@pytest.mark.parametrize("settings", RUNS.values(), ids=RUNS)
def test_two_ranks_with_half_a_batch_each_make_the_update_of_one_with_the_whole(settings, shares):
    rig = Rig(**settings, fleet=SIZES, optim=OPTIM)
    before = copy_of(rig.learner.state())
    batches = [play(rig) for _ in range(3)]
    for batch in batches:
        expected = rig.learner.update(batch, Progress())

    with running_ranks(rig.config, rig.spec, [feed_of(batches, slots) for slots in shares]) as ranks:
        for _ in batches:
            metrics = ranks.learner.update(ranks.feed.take(), Progress())
            ranks.feed.publish(ranks.learner.weights())

    assert_same_update(before, rig.learner.state(), ranks.learner.state())
    assert_equal_states(ranks.local_learners)
    assert metrics.means() == pytest.approx(expected.means(), rel=0.01, abs=1e-4)


def test_every_rank_follows_the_runs_schedule():
    optim = OPTIM | {"schedule": "linear"}
    rig = Rig("CartPole-v1", frames=10_000, fleet=SIZES, optim=optim)
    progress = Progress(frames=5000, warm_up=WarmUp(start=4000, length=4000, lr=0.0))
    before = copy_of(rig.learner.state())
    batch = play(rig)
    rig.learner.update(batch, progress)

    feeds = [feed_of([batch], [0, 1]), feed_of([batch], [2, 3])]
    with running_ranks(rig.config, rig.spec, feeds) as ranks:
        ranks.learner.update(ranks.feed.take(), progress)

    assert_same_update(before, rig.learner.state(), ranks.learner.state())
    assert_equal_states(ranks.local_learners)


def test_restore_takes_every_rank_back():
    rig = Rig("CartPole-v1", fleet=SIZES, optim=OPTIM)
    batches = [play(rig)]
    feeds = [feed_of(batches, [0, 1]), feed_of(batches, [2, 3])]
    with running_ranks(rig.config, rig.spec, feeds) as ranks:
        saved = copy_of(ranks.learner.state())
        ranks.learner.update(ranks.feed.take(), Progress())
        ranks.feed.publish(ranks.learner.weights())
        trained = copy_of(ranks.learner.state())
        ranks.learner.restore(saved)

    assert any(not torch.equal(tensor, saved.tensors[name]) for name, tensor in trained.tensors.items())
    assert_equal_states([rig.learner, *ranks.local_learners])
    assert [feed.published for feed in feeds] == [1, 1]


def replay_of(config, learners, delivery_bytes):
    """Return how many updates back one rank's replay reaches, and all ranks' bytes."""
    config = for_one_rank(config, learners)
    batch_size = config.fleet.batch
    buffer = mock.Mock(spare=deliveries_held(config, frame_skip=1, delivery_bytes=delivery_bytes))
    replay = Replay(config, np.random.default_rng(0), AllReduce())
    oldest = 0
    for update in range(400):
        fresh = np.arange(update * batch_size, (update + 1) * batch_size)  # No slot is used twice.
        slots = replay.mix(Batch(buffer, fresh)).slots
        assert len(slots) == 2 * batch_size
        oldest = max(oldest, update - slots.min() // batch_size)
    return oldest + 1, learners * buffer.spare * delivery_bytes


@pytest.mark.parametrize("learners", [1, 2, 4])
@pytest.mark.parametrize("limit", [{"frames": 10 * 16 * 32}, {"megabytes": 96}], ids=["frames", "memory"])
def test_replay_reaches_back_as_many_updates_and_takes_as_much_memory_with_any_number_of_ranks(learners, limit):
    """A batch is 16 unrolls of 32 steps, in 8 deliveries of 1 MB. Two more batches are held than are drawn from."""
    settings = {"env": "CartPole-v1", "fleet": {"envs": 2, "batch": 16, "unroll": 32}, "replay": {"ratio": 1, **limit}}
    config = resolve(settings, "cpu").config

    updates, memory = replay_of(config, learners, delivery_bytes=10**6)

    assert updates == 10
    assert memory == 96 * 10**6
