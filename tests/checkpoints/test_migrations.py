"""What the fields of format 1 become. Whole run folders of earlier releases are tested in tests/fixtures."""

import json
import shutil
from dataclasses import replace

import pytest

from impala.build.resolve import resolve
from impala.checkpoints.container import pack, unpack
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import load_checkpoint, read_checkpoint, read_progress, save_checkpoint
from impala.checkpoints.migrations.folder import migrate_folder
from impala.checkpoints.migrations.progress import OldProgress, migrate_progress
from impala.config.layers import read_layer
from impala.config.schema import Config
from impala.stats import ScoreSum, WarmUp
from tests.checkpoints.runs import rewrite_metadata, saved
from tests.fixtures.record import HERE, RUN, behaviour

LATER = HERE / "format-1-later"


def migrated(old, is_best_file=False, **settings):
    return migrate_progress(OldProgress(window=2, **old), Config(env="CartPole-v1", **settings), is_best_file)


def test_the_latest_scores_carry_over():
    progress = migrated({"frames": 9, "scores": [1.0, 4.0]})
    assert progress.score == 2.5
    assert progress.recent_scores == {"CartPole-v1": (ScoreSum(1, 1.0, 1.0), ScoreSum(1, 4.0, 16.0))}
    assert progress.task_frames == {"CartPole-v1": 9}


@pytest.mark.parametrize(
    ("old", "decides", "solved_score"),
    [
        ({"scores": [10, 12], "own_score": 13}, False, 13),
        ({"scores": [10, 12], "own_score": 9}, False, None),
        ({"scores": [10, 12], "own_score": None}, False, None),
        ({"scores": [10, 12]}, False, 11),  # The first release went by the training score.
        ({"scores": [12]}, False, None),
        ({"scores": [1, 1], "eval_score": 14}, True, 14),
        ({"scores": [10, 12], "eval_score": 9}, True, None),
    ],
)
def test_a_run_is_solved_if_its_release_said_so(old, decides, solved_score):
    assert migrated(old, stop_at_score=10, eval={"decides": decides}).solved_score == solved_score


def test_only_a_score_that_was_measured_becomes_the_weights_own():
    checked = {"scores": [10, 12], "own_score": 13}
    assert migrated(checked).own_score == 13
    best = migrated(checked, is_best_file=True, stop_at_score=10)
    assert (best.own_score, best.estimated_score, best.solved_score) == (None, 13, None)
    first_release = migrated({"scores": [10, 12]})
    assert (first_release.own_score, first_release.estimated_score) == (None, 11)


@pytest.mark.parametrize(("lr", "warm_up"), [(0.1, WarmUp(1000, 100, 0.1)), (1.0, None), (None, None)])
def test_a_warm_up_that_was_under_way_goes_on(lr, warm_up):
    optim = {"lr": 1.0, "schedule": "constant", "decay_frames": 0}
    assert migrated({"frames": 1000, "lr": lr}, frames=5000, optim=optim).warm_up == warm_up


def test_the_roles_of_tensors_are_recovered():
    muon = load_checkpoint(LATER / "solved").state
    assert muon.roles.muon
    assert all("torsos" in name and muon.tensors[name].ndim == 2 for name in muon.roles.muon)
    assert "algorithm.agent.policy.linear.weight" in muon.roles.bounded
    assert "algorithm.agent.value.linear.weight" not in muon.roles.bounded
    assert not muon.roles.epsilon_greedy
    assert load_checkpoint(LATER / "q").state.roles.epsilon_greedy


def test_settings_that_a_release_lacked_get_the_values_with_which_they_do_nothing():
    config = load_checkpoint(RUN).config
    assert (config.model.join_inputs, config.loss["kl_weight"], config.loss["trust_region"]) == (False, 0, 0)


def with_retired_settings(text):
    return text.replace("joystick = false", "joystick = true").replace("follow_lag = false", "follow_lag = true")


@pytest.fixture
def retired_run(tmp_path):
    run = shutil.copytree(LATER / "tasks", tmp_path / "run")
    config = run / "config.toml"
    config.write_text(with_retired_settings(config.read_text()))
    for path in saved(run):
        rewrite_metadata(path, config=with_retired_settings)
    return run


def test_a_run_with_retired_settings_plays_as_it_did_and_says_once_that_it_resumes_without(retired_run, cli, caplog):
    assert behaviour(retired_run) == behaviour(LATER / "tasks")
    for frames in ("3k", "4k"):
        assert cli("train", "--serial", "--run", retired_run, "--frames", frames)[0] == 0
    assert caplog.text.count("optim.joystick and optim.follow_lag") == 1


