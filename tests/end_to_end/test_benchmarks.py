"""Short rehearsals of the benchmarks, which reach into the package. Their numbers are not judged here."""

import importlib
import json
import re

import gpu
import pytest
import suite
from gpu_jobs import Job, read_test_report
from lib.tape import record_tape, taped_actor

from impala.build.resolve import resolve
from impala.config.layers import validate
from impala.config.schema import Config
from impala.envs.atari.ids import parse_atari_id
from tests.builders import played
from tests.end_to_end.harness import FEW, ROOT

pytestmark = pytest.mark.extended

BENCHMARKS = ROOT / "benchmarks"
SMALL = ["--env", "CartPole-v1", *FEW]
FAST_CLOCK = {"IMPALA_TEST_CLOCK_SPEED": "8"}  # So that a few seconds give many reports.


def first_cells(command):
    """Wait for a script, and return the first cell of each row of its table."""
    assert command.wait() == 0
    return [line.split()[1] for line in command.log.splitlines() if line.startswith("| ")][1:]


def run_gpu_kit(monkeypatch, folder, *arguments):
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--out", str(folder), *arguments])
    return gpu.main(), json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py") if path.stem != "mario"))
def test_what_a_script_imports_is_there(name):
    assert callable(importlib.import_module(name).main)


def test_the_scale_benchmark_counts_the_turns_of_simulated_actors(python):
    flags = ["--fleets", "2x3", "--pace", "10k", "--seconds", 3, "--warm-up", 0]
    assert first_cells(python(BENCHMARKS / "scale.py", *flags, *SMALL, **FAST_CLOCK)) == ["6"]


def test_the_lag_benchmark_delays_the_weights(tmp_path):
    lag = importlib.import_module("lag")
    request = Job("", " ".join([*SMALL, "--frames", "500"]), "cpu", limit=0).request()
    scores = [lag.train(request._replace(run=tmp_path / str(batches)), batches) for batches in (0, 8)]
    assert scores[0] != scores[1]
    assert lag.train(request._replace(run=tmp_path / "8"), 8) == scores[1]


def test_the_gpu_kit_rehearses_its_own_kinds_of_trial(monkeypatch, tmp_path):
    parts = [part for part in gpu.PARTS if part != "tests"]
    trials = gpu.trials_of(parts, quick=True)
    assert {trial.job for trial in trials} == {trial.job for trial in gpu.trials_of(gpu.PARTS)} - {"tests"}
    # In this process, because each job would import torch again. The test of a crash starts real ones.
    monkeypatch.setattr(gpu, "run_job", lambda job, log: Job(**job).run())
    code, results = run_gpu_kit(monkeypatch, tmp_path, *parts, "--quick")
    assert {name: result for name, result in results.items() if result["status"] != "ok"} == {}
    assert code == 0

    by_job = {trial.job: results[trial.name] for trial in trials}
    assert by_job["profile"]["top_kernels"]
    assert by_job["pong"]["frames"] >= 2000
    assert by_job["speed"]["stages"].keys() == {"wait", "decode", "copy", "gather", "step", "publish"}


def test_the_gpu_kit_reads_a_report_of_tests(tmp_path):
    report = tmp_path / "report.xml"
    cases = '<testcase name="a"/><testcase name="b"><skipped/></testcase><testcase name="c"><error/></testcase>'
    report.write_text(f"<testsuite>{cases}</testsuite>")
    result = read_test_report(report, exit_code=1)
    assert [result[key] for key in ("passed", "skipped", "failed", "status")] == [["a"], ["b"], ["c"], "failed"]


@pytest.mark.parametrize("part", gpu.PARTS)
def test_a_part_of_the_gpu_kit_has_valid_flags_and_ends_within_nine_minutes(part):
    trials = gpu.trials_of([part])
    assert sum(trial.limit for trial in trials) <= 9 * 60 - 20
    for trial in trials:
        if trial.job != "tests":
            validate(Config, Job(trial.job, trial.flags, "cpu", trial.limit).request().settings)


def test_parts_run_apart_share_their_results_and_a_command_records_once(monkeypatch, tmp_path):
    jobs = []
    monkeypatch.setattr(gpu, "run_job", lambda job, log: jobs.append(job["job"]) or {"status": "ok"})
    assert run_gpu_kit(monkeypatch, tmp_path, "pong")[0] == 0
    assert jobs == ["describe", "pong", "pong"]

    _, results = run_gpu_kit(monkeypatch, tmp_path, "profile", "learner")
    assert jobs[3:] == ["describe", "record", "profile", "profile", *["speed"] * 8]
    assert {"pong", "profile: gpu", "learner: gpu"} <= results.keys()
    with pytest.raises(SystemExit, match="2"):
        run_gpu_kit(monkeypatch, tmp_path, "no-such-part")


