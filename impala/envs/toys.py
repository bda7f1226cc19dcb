"""Three small envs, each of which shows one thing in seconds."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_RED = 0
_GREEN = 1
_BLUE = 2
Cell = tuple[int, int]
Result = tuple[Any, float, bool, bool, dict[str, Any]]


class _Toy(gymnasium.Env[Any, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode


def _enlarged(cells: NDArray[np.uint8], times: int) -> NDArray[np.uint8]:
    """Draw each cell as a square of `times` pixels a side."""
    return cells.repeat(times, 0).repeat(times, 1)


def _moved(cell: Cell, action: int) -> Cell:
    down, right = _MOVES[action]
    return cell[0] + down, cell[1] + right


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
        places = self.np_random.permutation(16)[: self._count + 1]
        cells = [divmod(int(place), 4) for place in places]
        self._at = cells[0]
        self._ahead = cells[1:]
        return self._draw(10), {}

    def step(self, action: int) -> Result:
        row, column = _moved(self._at, action)
        self._at = (min(3, max(0, row)), min(3, max(0, column)))
        reward = -0.1
        if self._at == self._ahead[0]:
            del self._ahead[0]
            reward = 1.0
        return self._draw(10), reward, not self._ahead, False, {}

    def render(self) -> Any:
        return self._draw(64)

    def _draw(self, size: int) -> NDArray[np.uint8]:
        cells = np.zeros((4, 4, 3), np.uint8)
        cells[self._at][_RED] = 255
        for order, cell in enumerate(self._ahead):
            channel = _GREEN if order == 0 else _BLUE
            cells[cell][channel] = 255 - 15 * order
        return _enlarged(cells, size)


class Recall(_Toy):
    """One of two cues, some blank steps, and then the question: +1 for naming the cue. Chance scores 0.5."""

    _BLANK = 2  # Observations 0 and 1 are the cues.
    _QUESTION = 3
    _COLOURS = ((255, 0, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255))

    def __init__(self, blanks: int = 5, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(4)
        self.action_space = spaces.Discrete(2)
        self._blanks = blanks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(2))
        self._shown = self._cue
        self._steps = 0
        return self._shown, {}

    def step(self, action: int) -> Result:
        answered = self._shown == self._QUESTION
        self._steps += 1
        self._shown = self._QUESTION if self._steps > self._blanks else self._BLANK
        return self._shown, float(answered and action == self._cue), answered, False, {}

    def render(self) -> Any:
        pixel = np.array([[self._COLOURS[self._shown]]], np.uint8)
        return _enlarged(pixel, 256)


class Rooms(_Toy):
    """Four 3×3 rooms in a row, with +1 only at the far end. Random play gets there about once in 10,000 episodes."""

    _MAP = (
        "S..#.......#..G",
        "...#...#...#...",
        ".......#.......",
    )

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self._floor: list[Cell] = []
        for row, marks in enumerate(self._MAP):
            for column, mark in enumerate(marks):
                if mark != "#":
                    self._floor.append((row, column))
                if mark == "G":
                    self._goal = (row, column)
        self._index = {cell: index for index, cell in enumerate(self._floor)}
        self.observation_space = spaces.Discrete(len(self._floor))
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._at = self._floor[0]
        return 0, {}

    def step(self, action: int) -> Result:
        ahead = _moved(self._at, action)
        if ahead in self._index:
            self._at = ahead
        has_arrived = self._at == self._goal
        return self._index[self._at], float(has_arrived), has_arrived, False, {}

    def render(self) -> Any:
        cells = np.zeros((len(self._MAP), len(self._MAP[0]), 3), np.uint8)
        for cell in self._floor:
            cells[cell] = 200
        cells[self._goal] = (0, 255, 0)
        cells[self._at] = (255, 0, 0)
        return _enlarged(cells, 32)
