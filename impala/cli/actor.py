"""`impala actor`."""

import argparse
import logging
import os
import socket
import time
from pathlib import Path

from impala.actor.host import Host, HostOptions
from impala.cli.arguments import add_token_options, whole_number
from impala.config.units import parse_duration
from impala.errors import UsageError
from impala.system import machine
from impala.system.processes import TOKEN_VARIABLE, StopSignals
from impala.wire.address import DEFAULT_ADDRESS, Address
from impala.wire.keys import default_token_path, read_or_create_token, read_token, token_from_environment
from impala.wire.messages import MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_TOKEN_FILE_SECONDS = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--connect",
        default=os.environ.get("IMPALA_CONNECT") or DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help="The learner. Or set IMPALA_CONNECT.",
    )
    add_token_options(parser, "A copy of the learner's token. Default: your own token file.")
    parser.add_argument(
        "--procs",
        type=whole_number(1, MAX_ACTORS_A_HOST, auto=True),
        default=1,
        metavar="N|auto",
        help="How many actors to run; auto is one for each core.",
    )
    parser.add_argument("--name", default=socket.gethostname(), metavar="NAME", help="For charts. Default: hostname.")
    parser.add_argument(
        "--patience",
        default="15m",
        metavar="TIME",
        help="Give up after this long with no learner. Default: %(default)s.",
    )
    parser.add_argument("--quiet", action="store_true", help="Print only an error that ends the command.")


def run(options: argparse.Namespace) -> None:
    address = Address.parse(options.connect)
    try:
        patience = parse_duration(options.patience)
    except ValueError as error:
        raise UsageError(f"--patience {options.patience!r} {error}") from None

    if options.insecure:
        token = None
    elif options.token_file:
        token = _wait_for_token(options.token_file, min(patience, _TOKEN_FILE_SECONDS))
    else:
        token = token_from_environment() or _own_token(address)

    actors = options.procs
    if actors == "auto":
        actors = min(machine.cores(), MAX_ACTORS_A_HOST)
    with StopSignals() as signals:
        Host(HostOptions(address, token, options.name, actors, patience), signals.received).run()


def _wait_for_token(path: Path, seconds: float) -> str:
    """The learner creates the file, and an actor may start first."""
    deadline = time.monotonic() + seconds
    if not os.path.lexists(path):
        log.info("the token file %s does not exist; waiting %g s for a learner to create it", path, seconds)
    while not os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(0.2)
    return read_token(path)


def _own_token(address: Address) -> str:
    """An actor imports the modules that its learner names, so it always has a token unless it is told otherwise."""
    path = default_token_path()
    if address.is_loopback:
        return read_or_create_token(path)  # If this actor starts first, the user's learner finds the file here.
    if os.path.lexists(path):
        return read_token(path)
    raise UsageError(f"a learner at {address} needs its token: give --token-file or {TOKEN_VARIABLE}, or --insecure")
