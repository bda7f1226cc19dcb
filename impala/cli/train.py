"""`impala train`."""

import argparse
import contextlib
import sys

from impala.cli.arguments import process_count
from impala.cli.run_options import add_run_options, print_result, read_request
from impala.launch.local import train_locally


def add_arguments(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--actors", type=process_count, default="auto", metavar="N|auto", help="Actor processes.")
    how.add_argument("--serial", action="store_true", help="Act and learn in one process; a seed repeats exactly.")
    parser.add_argument("--tensorboard", action="store_true", help="Serve the run's charts while it trains.")
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # What an env prints is no result.
        summary = train_locally(read_request(options), options.actors, options.serial, options.tensorboard)
    print_result(summary)
