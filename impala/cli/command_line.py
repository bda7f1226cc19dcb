"""Removes secrets from the command line that this process shows to others."""

import sys

from impala.config.layers import parse_value
from impala.config.secrets import redacted_args
from impala.system.redaction import PLACEHOLDER

_FLAGS = ("--env-arg", "--env_arg")


def hide_secret_arguments() -> None:
    """Hide secret env arguments from `ps`, and from libraries that record `sys.argv`, as trackers do."""
    arguments = _without_secrets(sys.argv[1:])
    if arguments == sys.argv[1:]:
        return
    import setproctitle  # It is imported only when needed, because importing it can change the process.

    setproctitle.setproctitle(" ".join(["impala", *arguments]))
    sys.argv[1:] = arguments
    sys.orig_argv[:] = _without_secrets(sys.orig_argv)


def _without_secrets(arguments: list[str]) -> list[str]:
    shown = []
    previous = ""
    for argument in arguments:
        flag, _, pair = argument.partition("=")
        if previous in _FLAGS:
            shown.append(_hide_value(argument))
        elif flag in _FLAGS and pair:
            shown.append(f"{flag}={_hide_value(pair)}")
        else:
            shown.append(argument)
        previous = argument
    return shown


def _hide_value(pair: str) -> str:
    key, _, text = pair.partition("=")
    env_args = {key.strip(): parse_value(text)}
    # Their texts are compared, because NaN differs from itself.
    if repr(redacted_args(env_args)) == repr(env_args):
        return pair
    return f"{key}={PLACEHOLDER}"
