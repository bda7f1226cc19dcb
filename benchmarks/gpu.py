"""All that one command can learn of a machine with a GPU, in under nine minutes and with no network.

    python benchmarks/gpu.py --out results
    python benchmarks/gpu.py --device cpu --quick --out results   # a rehearsal, whose numbers mean nothing

Each part is a process of its own with a time limit, and the most telling come first. DIR/results.json is rewritten
after each, and DIR/log.txt has all that they printed. It exits 1 if a part failed or found no time. The tests need
pytest and hypothesis.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, NamedTuple

import psutil
from lib.common import BENCHMARKS, ROOT, make_parser, python, read_json
from lib.processes import kill_tree

BUDGET = 525.0  # Seconds in all.
REHEARSAL_LIMIT = 180.0  # For each part, for a rehearsal may share two slow cores.

GPU = "--preset gpu"
LSTM = "--model.core lstm"
GRAPH = "--optim.cuda-graph"
OVERLAP = "--fleet.overlap-copies"
TINY = "--atari.screen-size 36 --fleet.envs 2 --fleet.batch 2 --fleet.unroll 64"


class Part(NamedTuple):
    name: str
    job: str  # A function of gpu_parts.py.
    flags: str = ""
    limit: float = 30  # Seconds.
    rehearsed: bool = False


PARTS = [
    Part("machine", "describe", rehearsed=True),
    Part("tests", "tests", "not graph and not overlap and not compile and not nccl", limit=90, rehearsed=True),
    Part("learner: defaults", "speed"),
    Part("learner: gpu", "speed", GPU),
    Part("tests: graph", "tests", "graph", limit=60),
    Part("tests: overlap", "tests", "overlap and not graph", limit=45),
    Part("learner: defaults, graph", "speed", GRAPH),
    Part("learner: gpu, graph, overlap", "speed", f"{GPU} {GRAPH} {OVERLAP}"),
    Part("pong", "pong", limit=90, rehearsed=True),
    Part("profile: defaults", "profile", rehearsed=True),
    Part("profile: gpu", "profile", GPU),
    Part("pong: graph, overlap", "pong", f"{GRAPH} {OVERLAP}", limit=90),
    Part("tests: nccl", "tests", "nccl", limit=60),
    Part("learner: defaults, overlap", "speed", OVERLAP),
    Part("learner: defaults, graph, overlap", "speed", f"{GRAPH} {OVERLAP}"),
    Part("learner: gpu, graph", "speed", f"{GPU} {GRAPH}"),
    Part("learner: gpu, overlap", "speed", f"{GPU} {OVERLAP}"),
    Part("learner: gpu, lstm", "speed", f"{GPU} {LSTM}"),
    Part("learner: gpu, lstm, graph, overlap", "speed", f"{GPU} {LSTM} {GRAPH} {OVERLAP}", rehearsed=True),
    Part("learner: gpu, nature", "speed", f"{GPU} --model.torso nature"),
    Part("learner: gpu, deep", "speed", f"{GPU} --model.torso deep"),
    Part("learner: gpu, fp32", "speed", f"{GPU} --model.precision fp32"),
    Part("learner: gpu, compile", "speed", f"{GPU} --model.compile", limit=90),
]


def run_part(part: Part, options: argparse.Namespace, limit: float, log: IO[bytes]) -> dict:
    flags = part.flags
    if options.quick and part.job not in ("describe", "tests"):
        flags += f" {TINY}"
    log.write(f"\n=== {part.name}\n".encode())
    began = time.monotonic()
    log_start = log.tell()

    job = {"job": part.job, "flags": flags, "device": options.device, "quick": options.quick, "limit": limit}
    result = run_job(job, log)
    if result["status"] in ("failed", "timed out"):
        printed = Path(log.name).read_bytes()[log_start:]
        result["last_words"] = printed[-2000:].decode(errors="replace")
    return result | {"flags": flags, "took": round(time.monotonic() - began, 1)}


def run_job(job: dict, log: IO[bytes]) -> dict:
    """Run gpu_parts.py, and return its answer."""
    paths = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        process = psutil.Popen(
            python(BENCHMARKS / "gpu_parts.py", "--job", json.dumps(job), "--answer", answer),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            code = process.wait(job["limit"])
        except psutil.TimeoutExpired:
            return {"status": "timed out"}
        finally:
            kill_tree(process)
        if not answer.exists():
            return {"status": "failed", "exit_code": int(code)}
        return read_json(answer)


def write_results(results: dict, folder: Path) -> None:
    partial = folder / "results.partial"
    partial.write_text(json.dumps(results, indent=2) + "\n")
    partial.replace(folder / "results.json")


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="run one part of each kind, on tiny sizes")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        log = (options.out / "log.txt").open("wb", buffering=0)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")

    parts = [part for part in PARTS if part.rehearsed or not options.quick]
    results = {part.name: {"status": "not run"} for part in parts}
    deadline = time.monotonic() + BUDGET
    with log:
        for part in parts:
            limit = REHEARSAL_LIMIT if options.quick else min(part.limit, deadline - time.monotonic())
            if limit < part.limit / 2:
                continue
            result = run_part(part, options, limit, log)
            results[part.name] = result
            write_results(results, options.out)
            print(f"{part.name:36}{result['status']:10}{result.get('summary', '')}", flush=True)
            if part.job == "describe" and result["status"] == "failed":
                break
    left_out = [name for name, result in results.items() if result["status"] == "not run"]
    if left_out:
        print(f"not run: {'; '.join(left_out)}")
    return int(any(result["status"] not in ("ok", "skipped") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
