"""`impala presets`."""

import argparse

from impala.config.layers import presets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> None:
    for name, text in presets().items():
        print(f"{name:12}{text.splitlines()[0].removeprefix('# ')}")
