"""TPE: what it tries, and what it prunes."""

import math

from impala.sweep.ranking import find_env_keys
from impala.sweep.space import read_space
from impala.sweep.state import SweepState
from impala.sweep.tpe import Tpe
from tests.sweep.formula import peak_at_a_thousandth, run_sweep


def search(folder, vary, count, seeds=1, final_score=peak_at_a_thousandth):
    space = read_space(vary, {})
    env_keys = find_env_keys(space, draws_from_ranges=True)
    with SweepState.opened(folder, "tpe", {}, space, seeds) as state:
        jobs = run_sweep(state, Tpe(state, space, env_keys, range(seeds), count), final_score)
    return state, jobs


def test_it_closes_in_prunes_early_and_goes_on_from_its_record(tmp_path):
    search(tmp_path, ["optim.lr=1e-7..1"], count=10, seeds=2)
    state, jobs = search(tmp_path, ["optim.lr=1e-7..1"], count=24, seeds=2)
    assert len(jobs) == 14 * 2
    assert [[trial.seed for trial in point] for point in state.points()] == [[0, 1]] * 24
    pruned = [trial for trial in state.trials if trial.status == "pruned"]
    assert len(pruned) > 10
    assert all(3 <= len(trial.curve) < 10 for trial in pruned)
    assert max(trial.score for trial in state.trials) > 9.8


def test_it_tries_no_choice_twice_but_tries_a_failed_one_again(tmp_path):
    vary = ["optim.lr=1,2,3", "env_args.shape=[1,2]"]
    state, _ = search(tmp_path, vary, 20, final_score=lambda settings: None if settings["optim"]["lr"] == 2 else 1)
    assert sorted(trial.settings["optim.lr"] for trial in state.trials) == [1, 2, 3]

    state, jobs = search(tmp_path, vary, 20, final_score=lambda _: 1)
    assert len(jobs) == 1
    assert [trial.status for trial in state.trials] == ["finished"] * 3


def test_each_env_has_its_own_search_whatever_the_scale_of_its_scores(tmp_path):
    def final_score(settings):
        if settings["env"] == "CartPole-v1":
            return 50 * peak_at_a_thousandth(settings)
        return 0.01 * (10 - abs(math.log10(settings["optim"]["lr"]) + 5))

    vary = ["env=CartPole-v1,Acrobot-v1", "optim.lr=1e-7..1"]
    search(tmp_path, vary, count=11, final_score=final_score)
    state, _ = search(tmp_path, vary, count=40, final_score=final_score)
    for env, best_exponent in (("CartPole-v1", -3), ("Acrobot-v1", -5)):
        trials = [trial for trial in state.trials if trial.settings["env"] == env]
        finished = [trial for trial in trials if trial.status == "finished"]
        assert len(trials) == 20
        assert 3 < len(finished) < 20
        best = max(finished, key=lambda trial: trial.score)
        assert abs(math.log10(best.settings["optim.lr"]) - best_exponent) < 0.5
