"""Tries an env and a model on a few unrolls, with the parts that a run would use."""

import time
from collections.abc import Iterator
from functools import partial
from timeit import timeit

import numpy as np
import torch

from impala.build.factories import ActorParts, make_actor, weights_snapshot
from impala.config.units import format_count
from impala.envs import factory as envs
from impala.envs.isolation import isolated
from impala.errors import RunError
from impala.launch.session import Session
from impala.learner.data.buffer import stored
from impala.nets.agent import Agent
from impala.nets.heads import EpsilonGreedy
from impala.unroll import Unroll
from impala.wire.messages import BadMessage

# The gap in logits above which actor and learner disagree, by whether both are exact. Rounding stays well below it.
_TOLERANCE = {True: 1e-4, False: 0.02}


def trial(session: Session) -> Iterator[tuple[str, str]]:
    """Yield findings as they come. Raises RunError if the actor and the learner disagree."""
    config, spec, _ = plan = session.plan
    trainer, agent = session.trainer, session.trainer.agent
    snapshot = weights_snapshot(config, agent)
    yield "env", config.env
    yield "layout", str(spec)
    yield "net", f"{session.describe_agent()}; {format_count(len(snapshot()()))}B on the wire"

    torch.set_num_threads(1)
    parts = make_actor(config, spec, config.seed)
    try:
        parts.load_weights(snapshot()())
        _play(parts)
        began, (unroll, payload), ended = time.perf_counter(), _play(parts), time.perf_counter()
        yield "wire", f"{len(payload) / unroll.valid.numel():,.0f} bytes a step"
        buffer, slots = stored(unroll, spec, torch.device("cpu"))
        picks = buffer.pick([(np.full_like(slots, t), slots) for t in range(buffer.steps)], steps=0)
        thought = sum(timeit(partial(parts.agent.policy_logits, buffer.gather(row)), number=1) for row in picks)
        yield "acting", f"about {min(1, thought / (ended - began)):.0%} of an actor's work is in the net"

        torch.set_num_threads(plan.threads)
        list(trainer.update(stored(unroll, spec, plan.device), 0))
        trainer.metrics()

        # After training, so that any buffers have moved; and the second unroll, whose row 0 has these weights too.
        parts.load_weights(snapshot()())
        for _ in parts.envs:
            _play(parts)
        gap = _disagreement(agent, parts, _play(parts)[0].restacked(spec), plan.device)
    finally:
        envs.close(parts.envs)
    exact = config.fleet.weights == "fp32" and agent.dtype == torch.float32 and plan.device.type == "cpu"
    yield "agreement", f"the learner's logits are within {gap:.2g} of the actor's"
    if gap > _TOLERANCE[exact]:
        cause = "Dropout and BatchNorm do that, for they behave differently in training; use LayerNorm"
        raise RunError(f"the actor and the learner disagree, so importance ratios will be wrong. {cause}")


def _play(parts: ActorParts) -> tuple[Unroll, bytes]:
    with isolated():
        list(parts.actor.play())
    payload = parts.codec.encode(parts.actor.buffer)
    try:
        return parts.codec.decode(parts.codec.signature, payload), payload
    except BadMessage as bad:
        raise RunError(f"the learner would refuse this env's unrolls: {bad}") from None


@torch.no_grad()
def _disagreement(learner: Agent, parts: ActorParts, unroll: Unroll, device: torch.device) -> float:
    # A Q agent ships its ε-greedy probabilities, so its own logits are worked out again.
    acted = parts.agent.policy_logits(unroll)[0] if isinstance(learner.policy, EpsilonGreedy) else unroll.logits
    return float((learner(unroll.to(device)).logits.cpu() - acted).abs().max())
