"""Shields the process from an env's code. What an env changes holds while it runs, and never reaches the run."""

import atexit
import contextlib
import ctypes
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from impala.errors import UsageError
from impala.system.redaction import redact, redact_error


def _read_umask() -> int:
    mask = os.umask(0o077)  # The umask can be read only by setting it.
    os.umask(mask)
    return mask


def _set_filters(filters: Any) -> None:
    warnings.resetwarnings()
    warnings.filters = filters


def _set_argv(argv: list[str]) -> None:
    sys.argv = argv


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


class _Setting(NamedTuple):
    """Something about the process that an env may change."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


_SETTINGS = {
    "folder": _Setting(os.getcwd, os.chdir),
    "argv": _Setting(lambda: list(sys.argv), _set_argv),
    "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "autograd": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "device": _Setting(torch.get_default_device, _set_default_device),
    # The public setter imports torch's compiler, which takes seconds.
    "determinism": _Setting(torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms),
    "anomalies": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    "float errors": _Setting(np.geterr, lambda errors: np.seterr(**errors)),
    "warnings": _Setting(lambda: list(warnings.filters), _set_filters),
    "muted logs": _Setting(lambda: logging.root.manager.disable, logging.disable),
    "umask": _Setting(_read_umask, os.umask),
}
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class _EnvState(threading.local):
    """What the envs of this thread have changed, which is put back each time that they run."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self.is_running = False

    def forget(self) -> None:
        self._settings = {}

    @contextlib.contextmanager
    def own_settings(self) -> Iterator[None]:
        """Put the envs' settings in force. Afterwards, keep what they have changed, and restore ours."""
        ours = _read_settings()
        _write_settings({"argv": sys.argv[:1]} | self._settings)
        try:
            yield
        finally:
            self._settings = {name: value for name, value in _read_settings().items() if value != ours[name]}
            _write_settings({name: ours[name] for name in self._settings})

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False


class _Variable(NamedTuple):
    """An environment variable that an env has changed. None stands for one that is not set."""

    ours: str | None
    theirs: str | None


_state = _EnvState()
# These outlive a run, because an env's module often sets them as it is imported, which happens only once.
_variables: dict[str, _Variable] = {}


def start_afresh() -> None:
    """Forget what the envs of an earlier run have changed."""
    _state.forget()


def apply_variables() -> None:
    """Set the environment variables that envs have set, except for those that this process has changed since."""
    for name, variable in list(_variables.items()):
        if os.environ.get(name) == variable.ours:
            _set_variable(name, variable.theirs)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run an env's code with no arguments in `sys.argv`, and with its own earlier changes, which are undone after."""
    if _state.is_running:
        yield
        return
    with _state.own_settings(), _isolated_variables(), _kept_streams_and_handlers(), _state.running():
        try:
            yield
        except SystemExit as request:
            redact_error(request)
            raise UsageError(redact(f"the env called exit({request.code!r})")) from request
        except Exception as error:
            redact_error(error)  # An env's errors may quote its arguments.
            raise


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep stdout for a command's result, from an env's C code and its child processes too."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)
        atexit.register(os.dup2, 2, 1)  # This runs before any handler that the env has registered.


@contextlib.contextmanager
def _isolated_variables() -> Iterator[None]:
    ours = dict(os.environ)
    apply_variables()
    try:
        yield
    finally:
        theirs = dict(os.environ)
        _variables.clear()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                _variables[name] = _Variable(ours.get(name), theirs.get(name))
                _set_variable(name, ours.get(name))


@contextlib.contextmanager
def _kept_streams_and_handlers() -> Iterator[None]:
    stdout = sys.stdout
    stderr = sys.stderr
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        sys.stdout = stdout
        sys.stderr = stderr
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _read_settings() -> dict[str, Any]:
    values = {}
    for name, setting in _SETTINGS.items():
        try:
            values[name] = setting.read()
        except FileNotFoundError:  # The working directory may have been deleted.
            values[name] = None
    return values


def _write_settings(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is not None:
            with contextlib.suppress(FileNotFoundError):
                _SETTINGS[name].write(value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
