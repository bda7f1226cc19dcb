"""The running average of the weights, which is what actors and saved policies play."""

import pytest
import torch

import impala
from impala.run.checkpoints import agent_tensors, find_checkpoint
from impala.wiring.parts import weights_encoder
from tests.builders import Rig, toy

BIAS = "policy.linear.bias"


@pytest.mark.parametrize("steps", [1, 3])
def test_actors_get_the_average_of_the_parameters_and_the_newest_buffers(steps):
    rig = Rig(toy("Counter"), optim={"average_steps": steps, "passes": 100, "lr": 0.01})
    expected = rig.agent.state_dict()[BIAS].clone()
    spans = iter([1] * 49 + [min(steps, 2)] * 50 + [min(steps, 3)] * 101)
    for _ in range(2):
        for _, span in zip(rig.trainer.update(rig.unroll(), frames=0), spans, strict=False):
            expected = expected * (1 - 1 / span) + rig.agent.state_dict()[BIAS] / span
    rig.load_weights(weights_encoder(rig.config, rig.trainer)())

    played, trained = rig.acting_agent.state_dict(), rig.agent.state_dict()
    torch.testing.assert_close(played[BIAS], expected)
    assert played[BIAS].equal(trained[BIAS]) == (steps == 1)
    assert played["inputs.0.count"] == trained["inputs.0.count"] > 0


def test_the_average_is_what_is_saved_as_the_policy_resumed_and_started_from(tmp_path):
    def train(run, **settings):
        impala.train(impala.Config(env="CartPole-v1", **settings), tmp_path / run, serial=True)
        return find_checkpoint(tmp_path / run)

    first = train("a", frames=1000, optim={"average_steps": 50, "passes": 50})
    policy = agent_tensors(first)[BIAS]
    trained = first.tensors[f"algorithm.agent.{BIAS}"]
    assert not policy.allclose(trained)

    one_idle_step = {"lr": 0, "passes": 1, "minibatch": 512}
    copy = train("b", frames=1, optim=one_idle_step, init_from=tmp_path / "a")
    assert agent_tensors(copy)[BIAS].equal(policy)
    resumed = train("a", frames=first.progress.frames + 1, optim=one_idle_step)
    span = 1 + (first.progress.updates * 2 * 50 + 1) // 50
    torch.testing.assert_close(agent_tensors(resumed)[BIAS], policy + (trained - policy) / span, atol=1e-8, rtol=1e-5)
