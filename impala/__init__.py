"""IMPALA that you can really run. The names in `__all__` are the whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from impala.algorithms.base import Algorithm
    from impala.algorithms.impala import Impala
    from impala.algorithms.vtrace import vtrace
    from impala.config.schema import Config
    from impala.launch.learner import train
    from impala.policy.load import load_policy

__version__ = "0.1.0"
__all__ = ["Algorithm", "Config", "Impala", "load_policy", "train", "vtrace"]

# Each name is imported on first use, because torch takes seconds and 500 MB to load, and neither `impala status` nor
# the host process of `impala actor` needs it.
_MODULES = {
    "Algorithm": "impala.algorithms.base",
    "Impala": "impala.algorithms.impala",
    "load_policy": "impala.policy.load",
    "Config": "impala.config.schema",
    "train": "impala.launch.learner",
    "vtrace": "impala.algorithms.vtrace",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'impala' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
