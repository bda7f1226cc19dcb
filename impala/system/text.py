"""Text that comes from people: reading their files, and keeping their words inert in terminals and tags."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from impala.errors import UsageError

MAX_FILE_BYTES = 64 * 1024
MAX_NAME_LENGTH = 48
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, leave it be if it names no user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(path: Path, what: str) -> str:
    """Return a small text file with Unix line ends, whichever editor saved it."""
    import chardet  # Here, for most processes read no such file.

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"the {what} {path} is over the limit of {MAX_FILE_BYTES // 1024} KiB")
    try:
        text = data.decode(chardet.detect(data.rstrip(b"\x1a"), include_encodings=_ENCODINGS)["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise UsageError(f"the {what} {path} is not text; save it as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff")).rstrip("\x1a")  # DOS ends a file with that.


def printable(text: str) -> str:
    """Spell out every character that could move a cursor or reorder text, apart from line feeds."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: object) -> str:
    return printable(str(text)).replace("\n", "\\n")


def safe_name(name: str) -> str:
    """Return a name that is one harmless word in a tag, a path and a terminal."""
    return re.sub(r"[^\w.-]", "_", name[:MAX_NAME_LENGTH]).strip(".-") or "actor"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean …?" for the nearest choices, or nothing when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = [by_lower[match] for match in difflib.get_close_matches(word.lower()[:100], by_lower, n=3)]
    return f"; did you mean {' or '.join(near)}?" if near else ""
