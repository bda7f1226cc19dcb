"""Turns an exception in an actor into a failure, which says whether new envs could cure it."""

import traceback

from impala.errors import UsageError
from impala.wire.messages import MAX_TEXT, BadMessage, Failure, Verdict


def describe_error(index: int, error: Exception) -> Failure:
    verdict: Verdict
    if isinstance(error, UsageError | BadMessage):
        verdict = "unfit"
        text = str(error)
    else:
        verdict = "restarting"
        text = "".join(traceback.format_exception(error))
    text = text.encode(errors="replace").decode()  # msgpack refuses the lone surrogates of an undecodable file name.
    return Failure(actor=index, text=text[-MAX_TEXT:], verdict=verdict)
