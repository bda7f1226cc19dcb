"""The frames/s that one, two and four learners take, with a sleep in the place of a GPU's update.

    python benchmarks/learners.py --pace 100k

Each learner decodes and stores recorded Pong unrolls from light actors, sleeps as long as a GPU of that pace would
work, and sums a gradient of the real size with the others. It takes the options of `impala train`.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
import tomli_w
from lib.common import BENCHMARKS, frame_rate, free_port, impala, make_parser, print_head, print_row, read_lines
from lib.processes import kill_tree
from lib.simulated import Swarm, recorded_unrolls

from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.config.units import parse_count
from impala.system.processes import TOKEN_VARIABLE
from impala.wire.keys import new_token

BATCH = 128  # For each learner.
ACTORS = 16  # For each learner.


def measure_rate(learners: int, settings: dict, recording: Path, options: argparse.Namespace) -> float:
    run = recording.with_name(f"run-{learners}")
    log = run.with_suffix(".log")
    config = run.with_suffix(".toml")
    own = {"algo": "lib.sleeping_ranks:Impala", "frames": "1000B", "fleet": {"batch": BATCH * learners}}
    config.write_text(tomli_w.dumps(merge(settings, own)))
    env = os.environ | {"PACE": str(options.pace), "PYTHONPATH": str(BENCHMARKS), TOKEN_VARIABLE: new_token()}
    address = f"127.0.0.1:{free_port()}"
    commands = [
        impala("learner", "--listen", address, "--config", config, "--run", run, "--learners", learners),
        Swarm(learners, ACTORS).command(address, recording),
    ]

    with contextlib.ExitStack() as stack, log.open("wb") as output:
        started = []
        for command in commands:
            started.append(psutil.Popen(command, env=env, stdout=output, stderr=output))
            stack.callback(kill_tree, started[-1])

        def lines_after(seconds: float) -> list[dict]:
            time.sleep(seconds)
            if any(process.poll() is not None for process in started):
                sys.exit(log.read_text())
            return read_lines(run / "metrics.jsonl")

        while not lines_after(0.5):
            pass
        first = lines_after(options.warm_up)[-1]
        last = lines_after(options.seconds)[-1]
    return frame_rate(first, last)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--pace", type=parse_count, default=100_000, help="frames/s of one stand-in")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--warm-up", type=float, default=6)
    add_run_options(parser)
    options = parser.parse_args()
    request = read_request(options)
    request = request._replace(settings=merge({"fleet": {"envs": 16}}, request.settings))

    print_head("Learners", "Frames/s", "Of N times the first")
    rates_of_one = []
    with recorded_unrolls(request) as recording:
        for count in options.counts:
            rate = measure_rate(count, request.settings, recording, options)
            rates_of_one.append(rate / count)
            print_row(count, f"{rate:,.0f}", f"{rates_of_one[-1] / rates_of_one[0]:.0%}")


if __name__ == "__main__":
    main()
