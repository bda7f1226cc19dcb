"""Whether a learner puts to work the actors that join it unannounced, and what that costs in lag.

    python benchmarks/fleet.py                      # actors are the limit
    python benchmarks/fleet.py --optim.passes 100   # the learner is

Real actors play an env that sleeps 2 ms a step, so that cores do not matter. One plays alone, eleven join, and they
leave again. Flags that it does not know go to `impala learner`.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import kill_tree

ROOT = Path(__file__).resolve().parents[1]
SETTLING_SECONDS = 6


def measure(run: Path, actors: int, seconds: float) -> dict[str, float]:
    def lines() -> list[dict]:
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]

    def playing() -> int:
        status = json.loads((run / "status.json").read_text()) if (run / "status.json").exists() else {"actors": []}
        return sum(actor["state"] in ("acting", "waiting") for actor in status["actors"])

    deadline = time.monotonic() + 180
    while playing() != actors:
        if time.monotonic() > deadline:
            sys.exit(f"{playing()} actors play, not {actors}")
        time.sleep(0.5)
    time.sleep(SETTLING_SECONDS)
    before = len(lines()) - 1
    time.sleep(seconds)
    first, *_, last = timed = lines()[before:]
    means = {key: statistics.fmean(line[key] for line in timed if key in line) for key in ("lag", "learner_wait")}
    return means | {"rate": (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--actors", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=30)
    options, flags = parser.parse_known_args()
    started = []

    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:

        def start(*arguments: object) -> psutil.Popen:
            command = [sys.executable, "-m", "impala", *map(str, arguments)]
            started.append(psutil.Popen(command, cwd=ROOT, stdout=output, stderr=output))
            return started[-1]

        def report(actors: int) -> float:
            got = measure(run, actors, options.seconds)
            print(f"| {actors} | {got['rate']:,.0f} | {got['lag']:.1f} | {got['learner_wait']:.0%} |", flush=True)
            return got["rate"]

        run, env = Path(folder, "run"), ["--env", "tests.toy_envs:Faulty", "--env-arg", "delay=0.002"]
        try:
            learner = start("learner", "--listen", "127.0.0.1:0", "--run", run, "--frames", "1B", *env, *flags)
            while not (address := re.search(r"--connect (\S+)", log.read_text())):
                if learner.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.5)
            print("| Actors | Frames/s | Lag | The learner waits |\n|---|---|---|---|")
            start("actor", "--connect", address[1])
            alone = report(1)
            more = start("actor", "--connect", address[1], "--procs", options.actors - 1)
            together = report(options.actors)
            more.terminate()
            report(1)
            print(f"\n{options.actors} actors give {together / alone:.1f} times the frames/s of one")
        finally:
            for process in started:
                kill_tree(process)


if __name__ == "__main__":
    main()
