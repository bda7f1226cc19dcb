"""Passes each row of the metrics to the user's callback."""

from collections.abc import Callable

import numpy as np

from impala.stats import Row

Callback = Callable[[Row], object]


class UserCallback:
    """The function given to `impala.train`, if there is one. It stops the run by returning False."""

    def __init__(self, function: Callback | None) -> None:
        self._function = function
        self._asks_to_stop = False

    def send(self, row: Row) -> None:
        if self._function is None:
            return
        try:
            answer = self._function(dict(row))
        except BaseException:
            self._function = None  # The run writes one more row as it ends, which must not raise again.
            raise
        if answer is False or answer is np.False_:
            self._asks_to_stop = True

    def asks_to_stop(self) -> bool:
        return self._asks_to_stop
