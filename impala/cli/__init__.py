"""The `impala` command. Each subcommand is a module with `add_arguments` and `run`, imported only when it is used."""

import contextlib
import errno
import importlib
import io
import logging
import os
import sys
import threading
import time

from impala import __version__
from impala.cli.parser import Parser
from impala.errors import Interrupted, RunError, UsageError
from impala.system.console import logging_to_stderr
from impala.system.startup import importing
from impala.system.text import one_line, printable, suggest

log = logging.getLogger(__name__)

COMMANDS = {
    "train": "Run a learner and its actors, here or on a Ray cluster",
    "learner": "Run a learner that actors connect to",
    "actor": "Play for a learner, on this machine or another",
    "sweep": "Try many settings: by a grid, a search, or population-based training",
    "status": "Show a run's actors and its bottleneck",
    "eval": "Score, watch or film a trained policy",
    "check": "Try an env and a model before a long run",
    "plot": "Draw learning curves, or write them as CSV",
    "compare": "Compare settings over seeds and envs, with intervals",
    "export": "Write a trained policy as an ONNX model",
    "push": "Upload a trained policy to the Hugging Face Hub",
    "presets": "List the presets",
}

_THREADS_GRACE_SECONDS = 3.0


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit code. Without `arguments`, this is the program and reads `sys.argv`."""
    if sys.platform == "win32":
        print("error: impala needs Linux; on Windows, run it in WSL (wsl --install)", file=sys.stderr)
        return 2
    began = time.monotonic()
    _prepare_process()
    if arguments is not None:
        return _exit_code(arguments, began)

    from impala.cli.command_line import hide_secret_arguments  # Windows cannot import it.

    arguments = sys.argv[1:]
    hide_secret_arguments()
    code = _exit_code(arguments, began)
    _exit_despite_threads(code)
    return code


def _prepare_process() -> None:
    from impala.system.processes import on_stop_signals  # It is imported late, because Windows lacks its signals.

    # Until a command has something to save, a signal just ends it. An exception could be lost while torch is imported.
    on_stop_signals(lambda number, _: os._exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _exit_code(arguments: list[str], began: float) -> int:
    try:
        _dispatch(arguments, began)
    except UsageError as error:
        _print_error(str(error), arguments)
        return 2
    except RunError as error:
        _print_error(str(error), arguments)
        return 1
    except Interrupted as stop:
        return 128 + stop.number
    except KeyboardInterrupt:  # A library has replaced our handler for Ctrl-C.
        return 130
    except BrokenPipeError:  # The reader of the result, such as `head`, has all that it wants.
        return 0
    finally:
        _flush_output()
    return 0


def _dispatch(arguments: list[str], began: float) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        _print_usage()
    elif name == "--version":
        print("impala", __version__)
    elif name in COMMANDS:
        _run_command(name, arguments[1:], began)
    else:
        name = name.partition("=")[0]  # What follows may be a secret.
        hint = suggest(name, COMMANDS) or f"; choose from {', '.join(COMMANDS)}"
        raise UsageError(f"unknown command {name!r}{hint}")


def _print_usage() -> None:
    print("usage: impala COMMAND [--help] ...")
    print("       impala --version")
    print()
    for command, purpose in COMMANDS.items():
        print(f"  {command:9} {purpose}")


def _run_command(name: str, arguments: list[str], began: float) -> None:
    with importing():
        command = importlib.import_module(f"impala.cli.{name}")
    parser = Parser(f"impala {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    options = parser.parse_command(arguments, began)

    is_quiet = getattr(options, "quiet", False)
    with logging_to_stderr(logging.ERROR if is_quiet else logging.INFO):
        try:
            command.run(options)
        except Interrupted as stop:
            log.info("%s", stop)
            raise


def _print_error(text: str, arguments: list[str]) -> None:
    """Print each line of `text` as an error. A line break that came from an argument does not start a new line."""
    for argument in arguments:
        if "\n" in argument.strip():
            value = argument.rpartition("=")[2].rstrip("/")
            text = text.replace(value, one_line(value))
    with contextlib.suppress(OSError):
        for line in printable(text).splitlines():
            print(f"error: {line}", file=sys.stderr)


def _flush_output() -> None:
    """Flush now, because if Python's own flush at exit meets a closed terminal or pipe, it changes the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _exit_despite_threads(code: int) -> None:
    """Make sure that the process ends soon. Python would wait for ever for a thread that an env has left running."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if not all(thread.daemon for thread in others):
        timer = threading.Timer(_THREADS_GRACE_SECONDS, os._exit, [code])
        timer.daemon = True
        timer.start()
