"""Runs a trial's process on this machine, and restarts it if it hangs."""

import contextlib
import json
import multiprocessing
import time

from impala.checkpoints.folder import RunFolder
from impala.sweep.job import Job, Report, log_path
from impala.system.processes import Child

SAVING_SECONDS = 40.0  # For a trial to save after it was stopped.
MAX_RESTARTS = 3  # From one checkpoint.
_STARTING_SECONDS = 60.0  # Added to `hang_after` until the first status, for imports and building the agent.
_ERROR_LENGTH = 500


class LocalRunner:
    """A `Runner` on this machine. It watches the run's status.json, which is the only sign of life from an env in C."""

    _job: Job

    def __init__(self) -> None:
        self._process: _TrialProcess | None = None
        self._is_stopped = False
        self._latest = Report()
        self._status = b""  # As it was last read.
        self._deadline = 0.0
        self._restarts = 0
        self._restarted_from: list[str] = []

    def start(self, job: Job) -> None:
        job.run.parent.mkdir(parents=True, exist_ok=True)
        self._job = job
        self._latest = Report()
        self._restarts = 0
        self._send_job()

    def report(self) -> Report:
        assert self._process is not None
        # In this order, so that the status of a job that is over is its last.
        has_paused = self._process.has_paused()
        exit_code = self._process.child.exit_code()
        self._note_status()

        if has_paused:
            return self._latest._replace(is_over=True, is_paused=True)
        if exit_code is not None:
            return self._latest._replace(is_over=True, error=self._error(exit_code))
        if time.monotonic() > self._deadline:
            return self._handle_hang()
        return self._latest

    def stop(self) -> None:
        self._is_stopped = True
        if self._process:
            self._process.child.terminate()

    def close(self) -> None:
        self._end_process(grace=SAVING_SECONDS if self._is_stopped else 0)

    def _send_job(self) -> None:
        self._status = self._read_status()  # Of an earlier start, so it is no sign of life.
        self._deadline = time.monotonic() + _STARTING_SECONDS + self._job.hang_after
        if self._process is None:
            self._process = _TrialProcess(self._job)
        self._process.send(self._job)

    def _end_process(self, grace: float) -> None:
        if self._process:
            self._process.close(grace)
            self._process = None

    def _read_status(self) -> bytes:
        try:
            return RunFolder(self._job.run).status.read_bytes()
        except OSError:
            return b""

    def _note_status(self) -> None:
        """A status holds the time of its writing, so each new one differs from the last."""
        content = self._read_status()
        if content and content != self._status:
            self._status = content
            self._deadline = time.monotonic() + self._job.hang_after
            status = json.loads(content)
            self._latest = Report(status["frames"], status["score"])

    def _handle_hang(self) -> Report:
        self._end_process(grace=0)
        checkpoints = [path.name for path in RunFolder(self._job.run).checkpoint_paths()]
        if checkpoints[-1:] != self._restarted_from:
            self._restarted_from = checkpoints[-1:]
            self._restarts = 0

        problem = f"the trial gave no sign of life for {self._job.hang_after:.0f} s"
        if self._is_stopped or self._restarts >= MAX_RESTARTS:
            remedy = "if its env is only slow, raise --fleet.restart-timeout"
            error = f"{problem}, after {self._restarts} restarts; {remedy}"
            self._append_to_log(f"error: {error}")
            return self._latest._replace(is_over=True, error=error)
        self._restarts += 1
        self._append_to_log(f"warning: {problem}, so it is restarted from its last checkpoint")
        self._send_job()
        return self._latest

    def _append_to_log(self, line: str) -> None:
        with contextlib.suppress(OSError), log_path(self._job.run).open("a", encoding="utf-8") as file:
            print(line, file=file)

    def _error(self, exit_code: int) -> str | None:
        if exit_code == 0:
            return None
        if exit_code < 0:
            return f"killed by signal {-exit_code}"
        printed = log_path(self._job.run).read_text("utf-8", "replace")
        last_line = printed.strip().rpartition("\n")[2]
        return last_line.removeprefix("error: ")[:_ERROR_LENGTH] or f"exit code {exit_code}"


class _TrialProcess:
    """A process that runs `impala.sweep.trial`, and the private connection to it."""

    def __init__(self, first_job: Job) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, log_path(first_job.run).open("ab") as log:
            arguments = ["impala.sweep.trial", f"--connection={theirs.fileno()}"]
            self.child = Child(arguments, descriptors=[theirs.fileno()], stdout=log.fileno(), stderr=log.fileno())

    def send(self, job: Job) -> None:
        with contextlib.suppress(OSError):  # If the process has died, its exit code says why.
            self._connection.send_bytes(job.model_dump_json().encode())

    def has_paused(self) -> bool:
        try:
            return self._connection.poll() and bool(self._connection.recv_bytes())
        except (EOFError, OSError):
            return False

    def close(self, grace: float) -> None:
        self.child.close(grace)
        self._connection.close()
