"""One actor's process: it builds its envs, and plays an unroll for each grant that its host passes on."""

import contextlib
import socket
import sys
import traceback
from statistics import fmean

from impala.system.startup import importing

with importing():
    import torch

    from impala.actor.channel import Pipe, SharedWeights
    from impala.build.factories import ActorParts, make_actor
    from impala.config.layers import from_toml
    from impala.envs.isolation import isolated
    from impala.errors import UsageError
    from impala.spec import EnvSpec
    from impala.system import machine
    from impala.system.seeds import seeded
    from impala.wire.messages import MAX_TEXT, Ack, BadMessage, Delivery, Failure, Grant, Welcome


def play(index: int, pipe: Pipe, board: SharedWeights, job: Welcome) -> None:
    parts = make_actor(from_toml(job.config), EnvSpec.model_validate_json(job.spec), job.seed)
    with isolated():
        pipe.send(Ack())
        _serve(index, pipe, board, parts)
        board.note_closing(index)
        parts.envs.close()


def _serve(index: int, pipe: Pipe, board: SharedWeights, parts: ActorParts) -> None:
    actor, _, _, codec, load_weights = parts
    version = 0
    for grant, _ in pipe.receive():
        if not isinstance(grant, Grant):
            continue
        versions = []
        for _ in actor.play():
            if news := board.news():
                version, weights = news
                load_weights(weights)
            versions.append(version)
            board.count_step(index)
            if board.is_over:
                return
        delivery = Delivery(actor=index, ticket=grant.ticket, version=fmean(versions), signature=codec.signature)
        with contextlib.suppress(ConnectionError):  # The host has dismissed it, which the next wait will show.
            pipe.send(delivery, codec.encode(actor.buffer))


def main(index: int, pipe_descriptor: int, board_descriptor: int) -> int:
    torch.set_num_threads(1)
    machine.reuse_freed_memory()
    pipe = Pipe(socket.socket(fileno=pipe_descriptor))
    job, _ = next(pipe.receive(), (None, b""))
    try:
        if isinstance(job, Welcome):
            with seeded(job.seed):
                play(index, pipe, SharedWeights(board_descriptor), job)
    except Exception as error:
        unfit = isinstance(error, UsageError | BadMessage)
        text = (str(error) if unfit else traceback.format_exc()).encode(errors="replace").decode()
        with contextlib.suppress(OSError):
            pipe.send(Failure(actor=index, text=text[-MAX_TEXT:], verdict="unfit" if unfit else "restarting"))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
