"""The actor loop: a batch of envs, and one forward pass for each step."""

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
    """Plays unrolls of `steps` steps into `buffer`. It keeps the recurrent state `segments` times in each."""

    def __init__(self, envs: Envs, agent: ActingAgent, steps: int, segments: int, seed: int) -> None:
        self._envs = envs
        self._agent = agent
        self._steps = steps
        self._generator = torch.Generator().manual_seed(seed)
        self._opening: Step | None = envs.reset()  # Row 0 of the first unroll.
        width, infos = self._opening.info.shape
        self._score = np.zeros(width)  # Of each env's episode, so far.
        self._length = np.zeros(width, np.int32)

        # Every buffer, and every view of one, is made here rather than at each step.
        self.buffer = Unroll.zeros(envs.spec, steps, width, agent.state_size, infos, segments)
        self._arrays = {name: tensor.numpy() for name, tensor in self.buffer.tensors().items()}
        self._observations = {key: tensor.numpy() for key, tensor in self.buffer.observation.items()}
        self._stacks = {}
        for key, item in envs.spec.inputs.items():
            if item.stacked:
                self._stacks[key] = np.zeros((width, *item.shape), np.uint8)

        self._state = torch.zeros_like(self.buffer.state)
        self._closing_state = torch.zeros_like(self.buffer.state)  # From before the last row.
        self._kept_states = {steps: self._closing_state}  # Where to keep the state from before each of these rows.
        if self.buffer.later_states is not None:
            for segment, state in enumerate(self.buffer.later_states, start=1):
                self._kept_states[segment * steps // segments] = state
        self._rows = [self._row(t) for t in range(steps + 1)]

    def play(self) -> Iterator[int]:
        """Fill `buffer` with the next unroll.

        It yields before each action, when the agent's weights may be changed. The value is how many envs have just
        taken a step.
        """
        if self._opening is None:
            self._carry_over()
        else:
            yield self._record(0, self._opening)
            self._act(0)
            self._opening = None

        for t in range(1, self._steps + 1):
            step = self._envs.step(self._arrays["action"][t - 1])
            yield self._record(t, step)
            if t in self._kept_states:
                self._kept_states[t].copy_(self._state)
            self._act(t)

    def _record(self, t: int, step: Step) -> int:
        """Write what the envs showed to row t, and return how many of them reached it by a valid transition."""
        arrays = self._arrays
        arrays["reward"][t] = step.reward
        arrays["first"][t] = step.first
        arrays["terminal"][t] = step.terminal
        arrays["real"][t] = step.real
        for key, value in step.observation.items():
            stack = self._stacks.get(key)
            if stack is None:
                self._observations[key][t] = value
            else:
                self._observations[key][t + STACK - 1] = value
                push_frame(stack, value, arrays["first"][t], out=stack)

        valid = ~step.first
        self._score += step.reward
        self._length += valid
        if step.last.any():
            self._end_episodes(t, step)
        return int(np.count_nonzero(valid))

    def _end_episodes(self, t: int, step: Step) -> None:
        ended = step.last
        self._arrays["score"][t, ended] = self._score[ended]
        self._arrays["length"][t, ended] = self._length[ended]
        self._arrays["info"][t, ended] = step.info[ended]
        self._score[ended] = 0
        self._length[ended] = 0

    @torch.inference_mode()  # Only here, because an env may train a model of its own.
    def _act(self, t: int) -> None:
        row = self._rows[t]
        action, logits, state = self._agent.act(row, self._generator)
        row.action.copy_(action)
        row.logits.copy_(logits)
        if self._agent.state_size:
            self._state.copy_(state)

    def _carry_over(self) -> None:
        """Open with the last unroll's last row, and with all that it takes to evaluate that row again."""
        buffer = self.buffer
        buffer.previous_action.copy_(buffer.action[-2])
        buffer.state.copy_(self._closing_state)
        for rows in (buffer.reward, buffer.first, buffer.terminal, buffer.real, buffer.action, buffer.logits):
            rows[0] = rows[-1]
        for key, rows in buffer.observation.items():
            if key in self._stacks:
                rows[:STACK] = torch.from_numpy(self._stacks[key]).movedim(-1, 0).flip(0)  # Oldest frame first.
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
    """Actors that play an unroll each in turn. There is only one, unless there are more tasks than envs."""

    def __init__(self, actors: Sequence[Actor], first: int) -> None:
        self._actors = actors
        self._turn = first % len(actors)
        self.buffer = actors[self._turn].buffer  # It holds the last unroll that was played to its end.

    def play(self) -> Iterator[int]:
        """Play the next actor's unroll. See `Actor.play`."""
        actor = self._actors[self._turn]
        yield from actor.play()
        self.buffer = actor.buffer
        self._turn = (self._turn + 1) % len(self._actors)
