"""The Ray driver: it joins or starts a cluster, and tends the job until it is stopped."""

import logging
import os
import sys
import time
from pathlib import Path

from impala.errors import RunError, UsageError
from impala.launch.ray.connect import connect
from impala.system.console import logging_to_stderr
from impala.system.processes import StopSignals
from impala.wire.address import Address
from impala.wire.keys import TOKEN_VARIABLE

log = logging.getLogger("impala.ray")

_POLL_SECONDS = 1.0


def drive(address: str, port: int, actors: int, learners: int, meeting: int, gpus: int, code: list[Path]) -> None:
    token = os.environ.pop(TOKEN_VARIABLE)  # Or a private cluster's processes would inherit it.
    here = connect(address, actors, code)
    from impala.launch.ray.job import Job, start_learners

    ranks = start_learners(Address(here, meeting), token, learners, bool(gpus)) if meeting else []
    job = Job(Address(here, port), token, actors, learners)
    with StopSignals() as stop:
        while not stop.received():
            job.tend(ranks)
            time.sleep(_POLL_SECONDS)


def main(address: str, *arguments: str) -> int:
    with logging_to_stderr():
        try:
            port, actors, learners, meeting, gpus = map(int, arguments[:5])
            drive(address, port, actors, learners, meeting, gpus, list(map(Path, arguments[5:])))
        except (UsageError, RunError) as error:
            log.warning("%s", error)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            pass
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
