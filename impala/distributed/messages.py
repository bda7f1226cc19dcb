"""What ranks say to each other. Every message travels as JSON."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from impala.learner.interface import Roles
from impala.stats import ActorBatchStats, FleetStatus, WarmUp
from impala.wire.address import Address


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")  # An episode's info may hold NaN.


# The rendezvous, which is encrypted under the run's token.


class Join(_Message):
    """From a rank that has just started. Rank 0 answers with a `RankConfig`."""

    kind: Literal["join"] = "join"


class RankConfig(_Message):
    """A rank's job. It names code to run and may hold secrets, so it must never travel outside the rendezvous."""

    kind: Literal["config"] = "config"
    size: int  # The number of ranks.
    config: str  # TOML, with one rank's share of the batch.
    secrets: str = Field(repr=False)  # TOML, with the env's arguments that `config` leaves out.
    spec: str  # JSON.
    roles: Roles
    first_version: int  # Of the weights.
    device: str
    threads: int
    listen: Address  # For actors. A rank adds its number to any port but 0.
    local_actors: list[int]  # How many actors each rank starts for itself.


class RankInfo(_Message):
    """From a rank that is ready. Once all are, rank 0 answers each with a `Connect`."""

    kind: Literal["info"] = "info"
    rank: int
    host: str  # Its own address, on the way to rank 0.
    leader_host: str  # The address at which it reached rank 0.
    port: int  # On which it listens for actors.


class Connect(_Message):
    kind: Literal["connect"] = "connect"
    store: Address  # Where gloo and NCCL exchange their own addresses.


class Failure(_Message):
    """From a rank that cannot start or cannot go on, in the place of what rank 0 expects from it."""

    kind: Literal["failure"] = "failure"
    rank: int
    text: str
    is_refusal: bool = False  # Whether it is a UsageError, which has its own exit code.


# Training, over gloo. Rank 0 sends the commands, and none of them names code or holds a secret.


class Poll(_Message):
    """Take a batch from your actors if you hold none, and answer with a `ShareReport`."""

    kind: Literal["poll"] = "poll"


class ShareReport(_Message):
    kind: Literal["share"] = "share"
    stats: list[ActorBatchStats] | None  # Of the batch that the rank holds, if it holds one.
    has_players: bool  # Whether a batch is to be expected.
    actors: int  # How many are alive.


class Update(_Message):
    """Train on the batch that you hold. The fields are those that the schedules depend on."""

    kind: Literal["update"] = "update"
    frames: int
    updates: int
    warm_up: WarmUp | None


class Publish(_Message):
    """Offer your weights to your actors, and let go of the batch that you hold."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["publish"] = "publish"
    opponent: bytes = b""  # The member of rank 0's pool that goes with them.


class Restore(_Message):
    """Replace your state with rank 0's, which it is about to broadcast."""

    kind: Literal["restore"] = "restore"


class AskStatus(_Message):
    kind: Literal["ask status"] = "ask status"


class StatusReport(_Message):
    kind: Literal["status"] = "status"
    status: FleetStatus


class End(_Message):
    kind: Literal["end"] = "end"
    run_is_over: bool


_Rendezvous = Join | RankConfig | RankInfo | Connect
_Command = Poll | Update | Publish | Restore | AskStatus | End
Message = _Rendezvous | _Command | ShareReport | StatusReport | Failure

_READER: TypeAdapter[Message] = TypeAdapter(
    Annotated[Message, Field(discriminator="kind")], config=ConfigDict(hide_input_in_errors=True)
)


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode()


def decode(data: bytes) -> Message:
    return _READER.validate_json(data)
