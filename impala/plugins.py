"""Finds what a user names as `module:name`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from impala.errors import UsageError


def import_user_module(name: str) -> ModuleType:
    """Import a module with the working directory on the path."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is not a module name; write my_env:make for `make` in my_env.py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        hint = "; write the module's name without .py" if name.endswith(".py") else ""
        raise UsageError(f"cannot import {name!r} from {here}: {type(error).__name__}: {error}{hint}") from error
