"""Finds what a user names: a built-in choice, a `module:name` of their own, or an optional dependency."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from impala.errors import UsageError
from impala.system.text import suggest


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


def choose(setting: str, name: str, built_in: Mapping[str, Any]) -> Any:
    module_name, _, attribute = name.rpartition(":")
    choices = vars(import_user_module(module_name)) if module_name else built_in
    if attribute not in choices:
        listing = "" if module_name else f"; choose from {', '.join(built_in)}, or write module:name"
        raise UsageError(f"unknown {setting} {name!r}{suggest(attribute, choices) or listing}")
    return choices[attribute]


def require(extra: str, *modules: str, load: bool = True) -> None:
    """Find an extra's modules and, with `load`, import them; or say how to install it."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            python = ", on Python 3.13 or later" if extra == "mario" else ""
            raise UsageError(f"this needs {module}; run pip install 'impala-rl[{extra}]'{python}")
        if load:
            importlib.import_module(module)
