"""Short rehearsals of the benchmarks, which reach into the package. Their numbers are not judged here."""

import importlib
import json
import re

import gpu
import pytest
import suite
from gpu_parts import Job, read_test_report

from impala.config.layers import validate
from impala.config.schema import Config
from impala.envs.atari.ids import parse_atari_id
from tests.end_to_end.harness import FEW, ROOT

pytestmark = pytest.mark.extended

BENCHMARKS = ROOT / "benchmarks"
SMALL = ["--env", "CartPole-v1", *FEW]
FAST_CLOCK = {"IMPALA_TEST_CLOCK_SPEED": "8"}  # So that a few seconds give many reports.


def first_cells(command):
    """Wait for a script, and return the first cell of each row of its table."""
    assert command.wait() == 0
    return [line.split()[1] for line in command.log.splitlines() if line.startswith("| ")][1:]


def run_gpu_kit(monkeypatch, folder, parts, *flags):
    monkeypatch.setattr(gpu, "PARTS", parts)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--out", str(folder), *flags])
    return gpu.main(), json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py") if path.stem != "mario"))
def test_what_a_script_imports_is_there(name):
    assert callable(importlib.import_module(name).main)


def test_the_scale_benchmark_counts_the_turns_of_simulated_actors(python):
    flags = ["--fleets", "2x3", "--pace", "10k", "--seconds", 9, "--warm-up", 0]
    assert first_cells(python(BENCHMARKS / "scale.py", *flags, *SMALL, **FAST_CLOCK)) == ["6"]


def test_the_lag_benchmark_delays_the_weights(tmp_path):
    lag = importlib.import_module("lag")
    request = Job("", " ".join([*SMALL, "--frames", "500"]), "cpu", quick=True, limit=0).request()
    scores = [lag.train(request._replace(run=tmp_path / str(batches)), batches) for batches in (0, 8)]
    assert scores[0] != scores[1]
    assert lag.train(request._replace(run=tmp_path / "8"), 8) == scores[1]


def test_the_gpu_kit_rehearses_its_own_kinds_of_part(monkeypatch, tmp_path):
    parts = [part for part in gpu.PARTS if part.rehearsed and part.job != "tests"]
    assert {part.job for part in parts} == {part.job for part in gpu.PARTS} - {"tests"}
    code, results = run_gpu_kit(monkeypatch, tmp_path, parts, "--quick")
    assert {name: result for name, result in results.items() if result["status"] != "ok"} == {}
    assert code == 0

    by_job = {part.job: results[part.name] for part in parts}
    assert by_job["profile"]["top_kernels"]
    assert by_job["pong"]["frames"] >= 2000
    assert by_job["speed"]["stages"].keys() == {"wait", "decode", "copy", "gather", "step", "publish"}


def test_the_gpu_kit_reads_a_report_of_tests(tmp_path):
    report = tmp_path / "report.xml"
    cases = '<testcase name="a"/><testcase name="b"><skipped/></testcase><testcase name="c"><error/></testcase>'
    report.write_text(f"<testsuite>{cases}</testsuite>")
    result = read_test_report(report, exit_code=1)
    assert [result[key] for key in ("passed", "skipped", "failed", "status")] == [["a"], ["b"], ["c"], "failed"]


def test_every_part_of_the_gpu_kit_has_valid_flags():
    for part in gpu.PARTS:
        if part.job != "tests":
            validate(Config, Job(part.job, part.flags, "cpu", False, part.limit).request().settings)


def test_a_part_that_hangs_or_crashes_loses_no_other(monkeypatch, tmp_path):
    parts = [gpu.Part("hangs", "pong", limit=0.2), gpu.Part("crashes", "no_such_job", limit=100)]
    code, results = run_gpu_kit(monkeypatch, tmp_path, parts)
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
    assert capfd.readouterr().out.splitlines()[-1] == "| pole | 4k | 550 | 550 | 500 | yes |"


def test_the_suite_trains_any_game(python):
    flags = "--games BeamRider --frames 1k --serial --fleet.batch 1 --atari.screen-size 36 --atari.max-game-frames 400"
    assert first_cells(python(BENCHMARKS / "suite.py", *flags.split())) == ["beam_rider", "Capped", "Median", "IQM"]
