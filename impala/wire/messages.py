"""The messages. Each travels as two frames: a msgpack header, and a payload that is empty for most kinds.

A host is one `impala actor` command. It speaks for all its actors, which it numbers from 0.
"""

from typing import Annotated, Literal

import msgpack
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

PROTOCOL = 2
"""Since 2, an unroll can hold a mask, a task's index and several recurrent states; and there is `Redirect`."""
OLDEST_PROTOCOL = 1
MAX_HEADER_BYTES = 256 * 1024
MAX_PAYLOAD_BYTES = 2**30
MAX_ACTORS = 4096
MAX_ACTORS_A_HOST = 256
MAX_TEXT = 8000

Word = Annotated[str, Field(max_length=256)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Index = Annotated[int, Field(ge=0, lt=MAX_ACTORS_A_HOST)]
Verdict = Literal["restarting", "unfit", "crashed"]
Amount = Annotated[float, Field(ge=0, le=1e15)]


class BadMessage(Exception):
    """Something received that must not be acted on. `cause` is one of a few fixed words, under which it is counted."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class _Header(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Hello(_Header):
    """Host to learner, first on every connection."""

    kind: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    host: Word  # Random, and kept across reconnections.
    name: Word
    actors: int = Field(ge=1, le=MAX_ACTORS_A_HOST)
    had_names: list[Word] = []  # So that a restarted learner goes on with the same charts.


class Welcome(_Header):
    kind: Literal["welcome"] = "welcome"
    learner: Word  # Random for each start.
    names: list[Word]
    seed: int = Field(ge=0)
    timeout: Amount
    restart_timeout: Amount
    config: str  # TOML.
    spec: str  # JSON.


class Redirect(_Header):
    """In the place of a welcome: play for another of the run's learners."""

    kind: Literal["redirect"] = "redirect"
    host: Word  # Empty for the same machine.
    port: int = Field(ge=1, le=65535)


class Pulse(_Header):
    ready: bool
    steps: int  # Changes whenever the actor makes progress.
    waited: Amount  # Seconds with nothing to do, since the host started.


class Heartbeat(_Header):
    """Host to learner, which answers with an `Ack`."""

    kind: Literal["heartbeat"] = "heartbeat"
    actors: list[Pulse]
    load: Amount  # The busy share of the machine's cores.


class Ack(_Header):
    """Also what an actor tells its host once its envs are built."""

    kind: Literal["ack"] = "ack"


class Fetch(_Header):
    """Asks, on the host's second connection, for the next weights that it needs."""

    kind: Literal["fetch"] = "fetch"
    host: Word


class Weights(_Header):
    """The payload is the agent's tensors."""

    kind: Literal["weights"] = "weights"
    version: int = Field(ge=0, lt=2**62)


class Grant(_Header):
    """Leave to make one unroll with each env, once the weights are at least `min_version`."""

    kind: Literal["grant"] = "grant"
    actor: Index
    ticket: int
    min_version: int


class Delivery(_Header):
    """The payload is the unroll's tensors, compressed."""

    kind: Literal["delivery"] = "delivery"
    actor: Index
    ticket: int
    version: Amount  # The mean over rows 1 to T, for an actor takes up new weights at any step.
    signature: Word  # Of the tensors' names, types and shapes.


class Failure(_Header):
    """From a host: an actor ended. From the learner: end it.

    `unfit` means that it cannot play this run, and `crashed` that it has failed too often to be restarted.
    """

    kind: Literal["failure"] = "failure"
    actor: Index
    text: Text
    verdict: Verdict


class Refusal(_Header):
    """Why a message was refused. Its form is the same in every protocol version."""

    kind: Literal["refusal"] = "refusal"
    text: Text
    remedy: Literal["none", "rejoin", "leave"]


class Goodbye(_Header):
    """From a host: it is leaving. From the learner: the run is over."""

    kind: Literal["goodbye"] = "goodbye"


Message = (
    Hello | Welcome | Redirect | Heartbeat | Ack | Fetch | Weights | Grant | Delivery | Failure | Refusal | Goodbye
)
_ANY: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    header: bytes = msgpack.packb(message.model_dump())
    return header


def decode(header: bytes | memoryview) -> Message:
    if len(header) > MAX_HEADER_BYTES:
        raise BadMessage("oversized", f"a header of {len(header)} bytes is over the limit of {MAX_HEADER_BYTES}")
    try:
        # Unbounded, msgpack can expand seventyfold.
        fields = msgpack.unpackb(header, max_array_len=MAX_ACTORS_A_HOST, max_map_len=32, max_ext_len=0)
    except (ValueError, msgpack.UnpackException):
        raise BadMessage("malformed", "the header is not msgpack within the limits") from None
    spoken = range(OLDEST_PROTOCOL, PROTOCOL + 1)
    if isinstance(fields, dict) and fields.get("kind") == "hello" and fields.get("protocol") not in spoken:
        theirs = fields.get("protocol") if isinstance(fields.get("protocol"), int) else "unknown"
        raise BadMessage(
            "protocol", f"the actor speaks protocol {theirs} and the learner {PROTOCOL}; upgrade the older"
        )
    try:
        return _ANY.validate_python(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise BadMessage("malformed", f"{'.'.join(map(str, first['loc']))}: {first['msg']}"[:200]) from None
