import torch

from impala.optim.adam import Adam


def test_adam_matches_torchs_class():
    ours = torch.ones(5)
    theirs = torch.ones(5, requires_grad=True)
    adam = Adam({"weight": ours}, eps=1e-3)
    reference = torch.optim.Adam([theirs], lr=0.1, eps=1e-3)
    for gradient in torch.randn(4, 5):
        ours.grad = gradient
        theirs.grad = gradient
        adam.step(torch.tensor(0.1))
        reference.step()
    torch.testing.assert_close(ours, theirs.detach())
