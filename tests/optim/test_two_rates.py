import pytest
import torch

from tests.builders import Rig


def first_steps(name, factor):
    rig = Rig("CartPole-v1", optim={"name": name, "policy_lr_factor": factor})
    before = {name: tensor.clone() for name, tensor in rig.agent.named_parameters()}
    rig.first_step(rig.unroll())
    steps = {name: tensor - before[name] for name, tensor in rig.agent.named_parameters()}
    return steps, rig.learner.state().tensors


@pytest.mark.parametrize("optimizer", ["muon", "adam", "rmsprop"])
def test_only_the_policy_head_takes_longer_steps_and_a_checkpoint_has_the_same_tensors(optimizer):
    usual, usual_state = first_steps(optimizer, 1)
    faster, faster_state = first_steps(optimizer, 3)
    assert usual["policy.linear.weight"].any()
    for name, step in usual.items():
        torch.testing.assert_close(faster[name], step * (3 if name.startswith("policy.") else 1))
    assert faster_state.keys() == usual_state.keys()
