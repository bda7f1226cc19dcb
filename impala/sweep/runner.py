"""One trial's process: an `impala train --serial`, here or on a Ray node."""

import contextlib
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from impala.checkpoints.folder import RunFolder
from impala.system.processes import Child

_SAVING_SECONDS = 40.0


class News(NamedTuple):
    frames: int = 0
    score: float | None = None
    code: int | None = None  # Once it has ended.


class Runner:
    def __init__(self, config: str, device: str, run: str | None) -> None:
        """With no `run`, it trains in a temporary folder."""
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = RunFolder(Path(run) if run else Path(self._scratch.name, "run"))
        self._log = Path(f"{self._folder.path}.log")
        self._log.parent.mkdir(exist_ok=True)
        (asked := Path(self._scratch.name, "asked.toml")).write_text(config, "utf-8")
        flags = "--serial", f"--config={asked}", f"--device={device}", f"--run={self._folder.path}"
        with self._log.open("ab") as log:
            self._child = Child(["impala", "train", *flags], stdout=log.fileno(), stderr=log.fileno())

    def news(self) -> News:
        code = self._child.exit_code()
        with contextlib.suppress(OSError, ValueError):
            status = json.loads(self._folder.status.read_bytes())
            return News(status["frames"], status["score"], code)
        return News(code=code)

    def stop(self) -> None:
        """It saves, and then ends."""
        self._child.terminate()

    def close(self) -> None:
        self._child.close(grace=_SAVING_SECONDS)
        self._scratch.cleanup()

    def packed(self) -> bytes:
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for path, name in ((self._folder.path, "run"), (self._log, "run.log")):
                archive.add(path, name) if path.exists() else None
        return buffer.getvalue()


class RayRunner:
    """Its folder comes here when it ends, so the nodes need share no disk."""

    def __init__(self, config: str, device: str, run: str) -> None:
        import ray

        self._run, self._last = Path(run), News()
        remote: Any = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"))(Runner)
        self._actor = remote.remote(config, device, None)
        self._asked = self._actor.news.remote()

    def news(self) -> News:
        import ray

        if self._last.code is None and ray.wait([self._asked], timeout=0)[0]:
            try:
                self._last, self._asked = ray.get(self._asked), self._actor.news.remote()
                if self._last.code is not None:
                    self._unpack(ray.get(self._actor.packed.remote()))
            except ray.exceptions.RayError as error:
                self._run.parent.mkdir(exist_ok=True)
                Path(f"{self._run}.log").write_text(" ".join(str(error).split())[-500:] + "\n", "utf-8")
                self._last = self._last._replace(code=1)
        return self._last

    def stop(self) -> None:
        self._actor.stop.remote()

    def close(self) -> None:
        import ray

        if self._last.code is not None:
            ray.wait([self._actor.close.remote()], timeout=5)
        ray.kill(self._actor)

    def _unpack(self, packed: bytes) -> None:
        shutil.rmtree(self._run, ignore_errors=True)  # Of an attempt that failed.
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                member.name = self._run.name + member.name.removeprefix("run")
                archive.extract(member, self._run.parent, filter="data")
