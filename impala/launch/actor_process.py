"""One actor's process: it builds its envs, and plays an unroll for each grant that its host passes on."""

import contextlib
import random
import socket
import sys
import traceback

import numpy as np
import torch

from impala.config.layers import from_toml
from impala.errors import UsageError
from impala.launch.channel import Noticeboard, Pipe
from impala.layout import Layout
from impala.wire.messages import MAX_TEXT, Ack, BadMessage, Delivery, Failure, Grant, Welcome
from impala.wiring.parts import make_actor


def play(index: int, pipe: Pipe, board: Noticeboard, job: Welcome) -> None:
    # For envs that draw from the global generators rather than their own.
    random.seed(job.seed)
    np.random.seed(job.seed % 2**32)
    config = from_toml(job.config)
    actor, envs, codec, load_weights = make_actor(config, Layout.model_validate_json(job.layout), job.seed)
    version = version_sum = 0

    def take_up_new_weights() -> None:
        nonlocal version
        if news := board.news():
            version, weights = news
            load_weights(weights)

    def before_step() -> None:
        nonlocal version_sum
        take_up_new_weights()
        version_sum += version
        board.count_step(index)

    pipe.send(Ack())
    for grant, _ in pipe.receive():
        if isinstance(grant, Grant):
            take_up_new_weights()
            version_sum = 0
            payload = codec.encode(actor.unroll(before_step))
            mean = version_sum / config.fleet.unroll
            pipe.send(Delivery(actor=index, ticket=grant.ticket, version=mean, signature=codec.signature), payload)
    envs.close()


def main(index: int, pipe_descriptor: int, board_descriptor: int) -> int:
    torch.set_num_threads(1)
    pipe = Pipe(socket.socket(fileno=pipe_descriptor))
    job, _ = next(pipe.receive(), (None, b""))
    try:
        if isinstance(job, Welcome):
            play(index, pipe, Noticeboard(board_descriptor), job)
    except Exception as error:
        unfit = isinstance(error, UsageError | BadMessage)
        text = (str(error) if unfit else traceback.format_exc()).encode(errors="replace").decode()
        with contextlib.suppress(OSError):
            pipe.send(Failure(actor=index, text=text[-MAX_TEXT:], verdict="unfit" if unfit else "restarting"))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
