"""A rank other than rank 0. It has a learner, a socket and actors of its own, and no run folder."""

import argparse
import contextlib
import logging
import os
import sys
import tomllib
from collections.abc import Callable
from typing import NamedTuple

from impala.system.startup import importing

with importing():
    import torch

    from impala.build.device import choose_device
    from impala.build.factories import make_fleet_feed, make_server
    from impala.config.layers import from_toml
    from impala.config.secrets import with_secrets
    from impala.distributed.collectives import Group, GroupAllReduce
    from impala.distributed.feed import ShareFeed
    from impala.distributed.follower import follow
    from impala.distributed.launchers import require_private_network
    from impala.distributed.messages import RankConfig
    from impala.distributed.rendezvous import PATIENCE, RendezvousClient, WrongToken
    from impala.distributed.torchrun import find_torchrun
    from impala.errors import Interrupted, RunError, UsageError
    from impala.fleet.feed import FleetFeed
    from impala.fleet.supervise import kept_running, local_actors
    from impala.learner.learner import LocalLearner, make_learner
    from impala.learner.timing import StageTimer
    from impala.spec import EnvSpec
    from impala.system import machine
    from impala.system.console import logging_to_stderr
    from impala.system.processes import StopSignals
    from impala.wire.address import Address
    from impala.wire.keys import new_token, token_from_environment
    from impala.wire.messages import MAX_ACTORS

log = logging.getLogger("impala.distributed.worker")


class _Parts(NamedTuple):
    learner: LocalLearner
    feed: FleetFeed
    device: torch.device
    share_size: int
    port: int  # On which it listens for actors.


def run_rank(rendezvous: RendezvousClient, job: RankConfig, rank: int, gpu: int, token: str | None) -> None:
    """Build a rank's parts, meet the other ranks, and follow rank 0 until it ends."""
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(contextlib.closing(Group(rank, job.size)))
        all_reduce = GroupAllReduce(group)
        try:
            parts = _build(job, rank, gpu, token, all_reduce, stack)
        except Exception as error:
            rendezvous.report_failure(str(error))
            raise

        run_is_over = False
        try:
            addresses = rendezvous.meet(parts.port)
            signals = stack.enter_context(StopSignals())
            group.connect(addresses.store, addresses.host, parts.device, PATIENCE.total_seconds())
            feed = ShareFeed(parts.feed)
            run_is_over = follow(parts.learner, feed, group, all_reduce, parts.share_size, signals.received)
        finally:
            parts.feed.close(run_is_over=run_is_over)


def follow_under_torchrun(learners: int, private_network: bool, read_token: Callable[[], str | None]) -> bool:
    """If torchrun has started this process as a rank other than 0, be that rank until the run ends, and return True."""
    torchrun = find_torchrun(learners)
    if torchrun is None or torchrun.rank == 0:
        return False
    require_private_network(torchrun.local_size < torchrun.size, private_network)
    leader = torchrun.wait_for_leader()
    if leader is None:
        return True

    token = read_token()
    with contextlib.closing(RendezvousClient(leader, torchrun.rank, token)) as rendezvous:
        try:
            job = rendezvous.fetch_config()
        except WrongToken:
            torchrun.report_wrong_token()
            raise
        run_rank(rendezvous, job, torchrun.rank, torchrun.local_rank, token)
    return True


def _build(
    job: RankConfig, rank: int, gpu: int, token: str | None, all_reduce: GroupAllReduce, stack: contextlib.ExitStack
) -> _Parts:
    if job.device == "cuda":
        _hide_other_gpus(gpu)
    device = choose_device(job.device)
    config = with_secrets(from_toml(job.config), tomllib.loads(job.secrets))
    spec = EnvSpec.model_validate_json(job.spec)
    machine.allow_descriptors(2 * MAX_ACTORS + 256)
    machine.reuse_freed_memory()
    timer = StageTimer()
    learner = make_learner(config, spec, device, roles=job.roles, all_reduce=all_reduce, timer=timer)
    torch.set_num_threads(job.threads)

    if any(job.local_actors):
        token = new_token()  # Only this rank's own actors may join it.
    port = job.listen.port + rank if job.listen.port else 0
    server = make_server(Address(job.listen.host, port), token, config, learner.agent)
    stack.callback(server.close)
    feed = make_fleet_feed(server, config, learner.agent, device, timer, job.first_version, rank)
    actors = job.local_actors[rank]
    if actors and token:
        stack.enter_context(kept_running(local_actors(server.address, actors), token, feed))
    return _Parts(learner, feed, device, config.fleet.batch, server.address.port)


def _hide_other_gpus(gpu: int) -> None:
    """Make one GPU the only one, so that it is every thread's default. This works only before CUDA has started."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)
        return
    names = visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = names[gpu] if gpu < len(names) else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leader", type=Address.parse, required=True, help="The HOST:PORT of rank 0's rendezvous.")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--gpu", type=int, required=True, help="Among those that this process can see.")
    options = parser.parse_args()
    token = token_from_environment()

    with logging_to_stderr(logging.WARNING), contextlib.ExitStack() as stack:
        try:
            rendezvous = RendezvousClient(options.leader, options.rank, token)
            stack.callback(rendezvous.close)
            job = rendezvous.fetch_config()
        except (UsageError, RunError) as error:
            log.warning("%s", error)
            return 1
        try:
            run_rank(rendezvous, job, options.rank, options.gpu, token)
        except (UsageError, RunError, Interrupted):
            return 1  # Rank 0 has heard why, and tells the user.
    return 0


if __name__ == "__main__":
    sys.exit(main())
