"""IMPALA's loss and the trainer, on unrolls whose right answer can be worked out by hand."""

import math
from collections import OrderedDict
from statistics import fmean

import pytest
import torch

from impala.algorithms.impala import Impala
from impala.build.factories import make_learner, weights_snapshot
from impala.build.resolve import resolve
from impala.config.defaults import merge
from impala.config.schema import OptimConfig
from impala.errors import RunError
from impala.learner.data.buffer import stored
from impala.optim.muon import orthogonalize
from impala.optim.optimizers import Adam, RMSProp, make_optimizer
from impala.unroll import Unroll
from tests.builders import Rig, toy


def rig_with_policy(pi, value=0.0, **settings):
    """An agent that takes action 0 with probability `pi`, and has one value everywhere."""
    rig = Rig(toy("Counter"), model={"scale_value": False}, **settings)
    with torch.no_grad():
        for head, bias in ((rig.agent.policy, torch.tensor([pi, 1 - pi]).log()), (rig.agent.value, value)):
            head.linear.weight.zero_()
            head.linear.bias[:] = bias
    return rig


def unroll_of(rig, mu, rewards, terminal=True):
    unroll = Unroll.zeros(rig.spec, len(rewards), 1, 0)
    unroll.logits[:] = torch.tensor([mu, 1 - mu]).log()
    unroll.reward[1:, 0] = torch.tensor(rewards)
    unroll.terminal[-1] = terminal
    return unroll


def metrics(rig, unroll, **settings):
    algorithm = rig.trainer.algorithm
    algorithm.settings = algorithm.Settings(**settings)
    loss, metrics = rig.loss(unroll)
    return {name: value.flatten().tolist() for name, value in (metrics | {"loss": loss}).items()}


@pytest.mark.parametrize(("mu", "pi", "target"), [(0.8, 0.2, 0.25), (0.2, 0.8, 1.0)])
def test_the_ratio_is_target_over_behaviour(mu, pi, target):
    rig = rig_with_policy(pi)
    first_step = next(rig.steps(unroll_of(rig, mu, [1.0]), frames=0))
    assert first_step["value_target"] == pytest.approx(target)


@pytest.mark.parametrize(
    ("correction", "target", "advantage", "log_prob"),
    [
        ("vtrace", 0.25, 0.25, math.log(1e-6)),
        ("one-step", 1, 0.25, math.log(1e-6)),
        ("epsilon", 1, 1, math.log(2e-6)),
        ("none", 1, 1, math.log(1e-6)),
    ],
)
def test_the_papers_ablations(correction, target, advantage, log_prob):
    rig = rig_with_policy(1e-6)
    got = metrics(rig, unroll_of(rig, 4e-6, [1.0]), correction=correction)
    assert got["value_target"] == pytest.approx([target], rel=1e-4)
    assert got["policy_loss"] == pytest.approx([-log_prob * advantage], rel=1e-4)


def test_the_loss_is_policy_plus_value_less_entropy():
    rig = rig_with_policy(0.5, value=3.0)
    got = metrics(rig, unroll_of(rig, 0.5, [50.0]), value_weight=0.5, entropy_weight=0.1)
    assert got["loss"] == pytest.approx([math.log(2) * (1 - 3) + 0.5 * 0.5 * (1 - 3) ** 2 - 0.1 * math.log(2)])


@pytest.mark.parametrize(("frames", "weight"), [(0, 0.4), (500, 0.25), (1000, 0.1), (9000, 0.1)])
def test_the_entropy_boost_falls_to_one_and_stays(frames, weight):
    rig = rig_with_policy(0.5, loss={"entropy_weight": 0.1, "entropy_boost": 4, "boost_frames": "1k"})
    first_step = next(rig.steps(unroll_of(rig, 0.5, [0.0]), frames))
    assert first_step["loss"] == pytest.approx(-weight * math.log(2))


@pytest.mark.parametrize(("option", "targets"), [(False, [2, 1]), (True, [1, 1])])
def test_a_reward_can_end_the_return(option, targets):
    rig = rig_with_policy(0.5)
    got = metrics(rig, unroll_of(rig, 0.5, [1.0, 1.0]), reward_ends_return=option, discount=1, lam=1)
    assert got["value_target"] == pytest.approx(targets)


def test_an_invalid_transition_has_no_gradient():
    rig = rig_with_policy(0.3)
    unroll = unroll_of(rig, 0.5, [1.0])
    unroll.first[1] = True
    assert next(rig.steps(unroll, frames=0))["grad_norm"] == 0


