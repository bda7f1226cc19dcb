import pytest

from impala.errors import UsageError
from impala.wire.address import Address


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
def test_an_address_is_read_as_people_write_it(typed, address):
    assert Address.parse(typed) == address


@pytest.mark.parametrize("typed", ["", "47000", "host:", "host:0", "host:65536", "::1:5", "http://host:5", "a b:5"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(UsageError):
        Address.parse(typed)
