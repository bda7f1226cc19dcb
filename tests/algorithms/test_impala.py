"""IMPALA's loss, on unrolls whose right answer can be worked out by hand."""

import math

import pytest

from tests.algorithms.by_hand import rig_with_policy, terms, unroll_of


@pytest.mark.parametrize(("mu", "pi", "target"), [(0.8, 0.2, 0.25), (0.2, 0.8, 1.0)])
def test_the_ratio_is_target_over_behaviour(mu, pi, target):
    rig = rig_with_policy(pi)
    assert rig.first_step(unroll_of(rig, mu, [1.0]))["value_target"] == pytest.approx(target)


@pytest.mark.parametrize(
    ("correction", "target", "advantage", "log_prob"),
    [
        ("vtrace", 0.25, 0.25, math.log(1e-6)),
        ("one-step", 1, 0.25, math.log(1e-6)),
        ("epsilon", 1, 1, math.log(2e-6)),
        ("none", 1, 1, math.log(1e-6)),
    ],
)
def test_each_ablation_corrects_as_the_paper_says(correction, target, advantage, log_prob):
    rig = rig_with_policy(1e-6, loss={"correction": correction})
    got = terms(rig, unroll_of(rig, 4e-6, [1.0]))
    assert got["value_target"] == pytest.approx([target], rel=1e-4)
    assert got["policy_loss"] == pytest.approx([-log_prob * advantage], rel=1e-4)


def test_the_loss_is_policy_plus_value_less_entropy():
    rig = rig_with_policy(0.5, value=3.0, loss={"value_weight": 0.5, "entropy_weight": 0.1, "reward_clip": "sign"})
    advantage = 1 - 3
    expected = math.log(2) * advantage + 0.5 * 0.5 * advantage**2 - 0.1 * math.log(2)
    assert terms(rig, unroll_of(rig, 0.5, [50.0]))["loss"] == pytest.approx([expected])


@pytest.mark.parametrize(("frames", "weight"), [(0, 0.4), (500, 0.25), (1000, 0.1), (9000, 0.1)])
def test_the_entropy_boost_falls_to_one_and_stays(frames, weight):
    rig = rig_with_policy(0.5, loss={"entropy_weight": 0.1, "entropy_boost": 4, "boost_frames": "1k"})
    assert rig.first_step(unroll_of(rig, 0.5, [0.0]), frames)["loss"] == pytest.approx(-weight * math.log(2))


def test_a_log_ratio_of_100_gives_a_finite_loss():
    rig = rig_with_policy(0.5)
    unroll = unroll_of(rig, 0.5, [1.0, 1.0])
    unroll.logits[..., 0] = -100
    assert all(math.isfinite(value) for value in rig.update(unroll).values())


@pytest.mark.parametrize(
    ("mu", "reward", "pushes"), [(0.4, 1, False), (0.4, -1, True), (0.7, -1, False), (0.7, 1, True), (0.45, 1, True)]
)
def test_the_trust_region_stops_only_pushes_away_from_the_actors_policy(mu, reward, pushes):
    def terms_with(size):
        rig = rig_with_policy(0.5, loss={"trust_region": size})
        return terms(rig, unroll_of(rig, mu, [float(reward)]))

    limited = terms_with(0.2)
    free = terms_with(0)
    assert free["policy_loss"] != [0]
    assert limited["policy_loss"] == (free["policy_loss"] if pushes else [0])
    assert limited["value_target"] == free["value_target"]


def test_the_temporal_difference_and_the_trace_have_clips_of_their_own():
    rig = rig_with_policy(0.5, loss={"discount": 1, "lam": 1, "rho_max": 2, "c_max": 1.5})
    assert terms(rig, unroll_of(rig, 0.05, [0.0, 1.0]))["value_target"] == pytest.approx([1.5 * 2, 2])


@pytest.mark.parametrize(("correction", "weight"), [("vtrace", 0.5), ("none", 0)])
def test_the_kl_penalty_is_the_divergence_of_the_policy_from_the_actors(correction, weight):
    rig = rig_with_policy(0.5, loss={"kl_weight": 0.5, "entropy_weight": 0, "correction": correction})
    divergence = 0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5)
    assert terms(rig, unroll_of(rig, 0.8, [0.0]))["loss"] == pytest.approx([weight * divergence])


def test_the_self_predictive_loss_is_added_with_its_weight():
    rig = rig_with_policy(0.5, loss={"self_prediction": 3, "entropy_weight": 0})
    found = terms(rig, unroll_of(rig, 0.5, [0.0] * 6))
    assert found["self_prediction_loss"][0] > 0
    assert found["loss"] == pytest.approx([3 * error for error in found["self_prediction_loss"]])


def test_ratio_cut_is_the_share_of_the_importance_weight_that_the_clip_removes():
    rig = rig_with_policy(0.5)
    unroll = unroll_of(rig, 0.75, [0.0] * 4)
    unroll.action[3] = 1
    assert terms(rig, unroll)["ratio_cut"] == pytest.approx([0, 0, 0, 1])


@pytest.mark.parametrize(("advantage_lam", "advantages"), [(1, [0.5, 1, 1]), (0, [0, 1, 1]), (0.2, [0.2, 1, 1])])
def test_the_advantage_may_have_shorter_returns_than_the_value(advantage_lam, advantages):
    rig = rig_with_policy(0.5, loss={"discount": 1, "lam": 0.5, "advantage_lam": advantage_lam})
    found = terms(rig, unroll_of(rig, 0.5, [0.0, 0.0, 1.0]))
    assert found["value_target"] == pytest.approx([0.25, 0.5, 1])
    assert [loss / math.log(2) for loss in found["policy_loss"]] == pytest.approx(advantages)


@pytest.mark.parametrize(("frames", "lam"), [(0, 0.9), (250, 0.7), (1000, 0.1), (9000, 0.1)])
def test_the_advantages_lam_falls_from_the_values_and_stays(frames, lam):
    loss = {"discount": 1, "lam": 0.9, "advantage_lam": 0.1, "advantage_lam_frames": "1k"}
    rig = rig_with_policy(0.5, loss=loss)
    found = rig.first_step(unroll_of(rig, 0.5, [0.0, 0.0, 1.0]), frames)
    assert found["policy_loss"] == pytest.approx(math.log(2) * (lam + 1 + 1) / 3)
    assert found["value_target"] == pytest.approx((0.81 + 0.9 + 1) / 3)
