"""One actor's process: it builds its envs, and plays an unroll for each grant that its host passes on."""

import argparse
import contextlib
import socket
import sys
from statistics import fmean

from impala.system.startup import importing

with importing():
    import torch

    from impala.actor.channel import Pipe, SharedWeights
    from impala.actor.errors import describe_error
    from impala.actor.factory import ActorParts, make_actor
    from impala.envs.isolation import isolated
    from impala.spec import EnvSpec
    from impala.system import machine
    from impala.system.seeds import seeded
    from impala.wire.messages import Ack, Delivery, Grant, Welcome
    from impala.wire.welcome import config_from_welcome


def play(index: int, pipe: Pipe, shared: SharedWeights, job: Welcome) -> None:
    """Build an actor, and play until the host dismisses it."""
    parts = make_actor(config_from_welcome(job), EnvSpec.model_validate_json(job.spec), job.seed)
    with isolated():
        pipe.send(Ack())
        _play_grants(index, pipe, shared, parts)
        shared.note_closing(index)
        parts.close()


def _play_grants(index: int, pipe: Pipe, shared: SharedWeights, parts: ActorParts) -> None:
    version = 0
    for grant, _ in pipe.receive():
        if not isinstance(grant, Grant):
            continue
        versions = []
        for played in parts.actor.play():
            new_weights = shared.read_if_new()
            if new_weights is not None:
                version, payload = new_weights
                parts.load_weights(payload)
            versions.append(version)
            shared.count_step(index, played)
            if shared.is_over:
                return

        delivery = Delivery(actor=index, ticket=grant.ticket, version=fmean(versions), signature=parts.codec.signature)
        with contextlib.suppress(ConnectionError):  # The host has dismissed this actor, which ends the loop.
            pipe.send(delivery, parts.encode_unroll())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", type=int, required=True, help="Its number among its host's actors.")
    parser.add_argument("--pipe", type=int, required=True, help="The descriptor of its socket to the host.")
    parser.add_argument("--weights", type=int, required=True, help="The descriptor of the shared weights.")
    options = parser.parse_args()

    torch.set_num_threads(1)
    machine.reuse_freed_memory()
    pipe = Pipe(socket.socket(fileno=options.pipe))
    job, _ = next(pipe.receive(), (None, b""))
    if not isinstance(job, Welcome):
        return 0  # The host ended before it had a job for this process.
    try:
        with seeded(job.seed):
            play(options.index, pipe, SharedWeights(options.weights), job)
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send(describe_error(options.index, error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
