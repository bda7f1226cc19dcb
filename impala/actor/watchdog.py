"""Interrupts env code that hangs in this process. A host has no need of it, because it can kill its actors."""

import contextlib
import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGVTALRM  # Not SIGALRM, which an env or the calling program may use for time-outs of its own.
_TICK = 0.1  # Seconds.


class Stuck(BaseException):
    """Raised inside code that has run past its limit. It is no `Exception`, so that an env does not swallow it."""


class Watchdog:
    """A timer for sections of the main thread's work. It costs nothing for each step inside a section.

    A thread counts ticks, and sends the main thread a signal when a section has lasted too many. So time for which the
    whole process was stopped does not count. Python runs the handler only between its own instructions or in an
    interrupted system call, so a loop in C is beyond its reach. So is any thread but the main one.
    """

    def __init__(self) -> None:
        self._section: object | None = None  # A new object for each section, while it runs.
        self._overdue: object | None = None
        self._limit = 0.0
        self._closing = threading.Event()
        self._can_interrupt = threading.current_thread() is threading.main_thread()
        self._earlier_handler = signal.signal(_SIGNAL, self._interrupt) if self._can_interrupt else None
        self._thread = threading.Thread(target=self._watch, name="impala-watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Raise `Stuck` inside the block if it lasts longer than this."""
        self._limit = seconds
        self._section = object()
        try:
            yield
        finally:
            self._section = None

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._earlier_handler is not None:
            signal.signal(_SIGNAL, self._earlier_handler)

    def _watch(self) -> None:
        watched = None
        ticks = 0
        while not self._closing.wait(_TICK):
            section = self._section
            if section is None or section is not watched:
                watched = section
                ticks = 0
                continue
            ticks += 1
            if ticks * _TICK >= self._limit:
                self._expire(section)
                ticks = 0

    def _expire(self, section: object) -> None:
        if section is self._overdue:
            log.warning("the env is stuck where it cannot be interrupted; without --serial it would be restarted")
        self._overdue = section
        if self._can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._section is None or self._section is not self._overdue:
            return  # The section ended while the signal was on its way.
        if _is_in_debugger(frame):
            self._section = None  # Someone is stepping through the env, and may take as long as they like.
            return
        raise Stuck


def _is_in_debugger(frame: FrameType | None) -> bool:
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    return any(module in ("bdb", "pdb") or "pydevd" in module for module in modules)
