import copy

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from impala.system import machine
from tests.builders import Rig, toy
from tests.envs.builders import Spaces, named


def pretrained():
    """Return a frozen encoder, whose weights and BatchNorm statistics are the same at every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU())
        encoder(torch.randn(32, 4) + 3)
    return encoder.requires_grad_(False)


def frozen_in_eval_mode(shape):
    return nn.Sequential(pretrained().eval(), nn.Linear(16, 8))


def frozen_in_training_mode(shape):
    return nn.Sequential(pretrained(), nn.Linear(16, 8))


def wholly_frozen(shape):
    return nn.Sequential(pretrained().eval())


def batch_norm(shape):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.ReLU())


def dropout(shape):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.Dropout(0.5), nn.ReLU())


def attention(shape):
    layer = nn.TransformerEncoderLayer(4, nhead=1, dim_feedforward=8, dropout=0.3, batch_first=True)
    return nn.Sequential(nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), layer)


@pytest.mark.parametrize("torso", ["frozen_in_eval_mode", "frozen_in_training_mode", "wholly_frozen"])
@pytest.mark.parametrize("algo", ["impala", "nstep-q"])
def test_a_frozen_module_stays_exactly_as_it_was_given(torso, algo):
    rig = Rig("CartPole-v1", algo=algo, model={"torso": f"{__name__}:{torso}"}, optim={"name": "muon"})
    rig.learner.algorithm.train()  # As a user's algorithm may.
    rig.update(rig.unroll())
    rig.send_weights()
    for encoder in (rig.agent.torsos, rig.agent.value_torsos, rig.acting_agent.torsos):
        torch.testing.assert_close(encoder.get_submodule("0.0").state_dict(), pretrained().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("torso", ["batch_norm", "dropout", "attention"])
def test_a_trainable_torso_computes_the_same_policy_for_acting_and_for_learning(torso):
    rig = Rig("CartPole-v1", model={"torso": f"{__name__}:{torso}"}, fleet={"unroll": 16})
    before = copy.deepcopy(dict(rig.agent.torsos.named_parameters()))
    rig.update(rig.unroll())
    assert not any(value.equal(before[name]) for name, value in rig.agent.torsos.named_parameters())

    rig.shake()
    rig.unroll()  # Its first row was played with the weights before.
    unroll = rig.unroll()
    torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=1e-4, rtol=0)


def test_a_torsos_buffers_travel_with_its_weights():
    rig = Rig("CartPole-v1", model={"torso": f"{__name__}:batch_norm"})
    rig.agent.torsos.get_buffer("0.1.running_mean").fill_(3)
    rig.send_weights()
    assert rig.acting_agent.torsos.get_buffer("0.1.running_mean").tolist() == [3] * 16


@pytest.mark.parametrize(("join_inputs", "interact"), [(True, True), (False, False)])
def test_the_joining_layer_lets_one_input_change_the_effect_of_another(join_inputs, interact):
    rig = Rig(toy("Sights"), env_args={"form": "both"}, model={"join_inputs": join_inputs}, fleet={"unroll": 2})
    rig.shake()
    unroll = rig.unroll()

    def effect_of_the_state():
        unroll.observation["state"].fill_(1)
        high = rig.agent(unroll).logits
        unroll.observation["state"].fill_(-1)
        return high - rig.agent(unroll).logits

    beside_noise = effect_of_the_state()
    unroll.observation["image"].zero_()
    assert beside_noise.allclose(effect_of_the_state(), atol=1e-4) != interact


def test_parts_that_are_all_vectors_get_the_network_of_their_concatenation():
    parts = Dict(goal=Box(-1, 1, (2,)), place=Box(-1, 1, (3,)), room=Discrete(4))
    agents = [Rig(named(lambda space=space: Spaces(space))).agent for space in (parts, Box(-1, 1, (9,)))]
    apart, whole = ([parameter.shape for parameter in agent.parameters()] for agent in agents)
    assert apart == whole


def test_a_single_input_has_no_joining_layer():
    assert Rig("CartPole-v1").agent.torsos.join is None


def test_a_compiled_torso_is_one_graph_and_trains_as_the_plain_one_does(monkeypatch):
    graphs = []
    compile_for_real = torch.compile

    def keep_graph(graph, example_inputs):
        """Trace without generating code, which would take a minute."""
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call: compile_for_real(call, fullgraph=True, backend=keep_graph))
    monkeypatch.setenv("CXX", "sh")
    plain = Rig(toy("Match"), env_args={"form": "image"})
    compiled = Rig(toy("Match"), env_args={"form": "image"}, model={"compile": True})
    unroll = plain.unroll()
    assert compiled.update(unroll) == pytest.approx(plain.update(unroll), rel=1e-3)
    assert len(graphs) == 1


def test_compiling_without_a_compiler_is_refused_at_once(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, _, error = cli("check", "--env", "CartPole-v1", "--model.compile")
    assert code == 2
    assert "no-such-compiler" in error


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_16_bit_weights_keep_actor_and_learner_close(monkeypatch, native, dtype):
    monkeypatch.setattr(machine, "has_native_bf16", lambda: native)
    rig = Rig(toy("Match"), env_args={"form": "image"}, model={"precision": "auto"}, fleet={"weights": "bf16"})
    rig.shake()
    unroll = rig.unroll()
    assert rig.agent.dtype == dtype
    torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=0.03, rtol=0)
