"""Keeps secret values out of messages.

An env's own errors can quote its arguments: `gymnasium.make` lists them all when one is wrong. So each secret is
registered before an env receives it, and is replaced in whatever this process then prints, stores or sends as text.
"""

import re
from typing import TypeVar
from urllib.parse import quote

T = TypeVar("T")

PLACEHOLDER = "<secret>"

# Shorter values would match ordinary words and numbers all through a message.
_MIN_LENGTH = 4
_MIN_LENGTH_INSIDE_A_WORD = 8

_patterns: dict[str, re.Pattern[str]] = {}


def register_secret(secret: str) -> None:
    """Make `redact` replace this text, also as `repr` or a URL would spell it."""
    if len(secret) < _MIN_LENGTH:
        return
    for spelling in (secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")):
        pattern = re.escape(spelling)
        if len(secret) < _MIN_LENGTH_INSIDE_A_WORD:
            pattern = rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
        _patterns[spelling] = re.compile(pattern)


def redact(text: str) -> str:
    """Replace every registered secret in `text`."""
    # The longest come first, because one secret may contain another.
    for spelling in sorted(_patterns, key=len, reverse=True):
        text = _patterns[spelling].sub(PLACEHOLDER, text)
    return text


def redact_error(error: BaseException) -> None:
    """Replace the secrets in the messages of an exception and of its causes, so that a traceback shows none."""
    pending = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        current.args = tuple(_redact_argument(argument) for argument in current.args)
        if isinstance(current, OSError):  # Its message comes from these attributes, and not from `args`.
            current.strerror = _redact_argument(current.strerror)
            if current.filename is not None:
                current.filename = _redact_argument(current.filename)
        pending += [cause for cause in (current.__cause__, current.__context__) if cause is not None]


def _redact_argument(argument: T) -> T | str:
    text = str(argument)
    clean = redact(text)
    return argument if clean == text else clean
