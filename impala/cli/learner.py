"""`impala learner`: a learner that waits for actors to connect."""

import argparse
import logging
import shlex
import socket
from functools import partial
from pathlib import Path

from impala.cli.arguments import add_token_options, whole_number
from impala.cli.rank_options import add_rank_options
from impala.cli.run_options import add_prometheus_option, add_run_options, print_result, read_request
from impala.distributed.worker import follow_under_torchrun
from impala.launch.learner import serve
from impala.system.processes import TOKEN_VARIABLE
from impala.wire.address import DEFAULT_ADDRESS, Address
from impala.wire.keys import Token, default_token_path, find_token

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Where actors connect. Default: %(default)s."
    )
    add_token_options(parser, "The token that actors need; created if missing. Default: ~/.config/impala/token.")
    parser.add_argument(
        "--expect-actors",
        type=whole_number(1),
        metavar="N",
        help="Choose defaults that suit this many actors, such as fewer envs for each. Any number may join.",
    )
    add_prometheus_option(parser)
    add_rank_options(parser)
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    address = Address.parse(options.listen, lowest_port=0)
    token = find_token(options.token_file, options.insecure)
    if follow_under_torchrun(options.learners, options.private_network, lambda: token.value):
        return
    summary = serve(
        request,
        address,
        token.value,
        announce=partial(_announce, token),
        actors=options.expect_actors,
        private_network=options.private_network,
    )
    print_result(summary)


def _announce(token: Token, bound: Address) -> None:
    """Say where the learner listens, and give the command that starts actors for it."""
    reachable = bound
    if bound.host in ("0.0.0.0", "::"):
        reachable = bound._replace(host=socket.gethostname())
    command = ["impala", "actor", "--connect", str(reachable)]

    if token.value is None:
        log.warning("listening on %s with no token, so anyone who can reach it can join; start actors with:", bound)
        command.append("--insecure")
    elif bound.is_loopback:
        variable = "" if token.file else f"set {TOKEN_VARIABLE} as it is here, and "
        log.info("listening on %s; %sstart actors with:", bound, variable)
        if token.file and token.file != default_token_path():
            command += ["--token-file", str(token.file)]
    elif token.file:
        log.info(
            "listening on %s; for actors on another machine, copy %s there as impala.token and run:", bound, token.file
        )
        command += ["--token-file", "impala.token"]
    else:
        log.info(
            "listening on %s; for actors on another machine, set %s there as it is here and run:", bound, TOKEN_VARIABLE
        )

    log.info("  %s --procs auto", shlex.join(command))
    if not bound.is_loopback and Path("/.dockerenv").exists():
        log.info("this is a container: from outside it, use its host's name and the port that is published there")
