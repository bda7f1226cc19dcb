import stat

import msgpack
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from impala.errors import UsageError
from impala.system.text import printable, safe_name
from impala.wire import messages
from impala.wire.address import Address
from impala.wire.keys import derive_keys, read_or_create_token, read_token
from impala.wire.messages import BadMessage, Grant, Hello, decode, encode
from impala.wire.tensors import WeightsCodec
from tests.builders import Rig, played, toy

HELLO = Hello(host="h", name="n", actors=2)


def test_a_message_survives_the_trip():
    assert decode(encode(HELLO)) == HELLO


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"\x90" * (messages.MAX_HEADER_BYTES + 1), "oversized"),
        (b"\xdd\xff\xff\xff\xff", "malformed"),
        (b"\x91" * 5000, "malformed"),
        (msgpack.packb({"kind": "hello", "protocol": 99, "whatever": 1}), "protocol"),
        (msgpack.packb(HELLO.model_dump() | {"actors": 10**6}), "malformed"),
        (msgpack.packb(Grant(actor=0, ticket=1, min_version=0).model_dump() | {"ticket": "1"}), "malformed"),
        (msgpack.packb({"kind": [1]}), "malformed"),
    ],
)
def test_a_bad_header_is_refused(header, cause):
    with pytest.raises(BadMessage) as caught:
        decode(header)
    assert caught.value.cause == cause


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


def test_a_payload_of_another_size_is_refused_before_it_is_expanded(rig):
    good = rig.codec.encode(played(rig.actor))
    undeclared = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(10**7))
    for payload in (zstandard.compress(bytes(10**7)), undeclared, good[:-20], b"", b"junk" * 9):
        with pytest.raises(BadMessage):
            rig.codec.decode(rig.codec.signature, payload)


def test_parameters_are_halved_and_buffers_are_not():
    source, target = torch.nn.BatchNorm1d(4096), torch.nn.BatchNorm1d(4096)
    source.weight.data[:] = source.running_mean[:] = 1 + 2**-10
    payload = WeightsCodec(source, halved=True).snapshot(source)()
    WeightsCodec(target, halved=True).load(payload, target)
    assert len(payload) == pytest.approx(4096 * (2 + 2 + 4 + 4), abs=100)
    assert (target.weight[0], target.running_mean[0]) == (1, 1 + 2**-10)
    with pytest.raises(BadMessage, match="same version"):
        WeightsCodec(target, halved=False).load(payload, target)


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("gpu-box.lan:5", ("gpu-box.lan", 5)),
        (" tcp://localhost:5 ", ("localhost", 5)),
        ("[::1]:5", ("::1", 5)),
        ("localhost", ("localhost", 47000)),
        ("*:5", ("0.0.0.0", 5)),
    ],
)
def test_addresses(typed, address):
    assert Address.parse(typed) == address


@pytest.mark.parametrize("typed", ["", "47000", "host:", "host:0", "host:65536", "::1:5", "http://host:5", "a b:5"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(UsageError):
        Address.parse(typed)


def test_a_token_is_created_once_for_its_owner_alone(tmp_path):
    path = tmp_path / "new folder" / "token"
    token = read_or_create_token(path)
    assert len(token) == 64 and read_or_create_token(path) == token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert len({derive_keys(token, "actor"), derive_keys(token, "learner"), derive_keys(token + "0", "actor")}) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", '"{}" \r\n\r\n'])
def test_a_token_saved_on_windows_is_the_same_token(tmp_path, encoding, form):
    (tmp_path / "t").write_bytes(form.format("ab12" * 8).encode(encoding))
    assert read_token(tmp_path / "t") == "ab12" * 8


@pytest.mark.parametrize("text", ["", "short", "a" * 20 + "\n" + "b" * 20])
def test_a_weak_token_is_refused_without_being_shown(tmp_path, text):
    (tmp_path / "t").write_text(text)
    with pytest.raises(UsageError, match=r"should be one word of at least 16 characters$"):
        read_token(tmp_path / "t")


@given(st.text())
def test_any_text_is_made_inert(text):
    assert printable(text).replace("\n", "").isprintable()
    name = safe_name(text)
    assert name.isprintable() and 0 < len(name) <= 48 and not set(name) & set("/\\ []<>*$") and name[0] not in ".-"
