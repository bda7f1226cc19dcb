"""What passes between the scheduler and a trial's process."""

from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel, Field


class Job(BaseModel):
    """One start of a serial run. It holds any secrets, so it is never written to a file or a command line."""

    settings: str = Field(repr=False)  # As TOML.
    run: Path
    device: str
    trust: bool
    hang_after: float  # The seconds without a new status.json after which the process counts as hung.
    pause_at: int | None = None
    adopt: Path | None = None


class Report(NamedTuple):
    """How a job is doing."""

    frames: int = 0
    score: float | None = None
    is_over: bool = False
    is_paused: bool = False  # Whether it reached `pause_at`. Its runner can then start another job.
    error: str | None = None  # Why it ended early, if it did.


class Runner(Protocol):
    """Runs jobs in a trial process, one at a time."""

    def start(self, job: Job) -> None: ...

    def report(self) -> Report:
        """Return at once. When the job is over, its run folder is whole and on this machine."""

    def stop(self) -> None:
        """Ask the job to save and end."""

    def close(self) -> None:
        """Give a job that was stopped some time to save, and then end the process."""


def needs_gpu(device: str) -> bool:
    """Say whether a trial on a cluster must be given a GPU. With auto, it trains on a CPU there."""
    return device.strip().lower().startswith("cuda")


def log_path(run: Path) -> Path:
    """Return the file that holds what a trial has printed."""
    return run.with_name(f"{run.name}.log")
