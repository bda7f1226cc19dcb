"""Child processes that cannot outlive their parent, and stopping in good order on a signal."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from impala.errors import Interrupted
from impala.wire.keys import TOKEN_VARIABLE

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# Waits for the end of a pipe that only the parent holds open, and then kills its own process group.
_GUARD = "trap '' HUP INT TERM USR1; read line; kill -s KILL 0"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_STDERR = 2  # Where a child's output goes. By number, for in a notebook `sys.stderr` is not a file.


class Child:
    """A Python module run as a process, with this one's import path.

    It shares a process group with a small guard. So it and whatever it starts end with the parent, even when the
    parent is killed outright, or the child is stuck in C code.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        token: str | None = None,
        descriptors: Sequence[int] = (),
        stdout: int = _STDERR,
        stderr: int = _STDERR,
    ) -> None:
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE} | _ONE_THREAD
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        if token is not None:
            environment[TOKEN_VARIABLE] = token
        self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, env={}, process_group=0)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=environment,
            pass_fds=descriptors,
            process_group=self._guard.pid,
        )

    def exit_code(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, seconds))

    def close(self, grace: float = 0) -> None:
        """Give it `grace` seconds to end by itself, and then kill its whole group."""
        self.wait(grace)
        if self._guard.returncode is None:  # Until the guard is reaped, nobody else can have the group's id.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self._process.kill()
        self._process.wait()


class StopSignals:
    """While entered, a stop signal only sets a flag, and is raised as `Interrupted` on leaving.

    A second Ctrl-C is raised at once, for when the work that should notice the flag is stuck.
    """

    def __init__(self) -> None:
        self._number: int | None = None
        self._at = 0.0
        self._is_patient = False
        self._restore = contextlib.ExitStack()

    def received(self) -> bool:
        return self._number is not None

    def be_patient(self) -> None:
        """From now on, a second Ctrl-C waits as well. Call it before the last save."""
        self._is_patient = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._restore = on_stop_signals(self._note)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._restore.close()
        if self._number is not None and error_type is None:
            raise Interrupted(self._number)

    def _note(self, number: int, _: object) -> None:
        if self._number is None:
            self._number, self._at = number, time.monotonic()
        elif number == signal.SIGINT and not self._is_patient and time.monotonic() > self._at + 1:
            self._is_patient = True  # Within a second, it was only one Ctrl-C that was passed on twice.
            raise Interrupted(number)


def on_stop_signals(handler: Callable[[int, Any], None]) -> contextlib.ExitStack:
    """Closing what it returns puts the earlier handlers back.

    Under nohup a hang-up stays ignored, and a program that has its own use for SIGUSR1 keeps it.
    """
    restore = contextlib.ExitStack()
    for number in STOP_SIGNALS:
        before = signal.getsignal(number)
        is_theirs = callable(before) and not getattr(before, "__module__", "").startswith("impala.")
        if not {signal.SIGHUP: before == signal.SIG_IGN, signal.SIGUSR1: is_theirs}.get(number):
            restore.callback(signal.signal, number, signal.signal(number, handler))
    return restore


def interrupt(number: int, _: object) -> None:
    """A handler for work that has nothing to save, but something to clean up."""
    raise Interrupted(number)
