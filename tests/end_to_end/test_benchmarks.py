"""The benchmarks reach into the package, and must keep up with it. Their figures are not judged here."""

import json

import gpu
import suite
from gpu_parts import Job

from impala.config.layers import validate
from impala.config.schema import Config
from impala.envs.atari.ids import parse_atari_id
from tests.end_to_end.harness import ROOT


def test_the_learner_benchmark_trains_on_replayed_unrolls(python):
    flags = "--torsos none shallow --seconds 6 --warm-up 0 --atari.screen-size 36 --fleet.envs 2 --fleet.unroll 32"
    command = python(ROOT / "benchmarks/learner.py", *flags.split())
    assert command.wait() == 0
    assert [line.split()[1] for line in command.log.splitlines() if line.endswith("% |")] == ["none", "shallow"]


def test_the_gpu_kit_rehearses_every_kind_of_part(python, tmp_path):
    command = python(ROOT / "benchmarks/gpu.py", "--device", "cpu", "--quick", "--out", tmp_path / "out")
    code, results = command.wait(), json.loads((tmp_path / "out/results.json").read_text())
    assert {name: result for name, result in results.items() if result["status"] != "ok"} == {} and code == 0
    by_job = {part.job: results[part.name] for part in gpu.PARTS if part.name in results}
    assert by_job.keys() == {part.job for part in gpu.PARTS}
    assert by_job["tests"]["passed"] and by_job["profile"]["top_kernels"] and by_job["pong"]["frames"] >= 2000
    assert by_job["speed"]["stages"].keys() == {"wait", "decode", "copy", "gather", "step", "publish"}


def test_every_part_of_the_kit_has_valid_flags():
    for part in (part for part in gpu.PARTS if part.job != "tests"):
        validate(Config, Job(part.job, part.flags, "cpu", False, part.limit).request().settings)


def test_a_part_that_hangs_or_crashes_loses_no_other(monkeypatch, tmp_path):
    parts = [gpu.Part("hangs", "pong", limit=0.2), gpu.Part("crashes", "no_such_job", limit=100)]
    monkeypatch.setattr(gpu, "PARTS", parts)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--out", str(tmp_path)])
    assert gpu.main() == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert [result["status"] for result in results.values()] == ["timed out", "failed"]
    assert "no_such_job" in results["crashes"]["last_words"]


def test_the_suite_gives_the_published_agents_their_published_figures():
    ours = dict(zip(suite.SUITE, [7.6, 23.9, 2339, 400, 995, 943], strict=True))
    rows = {cells[0]: cells[1:] for line in suite.table(ours, 2_000_000) if (cells := line.strip("| ").split(" | "))}
    metrics = {agent: round(float(cell[:-1])) for agent, cell in zip(rows["Game"], rows["Capped mean"], strict=True)}
    assert metrics.items() >= {"impala-rl": 36, "ppo": 16, "iqn": 38, "dreamerv3": 51}.items()
    assert len({parse_atari_id(f"ALE/{game}-v5") for game in suite.games("all")} - {None}) == 57


def test_the_suite_trains_any_game_and_resumes(python, tmp_path):
    flags = "--games BeamRider --frames 1k --serial --fleet.batch 1 --atari.screen-size 36 --atari.max-game-frames 400"
    first = python(ROOT / "benchmarks/suite.py", *flags.split())
    assert first.wait() == 0 and "| beam_rider | " in first.log
    again = python(ROOT / "benchmarks/suite.py", *flags.split())
    assert again.wait() == 0 and "this run is finished" in again.log
    assert again.log.partition("| Game")[2] == first.log.partition("| Game")[2]
