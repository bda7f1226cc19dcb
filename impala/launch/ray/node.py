"""What runs on each node, as a Ray task: one `impala actor` command, so one download of the weights; or a learner."""

import socket
import time

from impala.actor.host import supervised_command
from impala.system.processes import Child
from impala.wire.address import Address


def play(learner: Address, token: str, actors: int) -> int:
    """Return the command's exit code. Ray passes on what it prints, such as that it cannot reach the learner.

    The token comes as an argument because Ray shows a job's environment in its dashboard, but never a task's arguments.
    """
    return _run(supervised_command(learner, actors, socket.gethostname()), token)


def learn(meeting: Address, token: str, rank: int, learners: int) -> int:
    return _run(["impala.distributed.worker", str(rank), str(learners), str(meeting)], token)


def _run(arguments: list[str], token: str) -> int:
    host = Child(arguments, token)
    try:
        while (code := host.exit_code()) is None:
            time.sleep(0.2)
        return code
    finally:
        host.terminate()  # So that the learner hears a goodbye.
        host.close(grace=3)
