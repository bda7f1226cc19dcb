import pytest
import torch

from impala.nets.cores import LSTM
from tests.builders import Rig, toy


@torch.no_grad()
def assert_same_logits(agent, unroll):
    torch.testing.assert_close(agent(unroll).logits, unroll.logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        (toy("Counter"), {"lengths": [7, 4], "endings": ["terminated", "truncated"]}),
        ("Pendulum-v1", {"max_episode_steps": 13}),
        ("impala/Waypoints-v0", {}),
    ],
)
def test_with_an_lstm_the_learners_logits_equal_the_behaviour_logits(env, env_args):
    rig = Rig(env, env_args=env_args, model={"core": "lstm"}, fleet={"unroll": 30})
    rig.shake()
    unrolls = [rig.unroll() for _ in range(4)]
    for unroll in unrolls:
        assert_same_logits(rig.agent, unroll)
        for minibatch in rig.minibatches(unroll):
            assert_same_logits(rig.agent, minibatch)
    unrolls[1].state.copy_(rig.agent.initial_state(unrolls[1].width))
    assert not rig.agent(unrolls[1]).logits.allclose(unrolls[1].logits, atol=1e-4)


@pytest.mark.parametrize(("unroll", "asked", "steps"), [(30, 8, 6), (30, 0, 30), (30, 99, 30), (31, 8, 8)])
def test_an_lstm_trains_on_segments_from_the_state_that_the_actor_had(unroll, asked, steps):
    rig = Rig(
        "Breakout",
        atari={"max_game_frames": 200, "screen_size": 36},
        model={"core": "lstm", "core_size": 16},
        fleet={"unroll": unroll, "envs": 2, "batch": 2},
        optim={"lstm_segment": asked, "passes": 1},
    )
    rig.shake()
    for _ in range(3):
        for minibatch in rig.minibatches(rig.unroll()):
            assert len(minibatch.valid) == steps
            assert_same_logits(rig.agent, minibatch)


def test_the_lstms_gradients_match_finite_differences():
    core = LSTM(2, 3).double()
    first = torch.zeros(5, 2, dtype=torch.bool)
    first[0, 0] = True
    first[3, 1] = True

    def run(inputs, state, weight):
        return torch.func.functional_call(core, {"from_state.weight": weight}, (inputs, first, state))

    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2, 2), (2, 6), (12, 3))]
    assert torch.autograd.gradcheck(run, given)


def test_the_lstm_is_torchs_own_and_forgets_at_an_episodes_start():
    core = LSTM(3, 5)
    reference = torch.nn.LSTM(3, 5)
    order = torch.arange(20).view(4, 5)[[0, 1, 3, 2]].flatten()  # Torch has the candidate before the output gate.
    reference.load_state_dict(
        {
            "weight_ih_l0": core.from_input.weight[order],
            "weight_hh_l0": core.from_state.weight[order],
            "bias_ih_l0": core.from_input.bias[order],
            "bias_hh_l0": torch.zeros(20),
        }
    )
    inputs = torch.randn(9, 2, 3)
    first = torch.zeros(9, 2, dtype=torch.bool)
    first[4] = True
    outputs, _ = core(inputs, first, torch.randn(2, 10))
    expected, _ = reference(inputs[4:])
    torch.testing.assert_close(outputs[4:], expected)
