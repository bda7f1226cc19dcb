"""Where the package's log lines go."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from impala.system.text import one_line, printable


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, for the live display and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if isinstance(record.args, tuple):  # Even a path that has a line break in it stays on its line.
            record.args = tuple(one_line(part) if isinstance(part, os.PathLike) else part for part in record.args)
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end a run.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr(level: int = logging.INFO) -> Iterator[None]:
    """Show progress, unless the program has set up logging of its own."""
    logger, handler = logging.getLogger("impala"), _Stderr()
    if logger.hasHandlers():
        yield
        return
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logger.level or level)
    logger.propagate = False  # An env may set up the root logger later, which would repeat every line.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
