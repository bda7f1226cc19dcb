"""Stored unrolls join later batches, and stay within their memory."""

from unittest import mock

import numpy as np
import pytest

import impala
from impala.algorithms.impala import Impala
from impala.build.factories import make_loader
from impala.learner.data.buffer import Batch
from impala.learner.data.replay import Replay, deliveries_held
from impala.learner.timing import StageTimer
from impala.nets.all_reduce import AllReduce
from impala.stats import Progress
from tests.builders import Rig, toy


def buffer_of(rig, config=None):
    return make_loader(config or rig.config, rig.agent, rig.device, StageTimer()).buffer


def delivered(buffer, unroll):
    slots = buffer.claim()
    buffer.write(slots, unroll)
    return Batch(buffer, np.array(slots))


@pytest.mark.parametrize(("envs", "batch"), [(4, 4), (3, 4), (5, 2)])
def test_a_batch_keeps_its_fresh_steps_and_gains_as_many_from_the_latest_frames(tmp_path, envs, batch):
    config = impala.Config(
        env=toy("Counter"),
        env_args={"lengths": [10**6]},
        frames=8 * batch * 60,
        fleet={"unroll": 8, "envs": envs, "batch": batch},
        optim={"passes": 1, "minibatch": 999},
        replay={"ratio": 2, "frames": 8 * envs * 5},
    )
    with mock.patch.object(Impala, "loss", autospec=True, side_effect=Impala.loss) as loss:
        summary = impala.train(config, run=tmp_path, serial=True)
    assert summary["updates"] == loss.call_count == 60, "replayed steps should not count as frames"

    ages = set()
    for update, call in enumerate(loss.call_args_list):
        first_steps = call.args[1].observation["observation"][0, :, 1]
        deliveries = (first_steps // 8).long().tolist()
        fresh = [number // envs for number in range(update * batch, (update + 1) * batch)]
        for delivery in fresh:
            deliveries.remove(delivery)
        assert len(deliveries) == 2 * batch
        ages |= {fresh[-1] - delivery for delivery in deliveries}
    assert ages == set(range(5))


def test_no_slot_is_written_while_the_last_two_batches_may_be_reading_it():
    rig = Rig("CartPole-v1", replay={"ratio": 4, "frames": 300})
    buffer = buffer_of(rig)
    replay = Replay(rig.config, np.random.default_rng(0), AllReduce())
    previous = set()
    for _ in range(50):
        fresh = buffer.claim()
        used = set(replay.mix(Batch(buffer, np.array(fresh))).slots.tolist())
        buffer.release(fresh)
        free = [slot for slots in iter(buffer.claim, None) for slot in slots]
        buffer.release(free)
        assert len(free) >= 6
        assert (used | previous).isdisjoint(free)
        previous = used


def test_replay_keeps_fewer_frames_than_asked_to_stay_within_its_memory():
    config = impala.Config(replay={"ratio": 1, "frames": "10M", "megabytes": 20})
    assert deliveries_held(config, frame_skip=4, delivery_bytes=900_000) == 22


def test_going_back_to_a_checkpoint_forgets_the_unrolls_that_may_have_caused_it():
    rig = Rig("CartPole-v1", replay={"ratio": 9}, model={"scale_value": False})
    buffer = buffer_of(rig)
    poisoned = rig.unroll()
    poisoned.reward.fill_(np.nan)
    rig.learner.update(delivered(buffer, poisoned), Progress())
    rig.learner.restore(rig.learner.state())
    assert rig.learner.update(delivered(buffer, rig.unroll()), Progress()).means()["grad_norm"] > 0