def test_figures_are_means_over_the_steps_since_they_were_last_read():
    rigs = [Rig("CartPole-v1", optim={"minibatch": 128, "segment": 8}) for _ in range(2)]
    unroll = rigs[0].unroll()
    each = list(rigs[0].steps(unroll))
    list(rigs[1].trainer.update(stored(unroll, rigs[1].spec, rigs[1].device), 0))
    assert len(each) == 12
    means = {key: fmean(step[key] for step in each) for key in each[0].keys() - {"explained_variance"}}
    metrics = rigs[1].trainer.metrics()
    assert {key: metrics[key] for key in means} == pytest.approx(means, rel=1e-4, abs=1e-6)
    assert rigs[1].trainer.metrics() == {}


@pytest.mark.parametrize("cleared", [False, True], ids=["as usual", "after a user's zero_grad"])
def test_a_long_gradient_is_cut_to_the_limit_and_a_short_one_left(cleared):
    for limit in (1e-3, 1e3):
        rig = rig_with_policy(0.3, optim={"max_grad_norm": limit})
        if cleared:
            rig.agent.zero_grad()
        norm = next(rig.steps(unroll_of(rig, 0.5, [1.0])))["grad_norm"]
        used = torch.cat([parameter.grad.flatten() for parameter in rig.agent.parameters()]).norm()
        assert 1e-3 < norm < 1e3 and used.item() == pytest.approx(min(norm, limit))


def test_a_log_ratio_of_100_gives_a_finite_loss():
    rig = rig_with_policy(0.5)
    unroll = unroll_of(rig, 0.5, [1.0, 1.0])
    unroll.logits[..., 0] = -100
    assert all(math.isfinite(value) for step in rig.steps(unroll, frames=0) for value in step.values())


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    rig = rig_with_policy(0.5)
    with pytest.raises(RunError, match="not finite"):
        list(rig.steps(unroll_of(rig, 0.5, [math.nan]), frames=0))
    assert all(tensor.isfinite().all() for tensor in rig.trainer.state().values())


def test_weights_that_are_not_finite_are_not_sent():
    rig = rig_with_policy(0.5, value=math.inf)
    with pytest.raises(RunError, match="not finite"):
        weights_snapshot(rig.config, rig.agent)()()


def test_each_pass_trains_on_every_transition_once(monkeypatch):
    fleet, optim = {"unroll": 12}, {"segment": 5, "minibatch": 12, "passes": 2}
    rig = Rig(toy("Counter"), env_args={"lengths": [99]}, fleet=fleet, optim=optim)
    seen, loss = [], Impala.loss
    monkeypatch.setattr(
        Impala, "loss", lambda self, unroll, transitions: seen.append(unroll) or loss(self, unroll, transitions)
    )
    list(rig.steps(rig.unroll(), frames=0))
    assert [tuple(unroll.valid.shape) for unroll in seen] == [(4, 3)] * 6
    steps = torch.cat([unroll.observation["observation"][:-1, :, 1].flatten() for unroll in seen])
    assert sorted(steps.tolist()) == sorted(list(range(12)) * 6)


@pytest.mark.parametrize(("steps", "asked", "length"), [(101, 64, 51), (101, 16, 15), (37, 32, 19), (128, 20, 16)])
def test_an_unroll_of_any_length_is_trained_on_whole_in_segments_near_the_length_asked_for(steps, asked, length):
    settings = {"fleet": {"unroll": steps, "envs": 1, "batch": 1}, "optim": {"segment": asked, "passes": 1}}
    rig = Rig(toy("Counter"), env_args={"lengths": [999]}, **settings)
    (minibatch,) = rig.minibatches(rig.unroll())
    seen = minibatch.observation["observation"][:-1, :, 1]
    assert len(seen) == length and set(seen.flatten().tolist()) == set(range(steps))
    assert seen.numel() - steps < seen.shape[1]


def test_rmsprop_has_its_epsilon_inside_the_root():
    weight = torch.zeros(1)
    weight.grad = torch.tensor([0.1])
    RMSProp({"weight": weight}, 0.01).step(torch.tensor(1.0))
    assert weight.item() == pytest.approx(-0.1 / math.sqrt(0.01 * 0.1**2 + 0.01))


def test_adam_matches_torchs_class():
    ours, theirs = torch.ones(5), torch.ones(5, requires_grad=True)
    adam, reference = Adam({"weight": ours}, 1e-3), torch.optim.Adam([theirs], lr=0.1, eps=1e-3)
    for gradient in torch.randn(4, 5):
        ours.grad = theirs.grad = gradient
        adam.step(torch.tensor(0.1))
        reference.step()
    torch.testing.assert_close(ours, theirs.detach())


