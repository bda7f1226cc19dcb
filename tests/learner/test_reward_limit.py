from types import SimpleNamespace

import pytest
import torch

from impala.learner.reward_limit import RewardLimit
from impala.nets.all_reduce import AllReduce
from impala.spec import TASK


def limited(limit, rewards, tasks=None):
    """Pass a batch, given as a list of rewards for each column, and return what would be learned from."""
    rewards = torch.tensor(rewards, dtype=torch.float32).T
    task = torch.tensor(tasks or [0] * rewards.shape[1])
    limit.update(rewards, task)
    return limit(rewards, SimpleNamespace(observation={TASK: task[None]})).T.tolist()


@pytest.mark.parametrize("unit", [2**-20, 1, 2**20])
def test_ordinary_rewards_of_any_size_pass_unchanged(unit):
    limit = RewardLimit(1, AllReduce())
    for rewards in ([0, 0, 0, 0], [1, 0, -1, 100], [0.5, -300, 0, 0], [0, 0, 0, 0], [1000, 1, 1, 1]):
        batch = [[unit * reward for reward in rewards]]
        assert limited(limit, batch) == batch


@pytest.mark.parametrize("earlier_batches", [0, 50])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_freak_reward_is_clamped_whenever_it_comes(earlier_batches, sign):
    limit = RewardLimit(1, AllReduce())
    for _ in range(earlier_batches):
        limited(limit, [[0, 1, 1, 0]])
    assert limited(limit, [[1, sign * 1e6, 0, 1], [1, sign * 1e30, 0, 1]]) == [[1, sign * 1024, 0, 1]] * 2


def test_a_rare_reward_that_comes_again_soon_counts_in_full():
    limit = RewardLimit(1, AllReduce())
    seen = []
    for _ in range(6):
        [[_, reward]] = limited(limit, [[0, 1e6]])
        seen.append(reward)
        for _ in range(20):
            limited(limit, [[0, 0]])
    assert seen == [1024, 4096, 16384, 65536, 262144, 1e6]


def test_each_task_has_its_own_limit():
    limit = RewardLimit(3, AllReduce())
    assert limited(limit, [[1e6, 1e6, 0], [1, 1, 1e6]], tasks=[2, 0]) == [[1e6, 1e6, 0], [1, 1, 1024]]


def test_a_resumed_run_remembers_which_rewards_are_real():
    limit = RewardLimit(1, AllReduce())
    limited(limit, [[1e6, 1e6]])
    resumed = RewardLimit(1, AllReduce())
    resumed.load_state_dict(limit.state_dict())
    assert limited(resumed, [[1, 1, 1e6]]) == [[1, 1, 1e6]]
