"""`impala presets` lists the presets, and what each is for."""

import argparse

from impala.config.layers import presets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(options: argparse.Namespace) -> None:
    for name, text in presets().items():
        purpose = text.splitlines()[0].removeprefix("# ")
        print(f"{name:12}{purpose}")
