"""Makes this package's own processes start faster."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hide what is imported inside from the garbage collector, which would spend a second on torch's objects."""
    if "torch" in sys.modules or not gc.isenabled():
        # Another program is calling this package, so the collector is that program's to manage.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
