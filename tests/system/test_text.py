import pytest

from impala.errors import UsageError
from impala.system.text import one_line, read_text

TOKEN = "0f1e2d3c4b5a6978" * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", TOKEN, 'a = "€5 µ"', "# é\na=1", 'a = "£½ ™"\n', 'a = "Größe"', 'a = "~{ab~}"'])
def test_a_short_file_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    path = tmp_path / "file"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, "file") == text


@pytest.mark.parametrize("data", [b"\x81\x8d\xff", b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR\x00\x01"])
def test_a_file_that_is_not_text_is_refused(tmp_path, data):
    path = tmp_path / "file"
    path.write_bytes(data)
    with pytest.raises(UsageError, match="not text"):
        read_text(path, "file")


def test_control_characters_are_spelled_out():
    assert one_line("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"
