"""The loop of every rank but rank 0."""

from collections.abc import Callable

from impala.distributed.collectives import Group, GroupAllReduce
from impala.distributed.feed import ShareFeed
from impala.distributed.learner import update_on_share
from impala.distributed.messages import (
    AskStatus,
    End,
    Failure,
    Poll,
    Publish,
    Restore,
    ShareReport,
    StatusReport,
    Update,
)
from impala.errors import RunError, UsageError
from impala.learner.interface import Learner, LearnerState
from impala.stats import Progress


def follow(
    local: Learner,
    feed: ShareFeed,
    group: Group,
    all_reduce: GroupAllReduce,
    share_size: int,
    is_interrupted: Callable[[], bool],
) -> bool:
    """Do as rank 0 commands until it ends, and return whether the run is over."""
    while True:
        command = group.receive(0)
        match command:
            case Poll():
                group.send(0, _poll(feed, group.rank, is_interrupted))
            case Update():
                progress = Progress(frames=command.frames, updates=command.updates, warm_up=command.warm_up)
                update_on_share(local, all_reduce, feed.share(), share_size, progress)
            case Publish():
                feed.publish(local.weights()._replace(opponent=command.opponent))
            case Restore():
                own = local.state()
                local.restore(LearnerState(group.broadcast(own.tensors), own.roles))
            case AskStatus():
                group.send(0, StatusReport(status=feed.status()))
            case End():
                return command.run_is_over


def _poll(feed: ShareFeed, rank: int, is_interrupted: Callable[[], bool]) -> ShareReport | Failure:
    """Report any trouble to rank 0, which saves the run and then ends every rank."""
    if is_interrupted():
        return Failure(rank=rank, text="it was stopped by a signal")
    try:
        return feed.poll()
    except (RunError, UsageError) as error:
        return Failure(rank=rank, text=str(error), is_refusal=isinstance(error, UsageError))
