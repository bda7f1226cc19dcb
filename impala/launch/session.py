"""One start of a learner, from opening its run folder to writing its summary."""

import contextlib
import json
import logging
import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from impala.build.factories import (
    for_one_rank,
    make_actor,
    make_feed,
    make_learner,
    make_loader,
    unroll_codec,
    weights_snapshot,
)
from impala.build.memory import model_must_fit
from impala.build.resume import differences, initialize, plan_start
from impala.checkpoints.best import set_best_aside
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint
from impala.config.defaults import Layer
from impala.config.units import format_count
from impala.distributed.balancer import Balancer
from impala.envs import factory as envs
from impala.envs.atari.ids import parse_atari_id
from impala.envs.isolation import start_afresh
from impala.envs.multitask import task_names
from impala.errors import RunError, UsageError
from impala.evaluation.evaluator import Evaluator
from impala.fleet.feed import FleetFeed, turn_away
from impala.launch.serial_feed import SerialFeed
from impala.learner.learner import scheduled_rate
from impala.learner.loop import Feed, learn
from impala.metrics.callback import Callback, Hook
from impala.metrics.console import Display
from impala.run.state import Recorder, Sources
from impala.run.stopping import Stopping, reached_goal
from impala.stats import Progress
from impala.system import machine
from impala.system.processes import StopSignals
from impala.system.seeds import seeded
from impala.wire.address import Address
from impala.wire.server import Server

log = logging.getLogger(__name__)

Summary = dict[str, Any]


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


