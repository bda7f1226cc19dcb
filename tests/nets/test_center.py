import pytest
import torch

from impala.nets.all_reduce import AllReduce
from impala.nets.center import Center
from tests.builders import Rig, toy


@pytest.mark.parametrize("real_rows", [32, 10])
def test_real_rows_lose_their_mean_and_so_does_their_gradient(real_rows):
    center = Center(3, AllReduce())
    real = torch.arange(32) < real_rows
    features = ((torch.randn(32, 3) + 5) * real[:, None]).requires_grad_()
    for _ in range(400):
        centred = center(features, real)
    torch.testing.assert_close(centred[real], features[real] - features[real].mean(0), atol=1e-3, rtol=0)

    gradient = torch.randn(real_rows, 3) + 2
    centred[real].backward(gradient)
    torch.testing.assert_close(features.grad[real], gradient - gradient.mean(0))
    assert not features.grad[~real].any()


def test_each_tasks_gradient_loses_its_own_mean():
    features = torch.zeros(5, 1, requires_grad=True)
    real = torch.tensor([True, True, True, True, False])
    centred = Center(1, AllReduce(), tasks=3)(features, real, torch.tensor([0, 2, 0, 2, 2]))
    centred.backward(torch.tensor([[1.0], [10.0], [3.0], [30.0], [0.0]]))
    assert features.grad.flatten().tolist() == [-1, -10, 1, 10, 0]


def test_a_minibatch_of_idle_rows_leaves_the_mean_alone():
    center = Center(3, AllReduce())
    center.mean.fill_(5)
    center(torch.zeros(8, 3, requires_grad=True), torch.zeros(8, dtype=torch.bool))
    assert center.mean.tolist() == [5, 5, 5]


@pytest.mark.parametrize("model", [{}, {"separate_value": True}, {"core": "lstm"}])
def test_an_actor_centres_features_as_the_learner_does(model):
    rig = Rig(toy("Match"), env_args={"form": "image"}, model=model | {"center_features": True}, fleet={"unroll": 8})
    rig.update(rig.unroll())
    rig.shake()
    rig.unroll()  # Its first row was played with the weights before.
    unroll = rig.unroll().restacked(rig.spec)
    with torch.no_grad():
        torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=1e-4, rtol=0)
    assert rig.acting_agent.center.mean.any()
