"""One step of acting with a frozen agent. Evaluation, opponents, `Policy` and the ONNX export all build on this."""

import torch
from torch import Tensor

from impala.nets.agent import Agent
from impala.spec import TASK
from impala.unroll import Unroll

EVALUATION_EPSILON = 0.01
"""How often a Q agent takes a random action when it is not asked to be greedy."""


def acting_row(
    observation: dict[str, Tensor],  # [B, ...]; in the agent's form
    reward: Tensor,  # [B]
    first: Tensor,  # [B]
    previous_action: Tensor,  # [B, ...]
    state: Tensor,  # [B, S]
    task: int,
    real: Tensor | None = None,  # [B]; if some columns may be idle
) -> Unroll:
    """Return one step of B envs as an unroll of one row."""
    first = first[None]
    rows = {name: value[None] for name, value in observation.items()}
    rows[TASK] = torch.full_like(first, task, dtype=torch.int64)
    unread = first  # An agent that acts reads none of the fields that get this.
    return Unroll(
        observation=rows,
        reward=reward[None],
        first=first,
        terminal=unread,
        real=torch.ones_like(first) if real is None else real[None],
        action=previous_action[None],
        logits=unread,
        score=unread,
        length=unread,
        info=unread,
        previous_action=previous_action,
        state=state,
    )


def choose_action(agent: Agent, logits: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw an action. With no generator, take the best one."""
    if generator is None:
        return agent.policy.best(logits)
    return agent.policy.sample(agent.policy.behaviour(logits, generator), generator)
