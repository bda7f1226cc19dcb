"""`impala learner`."""

import argparse
import logging
import os
import shlex
import socket
from pathlib import Path

from impala.cli.arguments import add_learners_option, add_token_options, whole_number
from impala.cli.run_options import add_run_options, print_result, read_request
from impala.distributed.worker import follows_under_torchrun
from impala.launch.learner import serve
from impala.wire.address import DEFAULT_ADDRESS, Address
from impala.wire.keys import TOKEN_VARIABLE, read_or_create_token, token_from_environment

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Default: %(default)s.")
    add_token_options(parser, "The token that actors need; created if missing.")
    expected = "Give each of this many actors fewer envs by default, for less lag. Any number may join."
    parser.add_argument("--expect-actors", type=whole_number(1), default=1, metavar="N", help=expected)
    add_learners_option(parser)
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    address = Address.parse(options.listen, lowest_port=0)
    file: Path | None = options.token_file
    token = None if options.insecure or file else token_from_environment()
    if not (token or file or options.insecure or address.is_loopback):
        file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "impala", "token")
    if file:
        token = read_or_create_token(file)
    if follows_under_torchrun(options.learners, token):
        return

    def announce(bound: Address) -> None:
        reachable = bound._replace(host=socket.gethostname()) if bound.host in ("0.0.0.0", "::") else bound
        command = f"impala actor --connect {shlex.quote(str(reachable))}"
        if bound.is_loopback:
            log.info("listening on %s; start actors with:", bound)
            command += f" --token-file {shlex.quote(str(file))}" if file else ""
        elif token is None:
            log.warning("listening on %s with no token, so anyone who can reach it can join; start actors with:", bound)
            command += " --insecure"
        else:
            copy = f"copy {file} there as impala.token" if file else f"set {TOKEN_VARIABLE} there as it is here"
            log.info("listening on %s; for actors on another machine, %s and run:", bound, copy)
            command += " --token-file impala.token" if file else ""
        log.info("  %s --procs auto", command)
        if not bound.is_loopback and Path("/.dockerenv").exists():
            log.info("this is a container: from outside it, use its host's name and the port that is published there")

    print_result(serve(request, address, token, announce, options.expect_actors))
