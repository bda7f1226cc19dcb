"""Joins a Ray cluster, or starts a private one. Nothing may import Ray before `connect`, which sets its variables."""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

from impala.errors import UsageError
from impala.launch.ray.shipping import files_to_ship

_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Otherwise, under `uv run`, Ray wants to upload the whole project.
    "RAY_COLOR_PREFIX": "0",  # Ray would write colour codes to a log file too.
}
_PRIVATE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # Otherwise actors get almost no CPU beside other work.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on any system.
}
_OBJECT_STORE_BYTES = 80 * 2**20  # The least that Ray allows, because nothing is put there.


def connect(address: str, cpus: int, code: list[Path], gpus: int = 0) -> str:
    """Connect to Ray, and return this node's address. `cpus` and `gpus` are the resources of a private cluster."""
    os.environ.update(_VARIABLES)
    try:
        if address == "local":
            return _start_private(cpus, gpus)
        return _join(address, code)
    except Exception as error:
        raise UsageError(f"cannot use the Ray cluster {address!r}: {error}") from None


def _start_private(cpus: int, gpus: int) -> str:
    """Start a cluster whose workers have this process's folder and import path, so that no code need travel."""
    os.environ.update(_PRIVATE_VARIABLES)
    import ray

    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=gpus,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )
    return "127.0.0.1"


def _join(address: str, code: list[Path]) -> str:
    import ray

    with tempfile.TemporaryDirectory() as folder:
        for relative_path, source in files_to_ship(code).items():
            copy = Path(folder, relative_path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
        runtime_env = {} if _has_submitted_folder() else {"working_dir": folder}
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    return str(ray.util.get_node_ip_address())


def _has_submitted_folder() -> bool:
    """Say whether `ray job submit` has sent the user's own working directory. A job can have only one."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    runtime_env = job.get("runtime_env") or {}
    return bool(runtime_env.get("working_dir"))
