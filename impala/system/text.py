"""Reads the files that users write, and makes text from outside safe to show in a terminal or use in a path."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from impala.errors import UsageError
from impala.system.redaction import redact

MAX_FILE_BYTES = 64 * 1024
MAX_NAME_LENGTH = 48

# What editors and shells save. Given every encoding to choose from, chardet misreads the accents of a short file.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, this does not raise if the ~ names no user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(path: Path, what: str) -> str:
    """Return a small text file with Unix line ends, whichever editor saved it. `what` names the file in errors."""
    import chardet  # It is imported here, because most processes read no such file.

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"the {what} {path} is over the limit of {MAX_FILE_BYTES // 1024} KiB")

    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]
    not_text = UsageError(f"the {what} {path} is not text; save it as UTF-8, with no control characters")
    if encoding is None:
        raise not_text
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise not_text from None
    return re.sub(r"\r+\n?", "\n", text)


def printable(text: str) -> str:
    """Hide secrets, and escape every character that could move a cursor or reorder text, apart from line feeds."""
    return "".join(_escaped(character) for character in redact(text))


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return ascii(character)[1:-1]


def one_line(text: object) -> str:
    """Like `printable`, but line feeds are escaped too."""
    return printable(str(text)).replace("\n", "\\n")


def safe_name(name: str) -> str:
    """Return an actor's name as one word that is harmless in a TensorBoard tag, a path and a terminal."""
    word = re.sub(r"[^\w.-]", "_", name[:MAX_NAME_LENGTH])
    return word.strip(".-") or "actor"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean …?" with the nearest choices, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=3)
    if not matches:
        return ""
    nearest = " or ".join(by_lower_case[match] for match in matches)
    return f"; did you mean {nearest}?"
