"""Recent unrolls, on the learner's device. Each is copied in once, and minibatches are gathered from there by index.

A *slot* holds one env's unroll, with single frames as they travel. A *delivery* is what an actor sends for one grant:
an unroll from each of its envs. It takes a run of neighbouring slots.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from impala.spec import STACK, TASK, EnvSpec
from impala.stats import ActorBatchStats
from impala.unroll import ROW_FIELDS, Unroll, restack

Array = NDArray[Any]


class MinibatchIndex(NamedTuple):
    """Where in the buffer the parts of a minibatch are."""

    places: Tensor  # The indexes of its rows, previous actions, recurrent states and frames, one after another.
    shape: tuple[int, int]  # Rows and segments.


class Batch(NamedTuple):
    """The unrolls for one update. They stay in the buffer, and the learner gathers its minibatches from there."""

    buffer: "UnrollBuffer"
    slots: Array
    stats: Sequence[ActorBatchStats] = ()  # What each actor played.
    lag: float = 0.0  # The mean policy lag, in updates.
    actors: int = 1  # How many actors are alive.


class UnrollBuffer:
    """Room for a fixed number of deliveries. Any number of threads may write, each to the slots claimed for it.

    `like` gives the shapes of a delivery. There is room for `spare` more of them, which replay holds after they have
    been trained on.
    """

    def __init__(self, like: Unroll, spec: EnvSpec, deliveries: int, device: torch.device, spare: int = 0) -> None:
        self.spare = spare
        self.steps = len(like.first) - 1
        self.device = device
        self.states = 1  # The recurrent states of each slot: one for each segment.
        if like.later_states is not None:
            self.states += len(like.later_states)

        self._envs = like.width
        self._width = (deliveries + spare) * like.width
        self._lock = threading.Lock()
        self._holds = np.zeros(deliveries + spare, int)  # For each delivery, the holds on its slots.
        self._stacked = {key for key, item in spec.inputs.items() if item.stacked}
        self._age = np.zeros((self.steps + 1, self._width), np.int8)  # How many earlier frames a row's stack shows.

        self._observations = {}
        for key, value in like.observation.items():
            # Frames have one more row, which stays blank. Stacks show it in place of frames from before an episode.
            rows = len(value) + 1 if key in self._stacked else len(value)
            self._observations[key] = self._allocate(value, rows)
        self._actions = self._allocate(like.action, self.steps + 2)  # The first is the action before row 0.
        self._rows = {name: self._allocate(getattr(like, name), self.steps + 1) for name in ROW_FIELDS}
        self._rows["action"] = self._actions[1:]
        self._states = self._allocate(like.state[None], self.states)

        # Views in which one number, row × width + slot, finds a step.
        self._flat_observations = {key: value.flatten(0, 1) for key, value in self._observations.items()}
        self._flat_rows = {name: value.flatten(0, 1) for name, value in self._rows.items()}
        self._flat_actions = self._actions.flatten(0, 1)
        self._flat_states = self._states.flatten(0, 1)

    def claim(self) -> range | None:
        """Hold the slots for a delivery and return them, or return None if there is no room yet."""
        with self._lock:
            delivery = int(self._holds.argmin())
            if self._holds[delivery]:
                return None
            self._holds[delivery] = self._envs
        return range(delivery * self._envs, (delivery + 1) * self._envs)

    def hold(self, slots: Iterable[int]) -> None:
        """Keep slots from being claimed until they have been released once more."""
        self._add_holds(slots, 1)

    def release(self, slots: Iterable[int]) -> None:
        self._add_holds(slots, -1)

    def write(self, slots: range, unroll: Unroll, uploaded: Unroll | None = None) -> None:
        """Copy a delivery that is on the CPU into the slots that were claimed for it.

        If the same delivery has been `uploaded` to the buffer's device, it is copied from there.
        """
        columns = slice(slots.start, slots.stop)
        source = uploaded or unroll

        def copy(target: Tensor, rows: Tensor) -> None:
            target[: len(rows), columns].copy_(rows)

        for key, value in source.observation.items():
            copy(self._observations[key], value)
        for name in ROW_FIELDS:
            copy(self._rows[name], getattr(source, name))
        copy(self._actions, source.previous_action[None])
        copy(self._states, source.state[None])
        if source.later_states is not None:
            copy(self._states[1:], source.later_states)

        if self._stacked:
            row = np.arange(self.steps + 1)[:, None]
            episode_start = np.maximum.accumulate(np.where(unroll.first.numpy(), row, -STACK))
            self._age[:, columns] = np.minimum(row - episode_start, STACK - 1)

    def pick(self, minibatches: Sequence[tuple[Array, Array]], steps: int) -> list[MinibatchIndex]:
        """Locate segments of `steps` steps, given each one's first row and its slot. One copy takes all to the device.

        The recurrent state is only right for segments that start where the actor kept one.
        """
        indexes = [self._locate(start, slot, steps) for start, slot in minibatches]
        joined = torch.from_numpy(np.concatenate(indexes)).to(self.device, non_blocking=True)
        on_device = joined.split([len(index) for index in indexes])
        shapes = [(steps + 1, len(slot)) for _, slot in minibatches]
        return [MinibatchIndex(places, shape) for places, shape in zip(on_device, shapes, strict=True)]

    def gather(self, index: MinibatchIndex) -> Unroll:
        """Return the segments side by side, with their frames stacked as the actor saw them."""
        size = math.prod(index.shape)
        segments = index.shape[1]
        frame_count = size * STACK if self._stacked else 0
        steps, previous_actions, states, frames = index.places.split([size, segments, segments, frame_count])

        grid = steps.view(index.shape)
        rows = {name: value[grid] for name, value in self._flat_rows.items()}
        observation = {}
        for key, value in self._flat_observations.items():
            if key in self._stacked:
                observation[key] = _stacks(value, frames, rows["first"])
            else:
                observation[key] = _select(value, steps, index.shape)
        return Unroll(
            observation,
            **rows,
            previous_action=self._flat_actions[previous_actions],
            state=self._flat_states[states],
        )

    def rewards(self, slots: Array) -> tuple[Tensor, Tensor]:
        """Return the raw rewards [T, B] of these slots' transitions, and each slot's task [B], on the device."""
        index = torch.from_numpy(slots).to(self.device, non_blocking=True)
        rewards = self._rows["reward"][1:].index_select(1, index)
        if TASK not in self._observations:
            return rewards, torch.zeros_like(index)
        return rewards, self._observations[TASK][0].index_select(0, index)

    def _allocate(self, like: Tensor, rows: int) -> Tensor:
        return torch.zeros(rows, self._width, *like.shape[2:], dtype=like.dtype, device=self.device)

    def _add_holds(self, slots: Iterable[int], count: int) -> None:
        deliveries = np.fromiter(slots, int) // self._envs
        with self._lock:
            np.add.at(self._holds, deliveries, count)

    def _locate(self, start: Array, slot: Array, steps: int) -> Array:
        """Return the `places` of one minibatch."""
        row = start + np.arange(steps + 1)[:, None]  # [steps + 1, segments]
        segment = -(-start * self.states // self.steps)  # Rounded up, because a segment's start is rounded down.
        segment = np.minimum(segment, self.states - 1)
        parts = [row * self._width + slot, start * self._width + slot, segment * self._width + slot]
        if self._stacked:
            age = np.arange(STACK)
            is_in_episode = age <= self._age[row, slot][..., None]  # [steps + 1, segments, STACK]
            blank_row = self.steps + STACK
            frame_row = np.where(is_in_episode, row[..., None] + STACK - 1 - age, blank_row)
            parts.append(frame_row * self._width + slot[:, None])
        return np.concatenate(parts, axis=None)


def stored(unroll: Unroll, spec: EnvSpec, device: torch.device) -> Batch:
    """Make a batch of one unroll, in a buffer of its own."""
    buffer = UnrollBuffer(unroll, spec, 1, device)
    buffer.write(range(unroll.width), unroll)
    return Batch(buffer, np.arange(unroll.width))


def _select(flat: Tensor, index: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat.index_select(0, index).view(*shape, *flat.shape[1:])


def _stacks(frames: Tensor, index: Tensor, first: Tensor) -> Tensor:
    """Gather frame stacks [T+1, B, H, W, 4]. The index is [T+1, B, 4], flattened."""
    if not frames.is_cpu:
        return _stacks_at_once(frames, index, first)
    # A CPU is slow to interleave bytes, so it reads each frame once and shifts it through the stacks.
    index = index.view(*first.shape, STACK)
    before_row_0 = index[0, :, 1:].T.flip(0)  # [3, B], oldest first
    newest = index[..., 0]  # [T+1, B]
    singles = torch.cat([before_row_0, newest])
    return restack(_select(frames, singles.flatten(), singles.shape), first)


def _stacks_at_once(frames: Tensor, index: Tensor, first: Tensor) -> Tensor:
    return _select(frames, index, (*first.shape, STACK)).movedim(2, -1).contiguous()
