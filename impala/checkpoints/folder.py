"""The run folder: its paths, its lock, and writing to it safely."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from impala.errors import RunError, UsageError
from impala.system.text import safe_name

CHECKPOINT_NAME = re.compile(r"\d{15}\.safetensors")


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
        self.best = path / "best.safetensors"
        self.videos = path / "videos"
        self.tracking = path / "tracking.json"
        self.superseded = path / "superseded"
        self._partial, self._lock_file = path / ".partial", path / ".lock"
        self._own = [own for own in vars(self).values() if own not in (path, self._lock_file)]
        self.is_new = False  # Whether this start made it.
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
        (folder := cls(path)).is_new = True
        return folder

    def claim(self) -> None:
        """Create the folder if need be, and lock it until `release` or the end of this process."""
        if self._lock is not None:
            return
        try:
            self._refuse_a_strangers()
            self.is_new |= not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock_file.open("ab")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another learner is using {self.path}; stop it, or choose another --run") from None
        except OSError as error:
            raise UsageError(f"cannot use {self.path} as a run folder: {error.strerror}") from None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def discard(self) -> None:
        """Take away what this start wrote, and the folder if that was all."""
        with contextlib.suppress(OSError):
            for path in (*self._own, self._lock_file):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            self.path.rmdir()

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
        partial = self._partial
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
        (folder := self.superseded).mkdir(exist_ok=True)
        name = name.replace("tfevents", "events")  # Or a TensorBoard pointed at runs/ would read it.
        return next(path for number in itertools.count(1) if not (path := folder / f"{number}-{name}").exists())

    def cut(self, path: Path, keep: int) -> bool:
        """Move all but the first `keep` bytes of a file aside, and say whether there were any."""
        if has_more := path.stat().st_size > keep:
            with path.open("rb") as file, self.aside(path.name).open("wb") as tail:
                file.seek(keep)
                shutil.copyfileobj(file, tail)
            os.truncate(path, keep)
        return has_more

    def _refuse_a_strangers(self) -> None:
        """A run has a checkpoint; or, if it has yet to save one, its config, its logs and a place for them."""
        if any(CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("*")):
            return
        logs = self.metrics.exists() and self.episodes.exists() and self.evaluations.exists()
        if self.config.exists() and (logs or (self._lock_file.exists() and self.checkpoints.is_dir())):
            return
        is_empty = {path for path in self._own if path.is_dir() and not any(path.iterdir())}
        ours = {self._partial} if self._lock_file.exists() else set()  # Of a start that was killed at once.
        if theirs := [path.name for path in self._own if os.path.lexists(path) and path not in is_empty | ours]:
            found = f"{self.path} is not a run folder, and a run would overwrite its {', '.join(theirs)}"
            raise UsageError(f"{found}; choose another --run" + ", and use --config" * (theirs == [self.config.name]))
