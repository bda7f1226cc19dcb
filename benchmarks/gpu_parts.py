"""The jobs of gpu.py, which runs each in a process of its own. Each returns its figures and a summary."""

import argparse
import json
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from impala.system.startup import importing

with importing():
    import numpy as np
    import psutil
    import torch
    from learner import Swarm, measure, record

    from impala.build.factories import make_actor, make_learner, make_loader
    from impala.build.resolve import resolve
    from impala.cli.run_options import add_run_options, read_request
    from impala.config.defaults import merge
    from impala.errors import UsageError
    from impala.launch.learner import train_with_actors
    from impala.launch.session import Request
    from impala.learner.data.buffer import Batch
    from impala.system import machine

TOP_KERNELS = 20
PROFILED_UPDATES = 3


class Job(NamedTuple):
    job: str
    flags: str
    device: str
    quick: bool
    limit: float  # Seconds.

    def request(self) -> Request:
        parser = argparse.ArgumentParser()
        add_run_options(parser)
        arguments = ["--device", self.device, *shlex.split(self.flags)]
        return read_request(parser.parse_args(arguments, argparse.Namespace(began=time.monotonic())))


def describe(job: Job) -> dict:
    facts = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    facts |= {"cpu": machine.cpu_name(), "cores": machine.cores(), "memory": psutil.virtual_memory().total}
    facts["cards"] = [card._asdict() for card in machine.nvidia_cards()]
    try:
        device = resolve({}, job.device).device
    except UsageError as error:
        return facts | {"status": "failed", "summary": str(error)}
    name = torch.cuda.get_device_name() if device.type == "cuda" else facts["cpu"]
    return facts | {"summary": f"{name}, {facts['cores']} cores, torch {torch.__version__}"}


def tests(job: Job) -> dict:
    """The flags choose among the CUDA tests. In a rehearsal the CPU stands in, and one setting for all."""
    chosen = f"({job.flags}) and (defaults or moves)" if job.quick else job.flags
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        flags = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}", "-k", chosen]
        command = [sys.executable, "-m", "pytest", "tests/end_to_end/test_gpu.py", *flags]
        env = os.environ | {"IMPALA_TEST_DEVICE": job.device}
        code = subprocess.run(command, cwd=Path(__file__).parents[1], env=env).returncode
        cases = list(ElementTree.parse(report).iter("testcase"))
    outcomes = {"passed": [], "failed": [], "skipped": []}
    for case in cases:
        marks = {child.tag for child in case}
        outcome = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        outcomes[outcome].append(case.get("name"))
    status = "failed" if code else "ok" if outcomes["passed"] else "skipped"
    return outcomes | {"status": status, "summary": ", ".join(f"{len(v)} {k}" for k, v in outcomes.items())}


def speed(job: Job) -> dict:
    request, warm_up = job.request(), 2.0
    if "--model.compile" in job.flags:
        if not shutil.which(os.environ.get("CXX", "g++")):
            return {"status": "skipped", "summary": "there is no C++ compiler"}
        warm_up = 10.0  # It compiles in the lone update, and then finds that in torch's cache.
    _lone_update(request)()  # CUDA's start and the loading of its kernels could use up the whole trial.
    with tempfile.TemporaryDirectory() as folder:
        record(request, recording := Path(folder, "unrolls"))
        result = measure(request, recording, Swarm(actors=32), seconds=10 if job.quick else 5, warm_up=warm_up)
    timer = {key.removeprefix("time/"): round(result.mean(key), 3) for key in result.lines[-1] if "time/" in key}
    summary = f"{result.rate:,.0f} frames/s; " + ", ".join(f"{name} {share:.0%}" for name, share in timer.items())
    return {"frames_per_second": result.rate, "lag": result.mean("lag"), "stages": timer, "summary": summary}


def _lone_update(request: Request) -> Callable[[], None]:
    config, spec, device = plan = resolve(request.settings, request.device)
    trainer, parts = make_learner(*plan), make_actor(config, spec, seed=1)
    torch.set_num_threads(plan.threads)
    list(parts.actor.play())
    buffer = make_loader(config, trainer, device).buffer
    claims = [buffer.claim() for _ in range(math.ceil(config.fleet.batch / config.fleet.envs))]
    for slots in claims:
        buffer.write(slots, parts.actor.buffer)
    batch = Batch(buffer, np.concatenate(claims)[: config.fleet.batch])

    def update() -> None:
        list(trainer.update(batch, 0))
        trainer.metrics()  # Which waits for the device.

    return update


def profile(job: Job) -> dict:
    """Where a lone update's time goes on the device. `speed` has the time of the stages around it."""
    update = _lone_update(job.request())
    update()
    with torch.profiler.profile() as profiler:
        for _ in range(PROFILED_UPDATES):
            update()
    began = time.perf_counter()
    update()
    wall = 1000 * (time.perf_counter() - began)

    on_gpu = job.device == "cuda"
    events = [event for event in profiler.key_averages() if (event.device_type.name == "CUDA") == on_gpu]
    kernels = [
        {
            "name": event.key[:160],
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000 / PROFILED_UPDATES,
            "calls": event.count / PROFILED_UPDATES,
        }
        for event in events
    ]
    busy, calls = (sum(kernel[key] for kernel in kernels) for key in ("ms", "calls"))
    return {
        "update_ms": wall,
        "kernel_ms": busy,
        "calls": calls,
        "top_kernels": sorted(kernels, key=lambda kernel: -kernel["ms"])[:TOP_KERNELS],
        "summary": f"an update takes {wall:.1f} ms, and its {calls:,.0f} kernels {busy:.1f} ms",
    }


def pong(job: Job) -> dict:
    request = job.request()
    goal = {"frames": 2000} if job.quick else {"stop_at_score": 18, "max_time": job.limit - 12}
    with tempfile.TemporaryDirectory() as folder:
        request = request._replace(settings=merge(request.settings, goal), run=Path(folder))
        summary = train_with_actors(request, "auto", serial=False)
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    metrics = {name: summary[name] for name in ("score", "frames", "seconds")}
    won, score = summary["status"] == "solved", "none" if summary["score"] is None else f"{summary['score']:+.1f}"
    text = f"{'won' if won else 'not won'}: {score} after {summary['frames']:,} frames, {summary['seconds']:.0f} s"
    return metrics | {"won": won, "metrics": lines[len(lines) // 2], "summary": text}


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text(json.dumps({"status": "ok"} | globals()[asked.job](asked)))
