"""Kinds of argument that several commands take."""

import argparse
from collections.abc import Callable
from typing import Any, Literal

from impala.config.layers import parse_value
from impala.config.units import parse_count
from impala.system.processes import TOKEN_VARIABLE
from impala.system.text import user_path

_NO_LIMIT = 2**63 - 1


def whole_number(least: int, most: int = _NO_LIMIT, auto: bool = False) -> Callable[[str], int | Literal["auto"]]:
    """Return an argparse type for a count such as 20k. With `auto`, it also accepts the word auto."""
    if auto:
        wanted = f"auto or from {least} to {most}"
    elif most < _NO_LIMIT:
        wanted = f"from {least} to {most}"
    else:
        wanted = f"a whole number of at least {least}"

    def parse(text: str) -> int | Literal["auto"]:
        if auto and text.lower() == "auto":
            return "auto"
        refusal = argparse.ArgumentTypeError(f"should be {wanted}, not {text!r}")
        try:
            number = parse_count(text)
        except ValueError:
            raise refusal from None
        if not least <= number <= most:
            raise refusal
        return number

    return parse


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "A run folder, a checkpoint file, or hf://USER/NAME."
    parser.add_argument("run", type=user_path, metavar="RUN_OR_CHECKPOINT", help=meaning)


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        action="store_true",
        help="Run whatever code a checkpoint or a run folder names. Use this only if you trust whoever made it.",
    )


def add_token_options(parser: argparse.ArgumentParser, token_help: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--token-file", type=user_path, metavar="FILE", help=f"{token_help} Or set {TOKEN_VARIABLE}.")
    insecure_help = "Use no token and no encryption. Give it to the learner and to its actors."
    group.add_argument("--insecure", action="store_true", help=insecure_help)


def add_learners_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--learners",
        type=whole_number(1, 256),
        default=1,
        metavar="N",
        help="Learners that share each batch, with a GPU each. Under torchrun, its number of processes. Default: 1.",
    )


def add_env_arg_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-arg",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="A keyword argument for the env; repeat the flag for more. KEY=from-env:NAME reads it from the "
        "environment variable NAME. A key, token, secret or password is never stored.",
    )


def read_env_args(pairs: list[str]) -> dict[str, Any]:
    """Return the env arguments that the `--env-arg` flags give."""
    arguments = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        arguments[key.strip()] = parse_value(value)
    return arguments


def _key_and_value(pair: str) -> str:
    key, equals, _ = pair.partition("=")
    if not equals or not key.strip():
        # The message does not quote the argument, because it may be a secret.
        raise argparse.ArgumentTypeError("should be KEY=VALUE, with no spaces around the =")
    return pair
