import math

import pytest
import torch

from impala.optim.rmsprop import RMSProp


def test_rmsprop_has_its_epsilon_inside_the_root():
    weight = torch.zeros(1)
    weight.grad = torch.tensor([0.1])
    RMSProp({"weight": weight}, eps=0.01).step(torch.tensor(1.0))
    assert weight.item() == pytest.approx(-0.1 / math.sqrt(0.01 * 0.1**2 + 0.01))
