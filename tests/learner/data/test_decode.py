import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from impala.build.factories import make_loader
from impala.learner.data.decode import DecodeQueue
from impala.learner.timing import StageTimer
from impala.wire.messages import BadMessage
from tests.builders import Rig, played
from tests.learner.data.test_buffer import loader_of


def test_deliveries_wait_for_room_in_order_and_a_refused_one_gives_its_room_back():
    rig = Rig("CartPole-v1", fleet={"unroll": 8})
    loader = loader_of(rig)  # It has room for three deliveries.
    woken = threading.Semaphore(0)

    def finish(count):
        done = dict(decoder.finished())
        for _ in range(count):
            assert woken.acquire(timeout=30)
            done.update(decoder.finished())
        assert not woken.acquire(timeout=0.1)
        return done

    with contextlib.closing(DecodeQueue(loader, woken.release)) as decoder:
        for number in range(6):
            payload = b"junk" if number == 1 else rig.codec.encode(played(rig.actor))
            decoder.add(number, rig.codec.signature, payload)

        done = finish(4)
        assert list(done) == [0, 1, 2, 3]
        assert isinstance(done[1].exception(), BadMessage)

        loader.buffer.release(entry.slot for entry in done[0].result())
        assert list(finish(1)) == [4]


class Uploads(TorchDispatchMode):
    """Lists the copies from the CPU to another device, each as whether it blocks."""

    def __init__(self):
        super().__init__()
        self.blocks = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        reads_cpu = any(isinstance(item, torch.Tensor) and item.is_cpu for item in args)
        if reads_cpu and isinstance(result, torch.Tensor) and not result.is_cpu:
            self.blocks.append(not kwargs.get("non_blocking"))
        return result


@pytest.mark.parametrize("overlap", [False, True])
def test_a_delivery_reaches_a_device_in_one_copy(monkeypatch, overlap):
    rig = Rig("CartPole-v1", fleet={"unroll": 8}, model={"core": "lstm"}, optim={"lstm_segment": 4})
    payload = rig.codec.encode(played(rig.actor))
    if overlap:
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *size, **options: empty(*size, **options | {"pin_memory": False}))
        monkeypatch.setattr("impala.build.factories._overlaps_copies", lambda *_: True)
        for name in ("Stream", "current_stream", "stream"):
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    loader = make_loader(rig.config, rig.agent, torch.device("meta"), StageTimer())

    with Uploads() as uploads:
        loader.load(loader.buffer.claim(), rig.codec.signature, payload)
    assert uploads.blocks == [not overlap]
