"""`impala check`."""

import argparse
import contextlib
import itertools
import logging

from impala.check.correctness import trial
from impala.check.speed import rehearse
from impala.checkpoints.folder import RunFolder
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.config.layers import read_layer
from impala.launch.learner import auto_actors
from impala.launch.session import Session
from impala.system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    saved = request.run and RunFolder(request.run).config
    asked = merge(read_layer(saved) if saved and saved.exists() else {}, request.settings)
    with contextlib.ExitStack() as stack:
        session = Session(
            request._replace(settings=asked, run=None, resume_from=None), stack, actors := auto_actors(request.device)
        )
        stack.callback((comings_and_goings := logging.getLogger("impala.system.throttle")).setLevel, logging.NOTSET)
        comings_and_goings.setLevel(logging.WARNING)
        for topic, finding in itertools.chain(trial(session), rehearse(session, actors)):
            print(printable(f"{topic:10}{finding}"), flush=True)
