"""Whether a learner puts to work the actors that join it unannounced, and what that costs in lag.

    python benchmarks/fleet.py                      # actors are the limit
    python benchmarks/fleet.py --optim.passes 100   # the learner is

Real actors play an env that sleeps 2 ms a step, so that cores do not matter. One plays alone, eleven join, and they
leave again. Flags that it does not know go to `impala learner`.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from lib.common import (
    ROOT,
    actors_at_play,
    frame_rate,
    free_port,
    impala,
    make_parser,
    print_head,
    print_row,
    read_lines,
)
from lib.processes import kill_tree

from impala.system.processes import TOKEN_VARIABLE
from impala.wire.keys import new_token

SLEEPY_ENV = ["--env", "tests.toy_envs:Faulty", "--env-arg", "delay=0.002"]
JOINING_SECONDS = 180
SETTLING_SECONDS = 6


class Fleet:
    """A learner, and the hosts that are started for it. `stack` ends them all."""

    def __init__(self, stack: contextlib.ExitStack, flags: list[str]) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack = stack
        self._run = folder / "run"
        self._log = folder / "log"
        self._env = os.environ | {TOKEN_VARIABLE: new_token()}
        self._address = f"127.0.0.1:{free_port()}"
        own_flags = ["--listen", self._address, "--run", self._run, "--frames", "1B"]
        self._learner = self._start("learner", *own_flags, *SLEEPY_ENV, *flags)

    def add_host(self, actors: int) -> psutil.Popen:
        return self._start("actor", "--connect", self._address, "--procs", actors)

    def report(self, actors: int, seconds: float) -> float:
        """Wait until just so many actors play, then print a row and return its frames a second."""
        self._wait_for(actors)
        time.sleep(SETTLING_SECONDS)
        earlier = len(read_lines(self._run / "metrics.jsonl"))
        time.sleep(seconds)
        lines = read_lines(self._run / "metrics.jsonl")[max(0, earlier - 1) :]

        rate = frame_rate(lines[0], lines[-1])
        lag = statistics.fmean(line["lag"] for line in lines if "lag" in line)
        learner_wait = statistics.fmean(line["learner_wait"] for line in lines)
        print_row(actors, f"{rate:,.0f}", f"{lag:.1f}", f"{learner_wait:.0%}")
        return rate

    def _start(self, *arguments: object) -> psutil.Popen:
        with self._log.open("ab") as log:
            process = psutil.Popen(impala(*arguments), cwd=ROOT, env=self._env, stdout=log, stderr=log)
        self._stack.callback(kill_tree, process)
        return process

    def _wait_for(self, actors: int) -> None:
        deadline = time.monotonic() + JOINING_SECONDS
        while actors_at_play(self._run) != actors:
            if self._learner.poll() is not None:
                sys.exit(self._log.read_text())
            if time.monotonic() > deadline:
                sys.exit(f"{actors_at_play(self._run)} actors play, not {actors}")
            time.sleep(0.5)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--actors", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=30)
    options, flags = parser.parse_known_args()

    print_head("Actors", "Frames/s", "Lag", "The learner waits")
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, flags)
        fleet.add_host(1)
        alone = fleet.report(1, options.seconds)
        others = fleet.add_host(options.actors - 1)
        together = fleet.report(options.actors, options.seconds)
        others.terminate()
        fleet.report(1, options.seconds)
    print(f"\n{options.actors} actors give {together / alone:.1f} times the frames/s of one")


if __name__ == "__main__":
    main()
