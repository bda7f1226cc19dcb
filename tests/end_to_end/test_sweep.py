"""`impala sweep`, with real trials."""

import json
import tomllib
from pathlib import Path

from tests.builders import toy
from tests.end_to_end.harness import living, until


def trials(folder):
    return json.loads((folder / "sweep.json").read_text())["trials"] if (folder / "sweep.json").exists() else []


def test_a_killed_sweep_repeats_no_finished_trial_and_ranks_those_that_did_not_fail(python, tmp_path):
    flags = "--env", toy("Match"), "--frames", 3000, "--fleet.unroll", 16, "--run", (folder := tmp_path / "my sweep")
    flags += "--vary", "env_args.pay=1.0,1e30,2.0"
    first = python("-m", "impala", "sweep", *flags)
    done = until(lambda: [trial for trial in trials(folder) if trial["status"] == "finished"])
    started = first.children(recursive=True)
    first.kill()
    until(lambda: not living(started))
    log = Path(f"{done[0]['run']}.log").read_text()

    second = python("-m", "impala", "sweep", *flags)
    assert second.wait() == 0 and Path(f"{done[0]['run']}.log").read_text() == log
    assert [trial["status"] for trial in trials(folder)] == ["finished", "failed", "finished"]
    assert "NaN" in trials(folder)[1]["error"]
    assert next(line.split()[4] for line in second.log.splitlines() if line.startswith("   1")) == "env_args.pay=2.0"
    assert tomllib.loads((folder / "config.toml").read_text())["env_args"] == {"pay": 2.0}
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