def test_a_stored_config_with_retired_settings_starts_a_run_and_says_so(retired_run, cli, caplog):
    assert cli("train", "--serial", "--config", retired_run / "config.toml", "--frames", 1)[0] == 0
    assert "optim.joystick and optim.follow_lag" in caplog.text


@pytest.mark.parametrize("run", [RUN, LATER / "tasks"], ids=["first", "later"])
def test_a_stored_config_starts_a_run_with_the_settings_that_it_was_trained_with(run, cli, tmp_path):
    config = shutil.copy(run / "config.toml", tmp_path / "copy.toml")
    assert cli("train", "--serial", "--config", config, "--frames", 1, "--run", tmp_path / "new")[0] == 0
    old = load_checkpoint(run).config
    new = load_checkpoint(tmp_path / "new").config
    assert (new.model, new.loss, new.optim) == (old.model, old.loss, old.optim)


@pytest.mark.parametrize("algo", ["IMPALA", "examples.my_auxiliary_loss:RewardPrediction"])
def test_an_edited_stored_config_keeps_its_recipe_and_says_only_that(algo, caplog):
    asked = read_layer(RUN / "config.toml") | {"env": "Pong", "algo": algo}
    del asked["seed"]
    config = resolve(asked, "cpu").config
    assert (config.loss["kl_weight"], config.loss["self_prediction"], config.optim.policy_lr_factor) == (0, 0, 1)
    assert "of an earlier release" in caplog.text
    assert "lstm-segment" not in caplog.text


def test_a_setting_that_is_deleted_from_a_current_config_gets_its_default():
    config = resolve({"env": "Pong"}, "cpu").config
    asked = config.model_dump(exclude_none=True)
    del asked["loss"]["kl_weight"], asked["optim"]["policy_lr_factor"], asked["model"]["per_task"]
    assert resolve(asked, "cpu").config == config


def test_a_run_that_filled_a_stored_config_in_another_way_resumes_with_that_config(cli, tmp_path):
    flags = ["--serial", "--config", RUN / "config.toml", "--run", tmp_path / "run"]
    assert cli("train", *flags, "--frames", 1, "--model.join-inputs", "true")[0] == 0
    assert cli("train", *flags, "--frames", "1k")[0] == 0


def test_a_stored_run_of_a_subclass_does_not_gain_the_terms_that_its_family_has_gained():
    loss = {"self_prediction": 0, "kl_weight": 0}
    algo = "examples.my_auxiliary_loss:RewardPrediction"
    config, spec, _ = resolve({"env": "Pong", "algo": algo, "loss": loss}, "cpu")
    stored = config.model_dump(exclude_none=True)
    stored["loss"] = {name: value for name, value in stored["loss"].items() if name not in loss}
    assert resolve(stored, "cpu", stored=stored, spec=spec).config == config


def set_own_score(path, score):
    rewrite_metadata(path, progress=lambda text: json.dumps(json.loads(text) | {"own_score": score}))


@pytest.mark.parametrize(("in_best_file", "winner"), [(100.0, "best file"), (80.0, "kept checkpoint")])
def test_an_old_folders_best_is_its_highest_claim_and_outlives_later_saves(tmp_path, in_best_file, winner):
    run = shutil.copytree(LATER / "solved", tmp_path / "run")
    kept, middle, newest = saved(run)
    set_own_score(kept, 90.0)
    shutil.copy(middle, run / "best.safetensors")
    set_own_score(run / "best.safetensors", in_best_file)
    frames = read_progress(middle if winner == "best file" else kept).frames
    assert load_checkpoint(run, best=True).progress.frames == frames

    migrate_folder(RunFolder(run))
    checkpoint = read_checkpoint(newest)
    for later in range(10_000, 10_004):
        save_checkpoint(RunFolder(run), checkpoint._replace(progress=replace(checkpoint.progress, frames=later)))

    assert load_checkpoint(run, best=True).progress.frames == frames
    assert kept.exists()
    assert newest.exists()  # It has the highest training score.
    assert not middle.exists()


def test_an_old_checkpoint_in_which_training_had_diverged_is_not_the_best(tmp_path):
    run = shutil.copytree(LATER / "solved", tmp_path / "run")
    sound, _, diverged = saved(run)
    set_own_score(sound, 1.0)
    metadata, tensors = unpack(diverged)
    tensors["algorithm.agent.policy.linear.weight"] += 1e20
    diverged.write_bytes(pack(metadata, tensors))

    assert load_checkpoint(run, best=True).progress == read_progress(sound)
    migrate_folder(RunFolder(run))
    assert read_progress(run / "best.safetensors") == read_progress(sound)
