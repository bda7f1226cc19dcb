import pytest
import torch

from impala.algorithms.prediction import HORIZON, Predictor

STEPS = 10


def inputs():
    features = torch.randn(STEPS + 1, 1, 8, requires_grad=True)
    return features, torch.randn(STEPS, 1, 3), torch.zeros(STEPS, 1), torch.ones(STEPS, 1, dtype=torch.bool)


def always_predicting(reward, features):
    predictor = Predictor(8, 3)
    with torch.no_grad():
        predictor.output.weight.zero_()
        predictor.output.bias[0] = reward
        predictor.output.bias[1:] = features
    return predictor


def test_the_targets_are_the_features_after_the_horizon_and_the_clipped_rewards_up_to_there():
    features, action, reward, valid = inputs()
    reward[:, 0] = torch.tensor([9, 0, 50, -3, 7, 1, 0, 0, 0, 0])
    predictor = always_predicting(1, 5 * features[1 + HORIZON, 0])
    loss = predictor(features, action, reward, valid)[:, 0]
    assert loss[1].item() == pytest.approx(0, abs=1e-6)
    assert loss[2] > 1


def test_a_small_bonus_on_every_step_does_not_hide_a_reward():
    features, action, reward, valid = inputs()
    reward += 0.01
    reward[2] = 1
    loss = always_predicting(1.03, features[HORIZON, 0])(features, action, reward, valid)
    assert loss[0].item() == pytest.approx(0, abs=1e-6)


def test_no_prediction_reaches_past_an_episodes_end_or_the_segments():
    features, action, reward, valid = inputs()
    valid[4] = False
    loss = Predictor(8, 3)(features, action, reward, valid)[:, 0]
    assert loss.nonzero().flatten().tolist() == [0, 5, 6]


def test_a_prediction_trains_the_features_that_it_starts_from_and_reads_only_the_actions_on_its_way():
    features, action, reward, valid = inputs()
    action.requires_grad_()
    Predictor(8, 3)(features, action, reward, valid)[2, 0].backward()
    assert features.grad.any(-1).flatten().nonzero().flatten().tolist() == [2]
    assert action.grad.any(-1).flatten().nonzero().flatten().tolist() == [2, 3, 4, 5]


def test_a_segment_shorter_than_the_horizon_has_no_loss():
    features, action, reward, valid = inputs()
    assert not Predictor(8, 3)(features[:3], action[:2], reward[:2], valid[:2]).any()
