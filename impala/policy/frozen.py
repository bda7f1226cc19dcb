"""A checkpoint's agent. Evaluation, `Policy` and the ONNX export all build on this."""

import torch

from impala.checkpoints.format import Checkpoint, agent_tensors
from impala.nets.acting import EVALUATION_EPSILON
from impala.nets.agent import Agent, build_agent, check_fit
from impala.nets.heads import EpsilonGreedy
from impala.system.seeds import seeded


def frozen_agent(checkpoint: Checkpoint) -> Agent:
    """Build the checkpoint's agent for acting. It computes in fp32, so that it plays alike on any machine."""
    model = checkpoint.config.model.model_copy(update={"precision": "fp32"})
    with seeded(0):  # Initialising the layers must not move the caller's generators.
        agent = build_agent(checkpoint.spec, model, torch.device("cpu"), checkpoint.state.roles.epsilon_greedy)
    saved = agent_tensors(checkpoint)
    check_fit(saved, agent.state_dict())
    agent.load_state_dict(saved)
    if isinstance(agent.policy, EpsilonGreedy):
        agent.policy.fix_epsilon(EVALUATION_EPSILON)
    return agent.for_acting()
