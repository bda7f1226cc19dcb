"""Which folders a sweep takes, and what it stores there."""

import json
import tomllib

import pytest

from impala.errors import UsageError
from impala.sweep.grid import Grid
from impala.sweep.space import grid_points, read_space
from impala.sweep.state import SweepState
from tests.sweep.formula import run_sweep, stored_trials

RATES = read_space(["optim.lr=1e-3,1e-2"], {})


def run_grid(folder, base, space=RATES, **options):
    with SweepState.opened(folder, "grid", base, space, seeds=1) as state:
        return run_sweep(state, Grid(state, grid_points(space, None), range(1)), **options)


def test_a_folder_that_is_not_this_sweeps_is_left_alone(cli, tmp_path):
    command = ["sweep", "--env", "CartPole-v1", "--vary", "optim.lr=1,2", "--run", "."]
    (tmp_path / "config.toml").write_text("mine")
    assert "would overwrite its config.toml" in cli(*command)[2]
    (tmp_path / "sweep.json").write_text('{"method": "grid", "base": {"env": "Acrobot-v1"}}')
    assert "had another env, --vary" in cli(*command)[2]
    for damaged in ("[]", "{", '{"method": "pbt", "base": {}, "trials": [3]}'):
        (tmp_path / "sweep.json").write_text(damaged)
        assert "is not a sweep's, or is damaged" in cli(*command)[2]
    assert (tmp_path / "config.toml").read_text() == "mine"


def test_a_sweeps_folder_is_refused_as_a_run_folder_even_before_it_has_a_winner(cli, tmp_path):
    run_grid(tmp_path / "sweep", {})
    before = sorted((tmp_path / "sweep").iterdir())
    code, _, err = cli("train", "--env", "CartPole-v1", "--serial", "--frames", 1, "--run", "sweep")
    assert code == 2
    assert "sweep" in err
    assert sorted((tmp_path / "sweep").iterdir()) == before


def test_two_sweeps_cannot_share_a_folder(tmp_path):
    with SweepState.opened(tmp_path, "grid", {}, RATES, seeds=1), pytest.raises(UsageError, match="another sweep"):
        run_grid(tmp_path, {})


def test_a_moved_sweep_goes_on_with_arguments_that_json_lacks(tmp_path):
    base = {"env_args": tomllib.loads("limit = inf\nfill = nan\nday = 2020-01-02")}
    jobs = run_grid(tmp_path / "here", base)
    assert repr(tomllib.loads(jobs[0].settings)["env_args"]) == repr(base["env_args"])

    (tmp_path / "here").rename(tmp_path / "there")
    assert run_grid(tmp_path / "there", base) == []
    assert stored_trials(tmp_path / "there")[0]["run"] == str(tmp_path / "there/trials/000")


def test_a_folder_that_the_record_lacks_is_not_given_to_another_trial(tmp_path):
    with SweepState.opened(tmp_path, "grid", {}, RATES, seeds=1):
        (tmp_path / "trials/004").mkdir(parents=True)
    assert [job.run.name for job in run_grid(tmp_path, {})] == ["005", "006"]


def test_trials_receive_secrets_and_the_record_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN", "from-the-variable")
    base = {"env_args": {"api_key": "given-directly", "server": {"password": "nested"}, "user": "from-env:LOGIN"}}
    jobs = run_grid(tmp_path, base)
    for secret in ("given-directly", "nested", "from-the-variable"):
        assert secret in jobs[0].settings
        assert secret not in (tmp_path / "sweep.json").read_text()

    base["env_args"]["api_key"] = "renewed"
    assert run_grid(tmp_path, base) == []


def test_a_secret_cannot_be_varied_except_through_variables(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="from-env:") as refusal:
        run_grid(tmp_path / "sweep", {}, read_space(["env_args.api_key=hunter2,swordfish"], {}))
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "sweep").exists()

    monkeypatch.setenv("FIRST", "hunter2")
    space = read_space(["env_args.api_key=from-env:FIRST"], {})
    (job,) = run_grid(tmp_path / "sweep", {"optim": {"lr": 1}}, space)
    assert "hunter2" in job.settings
    assert "hunter2" not in (tmp_path / "sweep/sweep.json").read_text()


@pytest.mark.parametrize("trust", [False, True])
def test_trials_are_given_the_trust_that_the_user_gave(tmp_path, trust):
    assert {job.trust for job in run_grid(tmp_path, {}, trust=trust)} == {trust}


@pytest.mark.parametrize("settings", [{"env": "their_module:run"}, {"env": "CartPole-v1", "algo": "their_module:Run"}])
def test_a_record_cannot_name_code_that_the_command_does_not(tmp_path, settings):
    space = read_space(["env=CartPole-v1,Acrobot-v1"], {})
    with SweepState.opened(tmp_path, "tpe", {}, space, seeds=1):
        record = json.loads((tmp_path / "sweep.json").read_text())
    record["trials"] = [{"run": "000", "settings": settings, "seed": 0, "point": 0}]
    (tmp_path / "sweep.json").write_text(json.dumps(record))
    with pytest.raises(UsageError, match="--vary does not give"), SweepState.opened(tmp_path, "tpe", {}, space, 1):
        pass
