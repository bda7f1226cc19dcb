"""`impala check`."""

import argparse
import itertools
import logging

from impala.build.resolve import resolve
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.config.layers import read_layer
from impala.launch.learner import auto_actors
from impala.launch.rehearsal import rehearse
from impala.launch.trial import trial
from impala.run.folder import RunFolder
from impala.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    saved = request.run and RunFolder(request.run).config
    asked = merge(read_layer(saved) if saved and saved.exists() else {}, request.settings)
    plan = resolve(asked, request.device, actors := auto_actors(request.device))
    logging.getLogger("impala.throttle").setLevel(logging.WARNING)  # That actors join and leave is no finding.
    try:
        for topic, finding in itertools.chain(trial(plan), rehearse(plan, actors)):
            print(printable(f"{topic:10}{finding}"), flush=True)
    finally:
        logging.getLogger("impala.throttle").setLevel(logging.NOTSET)
