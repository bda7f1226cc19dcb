"""`impala plot`."""

import argparse
from pathlib import Path

from impala.cli.tables import writing
from impala.metrics.plot import draw, read_curves, write_csv
from impala.system.plugins import require
from impala.system.text import one_line, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=user_path,
        metavar="RUN",
        help="Run folders. Those that differ only in their seeds make one curve: their mean, with their range.",
    )
    parser.add_argument("--x", choices=["frames", "seconds"], default="frames", help="Default: frames.")
    parser.add_argument("--y", default="score", metavar="KEY", help="Any key of metrics.jsonl. Default: score.")
    parser.add_argument("--out", type=user_path, metavar="FILE.png", help="Default: curves.png, unless --csv is given.")
    parser.add_argument("--csv", type=user_path, metavar="FILE", help="Write the curves' numbers.")


def run(options: argparse.Namespace) -> None:
    picture = options.out
    if picture is None and options.csv is None:
        picture = Path("curves.png")
    if picture:
        require("plot", "matplotlib")

    key = options.y.strip()
    curves = read_curves(options.runs, options.x, key)
    if picture:
        with writing(picture):
            draw(curves, options.x, picture, key)
        print(one_line(f"wrote {picture}"))
    if options.csv:
        with writing(options.csv):
            write_csv(curves, options.x, options.csv)
        print(one_line(f"wrote {options.csv}"))
