"""Child processes that cannot outlive their parent, and stopping in good order on a signal."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tomli_w

from impala.errors import Interrupted

# A child gets these in its environment and not as arguments, because other users can read a command line.
TOKEN_VARIABLE = "IMPALA_TOKEN"
SECRETS_VARIABLE = "IMPALA_SECRET_ENV_ARGS"

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# The guard waits for the end of a pipe that only the parent holds open, and then kills its own process group.
_GUARD = "trap '' HUP INT TERM USR1; read line; kill -s KILL 0"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_STDERR = 2  # The descriptor is used, because in a notebook `sys.stderr` is not a file.
_SAME_CTRL_C_SECONDS = 1.0  # Two interrupts this close together are one Ctrl-C that a parent also passed on.


class Child:
    """A Python module that runs as a process, with this process's import path and one thread for numerics.

    It shares a process group with a small guard process. So it and whatever it starts end with the parent, even when
    the parent is killed outright or the child is stuck in C code. It reads `secrets` with `inherited_secrets()`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        token: str | None = None,
        descriptors: Sequence[int] = (),
        stdout: int = _STDERR,
        stderr: int = _STDERR,
        secrets: Mapping[str, Any] | None = None,
    ) -> None:
        environment = _child_environment(token, secrets)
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
        """Return None while the child runs."""
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        """Wait until the child has ended, or for `seconds` at most."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, seconds))

    def close(self, grace: float = 0) -> None:
        """Give the child `grace` seconds to end by itself, and then kill its whole process group."""
        self.wait(grace)
        if self._guard.returncode is None:  # Until the guard is reaped, no other group can have its id.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self._process.kill()
        self._process.wait()


def _child_environment(token: str | None, secrets: Mapping[str, Any] | None) -> dict[str, str]:
    environment = dict(os.environ)
    for name in _THREAD_VARIABLES:
        environment[name] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)

    # A child gets only the token and the secrets that are meant for it, and not those that this process was given.
    environment.pop(TOKEN_VARIABLE, None)
    environment.pop(SECRETS_VARIABLE, None)
    if token is not None:
        environment[TOKEN_VARIABLE] = token
    if secrets:
        environment[SECRETS_VARIABLE] = tomli_w.dumps(secrets)
    return environment


class StopSignals:
    """While this is entered, a stop signal only sets a flag. It is raised as `Interrupted` on leaving.

    A second Ctrl-C is raised at once, in case the work that should notice the flag is stuck.
    """

    def __init__(self) -> None:
        self._number: int | None = None
        self._received_at = 0.0
        self._is_patient = False
        self._restore = contextlib.ExitStack()

    def received(self) -> bool:
        return self._number is not None

    def be_patient(self) -> None:
        """Make a second Ctrl-C wait as well. Call this before the last save."""
        self._is_patient = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._restore = on_stop_signals(self._handle)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._restore.close()
        if self._number is not None and error_type is None:
            raise Interrupted(self._number)

    def _handle(self, number: int, _: object) -> None:
        if self._number is None:
            self._number = number
            self._received_at = time.monotonic()
            return
        is_second_ctrl_c = number == signal.SIGINT and time.monotonic() > self._received_at + _SAME_CTRL_C_SECONDS
        if is_second_ctrl_c and not self._is_patient:
            self._is_patient = True
            raise Interrupted(number)


def on_stop_signals(handler: Callable[[int, Any], None]) -> contextlib.ExitStack:
    """Install `handler` for the stop signals. Closing the result puts the earlier handlers back."""
    restore = contextlib.ExitStack()
    for number in STOP_SIGNALS:
        if not _is_reserved(number):
            earlier = signal.signal(number, handler)
            restore.callback(signal.signal, number, earlier)
    return restore


def _is_reserved(number: int) -> bool:
    """Under nohup a hang-up stays ignored, and a program that has its own use for SIGUSR1 keeps it."""
    handler = signal.getsignal(number)
    if number == signal.SIGHUP:
        return handler == signal.SIG_IGN
    if number == signal.SIGUSR1 and callable(handler):
        module = getattr(handler, "__module__", "")
        return not module.startswith("impala.")
    return False


def interrupt(number: int, _: object) -> None:
    """A signal handler for work that has nothing to save, but something to clean up."""
    raise Interrupted(number)
