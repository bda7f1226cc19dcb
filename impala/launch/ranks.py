"""Rank 0's side of `--learners`: it starts the other ranks, meets them, and wraps its own learner and feed."""

import contextlib
from collections.abc import Iterator, Sequence

import tomli_w
import torch

from impala.config.layers import to_toml
from impala.config.secrets import secret_args
from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group, GroupAllReduce
from impala.distributed.feed import GatheringFeed
from impala.distributed.launchers import Launcher, LocalLauncher, TorchrunLauncher, require_private_network
from impala.distributed.learner import DataParallelLearner
from impala.distributed.messages import End, RankConfig
from impala.distributed.rendezvous import RendezvousServer
from impala.distributed.torchrun import find_torchrun, shared_token
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.launch.ray import Cluster, RankRequest
from impala.launch.session import MonitoredFeed, Session
from impala.learner.interface import Learner
from impala.system.processes import StopSignals
from impala.wire.address import Address
from impala.wire.keys import new_token

_SILENT_TIMEOUTS = 3  # How many times `fleet.timeout` a rank may be silent for.
_LEAVING_SECONDS = 35.0  # For a rank to end by itself. Its actors may have envs to close.


class Ranks:
    """The learners of a run. This base class is the usual case, in which rank 0 is the only one.

    Call `check`, `start`, `join` and `dismiss` in that order.
    """

    size = 1
    machines = 1  # On which ranks start actors of their own.
    all_reduce: GroupAllReduce | None = None
    balancer: Balancer | None = None

    def check(self, device: torch.device, listen: Address | None = None) -> None:
        """Raise UsageError if the ranks cannot run on this device, or cannot all listen at this address."""

    def make_token(self) -> str:
        """Return a token for a run that starts its own actors. It is new, so no run can take another's actors."""
        return new_token()

    def start(self, token: str | None) -> None:
        """Start the other ranks, and listen for them."""

    def for_ray(self, device: torch.device) -> RankRequest | None:
        """Return what Ray's driver needs to start the other ranks, if that is its job."""
        return None

    def join(
        self, session: Session, feed: FleetFeed, listen: Address, local_actors: Sequence[int], signals: StopSignals
    ) -> tuple[Learner, MonitoredFeed]:
        """Wait for the other ranks, and return the learner and the feed that stand for them all.

        `local_actors` says how many actors each rank starts for itself.
        """
        return session.learner, feed

    def dismiss(self, run_is_over: bool) -> None:
        """Tell the other ranks to end. Unless the run is over, their actors wait for it to be started again."""


class SeveralRanks(Ranks):
    all_reduce: GroupAllReduce
    balancer: Balancer

    def __init__(self, launcher: Launcher, is_on_ray: bool = False) -> None:
        self.size = launcher.size
        self.machines = 1 if is_on_ray else launcher.size // launcher.local_size
        self._group = Group(rank=0, size=launcher.size)
        self.all_reduce = GroupAllReduce(self._group)
        self.balancer = Balancer()
        self._launcher = launcher
        self._is_on_ray = is_on_ray
        self._rendezvous = RendezvousServer(launcher.size, launcher.is_one_machine)
        self._is_dismissed = False

    def check(self, device: torch.device, listen: Address | None = None) -> None:
        local_size = self._launcher.local_size
        if device.type == "cuda" and local_size > torch.cuda.device_count():
            gpus = torch.cuda.device_count()
            remedy = f"ask for {gpus}, or say --device cpu"
            raise UsageError(f"{local_size} learners need a GPU each, and this machine has {gpus}; {remedy}")
        if listen is None:
            return
        if not self._launcher.is_one_machine and listen.host != "0.0.0.0":
            raise UsageError("learners on several machines need --listen 0.0.0.0:PORT")
        if listen.port + self.size > 2**16:
            raise UsageError(f"each learner takes the next port, so --listen needs one below {2**16 - self.size}")

    def make_token(self) -> str:
        if isinstance(self._launcher, TorchrunLauncher):
            return shared_token()
        return new_token()

    def start(self, token: str | None) -> None:
        self._rendezvous.listen(token)
        self._launcher.start(self._rendezvous.port, token)

    def for_ray(self, device: torch.device) -> RankRequest | None:
        if not self._is_on_ray:
            return None
        return RankRequest(rendezvous_port=self._rendezvous.port, use_gpus=device.type == "cuda")

    def join(
        self, session: Session, feed: FleetFeed, listen: Address, local_actors: Sequence[int], signals: StopSignals
    ) -> tuple[Learner, MonitoredFeed]:
        def should_give_up() -> bool:
            if not signals.received():
                feed.check()
                self._launcher.check()
            return signals.received()

        config = self._rank_config(session, listen, local_actors)
        addresses = self._rendezvous.meet(config, should_give_up)
        if addresses is None:
            return session.learner, feed  # A signal has come, so the loop ends before its first update.

        patience = _SILENT_TIMEOUTS * session.config.fleet.timeout
        self._group.connect(addresses.store, addresses.host, session.plan.device, patience)
        self.balancer.set_addresses(addresses.redirects())
        learner = DataParallelLearner(session.learner, self._group, self.all_reduce, session.rank_config.fleet.batch)
        learner.send_state()
        return learner, GatheringFeed(feed, self._group, self.balancer)

    def dismiss(self, run_is_over: bool) -> None:
        if self._group.is_working and not self._is_dismissed:
            self._is_dismissed = True
            with contextlib.suppress(RunError):
                self._group.tell_others(End(run_is_over=run_is_over))

    def close(self) -> None:
        self.dismiss(run_is_over=False)
        self._rendezvous.close()
        self._launcher.close(grace=_LEAVING_SECONDS if self._group.is_working else 0)
        self._group.close()

    def _rank_config(self, session: Session, listen: Address, local_actors: Sequence[int]) -> RankConfig:
        return RankConfig(
            size=self.size,
            config=to_toml(session.rank_config),
            secrets=tomli_w.dumps(secret_args(session.rank_config)),
            spec=session.plan.spec.model_dump_json(),
            roles=session.learner.state().roles,
            first_version=session.progress.updates,
            device=session.plan.device.type,
            threads=torch.get_num_threads(),
            listen=listen,
            local_actors=list(local_actors),
        )


@contextlib.contextmanager
def open_ranks(learners: int, cluster: Cluster | None, private_network: bool) -> Iterator[Ranks]:
    """Decide who starts the other ranks, and see to it that they end with this block."""
    if learners == 1:
        yield Ranks()
        return

    torchrun = find_torchrun(learners)
    if torchrun and cluster:
        raise UsageError("torchrun and --ray would both start the learners; use one of them")
    if torchrun:
        require_private_network(torchrun.local_size < torchrun.size, private_network)
        ranks = SeveralRanks(TorchrunLauncher(torchrun))
    elif cluster and not cluster.is_private:
        require_private_network(True, private_network)
        ranks = SeveralRanks(Launcher(learners, local_size=1), is_on_ray=True)
    else:
        ranks = SeveralRanks(LocalLauncher(learners))
    with contextlib.closing(ranks):
        yield ranks
