import contextlib
import threading

from impala.learner.data.decode import DecodeQueue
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
