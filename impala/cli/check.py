"""`impala check`."""

import argparse

from impala.cli.run_options import add_run_options, read_request
from impala.config.layers import merge, read_layer
from impala.run.folder import RunFolder
from impala.text import printable
from impala.wiring.resolve import resolve
from impala.wiring.trial import trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    saved = request.run and RunFolder(request.run).config
    plan = resolve(merge(read_layer(saved) if saved and saved.exists() else {}, request.settings), request.device)
    for topic, finding in trial(plan):
        print(printable(f"{topic:10}{finding}"), flush=True)
