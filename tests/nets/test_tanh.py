import torch

from impala.nets.tanh import Tanh


def test_training_gets_torchs_tanh_and_its_gradient():
    x = torch.tensor([-torch.inf, -30, -2, -1e-3, 0, 0.5, 3, 100], requires_grad=True)
    weights = torch.arange(8.0)
    results = [(y, *torch.autograd.grad(y, x, weights)) for y in (Tanh()(x), x.tanh())]
    torch.testing.assert_close(*results, atol=2e-6, rtol=0)
