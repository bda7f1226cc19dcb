"""Recent unrolls, on the learner's device. Each is copied in once, and minibatches are gathered from there by index.

A *slot* holds one env's unroll, with single frames as they travel. A delivery takes a run of neighbouring slots.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from impala.spec import STACK, EnvSpec
from impala.unroll import ROW_FIELDS, Unroll, restack

Array = NDArray[Any]


class MinibatchIndex(NamedTuple):
    """Where in the store the parts of a minibatch are."""

    places: Tensor
    shape: tuple[int, int]  # Rows and segments.


class Batch(NamedTuple):
    buffer: "UnrollBuffer"
    slots: Array


class UnrollBuffer:
    """Any number of threads may write, each to the slots that were claimed for it."""

    def __init__(self, like: Unroll, spec: EnvSpec, deliveries: int, device: torch.device, spare: int = 0) -> None:
        """It has room for `spare` more deliveries, which are there to be held after they have been trained on."""
        self.spare, deliveries = spare, deliveries + spare
        self._lock = threading.Lock()
        self.steps = len(like.first) - 1
        self.device = device
        self._envs = like.width
        self._width = deliveries * like.width
        self._held = np.zeros(deliveries, int)  # For each delivery's run, the slots that are not yet released.
        self._stacked = {key for key, item in spec.inputs.items() if item.stacked}
        self._age = np.zeros((self.steps + 1, self._width), np.int8)  # How many earlier frames a row's stack shows.

        def room(like: Tensor, rows: int) -> Tensor:
            return torch.zeros(rows, self._width, *like.shape[2:], dtype=like.dtype, device=device)

        # Frames have a last row that stays blank, and actions a first for the one before row 0.
        self._observations = {key: room(v, len(v) + (key in self._stacked)) for key, v in like.observation.items()}
        self._actions = room(like.action, self.steps + 2)
        self._rows = {name: room(getattr(like, name), self.steps + 1) for name in ROW_FIELDS}
        self._rows["action"] = self._actions[1:]
        self._states = room(like.state[None], 1 if like.later_states is None else 1 + len(like.later_states))
        self.states = len(self._states)  # For each slot: one for each segment.

        self._flat_observations = {key: value.flatten(0, 1) for key, value in self._observations.items()}
        self._flat_rows = {name: value.flatten(0, 1) for name, value in self._rows.items()}
        self._flat_actions, self._flat_states = self._actions.flatten(0, 1), self._states.flatten(0, 1)

    def claim(self) -> range | None:
        """Return the slots for a delivery, or None if there is no room yet."""
        with self._lock:
            if self._held[free := int(self._held.argmin())]:
                return None
            self._held[free] = self._envs
        return range(free * self._envs, (free + 1) * self._envs)

    def hold(self, slots: Iterable[int], times: int = 1) -> None:
        """Keep slots from being claimed until they have been released once more."""
        with self._lock:
            np.add.at(self._held, np.fromiter(slots, int) // self._envs, times)

    def release(self, slots: Iterable[int]) -> None:
        self.hold(slots, -1)

    def write(self, slots: range, unroll: Unroll, non_blocking: bool = False) -> None:
        columns = slice(slots.start, slots.stop)
        pairs = [(self._observations[key], value) for key, value in unroll.observation.items()]
        pairs += [(self._rows[name], getattr(unroll, name)) for name in ROW_FIELDS]
        pairs += [(self._actions, unroll.previous_action[None]), (self._states, unroll.state[None])]
        pairs += [] if unroll.later_states is None else [(self._states[1:], unroll.later_states)]
        for room, value in pairs:
            room[: len(value), columns].copy_(value, non_blocking=non_blocking)
        if self._stacked:
            row = np.arange(self.steps + 1)[:, None]
            began = np.maximum.accumulate(np.where(unroll.first.numpy(), row, -STACK))
            self._age[:, columns] = np.minimum(row - began, STACK - 1)

    def pick(self, minibatches: Sequence[tuple[Array, Array]], steps: int) -> list[MinibatchIndex]:
        """Locate segments of `steps` steps, given each one's first row and its slot. One copy takes all to the device.

        The recurrent state is only right for those that start where the actor kept one.
        """
        indexes = [self._locate(start, slot, steps) for start, slot in minibatches]
        joined = torch.from_numpy(np.concatenate(indexes)).to(self.device, non_blocking=True)
        parts = zip(joined.split([len(index) for index in indexes]), minibatches, strict=True)
        return [MinibatchIndex(index, (steps + 1, len(slot))) for index, (_, slot) in parts]

    def gather(self, picks: MinibatchIndex) -> Unroll:
        """Return the segments side by side, with their frames stacked as the actor saw them."""
        size, count = math.prod(picks.shape), picks.shape[1]
        flat, opening, state, frames = picks.places.split([size, count, count, size * STACK * bool(self._stacked)])
        index = flat.view(picks.shape)
        rows = {name: value[index] for name, value in self._flat_rows.items()}
        observation = {
            key: _stacks(value, frames, rows["first"]) if key in self._stacked else _select(value, flat, picks.shape)
            for key, value in self._flat_observations.items()
        }
        return Unroll(observation, **rows, previous_action=self._flat_actions[opening], state=self._flat_states[state])

    def _locate(self, start: Array, slot: Array, steps: int) -> Array:
        row = start + np.arange(steps + 1)[:, None]
        segment = np.minimum(-(-start * self.states // self.steps), self.states - 1)
        parts = [row * self._width + slot, start * self._width + slot, segment * self._width + slot]
        if self._stacked:
            age, blank = np.arange(STACK), self.steps + STACK
            frame = np.where(age <= self._age[row, slot][..., None], row[..., None] + STACK - 1 - age, blank)
            parts.append(frame * self._width + slot[:, None])
        return np.concatenate(parts, axis=None)


def stored(unroll: Unroll, spec: EnvSpec, device: torch.device) -> Batch:
    """Make a batch of one unroll, in a store of its own."""
    buffer = UnrollBuffer(unroll, spec, 1, device)
    buffer.write(range(unroll.width), unroll)
    return Batch(buffer, np.arange(unroll.width))


def _select(flat: Tensor, index: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat.index_select(0, index).view(*shape, *flat.shape[1:])


def _stacks(frames: Tensor, index: Tensor, first: Tensor) -> Tensor:  # The index is [T+1, B, 4], flattened.
    if not frames.is_cpu:
        return _stacks_at_once(frames, index, first)
    # A CPU is slow to interleave bytes, so it reads each frame once and shifts it through the stacks.
    index = index.view(*first.shape, STACK)
    singles = torch.cat([index[0, :, 1:].T.flip(0), index[..., 0]])
    return restack(_select(frames, singles.flatten(), singles.shape), first)


def _stacks_at_once(frames: Tensor, index: Tensor, first: Tensor) -> Tensor:
    return _select(frames, index, (*first.shape, STACK)).movedim(2, -1).contiguous()
