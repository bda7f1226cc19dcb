import json
import subprocess
import sys
import time

import pytest

from impala.stats import ActorStatus, Status

ADVICE = "add more actors"


@pytest.fixture
def write_status(tmp_path):
    def write(**changes):
        actor = ActorStatus(name="box-0", alive=True, state="acting", frames_per_second=1234, score=7.5, restarts=2)
        status = Status(
            time=time.time(),
            state="running",
            frames=50_000,
            frames_per_second=1234,
            lag=1.5,
            score=7.5,
            actors=[actor],
            advice=ADVICE,
        )
        (tmp_path / "status.json").write_text(status.model_copy(update=changes).model_dump_json())

    return write


def test_a_running_run_has_rates_and_advice(cli, write_status):
    write_status()
    _, out, _ = cli("status", ".")
    assert out.startswith("running: 50k frames, 1,234 frames/s, score 7.5\n")
    assert f"bottleneck: actors; {ADVICE}" in out


@pytest.mark.parametrize("state", ["finished", "solved", "stopped", "interrupted", "failed"])
def test_a_run_that_has_ended_says_why_and_has_no_rates_or_advice(cli, write_status, state):
    write_status(state=state, reason="its time ran out", time=0)
    _, out, _ = cli("status", ".")
    first, _, actor = out.splitlines()
    assert first == f"{state}: 50k frames, score 7.5; its time ran out"
    assert actor.split() == ["box-0", "7.5", "2"]

    status = json.loads(cli("status", ".", "--json")[1])
    assert status["frames_per_second"] == 0
    assert status["advice"] == ""
    assert status["actors"][0].items() >= {"alive": False, "state": "gone", "frames_per_second": 0}.items()


def test_a_run_that_has_stopped_reporting_is_not_shown_as_running(cli, write_status):
    write_status(time=time.time() - 3600)
    _, out, _ = cli("status", ".")
    assert out.startswith("not responding: 50k frames, score 7.5; it last reported 1h00m ago")
    assert "frames/s" not in out


def test_a_success_rate_is_shown_even_if_it_is_zero(cli, write_status):
    write_status(success_rate=0.0)
    assert "score 7.5, success rate 0%\n" in cli("status", ".")[1]


def test_before_the_first_batch_the_steps_played_are_shown(cli, write_status):
    write_status(frames=0, frames_per_second=0.0, score=None, steps_played=340)
    assert cli("status", ".")[1].startswith("running: 340 steps played")


def test_a_large_fleet_fits_a_screen_with_those_in_trouble_first(cli, write_status):
    actors = [ActorStatus(name=f"box-{n}", alive=True, state="waiting") for n in range(999)]
    actors.append(ActorStatus(name="box-999", alive=True, state="stalled"))
    write_status(actors=actors)
    lines = cli("status", ".")[1].splitlines()
    assert len(lines) < 50
    assert lines[2].split()[:2] == ["box-999", "stalled"]
    assert "1000 actors in all: 999 waiting, 1 stalled; --json lists each" in lines


def test_status_does_not_import_torch(write_status, tmp_path):
    write_status()
    script = "import sys, impala.cli; sys.exit(impala.cli.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "status", tmp_path], check=True)
