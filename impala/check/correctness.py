"""Tries an env and a model on a few unrolls, with the parts that a run would use."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
import torch

from impala.actor.factory import ActorParts, make_actor
from impala.config.units import format_count
from impala.envs.isolation import isolated
from impala.errors import RunError
from impala.evaluation.agreement import check_agreement
from impala.launch.session import Session
from impala.learner.data.buffer import stored
from impala.spec import EnvSpec
from impala.unroll import Unroll
from impala.wire.messages import BadMessage
from impala.wire.tensors import weights_codec


def check_correctness(session: Session) -> Iterator[tuple[str, str]]:
    """Yield a topic and a finding for each check. Raises RunError if an actor and the learner disagree."""
    config, spec, device = session.plan
    learner = session.learner
    codec = weights_codec(config, learner.agent)
    weights = codec.encode(learner.weights().tensors)
    yield "env", config.env
    yield "spaces", str(spec)
    for line in learner.agent.describe_inputs():
        yield "input", line
    yield "net", f"{session.describe_agent()}; {format_count(len(weights))}B on the wire"

    torch.set_num_threads(1)  # As in an actor.
    with contextlib.closing(make_actor(config, spec, config.seed)) as actor:
        actor.load_weights(weights + session.with_pool(learner).weights().opponent)
        _play_unroll(actor)  # The first is slower, so it is not timed.
        began = time.perf_counter()
        unroll, payload = _play_unroll(actor)
        seconds = time.perf_counter() - began
        yield "wire", f"{len(payload) / unroll.valid.numel():,.0f} bytes a step"
        share = min(1, _seconds_in_net(actor, unroll, spec) / seconds)
        yield "acting", f"about {share:.0%} of an actor's work is in the net"

        # The logits are compared after an update, so that running statistics have moved from their first values.
        torch.set_num_threads(session.plan.threads)
        metrics = learner.update(stored(unroll, spec, device), session.progress)
        metrics.means()  # This raises if the update diverged.
        actor.load_weights(codec.encode(learner.weights().tensors))
        for _ in actor.envs:
            _play_unroll(actor)  # Each of these opens with a row that the old weights played.
        unroll, _ = _play_unroll(actor)

    gap = check_agreement(learner.agent, stored(unroll, spec, device), config)
    yield "agreement", f"the learner's logits differ from the actor's by {gap:.2g}, which rounding explains"


def _play_unroll(actor: ActorParts) -> tuple[Unroll, bytes]:
    """Return the next unroll as the learner receives it, and as it travels."""
    with isolated():
        for _ in actor.actor.play():
            pass
    payload = actor.encode_unroll()
    try:
        return actor.codec.decode(actor.codec.signature, payload), payload
    except BadMessage as error:
        raise RunError(f"the learner would refuse this env's unrolls: {error}") from None


def _seconds_in_net(actor: ActorParts, unroll: Unroll, spec: EnvSpec) -> float:
    """Time the actor's net alone on the rows of an unroll."""
    batch = stored(unroll, spec, torch.device("cpu"))
    places = [(np.full_like(batch.slots, t), batch.slots) for t in range(batch.buffer.steps)]
    seconds = 0.0
    for index in batch.buffer.pick(places, steps=0):
        row = batch.buffer.gather(index)
        began = time.perf_counter()
        actor.agent.policy_logits(row)
        seconds += time.perf_counter() - began
    return seconds
