"""`impala plot`."""

import argparse
from pathlib import Path

from impala.errors import UsageError
from impala.plugins import require
from impala.run.curves import draw, read_curves, write_csv
from impala.text import printable, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs = "Run folders. Those that differ only in their seeds make one curve: their mean, with their range."
    parser.add_argument("runs", nargs="+", type=user_path, metavar="RUN", help=runs)
    parser.add_argument("--x", choices=["frames", "seconds"], default="frames", help="Default: frames.")
    parser.add_argument("--out", type=user_path, metavar="FILE.png", help="Default: curves.png, unless --csv is given.")
    parser.add_argument("--csv", type=user_path, metavar="FILE", help="Write the curves' numbers.")


def run(options: argparse.Namespace) -> None:
    picture = options.out or (None if options.csv else Path("curves.png"))
    if picture:
        require("plot", "matplotlib")
    curves = read_curves(options.runs, options.x)
    for write, path in ((draw, picture), (write_csv, options.csv)):
        if path:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write(curves, options.x, path)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
            print(printable(f"wrote {path}"))
