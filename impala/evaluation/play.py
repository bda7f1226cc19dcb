"""Scores frozen weights. `impala eval`, the best checkpoint, "solved" and `--eval.every` all use `play`."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from impala.checkpoints.format import Checkpoint
from impala.config.schema import Config
from impala.envs.base import EnvBatch
from impala.envs.factory import close, make_envs
from impala.envs.games import Games
from impala.envs.isolation import isolated
from impala.envs.multitask import Tasks, task_names
from impala.evaluation.episodes import EpisodeCounter, EpisodeResult
from impala.evaluation.matches import match_results, seat_reference
from impala.evaluation.video import Camera
from impala.nets.acting import acting_row, choose_action
from impala.nets.agent import Agent
from impala.policy.frozen import frozen_agent
from impala.spec import EnvSpec
from impala.stats import Evaluation
from impala.system.seeds import seeded
from impala.unroll import Step, push_frame

# `play` yields after this many batched steps, or sooner if they take this long.
_STEPS_PER_YIELD = 32
_SECONDS_PER_YIELD = 0.05


class EvalRequest(BaseModel):
    episodes: int = Field(ge=1)  # Of each task. For a vector env, this is rounded up to as many for each sub-env.
    greedy: bool
    max_steps: int = Field(ge=1)  # An episode is cut short here.
    seed: int
    video: Path | None = None
    window: bool = False  # Whether to show the episodes on the screen.
    tasks: list[int] | None = None  # The indexes of the tasks to play. None is all of them.

    @property
    def is_watched(self) -> bool:
        return self.video is not None or self.window


def evaluate(checkpoint: Checkpoint, request: EvalRequest) -> Evaluation:
    """Run `play` to its end."""
    with contextlib.closing(play(checkpoint, request)) as playing:
        while True:
            try:
                next(playing)
            except StopIteration as stop:
                result: Evaluation = stop.value
                return result


def play(checkpoint: Checkpoint, request: EvalRequest) -> Generator[int, None, Evaluation]:
    """Play the episodes a little at a time. Each yield gives the number of env steps since the one before.

    Between yields the process is as the caller left it, global generators included. The caller may close it early.
    """
    agent = frozen_agent(checkpoint)
    names = task_names(checkpoint.config.env)
    tasks = range(len(names)) if request.tasks is None else request.tasks
    results = {}
    with Camera(request.video, request.window) as camera:
        for task in tasks:
            episodes = yield from _play_task(agent, checkpoint, task, request, camera)
            results[names[task]] = _summarize(episodes)
    if checkpoint.config.opponent != "none":
        return results[names[0]].model_copy(update=match_results(episodes, checkpoint.spec.agents))
    if len(names) == 1:
        return results[names[0]]
    return _over_tasks(Tasks(checkpoint.config.env), results)


def _play_task(
    agent: Agent, checkpoint: Checkpoint, task: int, request: EvalRequest, camera: Camera
) -> Generator[int, None, list[EpisodeResult]]:
    spec = checkpoint.spec
    width = _batch_width(checkpoint.config, spec, task, request)
    generators = _GlobalGenerators(request.seed)
    with generators.in_use():
        envs = make_envs(checkpoint.config, spec, width, request.seed, task, render=request.is_watched)
    try:
        quotas = _quotas(int(envs.env_of_column.max()) + 1, request.episodes, spec)
        if isinstance(envs, Games):
            seat_reference(envs, checkpoint, agent, request.greedy, request.seed)
            counter = EpisodeCounter(envs.env_of_column, quotas, request.max_steps, spec, envs.result_as_draw)
        else:
            counter = EpisodeCounter(envs.env_of_column, quotas, request.max_steps, spec)
        player = _Player(agent, len(envs.env_of_column), task, request)
        steps = _step_envs(envs, player, counter, camera)
        while not counter.is_done:
            with generators.in_use(), isolated():
                taken = _advance(steps)
            yield taken * len(quotas)
    finally:
        with generators.in_use():
            close(envs)
    return counter.results()


def _batch_width(config: Config, spec: EnvSpec, task: int, request: EvalRequest) -> int:
    """Return how many columns to play at once."""
    if spec.is_vector:
        return config.fleet.envs  # As in training, because a sub-env's task may depend on its index.
    # A user's env may go through its levels in order, or have a fixed seed. Copies of it would all play the same few
    # episodes, so one copy plays them all. The envs that come with Gymnasium and ALE draw each episode from the seed.
    is_users_own = ":" in task_names(config.env)[task] or bool(config.env_wrapper)
    if is_users_own or request.is_watched:
        return spec.group
    rounds = math.ceil(request.episodes / max(1, config.fleet.envs // spec.group))
    return math.ceil(request.episodes / rounds) * spec.group


def _quotas(envs: int, episodes: int, spec: EnvSpec) -> NDArray[Any]:
    """Share the episodes out. Sub-envs may differ from each other, so each of them plays equally many."""
    if spec.is_vector:
        return np.full(envs, math.ceil(episodes / envs))
    return np.bincount(np.arange(episodes) % envs, minlength=envs)


def _step_envs(envs: EnvBatch, player: "_Player", counter: EpisodeCounter, camera: Camera) -> Iterator[None]:
    """Yield after each step, until every env has played its quota."""
    films_steps = camera.is_on and not isinstance(envs, Games)
    if camera.is_on and isinstance(envs, Games):
        envs.watch(lambda: camera.shoot(envs))
    while not counter.is_done:
        step = envs.reset()
        counter.start(step)
        while counter.is_counting:
            step = envs.step(player.act(step))
            if films_steps and counter.counts_first_env and not step.first[envs.env_of_column == 0].all():
                camera.shoot(envs)
            counter.add(step)
            yield


def _advance(steps: Iterator[None]) -> int:
    """Take a few steps, and return how many. Isolating the env for each single step would cost more than the step."""
    deadline = time.monotonic() + _SECONDS_PER_YIELD
    taken = 0
    for _ in steps:
        taken += 1
        if taken == _STEPS_PER_YIELD or time.monotonic() > deadline:
            break
    return taken


class _Player:
    """Chooses the actions for a batch of envs, and keeps its frame stacks and its recurrent state."""

    def __init__(self, agent: Agent, width: int, task: int, request: EvalRequest) -> None:
        spec = agent.spec
        self._agent = agent
        self._task = task
        self._generator = None if request.greedy else torch.Generator().manual_seed(request.seed)
        self._stacks = {
            name: np.zeros((width, *item.shape), np.uint8) for name, item in spec.inputs.items() if item.stacked
        }
        action_dtype = torch.float32 if spec.actions.continuous else torch.int64
        self._action = torch.zeros(width, *spec.actions.shape, dtype=action_dtype)
        self._state = agent.initial_state(width)

    @torch.inference_mode()  # Only here, because an env may train a model of its own.
    def act(self, step: Step) -> NDArray[Any]:
        observation = {}
        for name, value in step.observation.items():
            if name in self._stacks:
                push_frame(self._stacks[name], value, step.first, out=self._stacks[name])
            observation[name] = torch.from_numpy(self._stacks.get(name, value))
        reward = torch.from_numpy(step.reward).float()
        first = torch.from_numpy(step.first)
        row = acting_row(observation, reward, first, self._action, self._state, self._task, torch.from_numpy(step.real))
        logits, self._state = self._agent.policy_logits(row)
        self._action = choose_action(self._agent, logits, self._generator)[0]
        return self._action.numpy()


class _GlobalGenerators:
    """An evaluation's own state of the global generators, which many envs draw from."""

    def __init__(self, seed: int) -> None:
        with seeded(seed):
            self._states = self._read()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        callers = self._read()
        self._write(self._states)
        try:
            yield
        finally:
            self._states = self._read()
            self._write(callers)

    @staticmethod
    def _read() -> tuple[Any, Any, Any]:
        return random.getstate(), np.random.get_state(), torch.get_rng_state()

    @staticmethod
    def _write(states: tuple[Any, Any, Any]) -> None:
        python_state, numpy_state, torch_state = states
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _summarize(episodes: Sequence[EpisodeResult]) -> Evaluation:
    scores = [episode.score for episode in episodes]
    stderr = statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0
    # An env may say nothing when it fails, so silence is a failure if it has spoken in any other episode.
    successes = [episode.success for episode in episodes if episode.success is not None]
    return Evaluation(
        mean=statistics.fmean(scores),
        stderr=stderr,
        scores=scores,
        lengths=[episode.length for episode in episodes],
        capped=sum(episode.capped for episode in episodes),
        success_rate=sum(successes) / len(episodes) if successes else None,
    )


def _over_tasks(tasks: Tasks, results: dict[str, Evaluation]) -> Evaluation:
    """Combine the tasks' results into the run's one score."""
    means = {name: result.mean for name, result in results.items()}
    score = tasks.score(means)
    human = tasks.human(means)
    # The tasks' errors are independent, so their effects on the score add in quadrature.
    effects = [tasks.score(means | {name: result.mean + result.stderr}) - score for name, result in results.items()]
    success_rates = [result.success_rate for result in results.values() if result.success_rate is not None]
    return Evaluation(
        mean=score,
        stderr=math.hypot(*effects),
        scores=[score for result in results.values() for score in result.scores],
        lengths=[length for result in results.values() for length in result.lengths],
        capped=sum(result.capped for result in results.values()),
        success_rate=statistics.fmean(success_rates) if success_rates else None,
        tasks={name: result.model_copy(update={"human": human.get(name)}) for name, result in results.items()},
        **tasks.summary(means),
    )
