"""What goes into the store comes out, in any slot and from any row."""

from concurrent.futures import wait

import numpy as np
import pytest
import torch

from impala.build.factories import make_loader
from impala.learner.data import buffer as store_module
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.decode import Intake
from impala.wire.messages import BadMessage
from tests.builders import Rig, played


def loader_of(rig):
    return make_loader(rig.config, rig.trainer, rig.device)


def load(rig, loader, unroll):
    return loader.load(loader.buffer.claim(), rig.codec.signature, rig.codec.encode(unroll))


@pytest.mark.parametrize("as_a_gpu", [False, True])
def test_a_segment_is_a_slice_of_what_the_actor_saw(monkeypatch, as_a_gpu):
    if as_a_gpu:
        monkeypatch.setattr(store_module, "_stacks", store_module._stacks_at_once)
    rig = Rig("Breakout", atari={"max_game_frames": 100, "screen_size": 36}, fleet={"unroll": 20})
    loader, unrolls = loader_of(rig), [rig.unroll() for _ in range(3)]
    for unroll in unrolls:
        load(rig, loader, unroll)
    assert any(unroll.first[4:-4].any() for unroll in unrolls)

    start, slot = np.divmod(np.random.default_rng(0).permutation(16 * 9), 9)
    got = loader.buffer.gather(*loader.buffer.pick([(start, slot)], steps=5)).tensors()
    for column, (row, (number, env)) in enumerate(zip(start, np.transpose(np.divmod(slot, 3)), strict=True)):
        sent = unrolls[number].restacked(rig.spec)
        for name in got.keys() - {"previous_action", "state"}:
            assert got[name][:, column].equal(sent.tensors()[name][row : row + 6, env]), name
        assert got["previous_action"][column] == (sent.action[row - 1] if row else sent.previous_action)[env]


def test_slots_are_free_again_only_when_all_of_a_delivery_is_released():
    buffer = loader_of(Rig("CartPole-v1")).buffer
    claimed = [buffer.claim() for _ in range(3)]
    assert sorted(slot for slots in claimed for slot in slots) == list(range(9)) and buffer.claim() is None
    buffer.release([claimed[1][0], claimed[1][2], claimed[2][0]])
    assert buffer.claim() is None
    buffer.release([claimed[1][1]])
    assert buffer.claim() == claimed[1]


def test_batches_split_deliveries_and_lose_nothing():
    rig = Rig("CartPole-v1", fleet={"batch": 6})
    loader, unrolls = loader_of(rig), [rig.unroll() for _ in range(4)]
    batcher = Batcher(4, buffer := loader.buffer)
    for version, unroll in enumerate(unrolls):
        batcher.add(Arrival(f"a{version}", load(rig, loader, unroll), version))
    batches, parts = zip(*(batcher.pop(version=5) for _ in range(3)), strict=True)
    slots, parts = np.concatenate([batch.slots for batch in batches]), [part for some in parts for part in some]

    assert batcher.pop(version=5) is None
    assert buffer.gather(*buffer.pick([(0 * slots, slots)], 128)).logits.equal(
        torch.cat([u.logits for u in unrolls], 1)
    )
    assert [(part.actor, part.lag) for part in parts[:3]] == [("a0", 5), ("a1", 4), ("a1", 4)]
    assert sum(part.frames for part in parts) == sum((~unroll.first[1:]).sum() for unroll in unrolls)
    assert sum(len(part.episodes) for part in parts) == sum((unroll.length[1:] > 0).sum() for unroll in unrolls) > 0


def test_deliveries_wait_for_room_in_order_and_a_refused_one_gives_its_room_back():
    rig = Rig("CartPole-v1")
    intake = Intake(loader := loader_of(rig), wake=lambda: None)
    for number in range(6):
        intake.add(number, rig.codec.signature, b"junk" if number == 1 else rig.codec.encode(played(rig.actor)))

    def all_that_fits():
        done = {}
        for _ in range(4):
            done |= dict(intake.finished())
            wait([loading for *_, loading in intake._loading])
        return done

    done = all_that_fits()
    assert list(done) == [0, 1, 2, 3] and isinstance(done[1].exception(), BadMessage)
    loader.buffer.release(entry.slot for entry in done[0].result())
    assert list(all_that_fits()) == [4]
    intake.close()
