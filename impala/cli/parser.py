"""Parses a command's arguments, and reports mistakes as UsageError."""

import argparse
import re
from typing import NoReturn

from impala.errors import UsageError
from impala.system.text import suggest

_FLAG_IN_HELP = re.compile(r"^  \S*?(--[\w.-]+)", re.MULTILINE)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def parse_command(self, arguments: list[str], began: float) -> argparse.Namespace:
        """Return the options. Their `began` is when the command started, by the monotonic clock."""
        arguments = [with_dashes(argument) for argument in arguments]
        options, unknown = self.parse_known_args(arguments, argparse.Namespace(began=began))

        # A user's own algorithm brings settings that have no flags yet. They are checked once it is loaded.
        loss_flags = {flag for flag in _names(unknown) if flag.startswith("--loss.")}
        if loss_flags and "algo" in options:
            for flag in sorted(loss_flags):
                self.add_argument(flag, dest=flag.removeprefix("--").replace("-", "_"), help=argparse.SUPPRESS)
            options, unknown = self.parse_known_args(arguments, argparse.Namespace(began=began))

        if unknown:
            known = _FLAG_IN_HELP.findall(self.format_help())
            lines = [f"unknown argument {name!r}{suggest(name, known)}" for name in _names(unknown)]
            raise UsageError("\n".join(lines))
        return options


def with_dashes(argument: str) -> str:
    """Spell a flag with dashes, so that it can also be typed as its key in a config file is."""
    if not argument.startswith("--"):
        return argument
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value


def _names(unknown: list[str]) -> list[str]:
    """Return the flags among the unknown arguments, or all of them if none is a flag, without their values."""
    flags = [argument for argument in unknown if argument.startswith("--")]
    return [argument.partition("=")[0] for argument in flags or unknown]
