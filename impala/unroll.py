"""Steps, unrolls and the time convention.

An unroll has T+1 rows. Row t holds what the agent knew (the observation, the reward on arrival, `first` and
`terminal`), the action that it chose and the behaviour policy's logits. Row T opens the next unroll as its row 0, so
each transition t → t+1 is in exactly one unroll.

An episode's final observation has a row of its own, so that a time limit can bootstrap from it. The transition from
there to the next episode's `first` row is not valid. A lost life is `terminal` with no `first` after it.

A column is idle while no env plays in it, as when an agent has left its game. Its rows have `first` and not `real`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from impala import native
from impala.episode_info import added_infos
from impala.spec import MASK, STACK, TASK, EnvSpec


class Step(NamedTuple):
    """What a batch of envs shows after one action each. The arrays stay valid until the next step."""

    observation: dict[str, NDArray[Any]]  # [B, ...]
    reward: NDArray[Any]  # [B]; raw
    first: NDArray[Any]  # [B]
    terminal: NDArray[Any]  # [B]
    last: NDArray[Any]  # [B]; the episode ended, by its rules or by a time limit
    info: NDArray[Any]  # [B, K]; where `last`, the numbers that `episode_info.py` describes
    real: NDArray[Any]  # [B]; an env showed this observation, so the column is not idle

    @classmethod
    def blank(cls, spec: EnvSpec, count: int, infos: int) -> Self:
        """Return a step of idle columns, which have `first` on every row, and so no valid transition.

        `infos` is the length of `log_info`.
        """
        observation = {key: np.zeros((count, *item.step_shape), item.dtype) for key, item in spec.inputs.items()}
        if spec.masked:
            observation[MASK] = np.ones((count, spec.actions.logits), bool)
        return cls(
            observation=observation,
            reward=np.zeros(count),
            first=np.ones(count, bool),
            terminal=np.zeros(count, bool),
            last=np.zeros(count, bool),
            info=np.zeros((count, infos + added_infos(spec))),
            real=np.zeros(count, bool),
        )


class Envs(Protocol):
    """A batch of envs. The step after an episode's last ignores its action and starts the next episode."""

    spec: EnvSpec

    def reset(self) -> Step: ...

    def step(self, action: NDArray[Any]) -> Step: ...

    def close(self) -> None: ...


class Transitions(NamedTuple):
    """An unroll as a loss needs it, all [T, B]."""

    action: Tensor
    logits: Tensor  # [T, B, A]; the behaviour policy's
    reward: Tensor
    discount: Tensor
    valid: Tensor


ROW_FIELDS = ("reward", "first", "terminal", "real", "action", "logits", "score", "length", "info")


