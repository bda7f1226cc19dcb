"""Kinds of argument that several commands take."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any, Literal

from impala.config.layers import parse_value
from impala.config.units import parse_count
from impala.errors import UsageError
from impala.system.text import user_path
from impala.wire.keys import TOKEN_VARIABLE


def whole_number(least: int, most: int = 2**63 - 1, auto: bool = False) -> Callable[[str], int | Literal["auto"]]:
    def parse(text: str) -> int | Literal["auto"]:
        if auto and text.lower() == "auto":
            return "auto"
        with contextlib.suppress(ValueError):
            if least <= (number := parse_count(text)) <= most:
                return number
        wanted = f"auto or from {least} to {most}" if auto else f"a whole number of at least {least}"
        wanted = f"from {least} to {most}" if most < 2**63 - 1 and not auto else wanted
        raise argparse.ArgumentTypeError(f"should be {wanted}, not {text!r}")

    return parse


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=user_path, metavar="RUN_OR_CHECKPOINT", help="A run folder stands for its policy.")


def add_token_options(parser: argparse.ArgumentParser, token_help: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--token-file", type=user_path, metavar="FILE", help=f"{token_help} Or set {TOKEN_VARIABLE}.")
    group.add_argument("--insecure", action="store_true", help="Use no token and no encryption, even beyond loopback.")


def add_learners_option(parser: argparse.ArgumentParser) -> None:
    text = "Learners that share each batch, a GPU each. Under torchrun, its number of processes. Default: 1."
    parser.add_argument("--learners", type=whole_number(1, 256), default=1, metavar="N", help=text)


def add_env_arg_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env-arg", action="append", default=[], metavar="KEY=VALUE", help="For the env; repeats.")


def read_env_args(pairs: list[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"--env-arg {pair!r} should be KEY=VALUE")
        arguments[key.strip()] = parse_value(value)
    return arguments
