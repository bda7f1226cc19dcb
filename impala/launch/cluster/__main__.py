"""The Ray driver: it joins or starts a cluster, and tends the job until it is stopped."""

import json
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from impala.errors import RunError, UsageError
from impala.launch.cluster.shipping import files_to_ship
from impala.launch.console import logging_to_stderr
from impala.processes import StopSignals
from impala.wire.address import Address
from impala.wire.keys import TOKEN_VARIABLE

log = logging.getLogger("impala.ray")

_POLL_SECONDS = 1.0
_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run`, Ray demands the whole project.
    "RAY_COLOR_PREFIX": "0",  # It would colour a log file too.
}
_PRIVATE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # Or actors get almost no CPU beside other work.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this is what keeps Ray to loopback.
}


def start_private(actors: int) -> str:
    """Its workers have this process's folder and import path, so no code need travel. Returns this node's address."""
    import ray

    least = 80 * 2**20  # Nothing is put in the object store.
    sizes: dict[str, Any] = {"num_cpus": actors, "num_gpus": 0, "object_store_memory": least}
    ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **sizes)
    return "127.0.0.1"


def join(address: str, code: list[Path]) -> str:
    """Returns this node's address."""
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


def drive(address: str, port: int, actors: int, code: list[Path]) -> None:
    token = os.environ.pop(TOKEN_VARIABLE)  # Or a private cluster's processes would inherit it.
    os.environ |= _VARIABLES | (_PRIVATE_VARIABLES if address == "local" else {})  # Ray reads them as it is imported.
    from impala.launch.cluster.job import Job

    try:
        here = start_private(actors) if address == "local" else join(address, code)
    except Exception as error:
        raise UsageError(f"cannot use the Ray cluster {address!r}: {error}") from None
    job = Job(Address(here, port), token, actors)
    with StopSignals() as stop:
        while not stop.received():
            job.tend()
            time.sleep(_POLL_SECONDS)


def main(address: str, port: str, actors: str, *code: str) -> int:
    with logging_to_stderr():
        try:
            drive(address, int(port), int(actors), list(map(Path, code)))
        except (UsageError, RunError) as error:
            log.warning("%s", error)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            pass
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
