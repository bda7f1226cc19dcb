"""The one function that scores frozen weights."""

import os
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

from impala.envs.isolation import start_afresh
from impala.evaluation.play import EvalRequest, evaluate, play
from impala.policy.load import Policy
from tests.builders import cue, toy
from tests.policy import envs
from tests.policy.checkpoints import untrained


def request(episodes=10, greedy=False, max_steps=1000, seed=0, **rest):
    return EvalRequest(episodes=episodes, greedy=greedy, max_steps=max_steps, seed=seed, **rest)


def test_a_users_env_that_goes_through_its_levels_in_order_is_scored_on_all_of_them():
    checkpoint = untrained(toy("Counter"), env_args={"lengths": [1, 200, 7]})
    assert evaluate(checkpoint, request(episodes=6)).lengths == [1, 200, 7] * 2


def test_a_batch_of_envs_does_not_favour_short_episodes():
    """The first 16 episodes to end among 16 envs would all be short."""
    result = evaluate(untrained("tests/Lottery-v0", fleet={"envs": 16}), request(episodes=16))
    assert len(result.lengths) == 16
    assert 4 <= result.lengths.count(30) <= 12


def test_a_batch_plays_exactly_the_episodes_asked_for_and_gives_their_standard_error():
    result = evaluate(untrained("CartPole-v1", fleet={"envs": 4}), request(episodes=11))
    assert len(result.scores) == 11
    assert result.scores == result.lengths
    assert result.mean == pytest.approx(statistics.mean(result.scores))
    assert result.stderr == pytest.approx(statistics.stdev(result.scores) / 11**0.5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("factory", ["uneven", "four_uneven"])
def test_every_sub_env_counts_equally(factory, mode):
    columns = 4 if mode == "NextStep" else 8
    checkpoint = untrained(f"tests.policy.envs:{factory}", env_args={"mode": mode}, fleet={"envs": columns})
    result = evaluate(checkpoint, request(episodes=10))
    assert sorted(result.scores) == sorted([1, 2, 3, 4] * 3)
    assert result.mean == 2.5


@pytest.mark.parametrize("env", ["tests/Lottery-v0", "tests.policy.envs:Lottery", "tests.policy.envs:four_lotteries"])
def test_a_seed_repeats_and_neighbouring_seeds_share_no_episode(env):
    checkpoint = untrained(env)
    first, again, other = (evaluate(checkpoint, request(seed=seed)).scores for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == len(first) + len(other)


def test_a_game_is_scored_by_the_mean_of_its_agents(monkeypatch):
    monkeypatch.setattr("tests.cue_envs.Masked.pay", lambda *_: 1.0)
    result = evaluate(untrained(cue("Party")), request(episodes=3))
    assert result.scores == [(6 + 2 + 4) / 3] * 3
    assert result.lengths == [6] * 3


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_only_the_episodes_that_would_go_on_are_cut_short(mode):
    columns = 4 if mode == "NextStep" else 8
    checkpoint = untrained("tests.policy.envs:four_uneven", env_args={"mode": mode}, fleet={"envs": columns})
    result = evaluate(checkpoint, request(episodes=8, max_steps=3))
    assert result.scores == result.lengths == [1, 1, 2, 2, 3, 3, 3, 3]
    assert result.capped == 2


def test_the_episode_after_one_that_was_cut_short_is_a_new_one():
    result = evaluate(untrained("tests/Lottery-v0", fleet={"envs": 2}), request(episodes=12, max_steps=5))
    assert set(result.lengths) == {1, 5}
    assert result.capped == result.lengths.count(5)
    assert len(set(result.scores)) == 12


@pytest.mark.parametrize(("env", "steps"), [("Breakout", 40), ("Pendulum-v1", 10)])
def test_it_computes_the_logits_that_load_policy_does(monkeypatch, env, steps):
    """On Atari it stacks the frames itself, whereas a `Policy` is given them stacked."""
    checkpoint = untrained(env, model={"core": "lstm"})
    seen = []

    def choose_best(agent, logits, generator):
        seen.append(logits.clone())
        return agent.policy.best(logits)

    monkeypatch.setattr("impala.evaluation.play.choose_action", choose_best)
    monkeypatch.setattr("impala.policy.env_agent.choose_action", choose_best)
    evaluate(checkpoint, request(episodes=1, greedy=True, max_steps=steps))
    policy = Policy(checkpoint)
    game = policy.make_env()
    (seed,) = np.random.default_rng(0).integers(2**31, size=1).tolist()
    if env == "Breakout":  # It draws the emulator's seed from its own generator.
        game.np_random = np.random.default_rng(0)
        seed = None
    observation, _ = game.reset(seed=seed)
    reward = 0.0
    for _ in range(steps):
        observation, reward, *_ = game.step(policy.act(observation, reward, greedy=True))
    torch.testing.assert_close(seen[:steps], seen[steps:], atol=1e-5, rtol=1e-4)


def test_a_q_agent_takes_a_random_action_once_in_a_hundred_steps_unless_it_is_greedy(monkeypatch):
    actions = []
    step = envs.Quiet.step
    monkeypatch.setattr(envs.Quiet, "step", lambda env, action: actions.append(action) or step(env, action))
    checkpoint = untrained("tests.policy.envs:uneven", algo="sarsa", fleet={"envs": 16})
    evaluate(checkpoint, request(episodes=100, greedy=True))
    (best,) = set(actions)
    actions.clear()
    evaluate(checkpoint, request(episodes=400))
    assert 0.002 < 1 - actions.count(best) / len(actions) < 0.01


def test_each_task_is_played_and_a_task_can_be_left_out(monkeypatch):
    monkeypatch.setattr("tests.cue_envs.Half.pay", lambda env, _: env.size)
    large = cue("Large")
    small = cue("Small")
    checkpoint = untrained(f"{large},{small}")
    result = evaluate(checkpoint, request(episodes=2))
    assert {name: task.scores for name, task in result.tasks.items()} == {large: [400] * 2, small: [0.04] * 2}
    assert result.mean == pytest.approx(200.02)
    assert list(evaluate(checkpoint, request(tasks=[1])).tasks) == [small]


def test_between_yields_the_process_is_the_callers(monkeypatch, tmp_path):
    checkpoint = untrained(toy("Dice"), env_args={"own_stream": False})
    undisturbed = evaluate(checkpoint, request(episodes=30))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.toy_envs.Dice.draw", draw_and_wander)

    steps = 0
    playing = play(checkpoint, request(episodes=30))
    while True:
        seed_everything(steps)
        expected = draw_everything()
        seed_everything(steps)
        try:
            steps += next(playing)
        except StopIteration as stop:
            assert stop.value == undisturbed
            break
        assert Path.cwd() == tmp_path
        assert draw_everything() == expected
    start_afresh()
    assert steps == 30 * 6 - 1  # Five for each episode, and one to start the next.


def draw_and_wander(env):
    os.chdir("/")
    torch.rand(1)
    return random.random() + np.random.rand()


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_everything():
    return random.random(), np.random.rand(), float(torch.rand(()))


def test_closing_early_closes_the_env_and_leaves_no_video(monkeypatch, tmp_path):
    closed = []
    checkpoint = untrained(toy("Endless"))
    monkeypatch.setattr("tests.toy_envs.Endless.close", lambda env: closed.append(env))
    playing = play(checkpoint, request(video=tmp_path / "v.mp4"))
    assert next(playing) > 0
    playing.close()
    assert len(closed) == 1
    assert not list(tmp_path.iterdir())