def muon(name, hidden, **others):
    return make_optimizer(OptimConfig(name=name, eps=1e-8), hidden | others, list(hidden), torch.float32)


class Namesake(Impala):
    def __init__(self, agent, settings):
        super().__init__(agent, settings)
        self.head_for_torsos = torch.nn.Linear(2, 2)


def headlike_torso(shape):
    return torch.nn.Sequential(OrderedDict(policy=torch.nn.Linear(shape[0], 8), value=torch.nn.Linear(8, 8)))


def test_muon_picks_layers_by_their_role_whatever_their_names_and_a_resumed_run_keeps_its_own():
    mine = {"algo": f"{__name__}:Namesake", "model": {"torso": f"{__name__}:headlike_torso", "separate_value": False}}
    plan = resolve({"env": "CartPole-v1", "optim": {"name": "muon"}, **mine})
    picked = make_learner(*plan).step.optimizer.state["momentum"]
    assert set(picked) == {"algorithm.agent.torsos.0.policy.weight", "algorithm.agent.torsos.0.value.weight"}
    stored = {f"optimizer.momentum.{name}" for name in [*picked, "algorithm.head_for_torsos.weight"]}
    assert stored == {name for name in make_learner(*plan, stored).state() if "momentum" in name}


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (8, 2, 4, 5)])
def test_muon_moves_a_hidden_layer_about_equally_in_every_direction(shape):
    torch.manual_seed(0)
    hidden, head = torch.zeros(shape), torch.zeros(3, 3)
    left, _, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    hidden.grad = (left @ torch.logspace(0, -1.5, 8).diag() @ right).view(shape)
    head.grad = torch.full((3, 3), 7.0)

    muon("muon", {"layer": hidden}, head=head).step(torch.tensor(1.0))

    along_each = (left.T @ -hidden.flatten(1) @ right.T).diag() / (0.2 * math.sqrt(40))
    assert along_each.min() > 0.6 and along_each.max() < 1.25
    torch.testing.assert_close(head, -torch.ones(3, 3))


def last_step(kind, gradients):
    weight = torch.zeros_like(gradients[0])
    head = torch.zeros(1)
    head.grad = torch.zeros(1)
    optimizer = muon(kind, {"layer": weight}, head=head)
    for weight.grad in gradients:
        weight.zero_()
        optimizer.step(torch.tensor(1.0))
    return weight


def test_muon_rms_moves_the_weights_of_faint_inputs_further_than_muon_does():
    torch.manual_seed(0)
    gradients = torch.randn(50, 4, 64) * torch.tensor([1.0, 0.2]).repeat_interleave(32)
    plain, rms = (last_step(kind, gradients) for kind in ("muon", "muon-rms"))
    assert plain[:, 32:].norm() < 0.3 * plain[:, :32].norm()
    assert rms[:, 32:].norm() > 0.6 * rms[:, :32].norm()


@pytest.mark.parametrize(("surprise", "length"), [(1, 1), (1000, 2.5)])
def test_muon_rms_takes_a_longer_step_on_a_surprise_up_to_a_limit(surprise, length):
    gradients = [torch.eye(4)] * 400 + [surprise * torch.eye(4)]
    ratio = last_step("muon-rms", gradients).norm() / last_step("muon", gradients).norm()
    assert ratio.item() == pytest.approx(length, rel=0.03)


@pytest.mark.parametrize("kind", ["muon", "muon-rms"])
def test_layers_that_are_stepped_together_move_as_each_would_alone(kind):
    torch.manual_seed(0)
    gradients = {
        f"torsos.{n}": torch.randn(4, *shape) * 10**n for n, shape in enumerate([(3, 20), (12, 5), (6, 2, 2, 2)])
    }
    layers = {name: torch.zeros_like(values[0]) for name, values in gradients.items()}
    optimizer = muon(kind, layers)
    assert len(optimizer._groups) == 1
    for step in range(4):
        for name, layer in layers.items():
            layer.zero_().grad = gradients[name][step]
        optimizer.step(torch.tensor(1.0))
    for name, layer in layers.items():
        torch.testing.assert_close(layer, last_step(kind, gradients[name]), atol=1e-3, rtol=0)


def test_muon_rms_stays_still_without_a_gradient():
    assert not last_step("muon-rms", torch.zeros(3, 4, 8)).any()


