"""Text from another machine cannot act on a terminal or a path."""

from hypothesis import given
from hypothesis import strategies as st

from impala.system.text import printable, safe_name


@given(st.text())
def test_any_text_is_made_printable(text):
    assert printable(text).replace("\n", "").isprintable()


@given(st.text())
def test_any_name_is_made_one_harmless_word(text):
    name = safe_name(text)
    assert name.isprintable()
    assert 0 < len(name) <= 48
    assert not set(name) & set("/\\ []<>*$")
    assert name[0] not in ".-"
