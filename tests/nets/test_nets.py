from functools import partial

import pytest
import torch

from impala.algorithms.q_learning import action_values
from impala.build.factories import make_learner
from impala.build.resolve import resolve
from impala.config.schema import ModelConfig
from impala.nets.center import Center
from impala.nets.encoders import TORSOS
from impala.nets.normalizers import Normalizer, OneHot
from impala.nets.popart import Value
from impala.optim.optimizers import Adam
from impala.spec import Input
from impala.system import machine
from tests.builders import Rig, toy

SCREEN = Input(kind="image", shape=(84, 84, 4), dtype="uint8", span=255)


@pytest.mark.parametrize(("name", "parameters"), [("shallow", 676_144), ("nature", 1_684_128), ("deep", 1_089_232)])
def test_torsos_have_the_published_sizes(name, parameters):
    torso = TORSOS[name]((4, 84, 84), ModelConfig(layer_norm=False))
    assert sum(parameter.numel() for parameter in torso.parameters()) == parameters


@pytest.mark.parametrize("torso", TORSOS)
def test_every_torso_trains_on_the_smallest_image(torso):
    rig = Rig(toy("Match"), env_args={"form": "image"}, model={"torso": torso, "precision": "auto"})
    before = [parameter.clone() for parameter in rig.agent.parameters()]
    list(rig.steps(rig.unroll(), frames=0))
    assert not any(old.equal(new) for old, new in zip(before, rig.agent.parameters(), strict=True))


def test_a_compiled_torso_is_one_graph_and_trains_as_the_plain_one_does(monkeypatch):
    graphs = []
    traced = partial(torch.compile, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", traced)  # Without generating code, which would take a minute.
    monkeypatch.setenv("CXX", "sh")
    rigs = [Rig(toy("Match"), env_args={"form": "image"}, model={"compile": on}) for on in (False, True)]
    unroll = rigs[0].unroll()
    plain, compiled = (list(rig.steps(unroll, frames=0))[-1] for rig in rigs)
    assert len(graphs) == 1 and compiled == pytest.approx(plain, rel=1e-3)


def test_compiling_without_a_compiler_is_refused_at_once(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, _, error = cli("check", "--env", "CartPole-v1", "--model.compile")
    assert code == 2 and "no-such-compiler" in error


def test_running_statistics_equal_those_of_all_the_data():
    data = torch.randn(300, 3) * torch.tensor([0.01, 1, 50]) + torch.arange(300)[:, None] / 100
    normalizer = Normalizer(Input(kind="vector", shape=(3,), dtype="float32"), adaptive=True)
    for part in data.split(70):
        normalizer.update(part)
    expected = (data - data.mean(0)) / data.std(0, correction=0)
    torch.testing.assert_close(normalizer(data, torch.float32), expected, atol=1e-4, rtol=1e-4)


def test_a_pixel_that_never_changed_has_a_deviation_of_one_and_is_clamped():
    normalizer = Normalizer(SCREEN, adaptive=True)
    normalizer.update(torch.full((4, 84, 84, 4), 100, dtype=torch.uint8))
    screens = torch.tensor([100, 102, 255, 0] * 8, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 84, 84, 4)
    assert normalizer(screens, torch.bfloat16)[:, 0, 0, 0].tolist() == [0, 2, 5, -5] * 8


def test_without_normalising_an_image_is_divided_by_255():
    normalizer, screens = Normalizer(SCREEN, adaptive=False), torch.full((1, 84, 84, 4), 51, dtype=torch.uint8)
    normalizer.update(screens)
    assert normalizer(screens, torch.float32).unique().tolist() == pytest.approx([0.2])


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gpus_way_to_standardise_gives_the_cpus_numbers(adaptive):
    normalizer, screens = Normalizer(SCREEN, adaptive), torch.randint(256, (5, 84, 84, 4), dtype=torch.uint8)
    normalizer.update(screens[:2])
    at_once = normalizer._standardize_at_once(screens, torch.float32).permute(0, 3, 1, 2)
    torch.testing.assert_close(at_once, normalizer(screens, torch.float32), atol=1e-4, rtol=0)


def test_each_discrete_entry_gets_its_own_code():
    one_hot = OneHot(Input(kind="discrete", shape=(2,), dtype="int64", classes=(2, 3)))
    assert one_hot(torch.tensor([[1, 0]]), torch.float32).tolist() == [[0, 1, 1, 0, 0]]


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_16_bit_weights_keep_actor_and_learner_close(monkeypatch, native, dtype):
    monkeypatch.setattr(machine, "has_native_bf16", lambda: native)
    rig = Rig(toy("Match"), env_args={"form": "image"}, model={"precision": "auto"}, fleet={"weights": "bf16"})
    rig.shake()
    unroll = rig.unroll()
    assert rig.agent.dtype == dtype
    torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=0.03, rtol=0)


def test_centred_features_lose_their_mean_and_take_no_push_on_it():
    center, features = Center(3), (torch.randn(32, 3) + 5).requires_grad_()
    for _ in range(400):
        centred = center(features)
    torch.testing.assert_close(centred, features - features.mean(0), atol=1e-3, rtol=0)
    centred.sum().backward()
    assert features.grad.abs().max() < 1e-6


@pytest.mark.parametrize("model", [{}, {"separate_value": True}, {"core": "lstm"}])
def test_an_actor_centres_features_as_the_learner_does(model):
    rig = Rig(toy("Match"), env_args={"form": "image"}, model=model | {"center_features": True})
    list(rig.steps(rig.unroll(), frames=0))
    rig.shake()
    rig.unroll()  # Its first row is from the weights before.
    unroll = rig.unroll().restacked(rig.spec)
    with torch.no_grad():
        torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=1e-4, rtol=0)
    assert rig.acting_agent.center.mean.any()