@pytest.mark.parametrize("shape", [(8, 100), (100, 8), (20, 30)])
def test_muon_keeps_a_gradients_directions_and_evens_out_their_sizes(shape):
    left, _, right = torch.linalg.svd(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    result = orthogonalize((left @ torch.logspace(0, -2, min(shape)).diag() @ right)[None], torch.float32)[0]
    sizes = left.T @ result @ right.T
    assert 0.65 < sizes.diag().min() < sizes.diag().max() < 1.25
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("mu", "reward", "pushes"), [(0.4, 1, False), (0.4, -1, True), (0.7, -1, False), (0.7, 1, True), (0.45, 1, True)]
)
def test_the_trust_region_stops_only_pushes_away_from_the_actors_policy(mu, reward, pushes):
    rig = rig_with_policy(0.5)
    unroll = unroll_of(rig, mu, [float(reward)])
    held, free = (metrics(rig, unroll, trust_region=size) for size in (0.2, 0))
    assert held["policy_loss"] == (free["policy_loss"] if pushes else [0]) and free["policy_loss"] != [0]
    assert held["value_target"] == free["value_target"]


@pytest.mark.parametrize(
    ("lag", "settings", "clip", "most"),
    [
        (2, {}, 1, 1.2),
        (4, {}, 1.125, 1.2**3),
        (6, {}, 1.25, 1.2**5),
        (50, {"loss": {"rho_max": 0.5}}, 0.625, 1.2**5),
        (50, {"optim": {"follow_lag": False}}, 1, 1.2),
        (50, {"loss": {"trust_region": 0}}, 1, None),
    ],
)
def test_a_stale_batch_has_a_wider_trust_region_and_higher_clips(lag, settings, clip, most):
    rig = rig_with_policy(0.5, **merge({"optim": {"follow_lag": True, "lr": 0}}, settings))

    def step(ratio):
        return next(rig.steps(unroll_of(rig, 0.5 / ratio, [1.0]), lag=lag))

    assert step(10)["value_target"] == pytest.approx(clip)
    if most:
        assert step(0.99 * most)["policy_loss"] > 0 and step(1.01 * most)["policy_loss"] == 0


def test_the_trace_of_a_stale_batch_has_the_higher_clip_too():
    rig = rig_with_policy(0.5, loss={"discount": 1, "lam": 1, "c_max": 2})
    rig.trainer.step.allow_for_lag(1)
    _, terms = rig.loss(unroll_of(rig, 0.05, [0.0, 1.0]))
    assert terms["value_target"].flatten().tolist() == pytest.approx([2.5 * 1.25, 1.25])


def test_the_rate_falls_with_the_root_of_the_frames_and_with_the_schedule():
    rig = rig_with_policy(0.5, frames=600, optim={"lr": 0.008, "decay_frames": 100})
    rates = [next(rig.steps(unroll_of(rig, 0.5, [1.0]), frames))["lr"] for frames in (0, 300)]
    assert rates == pytest.approx([0.008, 0.002])


def test_the_cosine_schedule_falls_slowly_at_each_end():
    rig = rig_with_policy(0.5, frames=600, optim={"lr": 0.008, "schedule": "cosine"})
    rates = [next(rig.steps(unroll_of(rig, 0.5, [1.0]), frames))["lr"] for frames in (0, 200, 300, 600, 900)]
    assert rates == pytest.approx([0.008, 0.006, 0.004, 0, 0])


@pytest.mark.parametrize("algo", ["impala", "a3c", "ppo"])
def test_kl_is_the_divergence_from_the_behaviour_policy(algo):
    rig = rig_with_policy(0.5, algo=algo)
    unroll = unroll_of(rig, 0.75, [0.0] * 4)
    unroll.action[3] = 1
    got = metrics(rig, unroll)
    assert fmean(got["kl"]) == pytest.approx(0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5))
    assert algo != "impala" or fmean(got["ratio_cut"]) == pytest.approx(0.25)


def test_explained_variance_is_the_share_of_the_targets_variance_that_the_value_has(monkeypatch):
    rig = rig_with_policy(0.5, loss={"discount": 0})
    forward, value = rig.agent.forward, torch.tensor([[5.0], [5.0], [7.0], [7.0], [0.0]])
    monkeypatch.setattr(rig.agent, "forward", lambda unroll: forward(unroll)._replace(value=value))
    rig.trainer.algorithm.settings = Impala.Settings(discount=0, reward_clip="none")
    first_step = next(rig.steps(unroll_of(rig, 0.5, [0.0, 1.0, 2.0, 3.0])))
    assert first_step["explained_variance"] == pytest.approx(1 - 0.25 / 1.25, rel=1e-4)


def test_the_spread_of_box_actions_is_logged():
    rig = Rig(toy("Target"))
    rig.agent.policy.log_std.data[:] = torch.tensor([0.1, 0.2, 0.6]).log()
    assert next(rig.steps(rig.unroll()))["action_std"] == pytest.approx(0.3)
