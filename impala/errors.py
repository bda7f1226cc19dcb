"""The ways in which a command ends early. Each has an exit code, and a message that needs no traceback."""

import signal


class UsageError(ValueError):
    """A mistake in what the user asked for. The exit code is 2."""


class RunError(RuntimeError):
    """A run cannot go on. The exit code is 1."""


class Diverged(RunError):
    """The weights or the loss are no longer finite or bounded. A learner rolls back to its last checkpoint."""


class Interrupted(KeyboardInterrupt):
    """A stop on a signal, raised once the run is saved. The exit code is 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number
