"""Ways to put any bytes through each parser. A target returns, or raises what the parser should never raise.

The first byte chooses how deep the rest goes in: past a checksum or a decompressor, random bytes would never get.
"""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import safetensors.torch
import torch
import zstandard

from impala.algorithms.registry import ALGORITHMS, make_agent
from impala.build.factories import unroll_codec
from impala.checkpoints import format as checkpoints
from impala.config.layers import from_toml, parse_layer, presets, read_layer, to_toml, validate
from impala.config.schema import Config
from impala.errors import RunError, UsageError
from impala.fleet.gateway import Gateway
from impala.fleet.lag_window import Pace
from impala.learner.data.batcher import summarize
from impala.learner.data.buffer import stored
from impala.learner.data.decode import Loader
from impala.learner.timing import StageTimer
from impala.spec import EnvSpec
from impala.unroll import Unroll
from impala.wire import messages
from impala.wire.server import Incoming
from tests.fixtures.record import RUN, exchange

BREAK = b"\xc1\xc1"  # Between the parts of one input; neither msgpack nor UTF-8 has this byte.


@contextlib.contextmanager
def as_file(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


@functools.cache
def recorded_run():
    sent = [messages.decode(header) for _, header, _ in exchange(1)]
    welcome = next(message for message in sent if message.kind == "welcome")
    config, spec = from_toml(welcome.config), EnvSpec.model_validate_json(welcome.spec)
    return config, spec, unroll_codec(config, make_agent(config, spec))


def message(data):
    config, spec, codec = recorded_run()
    depth, rest = int.from_bytes(data[:1]) % 3, data[1:]
    if depth == 0:
        return _converse(config, spec, codec, rest.split(BREAK))
    with contextlib.suppress(messages.BadMessage):
        unroll = codec.decode(codec.signature, zstandard.compress(rest) if depth == 2 else rest)
        json.dumps(summarize(unroll, range(unroll.width), spec), allow_nan=False)
    return None


def _converse(config, spec, codec, headers):
    """Give the headers to a learner's gateway as one peer's, a few seconds apart."""
    server = SimpleNamespace(wake=lambda: None, send=lambda _, reply, *__: messages.decode(messages.encode(reply)))
    server.is_waking = False
    buffer = stored(Unroll.zeros(spec, config.fleet.unroll, config.fleet.envs, 0), spec, torch.device("cpu")).buffer
    gateway = Gateway(server, config, Loader(codec, buffer, spec, StageTimer(), False), lambda _: None)
    gateway.publish(0, b"")
    logging.disable(logging.WARNING)
    try:
        for turn, header in enumerate(headers[:32]):
            try:
                received = messages.decode(header)
            except messages.BadMessage as bad:
                received = bad
            gateway.handle(Incoming(b"peer", received), now=3.0 * turn)
            gateway.expire(now=3.0 * turn)
            gateway.serve(3.0 * turn, Pace(turn, 1.0))
    except RunError as error:
        assert "every actor has failed" in str(error)
    finally:
        logging.disable(logging.NOTSET)
        gateway.close()


def message_seeds():
    from_host = [(header, payload) for side, header, payload in exchange(1) if side == "host"]
    headers = [header for header, _ in from_host]
    payload = next(payload for _, payload in from_host if payload)
    crash = messages.encode(messages.Failure(actor=0, text="Traceback\nKeyError", verdict="crashed"))
    talks = [headers, [*headers[:3], crash], *([header] for _, header, _ in exchange(1))]
    return [b"\0" + BREAK.join(talk) for talk in talks] + [b"\1" + payload, b"\2" + zstandard.decompress(payload)]


_METADATA = "format", "config", "layout", "progress"


def checkpoint(data):
    is_signed, rest = int.from_bytes(data[:1]) % 2, data[1:]
    with as_file(_signed(rest) if is_signed else rest) as path, contextlib.suppress(checkpoints.Damaged, UsageError):
        checkpoints.read_checkpoint(path)


def _signed(parts):
    metadata = dict(zip(_METADATA, (part.decode(errors="replace") for part in parts.split(BREAK)), strict=False))
    tensors = {"weight": torch.ones(2, 3), "count": torch.tensor(7)}
    return safetensors.torch.save(tensors, metadata | {"checksum": checkpoints._checksum(metadata, tensors)})


def checkpoint_seeds():
    with safetensors.safe_open(max(RUN.glob("checkpoints/*")), "pt") as file:
        parts = BREAK.join(file.metadata()[key].encode() for key in _METADATA)
    return [b"\0" + _signed(parts), b"\1" + parts]


def config(data):
    try:
        with as_file(data) as path:
            read = validate(Config, read_layer(path))
        validate(ALGORITHMS.get(read.algo, ALGORITHMS["impala"]).Settings, read.loss, "loss")
    except UsageError as error:
        assert str(error)
    else:
        assert to_toml(validate(Config, parse_layer(to_toml(read), "file"))) == to_toml(read)


def config_seeds():
    texts = [*presets().values(), (RUN / "config.toml").read_text(), "[env_args]\na = [{b = 1979-05-27}, 0x1f, 'c']"]
    return [text.encode() for text in texts] + [texts[0].encode("utf-16")]


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


TARGETS = {
    "message": Target(message, message_seeds),
    "checkpoint": Target(checkpoint, checkpoint_seeds),
    "config": Target(config, config_seeds),
}
