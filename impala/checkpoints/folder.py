"""The run folder: its paths, its lock, and writing to it safely."""

import contextlib
import fcntl
import io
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

_CHECKPOINT_NAME = re.compile(r"\d{15}\.safetensors")

SWEEP_RECORD = "sweep.json"
SWEEP_TRIALS = "trials"
SWEEP_NAMES = (SWEEP_RECORD, SWEEP_TRIALS, "config.toml", "curves.png")
"""What a sweep writes in its folder."""


class RunFolder:
    """The files of one run. Creating this object touches nothing on disk."""

    def __init__(self, path: Path, *, is_new: bool = False) -> None:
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
        self.is_new = is_new  # Whether this start created the folder.
        self._partial = path / ".partial"
        self._lock_file = path / ".lock"
        self._lock: IO[bytes] | None = None

    @classmethod
    def fresh(cls, env: str) -> Self:
        """Create a folder under runs/ that no other run has."""
        stem = f"{safe_name(env)}-{time.strftime('%Y%m%d-%H%M%S')}"
        path = Path("runs", stem)
        for number in itertools.count(2):
            try:
                path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.lexists(path):
                    raise UsageError(f"cannot create {path}: {error.strerror}; choose a folder with --run") from None
            path = Path("runs", f"{stem}-{number}")
        return cls(path, is_new=True)

    @property
    def logs(self) -> tuple[Path, ...]:
        """The files that gain a line of JSON at a time."""
        return self.metrics, self.episodes, self.evaluations

    @property
    def own_paths(self) -> tuple[Path, ...]:
        """Everything that a run writes, apart from its lock. Any other file in the folder is the user's."""
        return (
            self.config,
            *self.logs,
            self.summary,
            self.status,
            self.checkpoints,
            self.tensorboard,
            self.passed,
            self.best,
            self.videos,
            self.tracking,
            self.superseded,
            self._partial,
        )

    def checkpoint_paths(self) -> list[Path]:
        """List the files in checkpoints/ that a run wrote, oldest first."""
        if not os.path.isdir(self.checkpoints):  # noqa: PTH112 - unlike Path's, it does not raise for a bad name
            return []
        return sorted(path for path in self.checkpoints.glob("*") if _CHECKPOINT_NAME.fullmatch(path.name))

    def holds_a_run(self) -> bool:
        """Say whether a run has started here, even if it has not saved a checkpoint yet."""
        if self.checkpoint_paths():
            return True
        if not self.config.exists():
            return False
        has_logs = all(path.exists() for path in self.logs)
        was_killed_before_its_logs = self._lock_file.exists() and self.checkpoints.is_dir()
        return has_logs or was_killed_before_its_logs

    def claim(self) -> None:
        """Create the folder if need be, and lock it until `release` or the end of this process."""
        if self._lock is not None:
            return
        try:
            self._refuse_to_overwrite()
            if not self.path.exists():
                self.is_new = True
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
        """Delete the run's files, and the folder too if it holds nothing else."""
        with contextlib.suppress(OSError):
            for path in (*self.own_paths, self._lock_file):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            self.path.rmdir()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a full disk, or any other failure to write, into an error that says what to do."""
        try:
            yield
        except OSError as error:
            advice = "fix that and start again; the run resumes from its last checkpoint"
            raise RunError(f"cannot write to {self.path}: {error.strerror or error}; {advice}") from None

    def replace(self, path: Path, content: bytes, durable: bool = True) -> None:
        """Write a file so that, whatever happens, it holds either its old content or the new.

        With `durable`, the new content is on the disk when this returns, and so survives a power cut.
        """
        self._write(path, io.BytesIO(content), durable)

    def aside(self, name: str) -> Path:
        """Return an unused path in superseded/, which keeps whatever a resume would otherwise destroy."""
        self.superseded.mkdir(exist_ok=True)
        # A TensorBoard that is pointed at runs/ reads every file with "tfevents" in its name.
        name = name.replace("tfevents", "events")
        candidates = (self.superseded / f"{number}-{name}" for number in itertools.count(1))
        return next(path for path in candidates if not path.exists())

    def move_aside(self, path: Path) -> None:
        """Move a file to superseded/. Whatever takes its place in the run must be on the disk already."""
        path.replace(self.aside(path.name))

    def copy_aside(self, path: Path, start: int = 0) -> None:
        """Copy a file to superseded/, from byte `start` on. Call this before replacing the file."""
        with path.open("rb") as file:
            file.seek(start)
            self._write(self.aside(path.name), file, durable=True)

    def cut(self, path: Path, keep: int) -> None:
        """Move all but the first `keep` bytes of a file to superseded/."""
        self.copy_aside(path, start=keep)
        os.truncate(path, keep)

    def _write(self, path: Path, source: IO[bytes], durable: bool) -> None:
        try:
            with self._partial.open("wb") as file:
                shutil.copyfileobj(source, file)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self._partial.replace(path)
        except OSError:
            self._partial.unlink(missing_ok=True)
            raise
        if durable:
            _sync_directory(path.parent)

    def _refuse_to_overwrite(self) -> None:
        """Refuse a folder in which a new run would overwrite someone else's files, or they would overwrite its own."""
        if self.checkpoint_paths():
            return
        if (self.path / SWEEP_RECORD).exists():
            remedy = f"choose another --run, and use --config {self.config} to train with its best settings"
            raise UsageError(f"{self.path} is a sweep's folder, and the sweep would overwrite a run in it; {remedy}")
        refuse_nesting(self.path)
        if self.holds_a_run():
            return
        names = [path.name for path in self.own_paths if self._is_someone_elses(path)]
        if not names:
            return
        remedy = "choose another --run"
        if names == [self.config.name]:
            remedy += ", and use --config"
        raise UsageError(f"{self.path} is not a run folder, and a run would overwrite its {', '.join(names)}; {remedy}")

    def _is_someone_elses(self, path: Path) -> bool:
        if path == self._partial and self._lock_file.exists():
            return False  # A start that was killed at once left it.
        if path.is_dir():
            return any(path.iterdir())
        return os.path.lexists(path)


def refuse_nesting(path: Path) -> None:
    """Raise UsageError if a new folder would be, or lie within, something that another run or a sweep writes."""
    path = path.resolve()
    for outer in path.parents:
        names = path.relative_to(outer).parts
        run = RunFolder(outer)
        if outer / names[0] in run.own_paths and run.holds_a_run():
            raise UsageError(f"{outer / names[0]} belongs to the run in {outer}; choose another --run")
        is_trial = len(names) > 1 and names[0] == SWEEP_TRIALS
        if names[0] in SWEEP_NAMES and not is_trial and (outer / SWEEP_RECORD).exists():
            raise UsageError(f"{outer / names[0]} belongs to the sweep in {outer}; choose another --run")


def _sync_directory(path: Path) -> None:
    """Put a rename on the disk, so that a power cut cannot undo it and yet keep a deletion that follows it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a directory.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
