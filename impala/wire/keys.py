"""The token, and the two CURVE key pairs that follow from it."""

import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import zmq
from zmq.utils import z85

from impala.errors import UsageError
from impala.system.text import read_text

TOKEN_VARIABLE = "IMPALA_TOKEN"
MIN_TOKEN_LENGTH = 16


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def derive_keys(token: str, role: Literal["learner", "actor"]) -> KeyPair:
    secret = z85.encode(hmac.digest(token.encode(errors="surrogateescape"), f"impala {role}".encode(), "sha256"))
    return KeyPair(zmq.curve_public(secret), secret)


def new_token() -> str:
    return secrets.token_hex(32)


def token_from_environment() -> str | None:
    """An empty variable counts as unset, as Compose and shell scripts leave it."""
    text = os.environ.get(TOKEN_VARIABLE, "")
    return _checked(text, TOKEN_VARIABLE) if text.strip() else None


def read_token(path: Path) -> str:
    return _checked(read_text(path, "token file"), str(path))


def read_or_create_token(path: Path) -> str:
    """Create the file with mode 0600 if it is missing. It appears whole, for actors may be waiting to read it."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                file.write(new_token() + "\n")
            Path(file.name).replace(path)
    except OSError as error:
        raise UsageError(f"cannot create the token file {path}: {error.strerror}") from None
    return read_token(path)


def _checked(text: str, source: str) -> str:
    token = text.strip().strip("\"'").strip()  # Windows' `echo` keeps the quotes.
    if len(token) < MIN_TOKEN_LENGTH or len(token.split()) > 1:
        raise UsageError(f"the token in {source} should be one word of at least {MIN_TOKEN_LENGTH} characters")
    return token
