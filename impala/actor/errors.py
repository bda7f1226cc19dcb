"""Turns an exception in an actor into a failure, which says whether new envs could cure it."""

import traceback

from impala.envs.base import UnsupportedEnv
from impala.errors import UsageError
from impala.system.redaction import redact
from impala.wire.messages import MAX_TEXT, BadMessage, Failure, Verdict


def describe_error(index: int, error: Exception) -> Failure:
    """Call it in the process that built the env, because only that one knows which secrets the error may quote."""
    verdict = _verdict(error)
    text = "".join(traceback.format_exception(error)) if verdict == "restarting" else str(error)
    # msgpack refuses the lone surrogates that stand for the bytes of an undecodable file name.
    text = redact(text).encode(errors="replace").decode()
    return Failure(actor=index, text=text[-MAX_TEXT:], verdict=verdict)


def _verdict(error: Exception) -> Verdict:
    if isinstance(error, UnsupportedEnv):
        return "unsupported"
    if isinstance(error, UsageError | BadMessage):
        return "unfit"
    return "restarting"
