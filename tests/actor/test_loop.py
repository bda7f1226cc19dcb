"""What an actor plays is what the learner gets."""

import itertools

import pytest
import torch

from impala.nets.torsos import TORSOS
from tests.builders import Rig, toy


def scripted_transitions(lengths):
    """Yield the observation, next observation, reward and discount of each step of a Counter."""
    for episode, length in enumerate(itertools.cycle(lengths)):
        for t in range(length):
            if t + 1 == length:
                yield [episode, t], [episode, t + 1], 7.0, 0.0
            else:
                yield [episode, t], [episode, t + 1], 0.0, 1.0


def test_every_transition_arrives_once_and_in_order():
    lengths = [1, 127, 128, 129]
    rig = Rig(toy("Counter"), env_args={"lengths": lengths}, fleet={"unroll": 128})
    env = 1
    arrived = []
    episodes = []
    for _ in range(7):
        unroll = rig.unroll()
        seen = unroll.observation["observation"][:, env].tolist()
        transitions = unroll.transitions(1.0)
        for t in transitions.valid[:, env].nonzero().flatten().tolist():
            reward = transitions.reward[t, env].item()
            discount = transitions.discount[t, env].item()
            arrived.append((seen[t], seen[t + 1], reward, discount))
        episodes += rig.episodes(unroll)[env]

    assert len(arrived) == 7 * 128 - len(episodes)
    assert arrived == list(itertools.islice(scripted_transitions(lengths), len(arrived)))
    assert episodes == [(7.0, length) for length in [*lengths, *lengths, 1]]


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_an_episode_is_reported_once_wherever_unrolls_are_cut(steps):
    rig = Rig(toy("Counter"), fleet={"unroll": steps, "envs": 1})
    episodes = []
    for _ in range(12 // steps):
        episodes += rig.episodes(rig.unroll())[0]
    assert episodes == [(7.0, 3)] * 3


def test_the_steps_that_it_counts_are_the_valid_transitions():
    rig = Rig(toy("Counter"), fleet={"unroll": 5})  # Three envs, whose episodes have three steps.
    assert list(rig.actor.play()) == [0, 3, 3, 3, 0, 3]
    assert list(rig.actor.play()) == [3, 3, 0, 3, 3]


def test_the_last_row_opens_the_next_unroll():
    rig = Rig("CartPole-v1")
    rig.shake()
    before = rig.unroll()
    rig.agent.policy.linear.bias.data += torch.tensor([5.0, -5.0])
    rig.send_weights()
    after = rig.unroll()
    assert after.action[0].equal(before.action[-1])
    assert after.logits[0].equal(before.logits[-1])
    assert after.previous_action.equal(before.action[-2])


@pytest.mark.parametrize(("ending", "discount"), [("terminated", 0), ("truncated", 0.5), ("both", 0)])
def test_only_termination_stops_the_bootstrap(ending, discount):
    rig = Rig(toy("Counter"), env_args={"endings": [ending]}, fleet={"unroll": 5})
    transitions = rig.unroll().transitions(0.5)
    assert transitions.discount[:3, 0].tolist() == [0.5, 0.5, discount]
    assert transitions.valid[:, 0].tolist() == [True, True, True, False, True]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (toy("Counter"), {"env_args": {"lengths": [7, 4], "endings": ["terminated", "truncated"]}}),
        (toy("Match"), {"env_args": {"form": "discrete"}}),
        *[("Breakout", {"atari": {"max_game_frames": 150}, "model": {"torso": torso}}) for torso in TORSOS],
    ],
)
def test_the_learners_logits_equal_the_behaviour_logits(env, settings):
    rig = Rig(env, fleet={"unroll": 15, "envs": 2}, **settings)
    rig.first_step(rig.unroll())  # It moves the running statistics.
    rig.shake()
    rig.unroll()  # Its last row, which opens the next unroll, has the new weights.
    unrolls = [rig.unroll().restacked(rig.spec) for _ in range(2)]
    for unroll in unrolls:
        with torch.no_grad():
            # Delta convolution adds up its changes in another order on each side, and so rounds differently.
            tolerance = 1e-4 if rig.spec.is_atari else 1e-5
            torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=tolerance, rtol=1e-5)
    assert any(unroll.first.any() for unroll in unrolls)
    assert unrolls[0].logits.std(0).max() > 1e-3


def test_actions_are_drawn_from_the_logits():
    rig = Rig(toy("Match"), fleet={"unroll": 500, "envs": 8, "batch": 8})
    rig.agent.policy.linear.weight.data.zero_()
    rig.agent.policy.linear.bias.data[:] = torch.tensor([0.7, 0.2, 0.1]).log()
    rig.send_weights()
    shares = rig.unroll().action.flatten().bincount() / (501 * 8)
    assert shares.tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.025)
