"""The options of `train` and `learner` that are about several learners."""

import argparse

from impala.cli.arguments import add_learners_option


def add_rank_options(parser: argparse.ArgumentParser) -> None:
    add_learners_option(parser)
    parser.add_argument(
        "--private-network",
        action="store_true",
        help="Allow learners on several machines, by torchrun or Ray. What they exchange is not encrypted, so say this "
        "only if you trust every machine that can reach them.",
    )
