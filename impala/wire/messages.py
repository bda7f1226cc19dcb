"""The messages. Each travels as two frames: a msgpack header, and a payload that is empty for most kinds.

A *host* is one `impala actor` command. It speaks for all its actors, which it numbers from 0.
"""

from typing import Annotated, Literal

import msgpack
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

PROTOCOL = 3
"""A host and a learner must speak the same. Raise it with any change to a message, a payload or an actor's settings."""

MAX_HEADER_BYTES = 256 * 1024
MAX_PAYLOAD_BYTES = 2**30
MAX_ACTORS = 4096
MAX_ACTORS_A_HOST = 256
MAX_GRANTS_HELD = 2  # One to play and one in reserve, so that an actor need not wait on the network.
MAX_TEXT = 8000

Word = Annotated[str, Field(max_length=256)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Index = Annotated[int, Field(ge=0, lt=MAX_ACTORS_A_HOST)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Verdict = Literal["restarting", "crashed", "unfit", "unsupported"]
Remedy = Literal["none", "rejoin", "leave"]
Cause = Literal[
    "connection", "protocol", "full", "malformed", "oversized", "unexpected", "ungranted", "shapes", "values", "unfit"
]


class BadMessage(Exception):
    """Something received that must not be acted on. The run's status counts these by `cause`."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class _Header(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Hello(_Header):
    """Host to learner, first on every connection."""

    kind: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    host: Word  # A random id, which it keeps when it reconnects.
    name: Word
    actors: int = Field(ge=1, le=MAX_ACTORS_A_HOST)
    had_names: list[Word] = []  # Its actors' names so far, so that a restarted learner goes on with the same charts.


class Welcome(_Header):
    """Learner to host: all that it takes to build actors for this run."""

    kind: Literal["welcome"] = "welcome"
    learner: Word  # A random id for each start.
    names: list[Word]
    seed: int = Field(ge=0)
    timeout: Amount
    restart_timeout: Amount
    config: str  # The settings that actors read, as TOML.
    spec: str  # The env's spec, as JSON.
    secrets: str = Field("", repr=False)  # The env's secret arguments, as TOML. Only an encrypted link carries them.


class Redirect(_Header):
    """Learner to host, in place of a welcome: play for another of the run's learners."""

    kind: Literal["redirect"] = "redirect"
    host: Word  # Empty for the same machine.
    port: int = Field(ge=1, le=65535)


class Pulse(_Header):
    """One actor's part of a heartbeat."""

    ready: bool  # Whether its envs are built.
    steps: int  # A counter that changes whenever it makes progress.
    waited: Amount  # Seconds with nothing to do, since the host started.
    played: int = Field(0, ge=0, lt=2**62)  # Env steps since the welcome.


class Heartbeat(_Header):
    """Host to learner, which answers with an `Ack`."""

    kind: Literal["heartbeat"] = "heartbeat"
    actors: list[Pulse]
    load: Amount  # The busy share of the machine's cores.


class Ack(_Header):
    """Learner to host: it is still there. Actor to host: its envs are built."""

    kind: Literal["ack"] = "ack"


class Fetch(_Header):
    """Host to learner, on its second connection: it is ready for the next weights that it needs."""

    kind: Literal["fetch"] = "fetch"
    host: Word


class Weights(_Header):
    """Learner to host. The payload is the agent's tensors, and then any member of the pool of opponents."""

    kind: Literal["weights"] = "weights"
    version: int = Field(ge=0, lt=2**62)


class Grant(_Header):
    """Learner to host: this actor may play one unroll with each env, once its weights are at least `min_version`."""

    kind: Literal["grant"] = "grant"
    actor: Index
    ticket: int
    min_version: int


class Delivery(_Header):
    """Host to learner, for a grant. The payload is the unroll's tensors, compressed."""

    kind: Literal["delivery"] = "delivery"
    actor: Index
    ticket: int
    version: Amount  # The mean over the unroll's steps, because an actor takes up new weights at any step.
    signature: Word  # A hash of the tensors' names, dtypes and shapes.


class Failure(_Header):
    """From a host: an actor has ended. From the learner: end it.

    The verdict `crashed` means that it has failed too often to be restarted, `unfit` that it cannot play this run on
    its machine, and `unsupported` that no actor can, because the run would misread the env.
    """

    kind: Literal["failure"] = "failure"
    actor: Index
    text: Text
    verdict: Verdict


class Refusal(_Header):
    """Learner to host: why a message was refused. Its form is the same in every protocol, so any host can show it."""

    kind: Literal["refusal"] = "refusal"
    text: Text
    remedy: Remedy


class Goodbye(_Header):
    """From a host: it is leaving. From the learner: the run is over."""

    kind: Literal["goodbye"] = "goodbye"


class StatusRequest(_Header):
    """`impala status` to learner, in place of a hello."""

    kind: Literal["status request"] = "status request"
    protocol: int = PROTOCOL


class StatusReply(_Header):
    """Learner to `impala status`. The payload is the run's latest status as JSON, or empty if there is none yet."""

    kind: Literal["status reply"] = "status reply"
    time: Amount  # The learner's clock, as Unix time, by which the status's age is told.


Message = (
    Hello | Welcome | Redirect | Heartbeat | Ack | Fetch | Weights | Grant | Delivery | Failure | Refusal | Goodbye
) | (StatusRequest | StatusReply)
_ANY_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    header: bytes = msgpack.packb(message.model_dump())
    return header


def decode(header: bytes | memoryview) -> Message:
    """Raises BadMessage unless the header is a valid message of this protocol."""
    if len(header) > MAX_HEADER_BYTES:
        raise BadMessage("oversized", f"a header of {len(header)} bytes is over the limit of {MAX_HEADER_BYTES}")
    try:
        # Without these bounds, msgpack can expand seventyfold.
        fields = msgpack.unpackb(header, max_array_len=MAX_ACTORS_A_HOST, max_map_len=32, max_ext_len=0)
    except (ValueError, msgpack.UnpackException):
        raise BadMessage("malformed", "the header is not msgpack within the limits") from None

    if isinstance(fields, dict) and fields.get("kind") in ("hello", "status request"):
        _check_protocol(fields.get("protocol"))  # First, because another protocol's hello may have other fields.
    try:
        return _ANY_MESSAGE.validate_python(fields)
    except ValidationError as error:
        mistake = error.errors(include_input=False)[0]
        where = ".".join(str(part) for part in mistake["loc"])
        raise BadMessage("malformed", f"{where}: {mistake['msg']}"[:200]) from None


def _check_protocol(theirs: object) -> None:
    if theirs == PROTOCOL:
        return
    if not isinstance(theirs, int):
        raise BadMessage("protocol", "the actor states no wire version; upgrade impala-rl on the actor's machine")
    older = "actor" if theirs < PROTOCOL else "learner"
    versions = f"the actor speaks wire version {theirs} and the learner {PROTOCOL}"
    raise BadMessage("protocol", f"{versions}; upgrade impala-rl on the {older}'s machine")
