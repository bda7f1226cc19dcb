"""The token that a learner and its actors share, and the two CURVE key pairs that are derived from it."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import zmq
from zmq.utils import z85

from impala.errors import UsageError
from impala.system.processes import TOKEN_VARIABLE
from impala.system.text import read_text

MIN_TOKEN_LENGTH = 16

_OTHER_WAYS = f"give --token-file or set {TOKEN_VARIABLE}"


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


class Token(NamedTuple):
    value: str | None  # It is None only with --insecure.
    file: Path | None = None  # Where it was read from, if that was a file.


def derive_keys(token: str, role: Literal["learner", "actor"]) -> KeyPair:
    digest = hmac.digest(token.encode(errors="surrogateescape"), f"impala {role}".encode(), "sha256")
    secret = z85.encode(digest)
    return KeyPair(zmq.curve_public(secret), secret)


def new_token() -> str:
    return secrets.token_hex(32)


def default_token_path() -> Path:
    """Return the user's own token file, in which that user's learners and actors on one machine find each other."""
    try:
        config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    except RuntimeError:
        raise UsageError(f"this user has no home folder to keep a token in; {_OTHER_WAYS}") from None
    return Path(config_home, "impala", "token")


def find_token(token_file: Path | None, insecure: bool) -> Token:
    """Return a learner's token: from the file given, from the environment, or else from the user's own file.

    Either file is created if it is missing.
    """
    if insecure:
        return Token(None)
    if token_file is None:
        value = token_from_environment()
        if value is not None:
            return Token(value)
        token_file = default_token_path()
    return Token(read_or_create_token(token_file), token_file)


def token_from_environment() -> str | None:
    """An empty variable counts as unset, because that is how Compose and shell scripts pass on one that is."""
    text = os.environ.get(TOKEN_VARIABLE, "")
    if not text.strip():
        return None
    return _checked(text, TOKEN_VARIABLE)


def read_token(path: Path) -> str:
    return _checked(read_text(path, "token file"), str(path))


def read_or_create_token(path: Path) -> str:
    try:
        if not path.exists():
            _create_token_file(path)
    except OSError as error:
        remedy = f"choose another with --token-file, or set {TOKEN_VARIABLE}"
        raise UsageError(f"cannot create the token file {path}: {error.strerror}; {remedy}") from None
    return read_token(path)


def _create_token_file(path: Path) -> None:
    """Create a file that only this user can read.

    It is linked into place, so that it appears whole, and so that the first wins if several processes start at once.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(new_token() + "\n")
        draft.flush()
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _checked(text: str, source: str) -> str:
    token = text.strip().strip("\"'").strip()  # On Windows, `echo` keeps the quotes.
    if len(token) < MIN_TOKEN_LENGTH or len(token.split()) > 1:
        raise UsageError(f"the token in {source} should be one word of at least {MIN_TOKEN_LENGTH} characters")
    return token
