"""Ways to put any bytes through each parser. A target returns, unless the parser raises what it never should.

The first byte chooses how deep the rest goes in, because random bytes would never get past a checksum or a
decompressor.
"""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import zstandard

from impala.algorithms.registry import ALGORITHMS
from impala.build.factories import make_loader
from impala.checkpoints.container import Damaged, pack, peek
from impala.checkpoints.format import read_checkpoint
from impala.checkpoints.trust import Consent
from impala.config.layers import parse_layer, presets, read_layer, to_toml, validate
from impala.config.schema import Config
from impala.errors import RunError, UsageError
from impala.fleet.gateway import Gateway
from impala.fleet.lag_window import Pace
from impala.learner.data.batcher import summarize
from impala.learner.timing import StageTimer
from impala.wire import messages
from impala.wire.server import Incoming
from tests.builders import Rig, played
from tests.fixtures.record import HERE, RUN

BREAK = b"\xc1\xc1"  # It separates the parts of one input. Neither msgpack nor UTF-8 has this byte.
SECONDS_BETWEEN_MESSAGES = 3.0
MAX_MESSAGES = 32
METADATA_KEYS = "format", "config", "progress", "spec", "roles", "layout", "spaces"


@contextlib.contextmanager
def as_file(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


@functools.cache
def small_run():
    fleet = {"envs": 2, "batch": 2, "unroll": 32, "target_lag": 1}
    return Rig("CartPole-v1", fleet=fleet, model={"core": "lstm", "core_size": 4}, optim={"lstm_segment": 8})


class CheckingServer:
    """Stands in for the socket, and checks that each reply is a valid message."""

    is_waking = False
    is_encrypted = True

    def wake(self):
        pass

    def send(self, peer, reply, *payload):
        return messages.decode(messages.encode(reply))


def message(data):
    depth = int.from_bytes(data[:1]) % 3
    rest = data[1:]
    if depth == 0:
        _converse(rest.split(BREAK))
        return
    rig = small_run()
    payload = zstandard.compress(rest) if depth == 2 else rest
    with contextlib.suppress(messages.BadMessage):
        unroll = rig.codec.decode(rig.codec.signature, payload)
        json.dumps(summarize(unroll, range(unroll.width), rig.spec), allow_nan=False)


def _converse(headers):
    """Give the headers to a learner's gateway, as if one peer had sent them a few seconds apart."""
    rig = small_run()
    loader = make_loader(rig.config, rig.agent, rig.device, StageTimer())
    gateway = Gateway(CheckingServer(), rig.config, loader, lambda arrival: None)
    gateway.publish(0, b"")
    logging.disable(logging.WARNING)
    received = None
    try:
        for turn, header in enumerate(headers[:MAX_MESSAGES]):
            try:
                received = messages.decode(header)
            except messages.BadMessage as bad:
                received = bad
            now = SECONDS_BETWEEN_MESSAGES * turn
            gateway.handle(Incoming(b"peer", received), now)
            gateway.expire(now)
            gateway.serve(now, Pace(turn, 1.0))
    except (RunError, UsageError):
        assert isinstance(received, messages.Failure)  # Only the failure of its last actor may end a run.
    finally:
        logging.disable(logging.NOTSET)
        gateway.close()


def message_seeds():
    rig = small_run()
    opening = [
        messages.Hello(host="id", name="box", actors=1),
        messages.Fetch(host="id"),
        messages.Heartbeat(actors=[messages.Pulse(ready=True, steps=0, waited=0.0)], load=0.5),
    ]
    endings = [
        messages.Delivery(actor=0, ticket=0, version=0.0, signature=rig.codec.signature),
        messages.Failure(actor=0, text="Traceback\nKeyError", verdict="crashed"),
        messages.Grant(actor=0, ticket=0, min_version=0),
        messages.Goodbye(),
    ]
    talks = [[*opening, ending] for ending in endings] + [[single] for single in opening + endings]
    seeds = [b"\0" + BREAK.join(messages.encode(sent) for sent in talk) for talk in talks]
    payload = bytes(rig.codec.encode(played(rig.actor)))
    return [*seeds, b"\1" + payload, b"\2" + zstandard.decompress(payload)]


def checkpoint(data):
    needs_checksum = int.from_bytes(data[:1]) % 2
    content = _with_checksum(data[1:]) if needs_checksum else data[1:]
    with as_file(content) as path, contextlib.suppress(Damaged, UsageError):
        read_checkpoint(path, Consent())


def _with_checksum(parts):
    values = [part.decode(errors="replace") for part in parts.split(BREAK)]
    metadata = {key: value for key, value in zip(METADATA_KEYS, values, strict=False) if value}
    return pack(metadata, {"weight": torch.ones(2, 3), "count": torch.tensor(7)})


def checkpoint_seeds():
    seeds = []
    for folder in sorted(HERE.glob("format-*/*/checkpoints")):
        metadata = peek(max(folder.iterdir()))
        parts = BREAK.join(metadata.get(key, "").encode() for key in METADATA_KEYS)
        seeds += [b"\0" + _with_checksum(parts), b"\1" + parts]
    return seeds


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
