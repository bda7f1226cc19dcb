"""The fuzzers' targets, on a few hundred seeded inputs, and on each input that has broken a parser."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impala.config.layers import parse_layer, parse_value, validate
from impala.config.schema import Config
from impala.errors import UsageError
from tests.fuzz.targets import TARGETS

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4), st.booleans()), max_size=4)


@pytest.mark.parametrize("name", TARGETS)
def test_a_garbled_input_is_read_or_refused(name):
    @settings(max_examples=300)
    @given(st.sampled_from(TARGETS[name].seeds()), EDITS)
    def garble(data, edits):
        for where, removed, junk, keeps_length in edits:
            at = int(where * len(data))
            end = at + (len(junk) if keeps_length else removed)
            data = data[:at] + junk + data[end:]
        TARGETS[name].run(data)

    garble()


@pytest.mark.parametrize("part", ["a.", '"a" . ', "'.'."])
def test_a_long_dotted_key_is_refused_before_it_takes_memory(part):
    text = part * 3000 + "a = 1"
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="nests deeper"):
            parse_layer(text, "file")
        assert parse_value(f"1\n{text}") == f"1\n{text}"
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", ["frames", "env_args.size", "loss.lam"])
def test_a_number_too_long_to_print_is_refused(key):
    with pytest.raises(UsageError, match="64 bits"):
        validate(Config, parse_layer(f"{key} = [0x{'f' * 5000}]", "file"))
