"""Scores frozen weights while a run goes on. Both kinds of evaluator call `play`, as `impala eval` does."""

import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Protocol

from impala.actor.watchdog import Stuck, Watchdog
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, checkpoint_bytes
from impala.config.secrets import secret_args
from impala.evaluation.play import EvalRequest, play
from impala.stats import Evaluation
from impala.system.processes import Child
from impala.system.text import one_line

_SCRATCH_PREFIX = ".evaluating-"
_TIME_LIMIT = 3600.0  # Seconds.
_POLL_SECONDS = 0.05


class EvaluationFailed(Exception):
    """An evaluation has ended with no result. That never ends a run."""


class Evaluator(Protocol):
    """Runs one evaluation at a time."""

    delays_training: bool

    @property
    def steps(self) -> int:
        """The env steps that it has played in all while training waited."""

    def start(self, checkpoint: Checkpoint, request: EvalRequest) -> None:
        """Begin to score a checkpoint, which must be a copy that training does not change."""

    def advance(self, step_limit: float, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Return the result if there is one by now, keeping `steps` within the limit. Raises EvaluationFailed."""

    def wait(self, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Return the result, or None once `should_stop` is true. Raises EvaluationFailed."""

    def cancel(self) -> None:
        """End the evaluation that is under way, if any."""


class BackgroundEvaluator:
    """Evaluates in a child process, so training never waits, and survives an env that crashes or hangs."""

    delays_training = False
    steps = 0

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._child: Child | None = None
        self._scratch = Path()
        self._started_at = 0.0
        for left_behind in folder.path.glob(f"{_SCRATCH_PREFIX}*"):  # By a learner that was killed.
            shutil.rmtree(left_behind, ignore_errors=True)

    def start(self, checkpoint: Checkpoint, request: EvalRequest) -> None:
        content = checkpoint_bytes(checkpoint)
        self._scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._folder.path)).absolute()
        (self._scratch / "checkpoint").write_bytes(content)
        arguments = ["impala.evaluation.worker", f"--request={request.model_dump_json()}"]
        arguments += [f"--{name}={self._scratch / name}" for name in ("checkpoint", "result", "error")]
        self._child = Child(arguments, secrets=secret_args(checkpoint.config))
        self._started_at = time.monotonic()

    def advance(self, step_limit: float, should_stop: Callable[[], bool]) -> Evaluation | None:
        if self._child is None:
            return None
        code = self._child.exit_code()
        if code is None and time.monotonic() - self._started_at < _TIME_LIMIT:
            return None
        try:
            return self._result(code)
        finally:
            self.cancel()

    def wait(self, should_stop: Callable[[], bool]) -> Evaluation | None:
        while not should_stop():
            result = self.advance(0, should_stop)
            if result is not None:
                return result
            time.sleep(_POLL_SECONDS)
        return None

    def cancel(self) -> None:
        if self._child is None:
            return
        self._child.close()
        self._child = None
        shutil.rmtree(self._scratch, ignore_errors=True)
        for partial in self._folder.videos.glob(".*.partial"):
            partial.unlink()

    def _result(self, exit_code: int | None) -> Evaluation:
        if exit_code is None:
            raise EvaluationFailed("it has not ended in an hour; lower --eval.max-steps")
        if (self._scratch / "error").exists():
            raise EvaluationFailed((self._scratch / "error").read_text("utf-8"))
        if exit_code != 0 or not (self._scratch / "result").exists():
            raise EvaluationFailed(f"its process ended with code {exit_code}")
        return Evaluation.model_validate_json((self._scratch / "result").read_bytes())


class SerialEvaluator:
    """Evaluates in this process, between updates. So `--serial` repeats exactly, and can use an env from `__main__`."""

    delays_training = True

    def __init__(self, step_timeout: float) -> None:
        """An evaluation fails if its env takes longer than `step_timeout` seconds over a step, or over starting."""
        self._step_timeout = step_timeout
        self._steps = 0
        self._playing: Generator[int, None, Evaluation] | None = None
        self._result: Evaluation | None = None

    @property
    def steps(self) -> int:
        return self._steps

    def start(self, checkpoint: Checkpoint, request: EvalRequest) -> None:
        self._playing = play(checkpoint, request)

    def advance(self, step_limit: float, should_stop: Callable[[], bool]) -> Evaluation | None:
        if self._playing is not None and self._steps < step_limit:
            with contextlib.closing(Watchdog()) as watchdog:
                while self._playing is not None and self._steps < step_limit and not should_stop():
                    self._play_on(self._playing, watchdog)
        # How far `play` overshoots the limit depends on the clock. So a result counts only once the limit covers it.
        if self._steps > step_limit:
            return None
        result = self._result
        self._result = None
        return result

    def wait(self, should_stop: Callable[[], bool]) -> Evaluation | None:
        return self.advance(math.inf, should_stop)

    def cancel(self) -> None:
        self._result = None
        if self._playing is not None:
            self._playing.close()
            self._playing = None

    def _play_on(self, playing: Generator[int, None, Evaluation], watchdog: Watchdog) -> None:
        try:
            with watchdog.limit(self._step_timeout):
                self._steps += next(playing)
        except StopIteration as end:
            self._playing = None
            self._result = end.value
        except Stuck:
            self._playing = None
            raise EvaluationFailed(f"its env made no step for {self._step_timeout:g} s") from None
        except Exception as error:
            self._playing = None
            raise EvaluationFailed(one_line(f"{type(error).__name__}: {error}")) from error
