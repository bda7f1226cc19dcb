"""`impala check`."""

import argparse
import contextlib
import itertools
import logging

from impala.check.correctness import check_correctness
from impala.check.speed import measure_speed
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.migrations.config import without_retired
from impala.checkpoints.trust import TRAINING_SETTINGS, Consent
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.config.layers import read_layer
from impala.launch.learner import auto_actors
from impala.launch.session import Request, Session
from impala.system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = _without_run_folder(read_request(options))
    actors = auto_actors(request.device)
    with contextlib.ExitStack() as stack:
        session = Session(request, stack, actors)
        # Lines about actors that join and leave would come between the findings.
        fleet_log = logging.getLogger("impala.system.throttle")
        fleet_log.setLevel(logging.WARNING)
        stack.callback(fleet_log.setLevel, logging.NOTSET)
        for topic, finding in itertools.chain(check_correctness(session), measure_speed(session, actors)):
            print(printable(f"{topic:10}{finding}"), flush=True)


def _without_run_folder(request: Request) -> Request:
    """A check takes the settings of `--run`, but starts from new weights and writes nothing."""
    settings = request.settings
    if request.run is not None and RunFolder(request.run).config.exists():
        stored = without_retired(read_layer(RunFolder(request.run).config))
        Consent(request.trust, named=settings).check_overridden(request.run, stored, TRAINING_SETTINGS)
        settings = merge(stored, settings)
    return request._replace(settings=settings, run=None, resume_from=None)
