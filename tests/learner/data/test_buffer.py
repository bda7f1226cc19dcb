"""What goes into the buffer comes out, in any slot and from any row."""

import itertools

import numpy as np
import pytest

from impala.build.factories import make_loader
from impala.learner.data import buffer as buffer_module
from impala.learner.timing import StageTimer
from tests.builders import Rig


def loader_of(rig):
    return make_loader(rig.config, rig.agent, rig.device, StageTimer())


def load(rig, loader, unroll):
    return loader.load(loader.buffer.claim(), rig.codec.signature, rig.codec.encode(unroll))


@pytest.fixture(scope="module")
def breakout():
    rig = Rig("Breakout", atari={"max_game_frames": 100, "screen_size": 36}, fleet={"unroll": 20})
    return rig, [rig.unroll() for _ in range(3)]


@pytest.mark.parametrize("as_a_gpu", [False, True])
def test_a_segment_is_a_slice_of_what_the_actor_saw(breakout, monkeypatch, as_a_gpu):
    if as_a_gpu:
        monkeypatch.setattr(buffer_module, "_stacks", buffer_module._stacks_at_once)
    rig, unrolls = breakout
    assert any(unroll.first[4:-4].any() for unroll in unrolls)
    loader = loader_of(rig)
    for unroll in unrolls:
        load(rig, loader, unroll)
    played = [unroll.restacked(rig.spec) for unroll in unrolls]

    starts_and_slots = np.random.default_rng(0).permutation(list(itertools.product(range(16), range(9))))
    [index] = loader.buffer.pick([tuple(starts_and_slots.T)], steps=5)
    gathered = loader.buffer.gather(index).tensors()

    for column, (start, slot) in enumerate(starts_and_slots):
        delivery, env = divmod(slot, 3)
        unroll = played[delivery]
        for name in gathered.keys() - {"previous_action", "state"}:
            assert gathered[name][:, column].equal(unroll.tensors()[name][start : start + 6, env]), name
        previous_action = unroll.action[start - 1] if start else unroll.previous_action
        assert gathered["previous_action"][column] == previous_action[env]


def test_slots_are_free_again_only_when_all_of_a_delivery_is_released():
    buffer = loader_of(Rig("CartPole-v1")).buffer
    claimed = [buffer.claim() for _ in range(3)]
    assert sorted(itertools.chain(*claimed)) == list(range(9))
    assert buffer.claim() is None

    buffer.release([claimed[1][0], claimed[1][2], claimed[2][0]])
    assert buffer.claim() is None
    buffer.release([claimed[1][1]])
    assert buffer.claim() == claimed[1]


def test_rewards_come_with_the_tasks_of_their_slots():
    tasks = ",".join(f"tests.fleet.flaky_envs:Task{number}" for number in (1, 2, 3))
    rig = Rig(tasks, fleet={"unroll": 4})
    rewards, tasks = rig.batch(rig.unroll()).buffer.rewards(np.array([2, 0]))
    assert rewards.tolist() == [[3, 1]] * 4
    assert tasks.tolist() == [2, 0]
