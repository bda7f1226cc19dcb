"""An env is other people's code. What it does to its process holds while it runs, and never reaches the run."""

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
from typing import Any

import numpy as np
import torch

from impala.errors import UsageError


def _read_umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _set_filters(filters: Any) -> None:
    warnings.resetwarnings()
    warnings.filters = filters


# How to read and to set each thing that an env may change.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "folder": (os.getcwd, os.chdir),
    "argv": (lambda: list(sys.argv), lambda argv: setattr(sys, "argv", argv)),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "autograd": (torch.is_grad_enabled, torch.set_grad_enabled),
    "device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "float errors": (np.geterr, lambda errors: np.seterr(**errors)),
    "warnings": (lambda: list(warnings.filters), _set_filters),
    "muted logs": (lambda: logging.root.manager.disable, logging.disable),
    "umask": (_read_umask, os.umask),
}
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1


class _Envs(threading.local):
    def __init__(self) -> None:
        self.changes: dict[str, Any] = {}
        self.is_running = False


_envs = _Envs()


def start_afresh() -> None:
    """Forget what the envs of an earlier run have changed."""
    _envs.changes = {}


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run an env's code with no arguments in `sys.argv`, and with its own earlier changes, which are undone after."""
    if _envs.is_running:
        yield
        return
    ours, streams = _read(), (sys.stdout, sys.stderr)
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    _write({"argv": sys.argv[:1]} | _envs.changes)
    _envs.is_running = True
    try:
        yield
    except SystemExit as exit:
        raise UsageError(f"the env called exit({exit.code!r})") from exit
    finally:
        _envs.changes = {name: value for name, value in _read().items() if value != ours[name]}
        _envs.is_running, (sys.stdout, sys.stderr) = False, streams
        _write({name: ours[name] for name in _envs.changes})
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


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
        atexit.register(os.dup2, 2, 1)  # It runs before any that the env has registered.


def _read() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SETTINGS.items():
        with contextlib.suppress(FileNotFoundError):  # The folder may have been deleted.
            values[name] = read()
    return dict.fromkeys(_SETTINGS) | values


def _write(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is not None:
            with contextlib.suppress(FileNotFoundError):
                _SETTINGS[name][1](value)
