import pytest

from impala.config.units import parse_count, parse_duration


@pytest.mark.parametrize(
    ("typed", "count"),
    [("10M", 10**7), ("2.5m", 2_500_000), ("20k", 20_000), (2e6, 2_000_000), ("2e6", 2_000_000), ("1,000", 1000)],
)
def test_a_count_may_have_a_unit(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize("typed", ["1.5", "1,5M", "-3", "lots", "1e999", "", float("inf")])
def test_what_is_no_count_is_refused(typed):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(typed)


@pytest.mark.parametrize(("typed", "seconds"), [(90, 90), ("15m", 900), ("2H", 7200), ("1h30m", 5400), ("0.5 s", 0.5)])
def test_a_duration_may_have_units(typed, seconds):
    assert parse_duration(typed) == seconds
