"""The run folder: its paths, its lock, and writing to it safely."""

import contextlib
import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from impala.errors import RunError, UsageError
from impala.text import safe_name


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.episodes = path / "episodes.jsonl"
        self.summary = path / "summary.json"
        self.status = path / "status.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.evaluations = path / "evaluations.jsonl"
        self.passed = path / "passed.safetensors"
        self.videos = path / "videos"
        self._lock: IO[bytes] | None = None

    @classmethod
    def fresh(cls, env: str) -> Self:
        """Make a folder under runs/ that no other run has."""
        stem = f"{safe_name(env)}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            path = Path("runs", stem if number == 1 else f"{stem}-{number}")
            try:
                path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.lexists(path):
                    raise UsageError(f"cannot create {path}: {error.strerror}; choose a folder with --run") from None
        return cls(path)

    def claim(self) -> None:
        """Create the folder if need be, and lock it until `release` or the end of this process."""
        if self._lock is not None:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("ab")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another learner is using {self.path}; stop it, or choose another --run") from None
        except OSError as error:
            raise UsageError(f"cannot use {self.path} as a run folder: {error.strerror}") from None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a full disk and the like into an error that says so."""
        try:
            yield
        except OSError as error:
            advice = "fix that and start again; the run resumes from its last checkpoint"
            raise RunError(f"cannot write to {self.path}: {error.strerror or error}; {advice}") from None

    def replace(self, path: Path, content: bytes, durable: bool = True) -> None:
        """Write a file so that, whatever happens, it holds either its old content or the new."""
        partial = self.path / ".partial"
        try:
            with partial.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def aside(self, name: str) -> Path:
        """Return an unused path in superseded/, which keeps whatever a resume would otherwise destroy."""
        folder = self.path / "superseded"
        folder.mkdir(exist_ok=True)
        name = name.replace("tfevents", "events")  # Or a TensorBoard pointed at runs/ would read it.
        return next(path for number in itertools.count(1) if not (path := folder / f"{number}-{name}").exists())

    def cut(self, path: Path, keep: int) -> None:
        """Move all but the first `keep` bytes of a file aside."""
        if path.stat().st_size > keep:
            with path.open("rb") as file, self.aside(path.name).open("wb") as tail:
                file.seek(keep)
                shutil.copyfileobj(file, tail)
            os.truncate(path, keep)
