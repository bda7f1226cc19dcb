"""The frames/s that one, two and four learners take, with a sleep in the place of a GPU's update.

    python benchmarks/learners.py --pace 100k

Each learner decodes and stores recorded Pong unrolls from light actors, sleeps as long as a GPU of that pace would
work, and sums a gradient of the real size with the others. It takes the options of `impala train`.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import tomli_w
from learner import record
from processes import kill_tree

from impala.algorithms.impala import Impala
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.config.units import parse_count
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.wire.keys import TOKEN_VARIABLE, new_token

HERE = Path(__file__).parent
BATCH = 128  # For each learner.


class Sleeper(Impala):
    """Every rank builds the algorithm, which is how the stand-in reaches them all."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*parts)
        LocalLearner.update = sleep_and_sum


def sleep_and_sum(trainer: LocalLearner, batch: Batch, *_: float) -> Iterator[None]:
    time.sleep(batch.buffer.steps * len(batch.slots) * trainer.agent.spec.frame_skip / float(os.environ["PACE"]))
    trainer.step.pool.sum(trainer.step._gradients[0][0])
    return iter(())


def rate(learners: int, settings: dict, recording: Path, options: argparse.Namespace) -> float:
    folder, started = recording.parent, []
    run, log, config = (folder / f"{name}-{learners}" for name in ("run", "log", "config"))
    own = {"algo": "learners:Sleeper", "frames": "1000B", "fleet": {"batch": BATCH * learners}}
    config.write_text(tomli_w.dumps(merge(settings, own)))
    env = os.environ | {"PACE": str(options.pace), "PYTHONPATH": str(HERE), TOKEN_VARIABLE: new_token()}

    def start(*arguments: object) -> None:
        with log.open("ab") as file:
            started.append(psutil.Popen([sys.executable, *map(str, arguments)], env=env, stdout=file, stderr=file))

    def rows() -> list[dict]:
        if any(process.poll() is not None for process in started):
            sys.exit(log.read_text())
        time.sleep(0.5)
        metrics = run / "metrics.jsonl"
        return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

    try:
        start(
            "-m", "impala", "learner", "--listen=127.0.0.1:0", "--config", config, "--run", run, "--learners", learners
        )
        while not rows():
            pass
        start(HERE / "replay.py", re.search(r"--connect (\S+)", log.read_text())[1], recording, learners, 16, 0)
        time.sleep(options.warm_up)
        first = rows()[-1]
        time.sleep(options.seconds)
        last = rows()[-1]
        return (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])
    finally:
        for process in started:
            kill_tree(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--pace", type=parse_count, default=100_000, help="frames/s of one stand-in")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--warm-up", type=float, default=6)
    add_run_options(parser)
    options = parser.parse_args(namespace=argparse.Namespace(began=0.0))
    request = read_request(options)
    request = request._replace(settings=merge({"fleet": {"envs": 16}}, request.settings))
    print("| Learners | Frames/s | Of N times the first |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        record(request, recording := Path(folder, "unrolls"))
        each = None
        for count in options.counts:
            speed = rate(count, request.settings, recording, options)
            each = each or speed / count
            print(f"| {count} | {speed:,.0f} | {speed / count / each:.0%} |", flush=True)


if __name__ == "__main__":
    main()
