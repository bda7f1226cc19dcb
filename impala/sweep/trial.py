"""The main module of a trial's process. It trains the jobs that its runner sends, as `impala train --serial` would.

After a job that pauses, it stays for another, because importing torch can take longer than a stage of training.
"""

import argparse
import os
import shutil
import sys
import time
import tomllib
import traceback
from multiprocessing.connection import Connection

from impala.errors import Interrupted, RunError, UsageError
from impala.sweep.job import Job, log_path
from impala.system.console import logging_to_stderr
from impala.system.redaction import redact
from impala.system.startup import importing

PAUSED = b"paused"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--connection", type=int, required=True, help="The descriptor on which jobs arrive.")
    descriptor = parser.parse_args().connection
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)

    while True:
        job = Job.model_validate_json(connection.recv_bytes())
        _print_to_log(job)
        try:
            has_paused = _train(job)
        except Interrupted as stop:
            return 128 + stop.number
        except Exception as error:
            _print_error(error)
            return 2 if isinstance(error, UsageError) else 1
        if not has_paused:
            return 0
        connection.send_bytes(PAUSED)


def _train(job: Job) -> bool:
    """Train, and say whether the run only paused."""
    began = time.monotonic()
    with importing():
        from impala.checkpoints.folder import RunFolder
        from impala.launch.learner import train_with_actors
        from impala.launch.session import Request

    adopt = job.adopt if job.adopt and job.adopt.exists() else None

    def forget_adopted(_row: object) -> None:
        """By its first row of metrics the run holds these weights, so a restart goes on from its own checkpoint."""
        if adopt:
            adopt.unlink(missing_ok=True)

    request = Request(
        settings=tomllib.loads(job.settings),
        run=job.run,
        device=job.device,
        began=began,
        resume_from=str(adopt) if adopt else None,
        callback=forget_adopted if adopt else None,
        pause_at=job.pause_at,
        trust=job.trust,
    )
    with logging_to_stderr():
        summary = train_with_actors(request, actors=1, serial=True)
    if job.adopt:
        job.adopt.unlink(missing_ok=True)
        # The weights that it gave up, and its earlier configs, would pile up with every stage.
        shutil.rmtree(RunFolder(job.run).superseded, ignore_errors=True)
    return job.pause_at is not None and summary["status"] == "stopped" and summary["frames"] >= job.pause_at


def _print_to_log(job: Job) -> None:
    with log_path(job.run).open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


def _print_error(error: Exception) -> None:
    """The runner takes the log's last line as the reason for the failure."""
    if isinstance(error, UsageError | RunError):
        text = "\n".join(f"error: {line}" for line in str(error).splitlines())
    else:
        text = traceback.format_exc()
    print(redact(text), file=sys.stderr)


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # A plain exit would wait for ever for a thread that an env has left running.
