"""Sends the package's log lines to stderr."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from impala.system.text import one_line, printable


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because the live display and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.args, tuple):
            record.args = tuple(_keep_on_one_line(argument) for argument in record.args)
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end a run.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _keep_on_one_line(argument: object) -> object:
    """A path may have a line break in it."""
    return one_line(argument) if isinstance(argument, os.PathLike) else argument


@contextlib.contextmanager
def logging_to_stderr(level: int = logging.INFO) -> Iterator[None]:
    """Show the package's log on stderr, unless the program has set up logging of its own."""
    logger = logging.getLogger("impala")
    if logger.hasHandlers():
        yield
        return

    earlier_level = logger.level
    earlier_propagate = logger.propagate
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(earlier_level or level)
    logger.propagate = False  # An env may set up the root logger later, which would then repeat every line.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = earlier_propagate
