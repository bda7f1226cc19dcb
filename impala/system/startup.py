"""A quick start for a process of this package."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off what is imported. Walking torch's objects would take a second."""
    if "torch" in sys.modules or not gc.isenabled():  # The process is someone else's.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
