"""Finds what a user names: a built-in choice, a `module:name` of their own, or an optional dependency."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from impala.errors import UsageError
from impala.system.install import install_command
from impala.system.text import suggest


def import_user_module(name: str) -> ModuleType:
    """Import a module, with the working directory on the import path."""
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.insert(0, working_directory)
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is not a module name; write my_env:make for `make` in my_env.py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        message = f"cannot import {name!r} from {working_directory}: {type(error).__name__}: {error}"
        if name.endswith(".py"):
            message += "; write the module's name without .py"
        raise UsageError(message) from error


def choose(setting: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Return what the value `name` of a setting stands for: one of `built_in`, or an attribute as in module:name."""
    module_name, _, attribute = name.rpartition(":")
    choices = vars(import_user_module(module_name)) if module_name else built_in
    if attribute in choices:
        return choices[attribute]
    hint = suggest(attribute, choices)
    if not hint and not module_name:
        hint = f"; choose from {', '.join(built_in)}, or write module:name"
    raise UsageError(f"unknown {setting} {name!r}{hint}")


def require(extra: str, *modules: str, load: bool = True) -> None:
    """Check that an extra's modules are installed, or say how to install them. With `load`, also import them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            needed = f"{module} and Python 3.13 or later" if extra == "mario" else module
            raise UsageError(f"this needs {needed}; run {install_command(extra)}")
        if load:
            importlib.import_module(module)
