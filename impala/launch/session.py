"""One start of a learner, from opening its run folder to writing its summary."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from impala import native
from impala.build.factories import for_one_rank, make_fleet_feed, make_serial_feed, make_server
from impala.build.memory import model_must_fit
from impala.build.resume import differences, initialize, plan_start
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint
from impala.checkpoints.migrations.folder import migrate_folder
from impala.checkpoints.opponents import find_pool
from impala.checkpoints.trust import Consent
from impala.config.defaults import Layer
from impala.config.schema import Config
from impala.config.units import format_count
from impala.envs.atari.ids import parse_atari_id
from impala.envs.isolation import start_afresh
from impala.envs.multitask import task_names
from impala.errors import RunError, UsageError
from impala.evaluation.checked_feed import CheckedFeed
from impala.evaluation.evaluator import BackgroundEvaluator, Evaluator, SerialEvaluator
from impala.fleet.feed import FleetFeed, turn_away
from impala.fleet.gateway import Balancer
from impala.fleet.serial import SerialFeed
from impala.learner.interface import Feed, Learner
from impala.learner.learner import make_learner
from impala.learner.loop import learn_with_rollback
from impala.learner.timing import StageTimer
from impala.learner.with_pool import LearnerWithPool
from impala.metrics.callback import Callback, UserCallback
from impala.metrics.console import Display
from impala.metrics.trackers import Tracker
from impala.nets.all_reduce import AllReduce
from impala.run.changes import adapted
from impala.run.state import Outputs, Run, Sources
from impala.run.stopping import INTERRUPTED, Limits, reached_goal
from impala.run.summary import Summary as Summary
from impala.run.summary import describe_setup, read_summary
from impala.stats import Ending, FleetStatus, Progress, Row, Status
from impala.system import machine
from impala.system.plugins import require
from impala.system.processes import StopSignals
from impala.system.seeds import seeded
from impala.system.text import one_line
from impala.wire.address import Address
from impala.wire.server import Server
from impala.wire.tensors import weights_codec

log = logging.getLogger(__name__)

_LONGEST_REASON = 500


class Request(NamedTuple):
    """What a user asks of a learner."""

    settings: Layer
    run: Path | None
    device: str
    began: float  # The command's start, by `time.monotonic`.
    resume_from: str | None = None
    callback: Callback | None = None
    learners: int = 1
    pause_at: int | None = None  # Frames, after which the run is saved and ends as `stopped`.
    trust: bool = False  # Whether any code that a stored run names may be called.
    prometheus: Address | None = None  # Where to serve the metrics.


class MonitoredFeed(Feed, Protocol):
    """A feed that can also say how its actors are doing."""

    def status(self) -> FleetStatus: ...


class Session:
    """Checks a request, and builds its learner. Whatever it opens is closed by `stack`."""

    def __init__(
        self,
        request: Request,
        stack: contextlib.ExitStack,
        actors: int | None = 1,
        all_reduce: AllReduce | None = None,
    ) -> None:
        start_afresh()
        self._request = request
        self._stack = stack
        self._folder = None if request.run is None else RunFolder(request.run)
        if self._folder:
            stack.callback(self._folder.release)
        self._is_serial = False
        self._has_trained = False
        self._status_readers: list[Callable[[Status], None]] = []
        self._row_readers: list[Callable[[Row], None]] = []

        self.plan, checkpoint = plan_start(
            request.settings, self._folder, request.device, actors, request.resume_from, request.trust
        )
        self.config = self.plan.config
        _check_sizes(self.config, request.learners, actors)
        self.rank_config = for_one_rank(self.config, request.learners)
        self.progress = _starting_progress(checkpoint, request)
        self._trained_with = checkpoint.config if checkpoint else self.config
        stored_pool = checkpoint.state.pool if checkpoint else None
        self._pool = find_pool(self.config, self.plan.spec, stored_pool, Consent(request.trust, request.settings))
        if request.prometheus:
            self._serve_metrics(request.prometheus)

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        machine.reuse_freed_memory()
        self.timer = StageTimer()
        with model_must_fit(self.plan.device):
            self.learner = make_learner(
                self.rank_config,
                self.plan.spec,
                self.plan.device,
                roles=checkpoint.state.roles if checkpoint else None,
                all_reduce=all_reduce,
                timer=self.timer,
            )
        torch.set_num_threads(max(1, self.plan.threads // request.learners))
        stack.push(self._leave_nothing_if_refused)
        if checkpoint:
            self.learner.restore(checkpoint.state)
        else:
            initialize(self.learner, self.plan)

    @property
    def folder(self) -> RunFolder:
        """The run folder. It is made on first use, so that a refused command leaves nothing behind."""
        if self._folder is None:
            self._folder = RunFolder.fresh(self.config.env)
            self._stack.callback(self._folder.release)
        self._folder.claim()
        return self._folder

    def earlier_result(self, server: Server | None = None) -> Summary | None:
        """If the run is over already, say how to extend it, tell any waiting actors, and return its summary."""
        ending = reached_goal(self.config, self.progress)
        if ending is None or self._request.resume_from:
            return None
        flag = "--stop-at-score (or set it to none)" if ending.outcome == "solved" else "--frames"
        frames = format_count(self.progress.frames)
        log.info("this run is %s at %s frames; to extend it, raise %s", ending.outcome, frames, flag)
        changes = differences(self._trained_with, self.config)
        if changes:
            log.warning("nothing was trained, so these changes were not applied: %s", ", ".join(changes.values()))
        if server:
            turn_away(server)
        summary = read_summary(self.folder)
        if summary is None or summary.get("status") != ending.outcome:
            return None  # It was killed before its summary, which the start that follows writes at once.
        return {"reason": ending.reason} | summary

    def listen(self, address: Address, token: str | None) -> Server:
        server = make_server(address, token, self.config, self.learner.agent)
        self._stack.callback(server.close)
        return server

    def fleet_feed(self, server: Server, balancer: Balancer | None = None) -> FleetFeed:
        agent = self.learner.agent
        version = self.progress.updates
        feed = make_fleet_feed(server, self.rank_config, agent, self.plan.device, self.timer, version, 0, balancer)
        self._status_readers.append(feed.offer_status)
        return feed

    def serial_feed(self) -> SerialFeed:
        self._is_serial = True
        torch.set_num_threads(1)  # Sums round differently with another number of threads.
        seed = self.config.seed + self.progress.frames
        self._stack.enter_context(seeded(seed))
        version = self.progress.updates
        feed = make_serial_feed(self.config, self.learner.agent, self.plan.device, self.timer, version, seed)
        self._stack.callback(feed.close)
        return feed

    def with_pool(self, learner: Learner) -> Learner:
        """Give a learner the run's pool of opponents, if it has one."""
        if self._pool is None:
            return learner
        codec = weights_codec(self.config, self.learner.agent)
        seed = self.config.seed + self.progress.frames
        return LearnerWithPool(learner, self._pool, self.config, codec, len(self.plan.spec.agents), seed)

    def train(
        self,
        learner: Learner,
        feed: MonitoredFeed,
        signals: StopSignals,
        after_training: Callable[[], None] | None = None,
    ) -> Summary:
        """Run the learner loop to its end. However that comes, the run is saved and its summary is written."""
        self._announce()
        learner = self.with_pool(learner)
        start = self._starting_point(learner)
        callback = UserCallback(self._request.callback)
        row_readers = [*self._row_readers, callback.send]
        ending = Ending("failed", "it could not start")

        with contextlib.ExitStack() as stack:
            if self.config.track != "none":
                tracker = Tracker(self.config, self.folder)
                stack.callback(lambda: tracker.close(ending.outcome))
                row_readers.insert(0, tracker.send)
            display = stack.enter_context(Display(self.config, self._request.began))
            request = self._request
            run = Run(
                self.folder,
                start,
                Limits(request.began, self.config.max_time, request.pause_at, signals.received, callback.asks_to_stop),
                Sources(learner.state, feed.status, self.timer.drain),
                Outputs(display.show, row_readers, self._status_readers),
                self._evaluator(),
            )
            setup = describe_setup(self.folder, self.plan.device)
            try:
                learn_with_rollback(learner, CheckedFeed(feed, self.learner.agent, self.config), run)
                ending = run.conclude(after_training)
            except BaseException as error:
                signals.be_patient()
                ending = _ending_by(error)
                with contextlib.suppress(RunError):  # The first error is the one to report.
                    run.close(ending, setup)
                raise
            finally:
                self._has_trained = run.progress.frames > 0
            signals.be_patient()
            return run.close(ending, setup)

    def describe_agent(self) -> str:
        config = self.config
        agent = self.learner.agent
        is_built_in = config.model.encoder == "auto"
        parts = [config.algo, f"{config.model.torso} torso" if is_built_in else config.model.encoder]
        parts += [part for part in (config.model.core, config.curiosity) if part != "none"]
        parameters = sum(parameter.numel() for parameter in agent.parameters())
        parts.append(f"{format_count(parameters)} parameters")
        parts.append(f"{str(agent.dtype).removeprefix('torch.')} on {self.plan.device}")
        if self._request.learners > 1:
            parts.append(f"{self._request.learners} learners")
        return ", ".join(parts)

    def _serve_metrics(self, address: Address) -> None:
        require("prometheus", "prometheus_client")
        from impala.metrics.prometheus import RunCollector, serving  # Only here, because it needs the extra.

        collector = RunCollector(self.progress)
        self._stack.enter_context(serving(collector, address))
        self._status_readers.append(collector.note_status)
        self._row_readers.append(collector.note_row)

    def _starting_point(self, learner: Learner) -> Checkpoint:
        with self.folder.writing():
            migrate_folder(self.folder)
        changes = differences(self._trained_with, self.config)
        progress = adapted(self.progress, self._trained_with, self.config, changes, self.folder)
        return Checkpoint(self.config, self.plan.spec, progress, learner.state())

    def _evaluator(self) -> Evaluator:
        if self._is_serial:
            return SerialEvaluator(self.config.fleet.restart_timeout)
        return BackgroundEvaluator(self.folder)

    def _leave_nothing_if_refused(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Some mistakes show only once the actors start, such as a Ray cluster that is not there."""
        is_empty = not self.progress.frames and not self._has_trained
        if error_type is UsageError and self._folder and self._folder.is_new and is_empty:
            self._folder.discard()

    def _announce(self) -> None:
        config = self.config
        log.info("env    %s (%s)", config.env, self.plan.spec)
        if parse_atari_id(task_names(config.env)[0]):
            atari = config.atari
            life = "ends the return" if atari.life_loss_terminal else "is ignored"
            log.info("atari  frame skip %d, sticky actions %g, a lost life %s", atari.frame_skip, atari.sticky, life)
            if not native.IS_BUILT:
                log.warning("Atari is slow without the C extension; install a C compiler, and then impala-rl again")
        if config.opponent != "none":
            log.info("versus %s", config.opponent)
        for line in self.learner.agent.describe_inputs():
            log.info("input  %s", line)
        log.info("agent  %s", self.describe_agent())
        resuming = f", resuming at {format_count(self.progress.frames)} frames" if self.progress.frames else ""
        log.info("run    %s%s", self.folder.path, resuming)


def _check_sizes(config: Config, learners: int, actors: int | None) -> None:
    fleet = config.fleet
    if fleet.batch % learners:
        raise UsageError(f"{learners} learners cannot share a --fleet.batch of {fleet.batch}; make it a multiple")
    if learners > 1 and config.optim.cuda_graph:
        raise UsageError("--optim.cuda-graph is for one learner; set it to false, or leave out --learners")
    if fleet.target_lag and actors:
        at_play = max(1, int(fleet.target_lag * fleet.batch / fleet.envs))
        if actors > at_play:
            remedy = "for more, raise --fleet.target-lag or set it to none"
            log.warning("the lag window lets %d of the %d actors play at once, in turns; %s", at_play, actors, remedy)


def _starting_progress(checkpoint: Checkpoint | None, request: Request) -> Progress:
    if checkpoint is None:
        return Progress()
    # These describe the stored weights, which the first update will change.
    progress = replace(checkpoint.progress, own_score=None, estimated_score=None)
    if request.resume_from:
        return replace(progress, solved_score=None)  # So that the goal is checked afresh.
    return progress


def _ending_by(error: BaseException) -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return Ending("failed", one_line(str(error) or type(error).__name__)[:_LONGEST_REASON])
