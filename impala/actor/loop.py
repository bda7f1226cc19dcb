"""The actor loop: a batch of envs, one forward pass a step."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from impala.spec import STACK
from impala.unroll import Envs, Step, Unroll, push_frame


class ActingAgent(Protocol):
    state_size: int

    def act(self, row: Unroll, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the logits and the next state for an unroll of one row."""


class Actor:
    def __init__(self, envs: Envs, agent: ActingAgent, steps: int, segments: int, seed: int) -> None:
        """`segments` is how many times in an unroll the recurrent state is kept."""
        self._envs = envs
        self._agent = agent
        self._steps = steps
        self._generator = torch.Generator().manual_seed(seed)
        self._opening: Step | None = envs.reset()
        width = len(self._opening.first)
        self._score, self._length = np.zeros(width), np.zeros(width, np.int32)

        # Every buffer, and every view of one, is made here rather than at each step.
        self.buffer = Unroll.zeros(envs.spec, steps, width, agent.state_size, self._opening.info.shape[1], segments)
        self._arrays = {name: tensor.numpy() for name, tensor in self.buffer.tensors().items()}
        stacked = {key: item.shape for key, item in envs.spec.inputs.items() if item.stacked}
        self._stacks = {key: np.zeros((width, *shape), np.uint8) for key, shape in stacked.items()}
        self._state = torch.zeros_like(self.buffer.state)
        self._closing_state = torch.zeros_like(self.buffer.state)  # From before the last row.
        later = [] if self.buffer.later_states is None else self.buffer.later_states.unbind()
        self._kept_states = {n * steps // segments: kept for n, kept in enumerate([*later, self._closing_state], 1)}
        self._rows = [self._row(t) for t in range(steps + 1)]

    def play(self) -> Iterator[None]:
        """Fill `buffer` with the next unroll. Yields before each action, when the agent's weights may be changed."""
        if self._opening is None:
            self._carry_over()
        else:
            self._record(0, self._opening)
            yield
            self._act(0)
            self._opening = None
        for t in range(1, self._steps + 1):
            self._record(t, self._envs.step(self._arrays["action"][t - 1]))
            yield
            if t in self._kept_states:
                self._kept_states[t].copy_(self._state)
            self._act(t)

    def _record(self, t: int, step: Step) -> None:
        arrays = self._arrays
        arrays["reward"][t], arrays["first"][t], arrays["terminal"][t] = step.reward, step.first, step.terminal
        for key, value in step.observation.items():
            if (stack := self._stacks.get(key)) is None:
                arrays[f"observation/{key}"][t] = value
            else:
                arrays[f"observation/{key}"][t + STACK - 1] = value
                push_frame(stack, value, arrays["first"][t], out=stack)

        self._score += step.reward
        self._length += ~step.first
        if (last := step.last).any():
            for name, values in (("score", self._score), ("length", self._length), ("info", step.info)):
                arrays[name][t, last] = values[last]
            self._score[last] = self._length[last] = 0

    @torch.inference_mode()  # Only here, for an env may train a model of its own.
    def _act(self, t: int) -> None:
        row = self._rows[t]
        action, logits, state = self._agent.act(row, self._generator)
        row.action.copy_(action)
        row.logits.copy_(logits)
        self._state.copy_(state)

    def _carry_over(self) -> None:
        """Open with the last unroll's last row, and with all that it takes to evaluate that row again."""
        buffer = self.buffer
        buffer.previous_action.copy_(buffer.action[-2])
        buffer.state.copy_(self._closing_state)
        for rows in (buffer.reward, buffer.first, buffer.terminal, buffer.action, buffer.logits):
            rows[0] = rows[-1]
        for key, rows in buffer.observation.items():
            if key in self._stacks:
                rows[:STACK] = torch.from_numpy(self._stacks[key]).movedim(-1, 0).flip(0)
            else:
                rows[0] = rows[-1]
        buffer.score.zero_()
        buffer.length.zero_()

    def _row(self, t: int) -> Unroll:
        """View row t of the buffer as an unroll of its own, with the live frame stacks and recurrent state."""
        row = Unroll.from_tensors({name: tensor[t : t + 1] for name, tensor in self.buffer.tensors().items()})
        stacks = {key: torch.from_numpy(stack[None]) for key, stack in self._stacks.items()}
        return replace(
            row,
            observation=row.observation | stacks,
            previous_action=self.buffer.action[t - 1] if t else self.buffer.previous_action,
            state=self._state,
            later_states=None,
        )


class RoundRobinActor:
    """Actors that play an unroll each in turn, for more tasks than fit in one."""

    def __init__(self, actors: Sequence[Actor], first: int) -> None:
        self._actors = itertools.islice(itertools.cycle(actors), first % len(actors), None)
        self.buffer = actors[0].buffer

    def play(self) -> Iterator[None]:
        self.buffer = (actor := next(self._actors)).buffer
        return actor.play()
