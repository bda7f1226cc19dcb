"""Evaluations and videos during a run. Each is an `impala eval` of a snapshot, so the learner never waits for one."""

import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, checkpoint_bytes
from impala.config.schema import EvalConfig
from impala.config.units import format_count
from impala.stats import Evaluation
from impala.system.processes import Child

log = logging.getLogger(__name__)

_SCRATCH = ".evaluating-"
_TIME_LIMIT = 3600.0  # Seconds.


class Evaluated(NamedTuple):
    frames: int
    result: Evaluation
    checkpoint: bytes  # What was evaluated.


class Evaluator:
    """Runs one job at a time. One that is due while another runs starts as soon as that one ends."""

    def __init__(self, folder: RunFolder, config: EvalConfig) -> None:
        self._folder = folder
        self._config = config
        self._every = {kind: every for kind, every in (("score", config.every), ("video", config.video_every)) if every}
        self._due = {kind: time.monotonic() + every for kind, every in self._every.items()}
        self._frames = dict.fromkeys(self._every, 0)  # Of the last snapshot that each kind of job had.
        for left in folder.path.glob(f"{_SCRATCH}*"):  # By a learner that was killed.
            shutil.rmtree(left, ignore_errors=True)
        self._started_at = 0.0
        self._job: tuple[str, Child, tempfile.TemporaryDirectory[str]] | None = None

    def tend(self, frames: int, snapshot: Callable[[], Checkpoint]) -> Evaluated | None:
        """Start a job if one is due, or return the result of an evaluation that has ended."""
        now = time.monotonic()
        if self._job and now - self._started_at > _TIME_LIMIT:
            log.warning("an evaluation has not ended in an hour, and is given up; lower --eval.max-steps")
            self.close()
        if self._job:
            return None if self._job[1].exit_code() is None else self._collect(self._job[0], Path(self._job[2].name))
        if due := [kind for kind, at in self._due.items() if at <= now and frames > self._frames[kind]]:
            kind = min(due, key=self._due.__getitem__)
            self._due[kind], self._frames[kind] = now + self._every[kind], frames
            self._started_at = now
            self._start(kind, frames, snapshot())
        return None

    def close(self) -> None:
        if self._job:
            self._job[1].close()
            self._job[2].cleanup()
            for partial in self._folder.videos.glob(".*.partial"):
                partial.unlink()
            self._job = None

    def _start(self, kind: str, frames: int, checkpoint: Checkpoint) -> None:
        scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self._folder.path)
        snapshot = Path(scratch.name, "snapshot").absolute()
        snapshot.write_bytes(checkpoint_bytes(checkpoint))
        config = self._config
        arguments = ["impala", "eval", str(snapshot), "--json", f"--seed={frames}", f"--max-steps={config.max_steps}"]
        arguments += ["--greedy"] * config.greedy + [f"--episodes={config.episodes if kind == 'score' else 1}"]
        arguments += [f"--video={self._folder.videos / f'{frames:015}.mp4'}"] * (kind == "video")
        with Path(scratch.name, "result").open("wb") as result:
            self._job = kind, Child(arguments, stdout=result.fileno()), scratch

    def _collect(self, kind: str, scratch: Path) -> Evaluated | None:
        try:
            # The last line, for an env's C code may have printed others.
            result = Evaluation.model_validate_json((scratch / "result").read_bytes().strip().rpartition(b"\n")[2])
            if kind == "score":
                frames = self._frames[kind]
                log.info("evaluation at %s frames: %.4g ± %.2g", format_count(frames), result.mean, result.stderr)
                return Evaluated(frames, result, (scratch / "snapshot").read_bytes())
        except ValidationError:
            log.warning("an evaluation failed, and its error is above; training goes on")
        finally:
            self.close()
        return None
