"""Command lines, run folders and Markdown tables."""

import argparse
import json
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCHMARKS = ROOT / "benchmarks"


def make_parser(description: str) -> argparse.ArgumentParser:
    """Abbreviations are off, because many scripts pass on the flags that they do not know."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.set_defaults(began=0.0)  # `read_request` needs it. A script sets it anew for each run.
    return parser


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def impala(*arguments: object) -> list[str]:
    return python("-m", "impala", *arguments)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_json(path: Path) -> dict:
    return json.loads(path.read_text())


def read_lines(path: Path) -> list[dict]:
    """Read the whole lines of a .jsonl file, which a run may be writing or may not have made yet."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def actors_at_play(run: Path) -> int:
    if not (run / "status.json").exists():
        return 0
    actors = read_json(run / "status.json")["actors"]
    return sum(actor["state"] in ("acting", "waiting") for actor in actors)


def first_after_each_update(lines: list[dict]) -> list[dict]:
    """Keep the first line at each count of frames, because that is the nearest to the end of an update."""
    firsts: dict[int, dict] = {}
    for line in lines:
        if line["frames"]:
            firsts.setdefault(line["frames"], line)
    return list(firsts.values())


def frame_rate(first: dict, last: dict) -> float:
    """Return the frames a second between two lines of metrics.jsonl."""
    return (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])


def table_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(headings: Sequence[str]) -> str:
    return f"{table_row(headings)}\n{'|---' * len(headings)}|"


def print_head(*headings: str) -> None:
    print(table_head(headings), flush=True)


def print_row(*cells: object) -> None:
    print(table_row(cells), flush=True)
