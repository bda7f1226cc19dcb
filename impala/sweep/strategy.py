"""What the scheduler asks of a way to search."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from impala.sweep.state import Trial


class Assignment(NamedTuple):
    """Some training for one trial: by default, from where its run stands to its end."""

    trial: Trial
    pause_at: int | None = None  # The frames after which it is saved, and waits for another assignment.
    # A checkpoint that replaces its own. The file is deleted once the run holds it, and ignored if it is not there.
    adopt: Path | None = None


class Strategy(ABC):
    """Decides what a sweep trains next, and what it gives up."""

    total: int
    """How many trials the sweep will have, including those of earlier starts."""

    @abstractmethod
    def ask(self) -> Assignment | None:
        """Return the next assignment, or None if there is none for now. With none running, that ends the sweep."""

    def should_prune(self, trial: Trial) -> bool:
        """Say whether to give up a running trial, in view of its curve."""
        return False

    def tell(self, trial: Trial) -> None:  # noqa: B027
        """Take note that a trial's assignment has ended. Its status is `waiting` if it only paused."""
