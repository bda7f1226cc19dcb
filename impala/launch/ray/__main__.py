"""The Ray driver. It joins or starts a cluster, and keeps the actors running there until it is stopped."""

import logging
import os
import sys
import time

from impala.errors import RunError, UsageError
from impala.launch.ray import DriverRequest
from impala.launch.ray.connect import connect
from impala.system.console import logging_to_stderr
from impala.system.processes import TOKEN_VARIABLE, StopSignals
from impala.wire.address import Address

log = logging.getLogger("impala.ray")

_POLL_SECONDS = 1.0


def drive(request: DriverRequest) -> None:
    token = os.environ.pop(TOKEN_VARIABLE)  # Otherwise every process of a private cluster would inherit it.
    host = connect(request.cluster, request.actors, request.code)

    # These import Ray, which must wait until `connect` has set its variables.
    from impala.launch.ray.job import ActorJob
    from impala.launch.ray.ranks import RankJob

    ranks = None
    if request.ranks:
        leader = Address(host, request.ranks.rendezvous_port)
        ranks = RankJob(leader, token, request.learners, request.ranks.use_gpus)
    actors = ActorJob(Address(host, request.port), token, request.actors, request.learners)
    with StopSignals() as signals:
        while not signals.received():
            if ranks:
                ranks.check()
            actors.maintain()
            time.sleep(_POLL_SECONDS)


def main() -> int:
    request = DriverRequest.model_validate_json(sys.argv[1])
    with logging_to_stderr():
        try:
            drive(request)
        except (UsageError, RunError) as error:
            log.warning("%s", error)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            pass
    return 0


if __name__ == "__main__":
    sys.exit(main())
