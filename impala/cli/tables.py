"""Tables that several commands print."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from impala.system.text import printable


def print_table(table: Table) -> None:
    with (console := Console(width=160)).capture() as drawn:  # It would exit 1 itself if the pipe has closed.
        console.print(table)
    print(drawn.get(), end="")


def print_tasks(tasks: Mapping[str, tuple[str, float | None, float | None]], heading: str) -> None:
    """Each task has a text to go under `heading`, a score and a human-normalised score."""
    has_human = any(human is not None for *_, human in tasks.values())
    headings = ["score", heading, "of human"][: 2 + has_human]
    table = Table("task", *(Column(text, justify="right") for text in headings), box=None, pad_edge=False)
    for name, (text, score, human) in tasks.items():
        table.add_row(
            Text(printable(name)), number(score, ".5g"), text, *[number(human and human / 100, ".1%")] * has_human
        )
    print_table(table)


def print_human(median: float | None, capped_mean: float | None) -> None:
    if median is not None:
        print(f"human-normalised: median {median:.1f}%, capped mean {capped_mean:.1f}%")


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
