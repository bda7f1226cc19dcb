"""Population-based training."""

import itertools
import json
import random
from pathlib import Path

import pytest

from impala.sweep.pbt import Population, perturb
from impala.sweep.space import grid_points, read_space
from impala.sweep.state import SweepState
from tests.sweep.formula import FRAMES, peak_at_a_thousandth, run_sweep, stored_trials

SPACE = read_space(["optim.lr=1e-8,2e-8,4e-8,8e-8"], {})


def train_population(folder, final_score=peak_at_a_thousandth, **options):
    with SweepState.opened(folder, "pbt", {}, SPACE, seeds=1) as state:
        population = Population(state, SPACE, grid_points(SPACE, None), range(1), FRAMES)
        run_sweep(state, population, final_score, **options)
    return state.trials


def history(trials):
    return [[(Path(stage.run).name, stage.frames, stage.settings) for stage in trial.lineage] for trial in trials]


def test_the_worse_half_copy_the_better_and_the_lineage_explains_each_score(tmp_path):
    trials = train_population(tmp_path)
    assert max(trial.score for trial in trials) > 7  # The best of the grid would end at 5.9.
    assert {Path(trial.lineage[0].run).name for trial in trials} <= {"002", "003"}

    for trial in trials:
        assert trial.status == "finished"
        assert [stage.frames for stage in trial.lineage] == list(range(10, 201, 10))
        assert (trial.lineage[-1].run, trial.lineage[-1].settings) == (trial.run, trial.settings)
        gains = [peak_at_a_thousandth({"optim": {"lr": stage.settings["optim.lr"]}}) / 20 for stage in trial.lineage]
        assert trial.score == pytest.approx(sum(gains))
        for parent, child in itertools.pairwise(trial.lineage):
            assert (parent.run == child.run) == (parent.settings == child.settings)


@pytest.mark.parametrize("cut_at", [1, 5, 7, 79])
def test_a_population_that_is_cut_off_and_moved_ends_as_if_it_had_not_been(tmp_path, cut_at):
    calls = itertools.count(1)

    def until_cut_off(settings):
        if next(calls) == cut_at:
            raise KeyboardInterrupt
        return peak_at_a_thousandth(settings)

    with pytest.raises(KeyboardInterrupt):
        train_population(tmp_path / "cut", until_cut_off)
    (tmp_path / "cut").rename(tmp_path / "moved")
    assert history(train_population(tmp_path / "moved", capacity=3)) == history(train_population(tmp_path / "whole"))


def test_stages_grow_until_episodes_fit_in_them_and_nobody_is_replaced_before(tmp_path):
    for trial in train_population(tmp_path, episode_frames=25):
        assert [stage.frames for stage in trial.lineage] == [10, 40, 70, 100, 130, 160, 190, 200]
        assert [stage.score is None for stage in trial.lineage] == [True, *[False] * 6, True]
        assert trial.lineage[0].run == trial.lineage[1].run


def test_a_member_that_fails_stops_no_other_and_catches_up_at_the_next_start(tmp_path):
    trials = train_population(tmp_path, lambda settings: None if settings["optim"]["lr"] == 1e-8 else 1)
    assert trials[0].status == "failed"
    assert "finished" in {trial.status for trial in trials}
    trials = train_population(tmp_path)
    assert {(trial.status, trial.lineage[-1].frames) for trial in trials} == {("finished", FRAMES)}


def test_numbers_are_scaled_within_what_a_run_accepts_and_other_settings_move_to_a_neighbour():
    space = read_space(
        ["optim.lr=1e-3,1e-2", "loss.discount=0.9,0.99", "optim.passes=1,2,4,8", "fleet.unroll=1..9"], {}
    )
    parent = {"optim.lr": 1e-3, "loss.discount": 0.9, "optim.passes": 2, "fleet.unroll": 1}
    generator = random.Random(0)
    children = [perturb(parent, space, {}, generator) for _ in range(150)]
    assert {child["optim.lr"] for child in children} == {5e-5, 2e-4, 5e-4, 2e-3, 5e-3, 2e-2}
    assert {child["loss.discount"] for child in children} == {0.995, 0.98, 0.95, 0.8, 0.5, 0.9}
    assert {child["optim.passes"] for child in children} == {1, 4}
    assert {child["fleet.unroll"] for child in children} == {1, 2, 5, 20}


def test_a_population_of_format_1_that_was_killed_as_it_copied_goes_on_with_its_parents_weights(tmp_path):
    def stage(name, frames, rate, score):
        return {"run": f"/old/trials/{name}", "frames": frames, "settings": {"optim.lr": rate}, "score": score}

    best = stage("001", 10, 8e-8, 100.0)
    lineages = {"000": [best, stage("000", 10, 1e-3, None)], "001": [best]}
    trials = []
    for name, score in (("000", 0.0), ("001", 100.0)):
        checkpoints = tmp_path / "trials" / name / "checkpoints"
        checkpoints.mkdir(parents=True)
        (checkpoints / f"{10:015}.safetensors").write_text(json.dumps([10, score]))
        (tmp_path / f"trials/{name}.lineage.json").write_text(json.dumps(lineages[name]))
        trials.append({"run": f"/old/trials/{name}", "settings": {"optim.lr": 1e-8}, "seed": 0, "point": int(name)})
    (tmp_path / "tune").mkdir()
    shape = {"--vary": [["optim.lr", [1e-8, 2e-8, 4e-8, 8e-8], False]], "--seeds": 1}
    (tmp_path / "sweep.json").write_text(json.dumps({"method": "pbt", "base": {}, "shape": shape, "trials": trials}))

    train_population(tmp_path)
    for trial in stored_trials(tmp_path):
        first, second, *_ = trial["lineage"]
        assert len(trial["lineage"]) == 20
        assert first["run"] == str(tmp_path / "trials/001")
        assert (second["settings"], second["score"]) == ({"optim.lr": 1e-3}, 100.5)
    assert not list(tmp_path.rglob("*.lineage.json"))
    assert not (tmp_path / "tune").exists()
