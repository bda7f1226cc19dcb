"""The Ray tasks that run on the nodes. Each starts one child process, and returns its exit code.

The token is an argument of the task, because Ray shows a job's environment in its dashboard, but never a task's
arguments. Ray passes on whatever the child prints, such as that it cannot reach the learner.
"""

import socket
import time

from impala.actor.host import supervised_command
from impala.distributed.worker_command import worker_command
from impala.system.processes import Child
from impala.wire.address import Address

_POLL_SECONDS = 0.2
_LEAVE_SECONDS = 3.0


def play(learner: Address, token: str, actors: int) -> int:
    """Run one `impala actor` command, whose actors share one download of the weights."""
    return _run(supervised_command(learner, actors, socket.gethostname()), token)


def learn(leader: Address, token: str, rank: int) -> int:
    """Run a rank. It sees only the GPU that Ray has given to this task."""
    return _run(worker_command(leader, rank), token)


def _run(arguments: list[str], token: str) -> int:
    child = Child(arguments, token)
    try:
        while True:
            code = child.exit_code()
            if code is not None:
                return code
            time.sleep(_POLL_SECONDS)
    finally:
        child.terminate()  # Not killed at once, so that it can say goodbye to the learner.
        child.close(grace=_LEAVE_SECONDS)
