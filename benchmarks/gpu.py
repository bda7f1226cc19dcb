"""What can be learned of a machine with a GPU, with no network, in parts that each take under nine minutes.

    python benchmarks/gpu.py --out results                # every part
    python benchmarks/gpu.py --out results tests learner  # only these
    python benchmarks/gpu.py --out results --device cpu --quick         # a rehearsal, whose numbers mean nothing
    python benchmarks/gpu.py --out results --device cpu --set-up-only   # shows that set-up fits, at full size

A part is a list of trials, each a process of its own with a time limit. DIR/results.json is rewritten after each, and
keeps what earlier commands found of other trials. DIR/log.txt has all that they printed. It exits 1 if one of this
command's trials failed or ran out of time. The tests need pytest and hypothesis.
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

QUICK_LIMIT = 180.0  # For each trial, because a rehearsal may share two slow cores.

GPU = "--preset gpu"
LSTM = "--model.core lstm"
GRAPH = "--optim.cuda-graph"
OVERLAP = "--fleet.overlap-copies"
TINY = "--atari.screen-size 36 --fleet.envs 2 --fleet.batch 2 --fleet.unroll 64"


class Trial(NamedTuple):
    name: str
    job: str  # A function of gpu_jobs.py.
    flags: str = ""
    limit: float = 50  # Seconds.
    is_quick: bool = False  # Whether --quick runs it.


MACHINE = Trial("machine", "describe", is_quick=True)
RECORDING = Trial("recording", "record", GPU, is_quick=True)  # No other trial has more envs, or longer unrolls.
NEEDS_RECORDING = ("speed", "profile")

PARTS = {
    "tests": [
        Trial("tests", "tests", "not graph and not overlap and not compile and not nccl", limit=180, is_quick=True),
        Trial("tests: graph", "tests", "graph", limit=120),
        Trial("tests: overlap", "tests", "overlap and not graph", limit=60),
        Trial("tests: nccl", "tests", "nccl", limit=90),
    ],
    "learner": [
        Trial("learner: defaults", "speed"),
        Trial("learner: gpu", "speed", GPU),
        Trial("learner: defaults, graph", "speed", GRAPH),
        Trial("learner: gpu, graph", "speed", f"{GPU} {GRAPH}"),
        Trial("learner: defaults, overlap", "speed", OVERLAP),
        Trial("learner: gpu, overlap", "speed", f"{GPU} {OVERLAP}"),
        Trial("learner: defaults, graph, overlap", "speed", f"{GRAPH} {OVERLAP}"),
        Trial("learner: gpu, graph, overlap", "speed", f"{GPU} {GRAPH} {OVERLAP}"),
    ],
    "pong": [
        Trial("pong", "pong", limit=150, is_quick=True),
        Trial("pong: graph, overlap", "pong", f"{GRAPH} {OVERLAP}", limit=150),
    ],
    "profile": [
        Trial("profile: defaults", "profile", is_quick=True),
        Trial("profile: gpu", "profile", GPU),
    ],
    "models": [
        Trial("learner: gpu, lstm", "speed", f"{GPU} {LSTM}", limit=75),
        Trial("learner: gpu, lstm, graph, overlap", "speed", f"{GPU} {LSTM} {GRAPH} {OVERLAP}", 75, is_quick=True),
        Trial("learner: gpu, nature", "speed", f"{GPU} --model.torso nature", limit=75),
        Trial("learner: gpu, deep", "speed", f"{GPU} --model.torso deep", limit=100),
        Trial("learner: gpu, fp32", "speed", f"{GPU} --model.precision fp32", limit=75),
    ],
    "compile": [
        Trial("tests: compile", "tests", "compile", limit=180),
        Trial("learner: gpu, compile", "speed", f"{GPU} --model.compile", limit=180),
    ],
}


def trials_of(parts: list[str], quick: bool = False) -> list[Trial]:
    """List what a command runs for these parts, with what they need first."""
    trials = [trial for part in dict.fromkeys(parts) for trial in PARTS[part] if trial.is_quick or not quick]
    if any(trial.job in NEEDS_RECORDING for trial in trials):
        trials.insert(0, RECORDING)
    return [MACHINE, *trials]


def run_trial(trial: Trial, options: argparse.Namespace, tape: Path, log: IO[bytes]) -> dict:
    flags = trial.flags
    if options.quick and trial.job not in ("describe", "tests"):
        flags += f" {TINY}"
    log.write(f"\n=== {trial.name}\n".encode())
    began = time.monotonic()
    log_start = log.tell()

    how = {"device": options.device, "quick": options.quick, "set_up_only": options.set_up_only}
    limit = QUICK_LIMIT if options.quick else trial.limit
    result = run_job({"job": trial.job, "flags": flags, "limit": limit, "tape": str(tape), **how}, log)
    if result["status"] in ("failed", "timed out"):
        printed = Path(log.name).read_bytes()[log_start:]
        result["last_words"] = printed[-2000:].decode(errors="replace")
    return result | how | {"flags": flags, "took": round(time.monotonic() - began, 1)}


def run_job(job: dict, log: IO[bytes]) -> dict:
    """Run gpu_jobs.py, and return its answer."""
    paths = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        process = psutil.Popen(
            python(BENCHMARKS / "gpu_jobs.py", "--job", json.dumps(job), "--answer", answer),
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
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    rehearsal = parser.add_mutually_exclusive_group()
    rehearsal.add_argument("--quick", action="store_true", help="run one trial of each kind, on tiny sizes")
    rehearsal.add_argument("--set-up-only", action="store_true", help="keep the sizes and limits, and hardly train")
    options = parser.parse_intermixed_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}; choose from {', '.join(PARTS)}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        results = read_json(options.out / "results.json") if (options.out / "results.json").exists() else {}
        log = (options.out / "log.txt").open("ab", buffering=0)
    except (OSError, ValueError) as error:
        parser.error(f"cannot keep the results in {options.out}: {error}")

    trials = trials_of(options.parts or list(PARTS), options.quick)
    results |= {trial.name: {"status": "not run"} for trial in trials}
    with log, tempfile.TemporaryDirectory() as scratch:
        for trial in trials:
            result = run_trial(trial, options, Path(scratch, "tape"), log)
            results[trial.name] = result
            write_results(results, options.out)
            summary = result.get("summary", "")
            print(f"{trial.name:36}{result['status']:10}{result['took']:4.0f} s  {summary}", flush=True)
            if trial is MACHINE and result["status"] != "ok":
                break
    return int(any(results[trial.name]["status"] not in ("ok", "skipped") for trial in trials))


if __name__ == "__main__":
    sys.exit(main())
