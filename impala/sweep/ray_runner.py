"""Runs a trial's process on a node of a Ray cluster. Import this only once `connect` has been called.

The trial's files travel to the node and back, so the nodes need share no disk.
"""

import contextlib
import io
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from impala.errors import UsageError
from impala.sweep.job import Job, Report, log_path, needs_gpu
from impala.sweep.runner import SAVING_SECONDS, LocalRunner

_FETCHING_SECONDS = 20.0  # For the files of a trial that was interrupted.
_ERROR_LENGTH = 500


def cluster_capacity(device: str) -> int:
    """Say how many trials the cluster can run at once. It is at least one, so that an autoscaler sees a demand."""
    return max(1, _count_places(device))


def check_cluster(device: str) -> None:
    """Refuse a sweep whose trials would wait for ever."""
    if needs_gpu(device) and not _count_places(device):
        remedy = "leave out --ray to share this machine's GPU, or use --device cpu"
        raise UsageError(f"with --device {device} a trial needs a GPU and a CPU, and no Ray node has both; {remedy}")


def _count_places(device: str) -> int:
    """Count the trials that fit on the living nodes. A trial's CPU and its GPU must be on the same node."""
    needs = ("CPU", "GPU") if needs_gpu(device) else ("CPU",)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(resources.get(need, 0) for need in needs)) for resources in nodes)


class RayRunner:
    """A `Runner` whose work is done by a `LocalRunner` on some node."""

    _job: Job

    def __init__(self, device: str) -> None:
        remote: Any = ray.remote(num_cpus=1, num_gpus=int(needs_gpu(device)))(_NodeRunner)
        self._node = remote.remote()
        self._latest = Report(is_over=True)
        self._has_answered = False
        self._next_report: Any = None

    def start(self, job: Job) -> None:
        self._job = job
        self._latest = Report()
        self._next_report = self._node.start.remote(job, _pack(job))

    def report(self) -> Report:
        ready, _ = ray.wait([self._next_report], timeout=0)
        if not ready:
            return self._latest
        try:
            self._latest = ray.get(self._next_report)
            self._has_answered = True
            if self._latest.is_over:
                _unpack(ray.get(self._node.files.remote()), self._job)
            else:
                self._next_report = self._node.report.remote()
        except RayError as error:
            reason = " ".join(str(error).split())[-_ERROR_LENGTH:]
            self._latest = self._latest._replace(is_over=True, is_paused=False, error=reason)
            self._job.run.parent.mkdir(exist_ok=True)
            with log_path(self._job.run).open("a", encoding="utf-8") as log:
                print(f"error: {reason}", file=log)
        return self._latest

    def stop(self) -> None:
        self._node.stop.remote()

    def close(self) -> None:
        if self._has_answered:  # Otherwise it may still be waiting for a place on the cluster.
            with contextlib.suppress(RayError):
                if not self._latest.is_over:
                    self._node.end_process.remote()
                    files = ray.get(self._node.files.remote(), timeout=SAVING_SECONDS + _FETCHING_SECONDS)
                    _unpack(files, self._job)
                ray.get(self._node.close.remote(), timeout=_FETCHING_SECONDS)
        ray.kill(self._node)


class _NodeRunner:
    """The Ray actor. It trains in a temporary folder on its node."""

    _job: Job

    def __init__(self) -> None:
        self._runner = LocalRunner()
        self._scratch = tempfile.TemporaryDirectory()

    def start(self, job: Job, files: bytes) -> Report:
        scratch = Path(self._scratch.name)
        adopt = scratch / "adopted.safetensors" if job.adopt else None
        self._job = job.model_copy(update={"run": scratch / "run", "adopt": adopt})
        _unpack(files, self._job)
        self._runner.start(self._job)
        return Report()

    def report(self) -> Report:
        return self._runner.report()

    def stop(self) -> None:
        self._runner.stop()

    def files(self) -> bytes:
        return _pack(self._job)

    def end_process(self) -> None:
        self._runner.close()

    def close(self) -> None:
        self._runner.close()
        self._scratch.cleanup()


def _files_of(job: Job) -> dict[str, Path]:
    """Name the job's files as they travel. The adopted checkpoint is last, so it goes only once the run is here."""
    files = {"run": job.run, "log": log_path(job.run)}
    if job.adopt:
        files["adopted"] = job.adopt
    return files


def _pack(job: Job) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in _files_of(job).items():
            if path.exists():
                archive.add(path, name)
    return buffer.getvalue()


def _unpack(packed: bytes, job: Job) -> None:
    """Replace the job's files with those that have arrived. None is touched until all of them are on disk."""
    arrived = job.run.with_name(f"{job.run.name}.arrived")
    shutil.rmtree(arrived, ignore_errors=True)
    arrived.mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(arrived, filter="data")
    for name, path in _files_of(job).items():
        if path.exists():
            path.rename(arrived / f"old-{name}")
        if (arrived / name).exists():
            (arrived / name).rename(path)
    shutil.rmtree(arrived)
