"""Agents and unrolls so simple that a loss on them can be worked out by hand."""

import torch

from impala.unroll import Unroll
from tests.builders import Rig, toy


def rig_with_policy(pi, value=0.0, **settings):
    """Return an agent that takes action 0 with probability `pi`, and has the same value everywhere."""
    rig = Rig(toy("Counter"), model={"scale_value": False}, **settings)
    with torch.no_grad():
        rig.agent.policy.linear.weight.zero_()
        rig.agent.policy.linear.bias[:] = torch.tensor([pi, 1 - pi]).log()
        rig.agent.value.linear.weight.zero_()
        rig.agent.value.linear.bias[:] = value
    return rig


def unroll_of(rig, mu, rewards, terminal=True):
    """Return one env's unroll, in which an actor always took action 0, and did so with probability `mu`."""
    unroll = Unroll.zeros(rig.spec, len(rewards), 1, 0)
    unroll.logits[:] = torch.tensor([mu, 1 - mu]).log()
    unroll.reward[1:, 0] = torch.tensor(rewards)
    unroll.terminal[-1] = terminal
    return unroll


def terms(rig, unroll):
    """Return the loss and each of its metrics, as a list with a number for each step."""
    loss, metrics = rig.loss(unroll)
    return {name: value.flatten().tolist() for name, value in (metrics | {"loss": loss}).items()}
