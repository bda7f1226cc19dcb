"""The module that `Policy` and the ONNX export are built on."""

import pytest
import torch

from impala.checkpoints.format import Checkpoint
from impala.policy.env_agent import EnvAgent, EnvStep
from impala.policy.frozen import frozen_agent
from impala.stats import Progress
from tests.builders import Rig, toy


@pytest.mark.parametrize(
    ("env", "settings", "as_the_env_gave_it"),
    [
        ("Breakout", {"model": {"core": "lstm"}}, lambda stack: stack.flip(-1).movedim(-1, 1)),
        ("Pendulum-v1", {"model": {"core": "lstm"}}, lambda vector: vector),
        (toy("Target"), {"env_args": {"kind": "multi"}, "model": {"core": "lstm"}}, lambda codes: codes[:, 0]),
        (toy("Match"), {"env_args": {"form": "image"}}, lambda image: image.movedim(-1, 1)),
    ],
)
def test_it_arranges_and_remembers_observations_as_an_actor_does(env, settings, as_the_env_gave_it):
    rig = Rig(env, fleet={"envs": 1, "batch": 1, "unroll": 6}, **settings)
    rig.shake()
    unroll = rig.unroll().restacked(rig.spec)
    policy = EnvAgent(frozen_agent(Checkpoint(rig.config, rig.spec, Progress(), rig.learner.state())), task=0)

    state = torch.zeros(1, policy.state_size)
    for t in range(7):
        observation = {"observation": as_the_env_gave_it(unroll.observation["observation"][t])}
        _, logits, state = policy(EnvStep(observation, unroll.reward[t], state * ~unroll.first[t], legal=None))
        state[:, rig.agent.state_size : -1] = unroll.action[t].flatten()  # The actor drew its action.
        torch.testing.assert_close(logits, unroll.logits[t], atol=1e-5, rtol=1e-4)
