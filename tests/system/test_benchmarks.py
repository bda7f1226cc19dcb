"""The benchmarks reach into the package, and must keep up with it. Their figures are not judged here."""

from tests.system.harness import ROOT


def test_the_learner_benchmark_trains_on_replayed_unrolls(python):
    flags = "--torsos none shallow --seconds 9 --warm-up 0 --atari.screen-size 36 --fleet.envs 2 --fleet.unroll 32"
    command = python(ROOT / "benchmarks/learner.py", *flags.split())
    assert command.wait(120) == 0
    assert [line.split()[1] for line in command.log.splitlines() if line.endswith("% |")] == ["none", "shallow"]
