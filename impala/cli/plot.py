"""`impala plot`."""

import argparse
from functools import partial
from pathlib import Path

from impala.errors import UsageError
from impala.metrics.plot import draw, read_curves, write_csv
from impala.system.plugins import require
from impala.system.text import one_line, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs = "Run folders. Those that differ only in their seeds make one curve: their mean, with their range."
    parser.add_argument("runs", nargs="+", type=user_path, metavar="RUN", help=runs)
    parser.add_argument("--x", choices=["frames", "seconds"], default="frames", help="Default: frames.")
    parser.add_argument("--y", default="score", metavar="KEY", help="Any key of metrics.jsonl. Default: score.")
    parser.add_argument("--out", type=user_path, metavar="FILE.png", help="Default: curves.png, unless --csv is given.")
    parser.add_argument("--csv", type=user_path, metavar="FILE", help="Write the curves' numbers.")


def run(options: argparse.Namespace) -> None:
    picture = options.out or (None if options.csv else Path("curves.png"))
    if picture:
        require("plot", "matplotlib")
    curves = read_curves(options.runs, options.x, options.y.strip())
    for write, path in ((partial(draw, key=options.y), picture), (write_csv, options.csv)):
        if path:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write(curves, options.x, path)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
            print(one_line(f"wrote {path}"))
