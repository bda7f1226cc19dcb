"""Three small envs, each of which shows one thing in seconds."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
Cell = tuple[int, int]
Result = tuple[Any, float, bool, bool, dict[str, Any]]


class _Toy(gymnasium.Env[Any, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode


def _enlarged(cells: NDArray[np.uint8], times: int) -> NDArray[np.uint8]:
    return cells.repeat(times, 0).repeat(times, 1)


class Waypoints(_Toy):
    """A 4×4 grid, in pixels: +1 for each waypoint reached in order, and −0.1 for any other move.

    The agent is red, the next waypoint green and later ones blue. Two random cells are 8/3 moves apart on average, so
    the best mean score is 5/6 a waypoint.
    """

    def __init__(self, waypoints: int = 1, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if not 1 <= waypoints <= 15:
            raise ValueError("waypoints should be from 1 to 15")
        self.observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8)
        self.action_space = spaces.Discrete(4)
        self._count = waypoints

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._at, *self._ahead = (divmod(int(n), 4) for n in self.np_random.permutation(16)[: self._count + 1])
        return self._draw(10), {}

    def step(self, action: int) -> Result:
        row, column = (min(3, max(0, now + move)) for now, move in zip(self._at, _MOVES[action], strict=True))
        self._at = row, column
        if reached := self._at == self._ahead[0]:
            del self._ahead[0]
        return self._draw(10), 1.0 if reached else -0.1, not self._ahead, False, {}

    def render(self) -> Any:
        return self._draw(64)

    def _draw(self, size: int) -> NDArray[np.uint8]:
        cells = np.zeros((4, 4, 3), np.uint8)
        cells[(*self._at, 0)] = 255
        for order, cell in enumerate(self._ahead):
            cells[(*cell, 2 if order else 1)] = 255 - 15 * order
        return _enlarged(cells, size)


class Recall(_Toy):
    """One of two cues, some blank steps, and then the question: +1 for naming the cue. Chance scores 0.5."""

    def __init__(self, blanks: int = 5, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(4)  # Either cue, a blank, the question.
        self.action_space = spaces.Discrete(2)
        self._blanks = blanks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._shown = self._cue = int(self.np_random.integers(2))
        self._steps = 0
        return self._shown, {}

    def step(self, action: int) -> Result:
        answered = self._shown == 3
        self._steps += 1
        self._shown = 3 if self._steps > self._blanks else 2
        return self._shown, float(answered and action == self._cue), answered, False, {}

    def render(self) -> Any:
        return _enlarged(
            np.array([[[(255, 0, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)][self._shown]]], np.uint8), 256
        )


class Rooms(_Toy):
    """Four 3×3 rooms in a row, with +1 only at the far end. Random play gets there about once in 10,000 episodes."""

    _MAP = (
        "S..#.......#..G",
        "...#...#...#...",
        ".......#.......",
    )

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self._floor = [(r, c) for r, row in enumerate(self._MAP) for c, mark in enumerate(row) if mark != "#"]
        self._index = {cell: index for index, cell in enumerate(self._floor)}
        self._goal: Cell = next(cell for cell in self._floor if self._MAP[cell[0]][cell[1]] == "G")
        self.observation_space = spaces.Discrete(len(self._floor))
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._at = self._floor[0]
        return 0, {}

    def step(self, action: int) -> Result:
        ahead = self._at[0] + _MOVES[action][0], self._at[1] + _MOVES[action][1]
        self._at = ahead if ahead in self._index else self._at
        return self._index[self._at], float(self._at == self._goal), self._at == self._goal, False, {}

    def render(self) -> Any:
        cells = np.zeros((len(self._MAP), len(self._MAP[0]), 3), np.uint8)
        cells[tuple(zip(*self._floor, strict=True))] = 200
        cells[self._goal], cells[self._at] = (0, 255, 0), (255, 0, 0)
        return _enlarged(cells, 32)
