import pytest
import torch
import zstandard

from impala.wire.messages import BadMessage
from impala.wire.tensors import WeightsCodec
from tests.builders import Rig, played, toy


@pytest.fixture(scope="module")
def rig():
    return Rig(toy("Match"), env_args={"form": "discrete"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", torch.nan),
        ("reward", 1e30),
        ("logits", torch.inf),
        ("score", torch.inf),
        ("action", 3),
        ("action", -1),
        ("observation/observation", 3),
    ],
)
def test_an_unroll_with_a_bad_value_is_refused(rig, name, value):
    unroll = rig.unroll()
    unroll.tensors()[name][2, 1] = value
    with pytest.raises(BadMessage, match=name):
        rig.codec.decode(rig.codec.signature, rig.codec.encode(unroll))


@pytest.mark.parametrize("name", ["first", "terminal", "real"])
def test_a_flag_that_is_neither_true_nor_false_is_refused(rig, name):
    unroll = rig.unroll()
    unroll.tensors()[name].fill_(True)
    with_ones = zstandard.decompress(rig.codec.encode(unroll))
    unroll.tensors()[name][2, 1] = False
    contents = bytearray(zstandard.decompress(rig.codec.encode(unroll)))
    [place] = [index for index, byte in enumerate(contents) if byte != with_ones[index]]

    contents[place] = 2
    with pytest.raises(BadMessage, match=f"its {name} is out of range"):
        rig.codec.decode(rig.codec.signature, zstandard.compress(contents))


def test_a_payload_of_another_size_is_refused_before_it_is_expanded(rig):
    good = rig.codec.encode(played(rig.actor))
    too_large = zstandard.compress(bytes(10**7))
    of_undeclared_size = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(10**7))
    for payload in (too_large, of_undeclared_size, good[:-20], b"", b"junk" * 9):
        with pytest.raises(BadMessage):
            rig.codec.decode(rig.codec.signature, payload)


def test_parameters_are_halved_and_buffers_are_not():
    source = torch.nn.BatchNorm1d(4096)
    target = torch.nn.BatchNorm1d(4096)
    needs_fp32 = 1 + 2**-10
    source.weight.data[:] = needs_fp32
    source.running_mean[:] = needs_fp32

    payload = WeightsCodec(source, torch.bfloat16).encode(source.state_dict())
    WeightsCodec(target, torch.bfloat16).load(payload, target)

    assert len(payload) == pytest.approx(4096 * (2 + 2 + 4 + 4), abs=100)
    assert target.weight[0] == 1
    assert target.running_mean[0] == needs_fp32
    with pytest.raises(BadMessage, match="same version"):
        WeightsCodec(target, torch.float32).load(payload, target)


def test_a_snapshot_keeps_the_weights_as_they_were():
    net = torch.nn.Linear(2, 3)
    before = net.weight.detach().clone()
    snapshot = WeightsCodec(net, torch.float32).snapshot(net.state_dict())
    net.weight.data += 1
    assert snapshot.tensors()["weight"].equal(before)
