import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import impala
from impala.algorithms.vtrace import clip_reward


def slow_vtrace(log_ratio, reward, discount, value, valid, lam, rho_max, c_max):
    """Equation 1 of the paper for one env, term by term; a sum stops at an invalid transition."""
    steps = len(reward)
    ratio = [math.exp(x) for x in log_ratio]
    targets = list(value)
    for s in range(steps):
        for t in range(s, steps):
            if not valid[t]:
                break
            trace = math.prod(discount[i] * lam * min(c_max, ratio[i]) for i in range(s, t))
            targets[s] += trace * min(rho_max, ratio[t]) * (reward[t] + discount[t] * value[t + 1] - value[t])
    advantages = [
        valid[s] * min(rho_max, ratio[s]) * (reward[s] + discount[s] * targets[s + 1] - value[s]) for s in range(steps)
    ]
    return targets[:-1], advantages


@given(
    st.integers(1, 12), st.integers(1, 4), st.floats(0, 1), st.floats(0.1, 3), st.floats(0.1, 3), st.integers(0, 999)
)
def test_vtrace_matches_the_papers_sum(steps, width, lam, rho_max, c_max, seed):
    torch.manual_seed(seed)
    log_ratio, reward = torch.randn(2, steps, width, dtype=torch.float64)
    discount = 0.95 * (torch.rand(steps, width) > 0.2).double()
    value = torch.randn(steps + 1, width, dtype=torch.float64)
    valid = torch.rand(steps, width) > 0.2

    target, advantage = impala.vtrace(log_ratio, reward, discount, value, valid, lam, rho_max, c_max)

    for b in range(width):
        column = [tensor[:, b].tolist() for tensor in (log_ratio, reward, discount, value, valid)]
        slow_target, slow_advantage = slow_vtrace(*column, lam, rho_max, c_max)
        assert target[:, b].tolist() == pytest.approx(slow_target)
        assert advantage[:, b].tolist() == pytest.approx(slow_advantage)


def test_a_long_unroll_gives_the_discounted_sum_across_its_halves():
    zeros = torch.zeros(301, 2, dtype=torch.float64)
    target, _ = impala.vtrace(zeros[1:], zeros[1:] + 1, zeros[1:] + 0.99, zeros)
    assert target[:, 1].tolist() == pytest.approx([(1 - 0.99**left) / 0.01 for left in range(300, 0, -1)])


def test_on_policy_vtrace_is_the_n_step_return_and_is_detached():
    value = torch.tensor([[5.0], [6.0], [8.0]], requires_grad=True)
    target, advantage = impala.vtrace(torch.zeros(2, 1), torch.tensor([[1.0], [2.0]]), torch.full((2, 1), 0.5), value)
    assert target.tolist() == [[1 + 0.5 * 2 + 0.25 * 8], [2 + 0.5 * 8]]
    assert not target.requires_grad and not advantage.requires_grad


def test_a_time_limit_does_not_see_the_next_episode():
    value = torch.tensor([[1.0], [1.0], [100.0], [100.0]])
    valid = torch.tensor([[True], [False], [True]])
    target, advantage = impala.vtrace(torch.zeros(3, 1), torch.zeros(3, 1), torch.ones(3, 1), value, valid)
    assert advantage.flatten().tolist() == [0, 0, 0]
    assert target.flatten().tolist() == [1, 1, 100]


def test_values_without_a_bootstrap_row_are_refused():
    with pytest.raises(ValueError, match=r"T\+1"):
        impala.vtrace(*torch.zeros(4, 2, 3))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("sign", [-1, 0, 1, 1]),
        ("unit", [-1, 0, 0.5, 1]),
        ("soft", [1.5 * math.tanh(-2), 0, 5 * math.tanh(0.1), 5 * math.tanh(4)]),
        ("none", [-10, 0, 0.5, 20]),
    ],
)
def test_reward_modes(mode, expected):
    assert clip_reward(torch.tensor([-10, 0, 0.5, 20]), mode).tolist() == pytest.approx(expected)


def test_float32_which_the_extension_sums_gives_the_same_as_float64():
    torch.manual_seed(0)
    log_ratio, reward, discount, value = torch.rand(4, 3, 8).mT  # They are not contiguous.
    inputs = (log_ratio[1:], reward[1:], discount[1:], value)
    expected = impala.vtrace(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(impala.vtrace(*inputs), expected, check_dtype=False, atol=1e-5, rtol=0)
