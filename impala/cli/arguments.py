"""Kinds of argument that several commands take."""

import argparse
from typing import Literal

from impala.text import user_path
from impala.wire.keys import TOKEN_VARIABLE
from impala.wire.messages import MAX_ACTORS_A_HOST


def process_count(text: str) -> int | Literal["auto"]:
    if text.lower() == "auto":
        return "auto"
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ACTORS_A_HOST):
        raise argparse.ArgumentTypeError(f"should be auto or from 1 to {MAX_ACTORS_A_HOST}, not {text!r}")
    return int(text)


def add_token_options(parser: argparse.ArgumentParser, token_help: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--token-file", type=user_path, metavar="FILE", help=f"{token_help} Or set {TOKEN_VARIABLE}.")
    group.add_argument("--insecure", action="store_true", help="Use no token and no encryption, even beyond loopback.")
