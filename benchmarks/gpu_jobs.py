"""The jobs of gpu.py, which runs each in a process of its own. Each returns its measurements and a summary."""

import argparse
import json
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from lib.common import ROOT, make_parser, python, read_lines

from impala.system.startup import importing

STARTED = time.monotonic()

with importing():
    import msgpack
    import numpy as np
    import psutil
    import torch
    from lib.simulated import Swarm, measure, recorded_unrolls
    from lib.tape import record_tape

    from impala.build.factories import make_loader
    from impala.build.resolve import resolve
    from impala.cli.run_options import add_run_options, read_request
    from impala.config.defaults import merge
    from impala.errors import UsageError
    from impala.launch.learner import train_with_actors
    from impala.launch.session import Request
    from impala.learner.data.buffer import Batch
    from impala.learner.learner import make_learner
    from impala.learner.timing import StageTimer
    from impala.stats import Progress
    from impala.system import machine

TOP_KERNELS = 20
PROFILED_UPDATES = 3
MEASURED_SECONDS = 6
IDLE_PACE = 100_000  # The frames a second of the sleep that stands in for an update, when only set-up is rehearsed.


class Job(NamedTuple):
    job: str
    flags: str
    device: str
    limit: float  # Seconds.
    tape: str = ""  # The file that `record` writes, and the later jobs read.
    quick: bool = False
    set_up_only: bool = False

    def run(self) -> dict:
        return {"status": "ok"} | JOBS[self.job](self)

    def request(self) -> Request:
        parser = argparse.ArgumentParser()
        add_run_options(parser)
        arguments = ["--device", self.device, *shlex.split(self.flags)]
        return read_request(parser.parse_args(arguments, argparse.Namespace(began=time.monotonic())))


def describe(job: Job) -> dict:
    facts = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cpu": machine.cpu_name(),
        "cores": machine.cores(),
        "memory": psutil.virtual_memory().total,
    }
    try:
        device = resolve({}, job.device).device
    except UsageError as error:
        return facts | {"status": "failed", "summary": str(error)}
    name = facts["cpu"]
    if device.type == "cuda":
        name = torch.cuda.get_device_name()
        facts["cards"] = [str(torch.cuda.get_device_properties(index)) for index in range(torch.cuda.device_count())]
    return facts | {"summary": f"{name}, {facts['cores']} cores, torch {torch.__version__}"}


def record(job: Job) -> dict:
    steps = record_tape(resolve(job.request().settings, "cpu"), Path(job.tape))
    return {"summary": f"{steps:,} steps"}


def tests(job: Job) -> dict:
    """Run the CUDA tests that the flags choose. A quick rehearsal runs only a few of them."""
    if job.set_up_only:
        return {"status": "skipped", "summary": "tests have no set-up apart"}
    chosen = f"({job.flags}) and (defaults or moves)" if job.quick else job.flags
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        flags = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}", "-k", chosen]
        command = python("-m", "pytest", "tests/end_to_end/test_gpu.py", *flags)
        code = subprocess.run(command, cwd=ROOT, env=os.environ | {"IMPALA_TEST_DEVICE": job.device}).returncode
        return read_test_report(report, code)


def read_test_report(report: Path, exit_code: int) -> dict:
    outcomes = {"passed": [], "failed": [], "skipped": []}
    for case in ElementTree.parse(report).iter("testcase"):
        marks = {child.tag for child in case}
        if marks & {"failure", "error"}:
            outcomes["failed"].append(case.get("name"))
        elif "skipped" in marks:
            outcomes["skipped"].append(case.get("name"))
        else:
            outcomes["passed"].append(case.get("name"))

    status = "ok" if outcomes["passed"] else "skipped"
    if exit_code:
        status = "failed"
    summary = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items())
    return outcomes | {"status": status, "summary": summary}


def speed(job: Job) -> dict:
    request = job.request()
    warm_up = 0.0 if job.quick else 4.0
    if "--model.compile" in job.flags:
        if not shutil.which(os.environ.get("CXX", "g++")):
            return {"status": "skipped", "summary": "there is no C++ compiler"}
        warm_up = 10.0  # It compiles in the lone update, and then finds that in torch's cache.
    with recorded_unrolls(request, Path(job.tape)) as recording:
        update = _lone_update(request, recording)
        set_up = _age()
        if job.set_up_only:
            del update
            measure(request, recording, Swarm(actors=32), MEASURED_SECONDS, warm_up, IDLE_PACE)
            return _only(set_up)
        update()  # Otherwise starting CUDA and loading its kernels could take all the time that is measured.
        del update  # Its buffer would take memory from the learner that is measured.
        result = measure(request, recording, Swarm(actors=32), 1 if job.quick else MEASURED_SECONDS, warm_up)

    stages = {}
    for key in result.lines[-1]:
        if key.startswith("time/"):
            stages[key.removeprefix("time/")] = round(result.mean(key), 3)
    shares = ", ".join(f"{name} {share:.0%}" for name, share in stages.items())
    return {
        "frames_per_second": result.rate,
        "lag": result.mean("lag"),
        "stages": stages,
        "set_up": set_up,
        "summary": f"{result.rate:,.0f} frames/s; {shares}",
    }


