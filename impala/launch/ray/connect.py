"""Joins a Ray cluster, or starts a private one. Nothing may import Ray before `connect`, which sets its variables."""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from impala.errors import UsageError
from impala.launch.ray.shipping import files_to_ship

_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run`, Ray demands the whole project.
    "RAY_COLOR_PREFIX": "0",  # It would colour a log file too.
}
_PRIVATE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # Or actors get almost no CPU beside other work.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this is what keeps Ray to loopback.
}


def connect(address: str, cpus: int, code: list[Path]) -> str:
    """Return this node's address. `cpus` are those of a private cluster."""
    os.environ |= _VARIABLES | (_PRIVATE_VARIABLES if address == "local" else {})
    try:
        return _start_private(cpus) if address == "local" else _join(address, code)
    except Exception as error:
        raise UsageError(f"cannot use the Ray cluster {address!r}: {error}") from None


def _start_private(cpus: int) -> str:
    """Its workers have this process's folder and import path, so no code need travel."""
    import ray

    least = 80 * 2**20  # Nothing is put in the object store.
    sizes: dict[str, Any] = {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": least}
    ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **sizes)
    return "127.0.0.1"


def _join(address: str, code: list[Path]) -> str:
    import ray

    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    with tempfile.TemporaryDirectory() as folder:
        for place, source in files_to_ship(code).items():
            Path(folder, place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, Path(folder, place))
        # A job has one working directory, and `ray job submit` may have sent the user's own.
        runtime_env = {} if submitted.get("working_dir") else {"working_dir": folder}
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    return str(ray.util.get_node_ip_address())
