"""`impala train`."""

import argparse

from impala.cli.arguments import add_learners_option, whole_number
from impala.cli.run_options import add_run_options, print_result, read_request
from impala.distributed.worker import follows_under_torchrun
from impala.envs.isolation import output_to_stderr
from impala.errors import UsageError
from impala.launch.learner import train_with_actors
from impala.launch.ray import Cluster
from impala.wire.messages import MAX_ACTORS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    count = whole_number(1, MAX_ACTORS, auto=True)
    how.add_argument("--actors", type=count, default="auto", metavar="N|auto", help="Actor processes. Default: auto.")
    how.add_argument("--serial", action="store_true", help="Act and learn in one process; a seed repeats exactly.")
    where = "Put the actors on a Ray cluster: its HOST:PORT, auto for the one that runs here, or local for a new one."
    parser.add_argument("--ray", metavar="ADDRESS", help=where)
    parser.add_argument("--tensorboard", action="store_true", help="Serve the run's charts while it trains.")
    add_learners_option(parser)
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    if options.serial and (options.ray is not None or options.learners > 1):
        raise UsageError(
            f"--serial runs in one process, so it cannot go with {'--ray' if options.learners == 1 else '--learners'}"
        )
    if follows_under_torchrun(options.learners, None):
        return
    cluster = None if options.ray is None else Cluster.find(options.ray)
    with output_to_stderr():
        summary = train_with_actors(read_request(options), options.actors, options.serial, options.tensorboard, cluster)
    print_result(summary)
