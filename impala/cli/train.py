"""`impala train`: a learner that starts its own actors."""

import argparse

from impala.cli.arguments import whole_number
from impala.cli.rank_options import add_rank_options
from impala.cli.run_options import add_prometheus_option, add_run_options, print_result, read_request
from impala.distributed.torchrun import shared_token
from impala.distributed.worker import follow_under_torchrun
from impala.envs.isolation import output_to_stderr
from impala.errors import UsageError
from impala.launch.learner import train_with_actors
from impala.launch.ray import Cluster
from impala.wire.messages import MAX_ACTORS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    acting = parser.add_mutually_exclusive_group()
    acting.add_argument(
        "--actors",
        type=whole_number(1, MAX_ACTORS, auto=True),
        default="auto",
        metavar="N|auto",
        help="The number of actor processes. Default: auto.",
    )
    acting.add_argument("--serial", action="store_true", help="Act and learn in one process; a seed repeats exactly.")
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="Put the actors on a Ray cluster: its HOST:PORT, auto for the one that runs here, or local for a new one.",
    )
    parser.add_argument("--tensorboard", action="store_true", help="Serve the run's charts while it trains.")
    add_prometheus_option(parser)
    add_rank_options(parser)
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    if options.serial and options.learners > 1:
        raise UsageError("--serial runs in one process, so it cannot go with --learners")
    if options.serial and options.ray is not None:
        raise UsageError("--serial runs in one process, so it cannot go with --ray")
    if follow_under_torchrun(options.learners, options.private_network, shared_token):
        return
    cluster = None if options.ray is None else Cluster.find(options.ray)
    with output_to_stderr():
        summary = train_with_actors(
            read_request(options),
            options.actors,
            options.serial,
            tensorboard=options.tensorboard,
            cluster=cluster,
            private_network=options.private_network,
        )
    print_result(summary)
