"""The ways a command ends early. Each has an exit code, and a message that stands without a traceback."""

import signal


class UsageError(ValueError):
    """A mistake in what the user asked for; exit code 2."""


class RunError(RuntimeError):
    """A run that cannot go on; exit code 1."""


class Diverged(RunError):
    """Training has ruined the weights. A learner goes back to its last checkpoint."""


class Interrupted(KeyboardInterrupt):
    """A stop on a signal, raised once the run is saved; exit code 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number
