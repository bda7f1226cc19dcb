"""Asks a learner for its run's status, without joining its fleet."""

import contextlib
import time

from pydantic import ValidationError

from impala.errors import RunError, UsageError
from impala.stats import Status
from impala.system import timeouts
from impala.wire.address import Address
from impala.wire.client import Link, LinkLost
from impala.wire.messages import Refusal, StatusReply, StatusRequest

_ASK_AGAIN_SECONDS = 0.2


def request_status(address: Address, token: str | None) -> tuple[Status, float]:
    """Return the status, and its age in seconds. Raises UsageError for a refusal, and RunError if none comes."""
    with contextlib.closing(Link(address, token, fetches_weights=False)) as link:
        try:
            return _await_status(link, address)
        except LinkLost as lost:
            if not lost.rejected:
                raise RunError(f"no learner at {address}: {lost}") from None
    if token is None:
        raise UsageError(f"the learner at {address} needs its token; leave out --insecure, and check --token-file")
    remedy = "check --token-file, or if the learner has --insecure, give that here too"
    raise UsageError(f"the learner at {address} refused this token; {remedy}")


def _await_status(link: Link, address: Address) -> tuple[Status, float]:
    deadline = time.monotonic() + timeouts.STALE_AFTER
    problem = "does not answer, so it is starting, paused or out of reach"
    link.send(StatusRequest())
    while time.monotonic() < deadline:
        link.wait([], _ASK_AGAIN_SECONDS)
        for message, payload in link.receive():
            if isinstance(message, Refusal):
                remedy = "install the same version of impala-rl on both machines"
                raise UsageError(f"the learner at {address} gives no status; {remedy} (it says: {message.text})")
            if isinstance(message, StatusReply) and payload:
                status = _parse(payload, address)
                return status, message.time - status.time
            problem = "has no status yet; of several learners, only the first ever has one"
            time.sleep(_ASK_AGAIN_SECONDS)
            link.send(StatusRequest())
    raise RunError(f"the learner at {address} {problem}")


def _parse(payload: bytes, address: Address) -> Status:
    try:
        return Status.model_validate_json(payload)
    except ValidationError:
        raise RunError(f"the learner at {address} sent a status that this version of impala-rl cannot read") from None