@dataclass(frozen=True)
class Unroll:
    """B envs over T+1 rows. A batch is a wider unroll, and an acting step is an unroll of one row."""

    # [T+1, B, ...]. Until `restacked`, a stacked image is single frames, and starts with the three before row 0.
    observation: dict[str, Tensor]
    reward: Tensor  # [T+1, B]; raw
    first: Tensor  # [T+1, B]
    terminal: Tensor  # [T+1, B]
    real: Tensor  # [T+1, B]; an env showed this row. Idle rows must count in no statistic.
    action: Tensor  # [T+1, B, ...]; as it was drawn, before any bounds
    logits: Tensor  # [T+1, B, A]
    score: Tensor  # [T+1, B]; the raw return of the episode whose last row this is
    length: Tensor  # [T+1, B]; that episode's steps, and 0 on any other row
    info: Tensor  # [T+1, B, K]; that episode's numbers, as `episode_info.py` describes them
    previous_action: Tensor  # [B, ...]; the action before row 0
    state: Tensor  # [B, S]; the recurrent state before row 0
    later_states: Tensor | None = None  # [segments − 1, B, S]; that before each later segment, if an LSTM has several

    @classmethod
    def zeros(
        cls,
        spec: EnvSpec,
        steps: int,
        width: int,
        state_size: int,
        infos: int = 0,
        segments: int = 1,
        device: str = "cpu",
    ) -> Self:
        """Allocate an unroll of `steps` transitions. Every row is `real`, and all else is zero."""

        def zeros(dtype: torch.dtype, *shape: int, rows: int = steps + 1) -> Tensor:
            return torch.zeros(rows, width, *shape, dtype=dtype, device=device)

        observation = {}
        for key, item in spec.inputs.items():
            rows = steps + STACK if item.stacked else steps + 1
            observation[key] = zeros(getattr(torch, item.dtype), *item.step_shape, rows=rows)
        if spec.masked:
            observation[MASK] = zeros(torch.bool, spec.actions.logits)
        if spec.tasks > 1:
            observation[TASK] = zeros(torch.int64)

        action_dtype = torch.float32 if spec.actions.continuous else torch.int64
        action = zeros(action_dtype, *spec.actions.shape)
        return cls(
            observation=observation,
            reward=zeros(torch.float32),
            first=zeros(torch.bool),
            terminal=zeros(torch.bool),
            real=torch.ones(steps + 1, width, dtype=torch.bool, device=device),
            action=action,
            logits=zeros(torch.float32, spec.actions.logits),
            score=zeros(torch.float64),
            length=zeros(torch.int32),
            info=zeros(torch.float64, infos),
            previous_action=action[0].clone(),
            state=zeros(torch.float32, state_size, rows=1)[0],
            later_states=zeros(torch.float32, state_size, rows=segments - 1) if segments > 1 else None,
        )

    def tensors(self) -> dict[str, Tensor]:
        """Flatten to named tensors; `from_tensors` undoes it."""
        tensors = {f"observation/{key}": value for key, value in self.observation.items()}
        for name in (*ROW_FIELDS, "previous_action", "state"):
            tensors[name] = getattr(self, name)
        if self.later_states is not None:
            tensors["later_states"] = self.later_states
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        observation = {name.partition("/")[2]: value for name, value in tensors.items() if "/" in name}
        fields = {name: value for name, value in tensors.items() if "/" not in name}
        return cls(observation, **fields)

    @property
    def width(self) -> int:
        return self.first.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def valid(self) -> Tensor:  # [T, B]
        """Which transitions an env made, as opposed to those across a reset or in an idle column."""
        return ~self.first[1:]

    def transitions(self, discount: float) -> Transitions:
        discounts = discount * ~self.terminal[1:]
        return Transitions(self.action[:-1], self.logits[:-1], self.reward[1:], discounts, self.valid)

    def to(self, device: torch.device) -> Self:
        return self.from_tensors({name: value.to(device) for name, value in self.tensors().items()})

    def restacked(self, spec: EnvSpec) -> Self:
        """Turn single frames back into the stacks that the actor saw."""
        stacks = {key: restack(self.observation[key], self.first) for key, item in spec.inputs.items() if item.stacked}
        return replace(self, observation=self.observation | stacks)


def push_frame(stack: NDArray[Any], frame: NDArray[Any], first: NDArray[Any], out: NDArray[Any]) -> None:
    """Write `stack` [B, H, W, 4] to `out` with `frame` [B, H, W] in front, emptied beforehand where `first` [B].

    A pixel's four bytes are one little-endian integer, so a shift ages every frame and drops the oldest.
    """
    if native.IS_BUILT:
        native.kernels.push_frame(stack, np.ascontiguousarray(frame), np.ascontiguousarray(first, bool), out)
        return
    pixels = np.left_shift(stack.view(np.uint32), 8, out=out.view(np.uint32))
    pixels[first] = 0
    pixels[..., 0] |= frame


def restack(frames: Tensor, first: Tensor) -> Tensor:
    """Turn frames [T+4, B, H, W] into stacks [T+1, B, H, W, 4], on a CPU: row by row, which stays in the cache."""
    stacks = frames.new_empty(*first.shape, *frames.shape[2:], STACK)
    rows = stacks.numpy()
    planes = frames.numpy()
    for age in range(STACK):
        rows[0, ..., age] = planes[STACK - 1 - age]
    for t, (frame, starts) in enumerate(zip(planes[STACK:], first[1:].numpy(), strict=True)):
        push_frame(rows[t], frame, starts, out=rows[t + 1])
    return stacks


def segment_count(steps: int, longest: int) -> int:
    """Return the number of segments of up to `longest` steps in an unroll. Segment n starts at n × steps // count.

    The count divides the unroll evenly if that leaves the segments nearly as long. Otherwise some overlap by a step.
    """
    fewest = math.ceil(steps / longest)
    for count in range(fewest, fewest * 3 // 2 + 1):
        if steps % count == 0:
            return count
    return fewest