def profile(job: Job) -> dict:
    """Find where a lone update's time goes on the device. `speed` has the time of the stages around it."""
    request = job.request()
    with recorded_unrolls(request, Path(job.tape)) as recording:
        update = _lone_update(request, recording)
    if job.set_up_only:
        return _only(_age())
    update()
    with torch.profiler.profile() as profiler:
        for _ in range(PROFILED_UPDATES):
            update()
    began = time.perf_counter()
    update()
    update_ms = 1000 * (time.perf_counter() - began)

    kernels = _kernels(profiler, on_gpu=job.device == "cuda")
    kernel_ms = sum(kernel["ms"] for kernel in kernels)
    calls = sum(kernel["calls"] for kernel in kernels)
    return {
        "update_ms": update_ms,
        "kernel_ms": kernel_ms,
        "calls": calls,
        "top_kernels": kernels[:TOP_KERNELS],
        "summary": f"an update takes {update_ms:.1f} ms, and its {calls:,.0f} kernels {kernel_ms:.1f} ms",
    }


def pong(job: Job) -> dict:
    request = job.request()
    goal = {"stop_at_score": 18, "max_time": job.limit - 30}  # The rest is for imports and the last evaluations.
    if job.quick or job.set_up_only:
        goal = {"frames": 2000}
    with tempfile.TemporaryDirectory() as folder:
        request = request._replace(settings=merge(request.settings, goal), run=Path(folder))
        summary = train_with_actors(request, "auto", serial=False)
        lines = read_lines(Path(folder, "metrics.jsonl"))
    if job.set_up_only:
        return _only(_age())

    won = summary["status"] == "solved"
    verdict = "won" if won else "not won"
    score = "none" if summary["score"] is None else f"{summary['score']:+.1f}"
    return {
        "score": summary["score"],
        "frames": summary["frames"],
        "seconds": summary["seconds"],
        "won": won,
        "metrics": lines[len(lines) // 2],
        "summary": f"{verdict}: {score} after {summary['frames']:,} frames, {summary['seconds']:.0f} s",
    }


def _age() -> float:
    """Return the seconds since this process began its imports."""
    return round(time.monotonic() - STARTED, 1)


def _only(set_up: float) -> dict:
    return {"set_up": set_up, "summary": f"set up in {set_up} s"}


def _lone_update(request: Request, recording: Path) -> Callable[[], None]:
    """Return a function that trains on one batch, with no feed and no run around it."""
    plan = resolve(request.settings, request.device)
    config = plan.config
    timer = StageTimer()
    learner = make_learner(config, plan.spec, plan.device, timer=timer)
    loader = make_loader(config, learner.agent, plan.device, timer)
    torch.set_num_threads(plan.threads)

    signature, payloads = msgpack.unpackb(recording.read_bytes())
    claims = [loader.buffer.claim() for _ in range(math.ceil(config.fleet.batch / config.fleet.envs))]
    for slots in claims:
        loader.load(slots, signature, payloads[-1])
    batch = Batch(loader.buffer, np.concatenate(claims)[: config.fleet.batch])

    def update() -> None:
        learner.update(batch, Progress()).means()  # Reading the metrics waits for the device.

    return update


def _kernels(profiler: torch.profiler.profile, on_gpu: bool) -> list[dict]:
    """List the time and the calls of each kernel in one update, the slowest first."""
    kernels = []
    for event in profiler.key_averages():
        if (event.device_type.name == "CUDA") != on_gpu:
            continue
        microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        milliseconds = microseconds / 1000 / PROFILED_UPDATES
        kernels.append({"name": event.key[:160], "ms": milliseconds, "calls": event.count / PROFILED_UPDATES})
    return sorted(kernels, key=lambda kernel: kernel["ms"], reverse=True)


JOBS = {"describe": describe, "record": record, "tests": tests, "speed": speed, "profile": profile, "pong": pong}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--job", type=json.loads, required=True, help="the fields of a Job, as JSON")
    parser.add_argument("--answer", type=Path, required=True, help="the file for the result")
    options = parser.parse_args()
    options.answer.write_text(json.dumps(Job(**options.job).run()))


if __name__ == "__main__":
    main()
