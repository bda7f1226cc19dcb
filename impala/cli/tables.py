"""Tables that several commands print, and the files that they write."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from impala.config.units import format_score
from impala.errors import UsageError
from impala.system.text import printable


def print_table(table: Table) -> None:
    # The table is captured and then printed, because rich would exit with code 1 if the pipe had closed.
    console = Console(width=160)
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get(), end="")


def print_tasks(tasks: Mapping[str, tuple[str, float | None, float | None]], heading: str) -> None:
    """Print a row for each task, from its text for the column `heading`, its score and its human-normalised score."""
    has_human = any(human is not None for _, _, human in tasks.values())
    table = Table("task", box=None, pad_edge=False)
    table.add_column("score", justify="right")
    table.add_column(heading, justify="right")
    if has_human:
        table.add_column("of human", justify="right")

    for name, (text, score, human) in tasks.items():
        cells = [score_text(score, 5), text]
        if has_human:
            cells.append("-" if human is None else f"{human:.1f}%")
        table.add_row(Text(printable(name)), *cells)
    print_table(table)


def print_human(median: float | None, capped_mean: float | None) -> None:
    """Print the human-normalised scores over several Atari games, if there are any."""
    if median is not None:
        print(f"human-normalised: median {median:.1f}%, capped mean {capped_mean:.1f}%")


def number(value: float | None, form: str) -> str:
    """Format a number, or a dash if there is none."""
    return "-" if value is None else format(value, form)


def score_text(score: float | None, digits: int = 4) -> str:
    return "-" if score is None else format_score(score, digits)


def interval_text(interval: tuple[float, float] | None) -> str:
    return "-" if interval is None else f"{format_score(interval[0])} to {format_score(interval[1])}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of a file that the user has named, and report a failure to write there as their mistake."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
