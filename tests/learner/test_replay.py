"""Stored unrolls join later batches, and stay within their memory."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import impala
from impala.algorithms.impala import Impala
from impala.build.factories import make_loader
from impala.launch import serial_feed as serial
from impala.learner.data.batcher import Arrival
from impala.learner.data.buffer import Batch
from impala.learner.data.replay import Replay
from tests.builders import Rig, toy


@pytest.mark.parametrize(("envs", "batch"), [(4, 4), (3, 4), (5, 2)])
def test_a_batch_keeps_its_fresh_steps_and_gains_as_many_from_the_latest_frames(tmp_path, monkeypatch, envs, batch):
    seen, loss = [], Impala.loss
    monkeypatch.setattr(
        Impala, "loss", lambda self, unroll, transitions: seen.append(unroll) or loss(self, unroll, transitions)
    )
    settings = {"env": toy("Counter"), "env_args": {"lengths": [10**6]}, "frames": 8 * batch * 60}
    settings |= {"fleet": {"unroll": 8, "envs": envs, "batch": batch}, "optim": {"passes": 1, "minibatch": 999}}
    config = impala.Config(replay={"ratio": 2, "frames": 8 * envs * 5}, **settings)
    assert impala.train(config, run=tmp_path, serial=True)["updates"] == len(seen) == 60, "replay counts as no frames"

    ages = set()
    for update, minibatch in enumerate(seen):
        delivered = (minibatch.observation["observation"][0, :, 1] // 8).long().tolist()
        fresh = [number // envs for number in range(update * batch, (update + 1) * batch)]
        for delivery in fresh:
            delivered.remove(delivery)
        assert len(delivered) == 2 * batch
        ages |= {fresh[-1] - delivery for delivery in delivered}
    assert ages == set(range(5))


def test_no_slot_is_written_while_the_last_two_batches_may_be_reading_it():
    rig = Rig("CartPole-v1", replay={"ratio": 4, "frames": 300})
    buffer, replay = (
        make_loader(rig.config, rig.trainer, rig.device).buffer,
        Replay(rig.config, np.random.default_rng(0)),
    )
    used = []
    for _ in range(50):
        used.append(set(replay.mix(Batch(buffer, np.array(fresh := buffer.claim()))).slots.tolist()))
        buffer.release(fresh)
        free = [slot for slots in iter(buffer.claim, None) for slot in slots]
        buffer.release(free)
        assert len(free) >= 6 and set().union(*used[-2:]).isdisjoint(free)


def test_replay_keeps_fewer_frames_than_asked_to_stay_within_its_memory():
    def megabytes(**replay):
        rig = Rig("Pong", replay=replay, fleet={"envs": 1, "batch": 1})
        with contextlib.closing(rig.envs):
            return make_loader(rig.config, rig.trainer, rig.device).buffer._observations["observation"].nbytes / 1e6

    assert 18 < megabytes(ratio=1, frames="10M", megabytes=20) - megabytes() <= 20


def test_going_back_to_a_checkpoint_forgets_the_unrolls_that_may_have_caused_it():
    rig = Rig("CartPole-v1", replay={"ratio": 9})
    buffer = make_loader(rig.config, rig.trainer, rig.device).buffer
    for reward in (np.inf, 0.0):
        rig.trainer.restore(rig.trainer.state())
        (unroll := rig.unroll()).reward.add_(reward)
        buffer.write(slots := buffer.claim(), unroll)
        rig.agent.value.adaptive = False
        list(rig.trainer.update(Batch(buffer, np.array(slots)), 0))
    assert rig.trainer.metrics()["grad_norm"] > 0


@pytest.mark.parametrize(("ratio", "lag", "staleness"), [(0, 0, 0), (0, 3, 0.25), (1, 0, 0.5), (1, 1, 0.75), (3, 9, 1)])
def test_the_age_of_stored_unrolls_adds_to_the_actors_lag(tmp_path, monkeypatch, ratio, lag, staleness):
    monkeypatch.setattr(serial, "Arrival", lambda actor, entries, version: Arrival(actor, entries, version - lag))
    # Sixteen batches are kept, so a stored unroll is about eight old.
    settings = {"env": toy("Counter"), "frames": 1, "fleet": {"unroll": 8, "envs": 2, "batch": 4}}
    config = impala.Config(replay={"ratio": ratio, "frames": 16 * 32}, optim={"follow_lag": True}, **settings)
    with mock.patch.object(Impala, "allow_for_lag") as allow:
        impala.train(config, run=tmp_path, serial=True)
    allow.assert_called_with(staleness)
