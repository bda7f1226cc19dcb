"""Several ranks as threads of this process, on a real gloo group."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import distributed

from impala.build.factories import for_one_rank
from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group, GroupAllReduce
from impala.distributed.feed import GatheringFeed, ShareFeed
from impala.distributed.follower import follow
from impala.distributed.learner import DataParallelLearner
from impala.distributed.messages import End
from impala.learner.learner import make_learner
from impala.stats import FleetStatus

CPU = torch.device("cpu")


class ScriptedFeed:
    """Stands in for a rank's fleet. A rank that is given no batches has no actors."""

    def __init__(self, buffer, batches=()):
        self.buffer = buffer
        self.batches = list(batches)
        self.actors = 1 if batches else 0
        self.published = 0

    def take(self, wait=True):
        batch = self.batches.pop(0) if self.batches else None
        if isinstance(batch, Exception):
            raise batch
        return batch

    def publish(self, weights):
        self.published += 1

    def has_players(self):
        return self.actors > 0

    def count_actors(self):
        return self.actors

    def status(self):
        return FleetStatus(bytes_sent=1)


class Ranks(NamedTuple):
    learner: DataParallelLearner
    feed: GatheringFeed
    local_learners: list


def connected_groups(size, patience=30):
    store = distributed.HashStore()
    groups = [Group(rank, size) for rank in range(size)]
    connect(groups, store, patience)
    return groups


def connect(groups, store, patience):
    with ThreadPoolExecutor(len(groups)) as threads:
        list(threads.map(lambda group: group.connect(store, "127.0.0.1", CPU, patience), groups))


@contextlib.contextmanager
def running_ranks(config, spec, feeds):
    """Run a rank for each feed, with half a batch each. The others have done all that they were told on leaving."""
    rank_config = for_one_rank(config, 2)
    share_size = rank_config.fleet.batch
    groups = connected_groups(len(feeds))
    all_reduces = [GroupAllReduce(group) for group in groups]
    learners = [make_learner(rank_config, spec, CPU, all_reduce=all_reduce) for all_reduce in all_reduces]

    def run_follower(rank):
        feed = ShareFeed(feeds[rank])
        return follow(learners[rank], feed, groups[rank], all_reduces[rank], share_size, lambda: False)

    with ThreadPoolExecutor() as threads:
        followers = [threads.submit(run_follower, rank) for rank in range(1, len(feeds))]
        learner = DataParallelLearner(learners[0], groups[0], all_reduces[0], share_size)
        try:
            yield Ranks(learner, GatheringFeed(feeds[0], groups[0], Balancer()), learners)
        finally:
            groups[0].tell_others(End(run_is_over=True))
    assert all(follower.result() for follower in followers)