def test_a_centred_value_reaches_a_far_mean_return_in_a_hundred_steps():
    value = Value(4, adaptive=False, centered=True)
    optimizer = Adam(dict(value.named_parameters()), 1e-6)
    for _ in range(100):
        value.zero_grad()
        (error := (value(torch.zeros(1, 4)) + 1.5).square()).backward()
        optimizer.step(torch.tensor(1e-3))
    assert error < 0.01


def test_popart_follows_the_mean_and_deviation_of_all_that_it_has_seen():
    noise = torch.randn(5, 7, 2, generator=torch.Generator().manual_seed(0))  # Some draws reach the scale's floor.
    head, targets = Value(3, adaptive=True, centered=False), noise * torch.arange(1.0, 6).view(5, 1, 1)
    for target in targets + 4:
        head.rescale(target)
    torch.testing.assert_close((head.mean, head.scale), (targets.mean() + 4, targets.std(correction=0)))


@pytest.mark.parametrize("algo", ["impala", "nstep-q"])
def test_rescaling_leaves_the_outputs_as_they_were(algo):
    rig = Rig("CartPole-v1", algo=algo)
    list(rig.steps(unroll := rig.unroll()))
    outputs = lambda: action_values(rig.agent, unroll) if algo == "nstep-q" else rig.agent(unroll)[:2]  # noqa: E731
    before, scale = outputs(), rig.agent.value.scale.item()
    rig.agent.value.rescale(torch.tensor([-3000.0, 9000.0]))
    rig.agent.keep_outputs()
    assert rig.agent.value.scale > 50 * scale
    torch.testing.assert_close(outputs(), before)


def test_a_step_at_rate_zero_moves_the_scale_and_not_the_values():
    rig = Rig("CartPole-v1", frames=1000)
    list(rig.steps(unroll := rig.unroll()))
    before, scale = rig.agent(unroll).value, rig.agent.value.scale.item()
    unroll.reward.mul_(100)
    rig.trainer.step.lr.zero_()
    rig.trainer.step(unroll)
    assert rig.agent.value.scale > 10 * scale and before.abs().max() > 0
    torch.testing.assert_close(rig.agent(unroll).value, before)


@pytest.mark.parametrize(("env", "usual"), [("CartPole-v1", 64), ("Pong", 256)])
def test_width_sets_the_units_of_a_torsos_linear_layers(env, usual):
    widths = [
        make_learner(*resolve({"env": env, "model": {"width": n}})).agent.policy.linear.in_features for n in (0, 40)
    ]
    assert widths == [usual, 40]
