"""`impala compare`, on run folders that are written by hand."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import tomli_w

from impala.build.resolve import resolve
from impala.config.layers import to_toml
from tests.policy.checkpoints import trained


def write_runs(name, scores, env="A", status="finished", config=None, **settings):
    """Write a run for each score, and return their folders."""
    folders = []
    for seed, score in enumerate(scores):
        folder = Path(f"{name}-{seed}")
        folder.mkdir(parents=True)
        plain = tomli_w.dumps({"env": env, "algo": "impala", "seed": seed} | settings)
        (folder / "config.toml").write_text(to_toml(config.model_copy(update={"seed": seed})) if config else plain)
        (folder / "summary.json").write_text(json.dumps({"status": status, "score": score, "frames": 1000}))
        folders.append(folder)
    return folders


@pytest.fixture
def compared(cli):
    def compared(*arguments):
        code, out, err = cli("compare", *arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return compared


def test_seeds_make_a_group_with_an_interval_a_chance_to_win_and_a_row_for_each_run(cli, compared):
    runs = write_runs("slow", [1, 2, 3, 4, 90], optim={"lr": 1e-4})
    runs += write_runs("fast", [3, 5, 6, 7, 8], optim={"lr": 1e-3})
    result = compared(*runs, "--csv", "out/runs.csv", "--out", "out/figure.png")
    fast, slow = result["groups"]
    assert (fast["settings"], fast["runs"], fast["iqm"]) == ({"optim.lr": 0.001}, 5, pytest.approx(6))
    assert (slow["settings"], slow["runs"], slow["iqm"]) == ({"optim.lr": 0.0001}, 5, pytest.approx(3))
    assert fast["interval"][0] < 6 < fast["interval"][1]
    assert fast["beats"] == pytest.approx([0.5, 18.5 / 25])
    assert result["cautions"] == []
    assert compared(*reversed(runs)) == result

    rows = list(csv.DictReader(Path("out/runs.csv").read_text().splitlines()))
    assert len(rows) == 10
    assert rows[-1].items() >= {"run": "slow-4", "env": "A", "seed": "4", "score": "90.0", "optim.lr": "0.0001"}.items()
    assert Path("out/figure.png").read_bytes().startswith(b"\x89PNG")
    first_place = cli("compare", *runs)[1].splitlines()[2].split()
    assert first_place[:2] + first_place[-4:] == ["1", "6", "5", "-", "74%", "optim.lr=0.001"]


def test_an_env_with_large_scores_does_not_decide_for_the_others(compared):
    scores = {"Large": ([9000], [1000]), "Small": ([1], [2]), "Negative": ([-30], [-10])}
    runs = []
    for env, (first, second) in scores.items():
        runs += write_runs(f"{env}1", first, env, frames=1) + write_runs(f"{env}2", second, env, frames=2)
    groups = compared(*runs)["groups"]
    assert [group["settings"] for group in groups] == [{"frames": 2}, {"frames": 1}]
    assert [group["iqm"] for group in groups] == pytest.approx([2 / 3, 1 / 3])


def test_atari_games_are_human_normalised(compared):
    runs = write_runs("pong", [-20.7, 14.6], "ALE/Pong-v5") + write_runs("boxing", [6.1, 6.1], "ALE/Boxing-v5")
    result = compared(*runs)
    assert result["groups"][0]["iqm"] == pytest.approx(0.5)
    assert result["scale"].startswith("human-normalised")


@pytest.mark.parametrize(
    ("first", "second", "label"),
    [
        ({}, {"algo": "ppo"}, "algo=ppo"),
        ({}, {"optim": {"lr": 1e-4}}, "optim.lr=0.0001"),
        ({"optim": {"lr": 1e-3}}, {"optim": {"lr": 2e-3}}, "optim.lr=0.002"),  # Each is the default of one env.
    ],
)
def test_the_defaults_that_each_env_brings_split_no_group(cli, compared, first, second, label):
    runs = []
    for env in ("CartPole-v1", "Pendulum-v1", "MountainCar-v0"):
        runs += write_runs(f"{env}-first", [1, 2], config=resolve({"env": env} | first, "cpu").config)
        runs += write_runs(f"{env}-second", [3, 4], config=resolve({"env": env} | second, "cpu").config)
    assert [(group["runs"], group["beats"][1]) for group in compared(*runs)["groups"]] == [(6, 1), (6, 0.5)]
    assert cli("compare", *runs)[1].splitlines()[2].split()[-1] == label


def test_groups_are_compared_only_on_the_envs_that_all_have_played(cli, compared):
    ppo = write_runs("a", [1, 2], algo="ppo") + write_runs("b", [100, 200], "B", algo="ppo")
    impala = write_runs("c", [3, 4])
    result = compared(*ppo, *impala)
    assert [group["iqm"] for group in result["groups"]] == [3.5, 1.5]
    assert result["cautions"][0].startswith("B is left out")

    code, _, err = cli("compare", *ppo[2:], *impala)
    assert code == 2
    assert "no env was played with all" in err


def test_games_are_compared_only_if_they_were_scored_against_the_same_opponent(cli, compared):
    against_random = write_runs("a", [1], opponent="pool") + write_runs("b", [0], opponent="self")
    assert [group["settings"]["opponent"] for group in compared(*against_random)["groups"]] == ["pool", "self"]
    assert cli("compare", *against_random, *write_runs("c", [-1], opponent="bots:perfect"))[0] == 2


def test_an_env_on_which_a_sweep_has_only_begun_splits_no_group(compared):
    runs = []
    for env, choices in {"A": [1, 2, 3], "B": [1, 2]}.items():
        for frames in choices:
            runs += write_runs(f"{env}{frames}", [frames], env, frames=frames)
    result = compared(*runs, *write_runs("C1", [1], "C", frames=1))
    assert [group["iqm"] for group in result["groups"]] == [3, 2, 1]
    assert "its IQM says nothing" in compared("A1-0", "B1-0")["cautions"][0]


def test_a_sweep_stands_for_its_trials_and_only_whole_runs_count_and_only_once(compared):
    (run, _) = write_runs("sweep/trials/whole", [1, 3])
    write_runs("sweep/trials/pruned", [100], status="interrupted")
    write_runs("sweep/trials/silent", [None])
    Path("sweep/sweep.json").write_text('{"method": "tpe"}')
    shutil.copytree(run, "copy")
    Path("curves.png").touch()

    result = compared("sweep", run.absolute(), "copy", "curves.png")
    assert [(group["runs"], group["iqm"]) for group in result["groups"]] == [(2, 2)]
    assert [caution.split()[0] for caution in result["cautions"]] == [
        "sweep/trials/pruned-0",
        "sweep/trials/silent-0",
        "copy",
        "2",
    ]


def test_one_real_run_has_its_score_no_interval_and_a_caution(cli, compared, caplog):
    trained("run", "CartPole-v1")
    (group,) = compared("run", "--out", "one.pdf")["groups"]
    assert group["iqm"] == json.loads(Path("run/summary.json").read_text())["score"]
    assert group["interval"] == [None, None]
    assert "one seed shows nothing" in caplog.text
    assert b"/Type3" not in Path("one.pdf").read_bytes()


def test_text_stays_text_and_secrets_stay_out(cli):
    runs = write_runs("=a", [1, 2], "$x^\x1b", env_args={"name": "=1+$x^$", "api_key": "hunter2"})
    runs += write_runs("b", [1, 3], "$x^\x1b", env_args={"name": "[red]", "api_key": "swordfish"})
    code, out, _ = cli("compare", *runs, "--csv", "runs.csv", "--out", "figure.svg")
    assert code == 0
    assert "env_args.name=[red]" in out
    written = Path("runs.csv").read_text()
    assert ",=" not in written
    for private in ("hunter2", "\x1b"):
        assert private not in out + written


def test_bad_input_is_named(cli, monkeypatch):
    (run,) = write_runs("run", [1])
    assert "neither a run folder nor a sweep's" in cli("compare", "nowhere")[2]
    assert "name a .png" in cli("compare", run, "--out", "figure.doc")[2]
    assert "cannot write" in cli("compare", run, "--csv", run)[2]
    (run / "summary.json").write_text('{"status": "finished", "score": NaN}')
    assert "summary.json is damaged" in cli("compare", run)[2]
    (run / "summary.json").unlink()
    code, _, err = cli("compare", run)
    assert code == 2
    assert "it has not ended" in err

    monkeypatch.setitem(sys.modules, "scipy", None)
    assert "[compare]" in cli("compare", run)[2]


@pytest.mark.parametrize("third", [{"algo": "ppo"}, {"model": {"core": "lstm"}}])
def test_defaults_that_depend_on_another_setting_split_no_group(compared, third):
    """Each of these has a default learning rate of its own on at least one of the envs."""
    runs = []
    for env in ("CartPole-v1", "Pendulum-v1"):
        for score, settings in enumerate([{}, {"optim": {"lr": 1e-4}}, third]):
            runs += write_runs(f"{env}-{score}", [score], config=resolve({"env": env} | settings, "cpu").config)
    groups = compared(*runs)["groups"]
    assert [(group["runs"], group["iqm"]) for group in groups] == [(2, 1), (2, 0.5), (2, 0)]


def test_the_gaps_in_a_grid_are_not_taken_for_defaults(cli):
    points = {"A": [(1, 10), (1, 20), (2, 10)], "B": [(1, 10), (1, 20), (2, 20)]}
    runs = []
    for env, own in points.items():
        for passes, frames in own:
            runs += write_runs(f"{env}-{passes}-{frames}", [1], env, optim={"passes": passes}, frames=frames)
    assert "no env was played with all" in cli("compare", *runs)[2]


def test_a_figure_of_an_ablation_names_what_each_row_changes(cli):
    baseline = {f"a_long_name_{number}": 1 for number in range(6)}
    runs = write_runs("baseline", [1], loss=baseline)
    for name in baseline:
        runs += write_runs(name, [2], loss=baseline | {name: 0})
    assert cli("compare", *runs, "--out", "figure.svg")[0] == 0
    figure = Path("figure.svg").read_text()
    for label in ("baseline", *(f"loss.{name}=0" for name in baseline)):
        assert f"<!-- {label} (n=1) -->" in figure


def test_the_frames_that_a_run_was_given_do_not_hide_those_that_it_played(cli):
    runs = write_runs("short", [1], frames=900) + write_runs("long", [2], frames=950)
    assert cli("compare", *runs, "--csv", "runs.csv")[0] == 0
    rows = csv.DictReader(Path("runs.csv").read_text().splitlines())
    assert [(row["frames"], row["settings.frames"]) for row in rows] == [("1000", "950"), ("1000", "900")]


def test_a_format_that_needs_latex_is_refused(cli):
    code, _, err = cli("compare", *write_runs("run", [1]), "--out", "figure.pgf")
    assert code == 2
    assert "name a .png" in err


@pytest.mark.parametrize(("status", "cautions"), [("stopped", 1), ("solved", 0)])
def test_a_run_that_stopped_long_before_the_rest_of_its_group_is_named(compared, status, cautions):
    runs = write_runs("run", [1, 2, 3, 4, 5])
    (runs[2] / "summary.json").write_text(json.dumps({"status": status, "score": 3, "frames": 20}))
    found = compared(*runs)["cautions"]
    assert len(found) == cautions
    assert all(caution.startswith("run-2 stopped at 20 frames") for caution in found)


def test_a_setting_that_an_earlier_release_did_not_store_splits_no_group(compared):
    runs = write_runs("old", [1], optim={"joystick": False})
    runs += write_runs("new", [2], env_ignore=[], model={"join_inputs": False}, optim={"policy_lr_factor": 1.0})
    runs += write_runs("retired", [0], optim={"joystick": True})
    groups = compared(*runs)["groups"]
    assert [(group["runs"], list(group["settings"])) for group in groups] == [
        (2, ["optim.joystick"]),
        (1, ["optim.joystick"]),
    ]


def test_a_label_lists_the_envs_values_in_one_order_however_the_runs_are_named(cli):
    runs = write_runs("a", [1], "A", frames=10) + write_runs("b", [1], "B", frames=20)
    runs += write_runs("c", [2], "A", frames=30) + write_runs("d", [2], "B", frames=30)
    for order in (runs, runs[::-1]):
        assert "frames=10/20" in cli("compare", *order)[1]
