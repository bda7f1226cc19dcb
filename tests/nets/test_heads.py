import math

import torch
from torch import distributions

from impala.nets.heads import Gaussian, MultiCategorical


def test_the_gaussian_head_agrees_with_torchs_distribution():
    head = Gaussian(1, 3)
    logits = torch.randn(5, 3, 6)
    action = head.sample(logits, torch.Generator())
    normal = distributions.Normal(logits[..., :3], logits[..., 3:].exp())
    torch.testing.assert_close(head.log_prob(logits, action), normal.log_prob(action).sum(-1))
    torch.testing.assert_close(head.entropy(logits), normal.entropy().sum(-1))
    other = torch.randn(5, 3, 6)
    expected = distributions.kl_divergence(normal, distributions.Normal(other[..., :3], other[..., 3:].exp()))
    torch.testing.assert_close(head.divergence(logits, other), expected.sum(-1))


def test_several_choices_agree_with_torchs_distributions():
    head = MultiCategorical(1, (2, 4))
    logits = torch.randn(5, 3, 6)
    action = head.sample(logits, torch.Generator())
    first = distributions.Categorical(logits=logits[..., :2])
    second = distributions.Categorical(logits=logits[..., 2:])
    expected = first.log_prob(action[..., 0]) + second.log_prob(action[..., 1])
    torch.testing.assert_close(head.log_prob(logits, action), expected)
    torch.testing.assert_close(head.entropy(logits), first.entropy() + second.entropy())
    uniform = torch.zeros_like(logits)
    torch.testing.assert_close(head.divergence(logits, uniform), math.log(2 * 4) - head.entropy(logits))
