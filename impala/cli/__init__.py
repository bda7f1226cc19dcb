"""The `impala` command. Each subcommand is a module with `add_arguments` and `run`, imported only when it is used."""

import argparse
import contextlib
import errno
import importlib
import io
import logging
import os
import sys
import threading
import time
from typing import NoReturn

from impala import __version__
from impala.errors import Interrupted, RunError, UsageError
from impala.system.console import logging_to_stderr
from impala.system.startup import importing
from impala.system.text import one_line, printable, suggest

log = logging.getLogger(__name__)

_THREADS_GRACE = 3.0  # Seconds.
COMMANDS = {
    "train": "Run a learner and its actors, here or on a Ray cluster",
    "learner": "Run a learner that actors connect to",
    "actor": "Play for a learner, on this machine or another",
    "sweep": "Try many settings: by a grid, a search, or population-based training",
    "status": "Show a run's actors and its bottleneck",
    "eval": "Score, watch or film a trained policy",
    "check": "Try an env and a model before a long run",
    "plot": "Draw learning curves, or write them as CSV",
    "export": "Write a trained policy as an ONNX model",
    "presets": "List the presets",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(arguments: list[str] | None = None) -> int:
    code = _main(arguments)
    if arguments is None and not all(thread.daemon for thread in threading.enumerate()[1:]):
        # Python would wait for ever for a thread that an env has left running.
        (timer := threading.Timer(_THREADS_GRACE, os._exit, [code])).daemon = True
        timer.start()
    return code


def _main(arguments: list[str] | None) -> int:
    if sys.platform == "win32":
        print("error: impala needs Linux; on Windows, run it in WSL (wsl --install)", file=sys.stderr)
        return 2
    from impala.system.processes import on_stop_signals  # Only now, for it needs signals that Windows lacks.

    began = time.monotonic()
    # Until a command has something to save, it just ends: an exception in the middle of importing torch can be lost.
    on_stop_signals(lambda number, _: os._exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _dispatch(arguments, began)
    except (UsageError, RunError) as error:
        _print_error(str(error), arguments)
        return 2 if isinstance(error, UsageError) else 1
    except Interrupted as stop:
        return 128 + stop.number
    except KeyboardInterrupt:  # A library has put its own in the place of ours.
        return 130
    except BrokenPipeError:
        return 0  # Whoever reads the result, such as `head`, has all that they want.
    finally:
        _flush()
    return 0


def _print_error(text: str, arguments: list[str]) -> None:
    for given in (argument.rpartition("=")[2].rstrip("/") for argument in arguments if "\n" in argument.strip()):
        text = text.replace(given, one_line(given))
    with contextlib.suppress(OSError):
        print(*(f"error: {line}" for line in printable(text).splitlines()), sep="\n", file=sys.stderr)


def _flush() -> None:
    """Python would flush at exit, and with the terminal or the pipe closed, replace the exit code with its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(arguments: list[str], began: float) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:9} {purpose}" for command, purpose in COMMANDS.items())
        return print(f"usage: impala COMMAND [--help] ...\n       impala --version\n\n{listing}")
    if name == "--version":
        return print("impala", __version__)
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name!r}{suggest(name, COMMANDS) or '; choose from ' + ', '.join(COMMANDS)}")

    with importing():
        command = importlib.import_module(f"impala.cli.{name}")
    parser = _Parser(f"impala {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    for argument in map(_dashed, arguments):
        # A user's algorithm brings settings of its own, which are checked once it is loaded.
        flag = argument.partition("=")[0]
        if flag.startswith("--loss.") and "--algo" in (known := parser._option_string_actions) and flag not in known:
            parser.add_argument(flag, dest=flag[2:].replace("-", "_"), help=argparse.SUPPRESS)
    options, unknown = parser.parse_known_args([_dashed(argument) for argument in arguments[1:]])
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
        raise UsageError("\n".join(f"unknown argument {f!r}{suggest(f, parser._option_string_actions)}" for f in flags))
    options.began = began
    with logging_to_stderr(logging.ERROR if getattr(options, "quiet", False) else logging.INFO):
        try:
            command.run(options)
        except Interrupted as stop:
            log.info("%s", stop)
            raise


def _dashed(argument: str) -> str:
    """Let a flag be spelled as its key in a config file is."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if argument.startswith("--") else argument
