import msgpack
import pytest

from impala.wire.messages import MAX_HEADER_BYTES, PROTOCOL, BadMessage, Grant, Hello, Welcome, decode, encode

HELLO = Hello(host="h", name="n", actors=2)


def changed(message, **fields):
    return msgpack.packb(message.model_dump() | fields)


def test_a_message_survives_the_trip():
    assert decode(encode(HELLO)) == HELLO


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        pytest.param(b"\x90" * (MAX_HEADER_BYTES + 1), "oversized", id="too long"),
        pytest.param(b"\xdd\xff\xff\xff\xff", "malformed", id="an enormous array"),
        pytest.param(b"\x91" * 5000, "malformed", id="deep nesting"),
        pytest.param(msgpack.packb({"kind": "hello", "protocol": 99, "whatever": 1}), "protocol", id="other fields"),
        pytest.param(msgpack.packb({"kind": "hello"}), "protocol", id="no protocol"),
        pytest.param(changed(HELLO, actors=10**6), "malformed", id="too many actors"),
        pytest.param(changed(Grant(actor=0, ticket=1, min_version=0), ticket="1"), "malformed", id="text for a number"),
        pytest.param(msgpack.packb({"kind": [1]}), "malformed", id="no kind"),
    ],
)
def test_a_bad_header_is_refused(header, cause):
    with pytest.raises(BadMessage) as caught:
        decode(header)
    assert caught.value.cause == cause


@pytest.mark.parametrize(("protocol", "older"), [(1, "actor"), (2, "actor"), (PROTOCOL + 1, "learner")])
def test_a_mismatch_names_the_side_to_upgrade(protocol, older):
    with pytest.raises(BadMessage, match=f"upgrade impala-rl on the {older}'s machine") as caught:
        decode(changed(HELLO, protocol=protocol))
    # A host of protocol 2 would take this word as a cue to try protocol 1, instead of showing the refusal.
    assert "protocol" not in str(caught.value)


def test_a_welcome_does_not_print_its_secrets():
    welcome = Welcome(
        learner="l", names=[], seed=0, timeout=1.0, restart_timeout=1.0, config="", spec="", secrets='key = "hunter2"'
    )
    assert "hunter2" not in f"{welcome} {welcome!r}"