class Session:
    """Checks the request on creation. Whatever it opens is closed by `stack`."""

    def __init__(self, request: Request, stack: contextlib.ExitStack, actors: int = 1) -> None:
        start_afresh()
        self._stack = stack
        self._began, self._request = request.began, request
        self._folder = None if request.run is None else RunFolder(request.run)
        if self._folder:
            stack.callback(self._folder.release)
        plan, checkpoint = plan_start(request.settings, self._folder, request.device, actors, request.resume_from)
        self.config, self._spec, self._device = self.plan = plan
        fleet, learners = self.config.fleet, request.learners
        if fleet.batch % learners:
            raise UsageError(f"{learners} learners cannot share a --fleet.batch of {fleet.batch}; make it a multiple")
        if learners > 1 and self.config.optim.cuda_graph:
            raise UsageError("--optim.cuda-graph is for one learner; set it to false, or leave out --learners")
        self.own_config = for_one_rank(self.config, learners)
        if fleet.target_lag and actors > (busy := max(1, int(fleet.target_lag * fleet.batch / fleet.envs))):
            remedy = "for more, raise --fleet.target-lag or set it to none"
            log.warning("the lag window lets %d of the %d actors play at once, in turns; %s", busy, actors, remedy)

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        machine.reuse_freed_memory()
        with model_must_fit(self._device):
            self.trainer = make_learner(self.own_config, *plan[1:], checkpoint.tensors if checkpoint else ())
        torch.set_num_threads(max(1, plan.threads // learners))
        self._progress = checkpoint.progress if checkpoint else Progress()
        if request.resume_from:
            self._progress.own_score = None  # So that a goal is checked afresh, and no stale copy of a label stays.
        self._trained_with = checkpoint.config if checkpoint else self.config
        stack.push(self._leave_nothing_if_refused)
        if checkpoint:
            self.trainer.restore(checkpoint.tensors)
        else:
            initialize(self.trainer.agent, plan)

    @property
    def folder(self) -> RunFolder:
        """Made on first use, so that a refused command leaves nothing behind."""
        if self._folder is None:
            self._folder = RunFolder.fresh(self.config.env)
            self._stack.callback(self._folder.release)
        self._folder.claim()
        return self._folder

    def earlier_result(self, server: Server | None = None) -> Summary | None:
        """If the run is over already, say how to extend it, tell waiting actors, and return its summary."""
        goal = reached_goal(self.config, self._progress)
        if goal is None or self._request.resume_from:
            return None
        flag = "--stop-at-score (or set it to none)" if goal == "solved" else "--frames"
        log.info("this run is %s at %s frames; to extend it, raise %s", goal, format_count(self._progress.frames), flag)
        if changes := differences(self._trained_with, self.config):
            log.warning("nothing was trained, so these changes were not applied: %s", ", ".join(changes.values()))
        if server:
            turn_away(server)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary: Summary = json.loads(self.folder.summary.read_bytes())
            if summary["status"] == goal:
                return summary | {"run": str(self.folder.path)}  # It may have moved.
        return None  # It was killed before its summary, which the start that follows writes at once.

    def listen(self, address: Address, token: str | None) -> Server:
        max_payload = unroll_codec(self.config, self.trainer.agent).max_payload
        return self._stack.enter_context(contextlib.closing(Server(address, token, max_payload)))

    def fleet_feed(self, server: Server, balancer: Balancer | None = None) -> FleetFeed:
        return make_feed(server, self.own_config, self.trainer, self._device, balancer=balancer)

    def serial_feed(self) -> SerialFeed:
        torch.set_num_threads(1)  # Sums round differently with another number.
        seed = self.config.seed + self._progress.frames
        self._stack.enter_context(seeded(seed))
        parts = make_actor(self.config, self._spec, seed)
        self._stack.callback(envs.close, parts.envs)
        loader = make_loader(self.config, self.trainer, self._device)
        return SerialFeed(parts, loader, weights_snapshot(self.config, self.trainer.agent), self.config.fleet.batch)

    def train(self, feed: Feed, signals: StopSignals) -> Summary:
        self._announce()
        self._take_up_changes()
        evaluator, hook = (
            Evaluator(self.folder, self.config.eval),
            Hook(self.config, self.folder, self._request.callback),
        )
        with hook, Display(self.config, self._began) as display, contextlib.closing(evaluator):
            sources = Sources(self._checkpoint, self._metrics, feed.status, display.show, hook)
            run = Recorder(self.folder, sources, evaluator, self._began)
            pause = self._request.pause_at or math.inf
            is_stopped = lambda: hook.asks_to_stop() or self._progress.frames >= pause  # noqa: E731
            stopping = Stopping(self.config, self._began, signals.received, is_stopped)
            try:
                hook.status = outcome = learn(self.trainer, feed, run, stopping)
            except BaseException as error:
                signals.be_patient()
                hook.status = outcome = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with contextlib.suppress(RunError):  # The first error is the one to report.
                    run.finish(outcome, self._about())
                raise
            signals.be_patient()
            return run.finish(outcome, self._about())

    def describe_agent(self) -> str:
        config, agent = self.config, self.trainer.agent
        parts = [config.algo, f"{config.model.torso} torso", config.model.core, config.curiosity]
        parts.append(f"{format_count(sum(parameter.numel() for parameter in agent.parameters()))} parameters")
        parts.append(f"{str(agent.dtype).removeprefix('torch.')} on {self._device}")
        parts += [f"{self._request.learners} learners"] * (self._request.learners > 1)
        return ", ".join(part for part in parts if part != "none")

    def _checkpoint(self) -> Checkpoint:
        self._progress.lr = self.trainer.lr
        return Checkpoint(self.config, self._spec, self._progress, self.trainer.state())

    def _metrics(self) -> dict[str, float]:
        return self.trainer.metrics() | self.trainer.timer.drain()

    def _leave_nothing_if_refused(self, kind: type[BaseException] | None, *_: object) -> None:
        """Some mistakes show only once the actors start, such as a Ray cluster that is not there."""
        if kind is UsageError and self._folder and self._folder.is_new and not self._progress.frames:
            self._folder.discard()

    def _take_up_changes(self) -> None:
        """Say how this start differs from the checkpoint's, and ease the run into that."""
        before, config, progress = self._trained_with, self.config, self._progress
        if changes := differences(before, config):
            log.warning("going on with other settings than before: %s", ", ".join(changes.values()))
        if any(key.startswith(("env_args.", "env_wrapper", "atari.")) for key in changes):
            log.warning(
                "the env is another, so the score and the best checkpoint start anew; the old best is set aside"
            )
            progress.scores, progress.own_score, progress.eval_score, progress.opening = [], None, None, None
            progress.had_head_start, progress.task_scores = True, {}
            with self.folder.writing():
                set_best_aside(self.folder, progress)
        last = scheduled_rate(before.optim, progress.frames, before.frames) if progress.lr is None else progress.lr
        self.trainer.lr, rate = last, scheduled_rate(config.optim, progress.frames, config.frames)
        # A rate that the user has raised is theirs. One that the schedule raises is a surprise.
        if progress.frames and rate * before.optim.lr > 1.2 * last * config.optim.lr:
            frames = format_count(self.trainer.warm_up(progress.frames, last))
            log.warning("the learning rate rises from %.2g to %.2g; it is warmed up over %s frames", last, rate, frames)

    def _announce(self) -> None:
        config = self.config
        log.info("env    %s (%s)", config.env, self._spec)
        if parse_atari_id(task_names(config.env)[0]):
            life = "ends the return" if config.atari.life_loss_terminal else "is ignored"
            skip, sticky = config.atari.frame_skip, config.atari.sticky
            log.info("atari  frame skip %d, sticky actions %g, a lost life %s", skip, sticky, life)
        log.info("agent  %s", self.describe_agent())
        resumed = f", resuming at {format_count(self._progress.frames)} frames" if self._progress.frames else ""
        log.info("run    %s%s", self.folder.path, resumed)

    def _about(self) -> Summary:
        versions = {"python": platform.python_version()}
        for name in ("impala-rl", "torch", "gymnasium", "ale-py", "numpy"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        hardware = {
            "cpu": machine.cpu_name(),
            "cores": machine.cores(),
            "memory": psutil.virtual_memory().total,
            "device": torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu",
        }
        return {"run": str(self.folder.path), "versions": versions, "hardware": hardware}