def test_a_tape_is_replayed_by_another_network_on_fewer_envs_with_no_emulator(monkeypatch, tmp_path):
    def request(flags):
        return Job("", f"--atari.screen-size 36 --fleet.unroll 8 {flags}", "cpu", limit=0).request()

    tape = tmp_path / "tape"
    assert record_tape(resolve(request("--fleet.envs 2").settings, "cpu"), tape) == 2 * 8 * 2
    plan = resolve(request("--fleet.envs 1 --model.core lstm").settings, "cpu")
    monkeypatch.setattr("impala.envs.atari.vector.Emulator", None)
    frames = played(taped_actor(plan, tape).actor).observation["observation"]
    assert frames.shape == (8 + 4, 1, 36, 36)
    assert not frames[3].equal(frames[-1])


def test_a_trial_that_hangs_or_crashes_loses_no_other(monkeypatch, tmp_path):
    trials = [gpu.Trial("hangs", "pong", limit=0.2), gpu.Trial("crashes", "no_such_job", limit=100)]
    monkeypatch.setattr(gpu, "trials_of", lambda *_: trials)
    code, results = run_gpu_kit(monkeypatch, tmp_path)
    assert code == 1
    assert [result["status"] for result in results.values()] == ["timed out", "failed"]
    assert "no_such_job" in results["crashes"]["last_words"]


def test_the_suite_gives_the_published_agents_their_published_results():
    ours = dict(zip(suite.SUITE, [[7.6], [23.9], [2339], [400], [995], [943]], strict=True))
    rows = {}
    for line in suite.table(ours, 2_000_000).splitlines():
        name, *cells = line.strip("| ").split(" | ")
        rows[name] = cells
    means = [round(float(cell.removesuffix("%"))) for cell in rows["Capped mean"]]
    by_agent = dict(zip(rows["Game"], means, strict=True))
    assert by_agent.items() >= {"impala-rl": 36, "ppo": 16, "iqn": 38, "dreamerv3": 51}.items()
    assert len({parse_atari_id(f"ALE/{game}-v5") for game in suite.games("all")} - {None}) == 57


def test_the_suites_iqm_leaves_out_the_best_and_the_worst_run_and_has_an_interval():
    boxing = [0.1 + 12 * share for share in (0.0, 0.2, 0.4, 5.0)]  # Random play scores 0.1, and the human 12.1.
    assert re.search(r"\| IQM \| 30\.0% \(\S+ to \S+\) \|", suite.table({"boxing": boxing}, 2_000_000))


def test_the_wide_suite_scores_the_last_tenth_and_trains_no_run_twice(monkeypatch, tmp_path, capfd):
    wide = importlib.import_module("wide")
    monkeypatch.setattr(wide, "SUITE", {"pole": wide.Task("CartPole-v1", "4k", aim=500)})
    monkeypatch.setattr("sys.argv", ["wide.py", "--seeds", "1", "--folder", str(tmp_path), "--serial"])
    wide.main()
    (log,) = tmp_path.glob("*/pole-1/episodes.jsonl")
    log.write_text('{"frames": 3000, "score": 1}\n{"frames": 99999, "score": 400}\n{"frames": 99999, "score": 700}\n')
    capfd.readouterr()
    wide.main()
    *_, row, _, summary = capfd.readouterr().out.splitlines()
    assert row == "| pole | 4k | 550 | 550 | 500 | yes |"
    assert summary.startswith("The IQM is 110.0% of the aims")


def test_the_suite_trains_and_draws_any_game(python, tmp_path):
    flags = "--games BeamRider --frames 1k --serial --fleet.batch 1 --atari.screen-size 36 --atari.max-game-frames 400"
    chart = tmp_path / "suite.svg"
    result = python(BENCHMARKS / "suite.py", *flags.split(), "--chart", chart)
    assert first_cells(result) == ["beam_rider", "Capped", "Median", "IQM"]
    assert "beam_rider" in chart.read_text()


def test_the_suite_refuses_a_chart_that_it_cannot_draw_before_it_trains(monkeypatch, capsys):
    monkeypatch.setattr(suite, "train", lambda *_: pytest.fail("it began to train"))
    monkeypatch.setattr("sys.argv", ["suite.py", "--chart", "curves.csv"])
    with pytest.raises(SystemExit, match="2"):
        suite.main()
    assert "name a .png, .svg or .pdf file" in capsys.readouterr().err


@pytest.mark.parametrize(("score", "name"), [(None, "suite.svg"), (3.0, "new/suite.svg")])
def test_the_suite_draws_a_game_with_no_score_and_makes_the_charts_folder(tmp_path, score, name):
    (tmp_path / "config.toml").write_text('env = "ALE/Boxing-v5"')
    (tmp_path / "summary.json").write_text(json.dumps({"score": score}))
    (tmp_path / "episodes.jsonl").write_text("" if score is None else json.dumps({"frames": 9, "score": score}) + "\n")
    suite.draw({"boxing": [tmp_path]}, 2_000_000, tmp_path / name)
    assert "boxing" in (tmp_path / name).read_text()


def test_the_suites_chart_has_the_published_scores_up_to_its_own_frames():
    assert suite.published_points("breakout", 5_000_000)["ppo"] == {2_000_000: 12.8, 4_000_000: 23.5}
