"""The spec of an env: everything that gives an observation or an action its meaning.

A run describes its env once, and stores the result in every checkpoint. From then on, envs and policies are built
from the spec. The parts of a Dict or Tuple space are matched by name, never by order, because two processes may list
the keys of one Dict differently.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

STACK = 4
"""Frames in a stacked image. Four bytes make a pixel's whole stack one int32, which keeps restacking cheap."""

MASK = "<mask>"
"""The key of the legal logits, which travel with an observation. No encoder sees them."""

TASK = "<task>"
"""The key of the task's index, which travels with an observation. No encoder sees it."""

ILLEGAL = -1e9
"""The logit of an illegal action. It is finite, because the entropy would be NaN with −∞."""

UNSTATED_TEXT_BYTES = 256
"""The bytes that a text may have if its space states no length."""

Path = tuple[str | int, ...]
"""The keys and indexes that lead to one part of a nested observation or action."""


def part_name(path: Path, root: str) -> str:
    """Name a part by its path, as in `arm.0.gear`. A space that is not nested is named `root`."""
    return ".".join(str(key) for key in path) or root


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class SpaceSpec(_Frozen):
    """A Gymnasium space as plain data. `Ignored` stands for a part of an observation that the agent does not read."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Sequence", "Dict", "Tuple", "Ignored"]
    shape: tuple[int, ...] = ()  # Of a Text, the most bytes that it can take in UTF-8, if it states a length.
    dtype: str = ""
    # Inclusive bounds: one for each entry of the flattened array, or a single one that holds for all entries.
    low: tuple[int | float, ...] = ()
    high: tuple[int | float, ...] = ()
    exact: bool = True  # If false, the dtype and bounds are only approximate, and are not compared.
    children: tuple[
        tuple[str | int, "SpaceSpec"], ...
    ] = ()  # The keys and parts of a Dict or a Tuple, or a Sequence's item.
    stack: bool = False  # Whether a Sequence comes as arrays with an axis for its items, instead of as a tuple.

    @property
    def item(self) -> "SpaceSpec":
        """The space of a Sequence's items."""
        return dict(self.children)["item"]

    @property
    def text_bytes(self) -> int:
        return self.shape[0] if self.shape else UNSTATED_TEXT_BYTES

    @property
    def is_nested(self) -> bool:
        return self.kind in ("Dict", "Tuple")

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, "SpaceSpec"]]:
        """Yield each part that is not nested any further, with its path."""
        if not self.is_nested:
            yield path, self
            return
        for key, child in self.children:
            yield from child.leaves((*path, key))

    def differences(self, other: "SpaceSpec", name: str) -> list[str]:
        """Describe each part that differs from its namesake in `other`. The order of a Dict's keys is no difference."""
        if "Ignored" in (self.kind, other.kind):
            return []
        if (self.kind, self.shape, self.stack) != (other.kind, other.shape, other.stack):
            return [_difference(name, self, other)]
        if self.is_nested or self.kind == "Sequence":
            return self._child_differences(other, name)
        if not (self.exact and other.exact) or self == other:
            return []
        if str(self) != str(other):
            return [_difference(name, self, other)]
        return [f"{name}: the bounds of {self} differ"]

    def _child_differences(self, other: "SpaceSpec", name: str) -> list[str]:
        ours = dict(self.children)
        theirs = dict(other.children)
        found = []
        for key in ours | theirs:
            if key in ours and key in theirs:
                found += ours[key].differences(theirs[key], f"{name}.{key}")
            elif (ours | theirs)[key].kind != "Ignored":
                found.append(_difference(f"{name}.{key}", ours.get(key, "absent"), theirs.get(key, "absent")))
        return found

    def __str__(self) -> str:
        match self.kind:
            case "Dict" | "Tuple":
                return f"{self.kind}({', '.join(f'{key}: {child}' for key, child in self.children)})"
            case "Discrete":
                start = f", start={self.low[0]}" if self.low[0] else ""
                return f"Discrete({self.high[0] - self.low[0] + 1}{start})"
            case "Box" | "MultiDiscrete":
                return f"{self.kind}({_bounds(self.low)}, {_bounds(self.high)}, {self.shape}, {self.dtype})"
            case "MultiBinary":
                return f"MultiBinary({self.shape})"
            case "Text":
                return f"Text({self.shape[0]} bytes)" if self.shape else "Text"
            case "Sequence":
                return f"Sequence({self.item}, stack={self.stack})"
        return "ignored"


class Codes(NamedTuple):
    """Consecutive integers that may stand for things rather than amounts, and so are embedded."""

    first: int
    size: int


class Grid(NamedTuple):
    """How a flat input is laid out. The axes before and after the height and the width are its channels."""

    before: int
    height: int
    width: int
    after: int

    @property
    def channels(self) -> int:
        return self.before * self.after


class Input(_Frozen):
    """One part of an observation, as the agent takes it.

    A text is its UTF-8 bytes. A sequence has a row for each item: a 1, and then the item's numbers. Both are padded
    with zeros.
    """

    kind: Literal["image", "vector", "discrete", "text", "sequence"]
    shape: tuple[int, ...]  # (height, width, channels) for an image, (rows, columns) for a sequence, else (length,)
    dtype: Literal["uint8", "float32", "int64"]
    stacked: bool = False  # The channels are the last frames, newest first, and an env gives only the newest.
    flipped: bool = False  # The channels are such frames too, but an env gives them all, oldest first.
    span: float = 1.0  # An image's brightest value less its darkest.
    classes: tuple[int, ...] = ()  # How many values each discrete entry can take.
    grid: Grid | None = None  # If the entries of a vector, or the discrete ones, are the cells of a small grid.
    codes: tuple[Codes, ...] = ()  # One for all of a vector's entries, or one for each number of a sequence's item.

    @property
    def is_padded(self) -> bool:
        return self.kind in ("text", "sequence")

    def with_length(self, length: int) -> "Input":
        """Pad to another length. No weight depends on it."""
        return self.model_copy(update={"shape": (length, *self.shape[1:])})

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of what an env gives for one step."""
        return self.shape[:-1] if self.stacked else self.shape

    def __str__(self) -> str:
        if self.kind == "text":
            return f"text of up to {self.shape[0]} bytes"
        if self.kind == "sequence":
            return f"sequence of up to {self.shape[0]}×{self.shape[1] - 1}"
        if self.grid:
            return f"grid {self.grid.height}×{self.grid.width}×{self.grid.channels}"
        if self.kind == "discrete":
            return f"one-hot {'+'.join(map(str, self.classes))}"
        return f"{self.dtype} {self.kind} {'×'.join(map(str, self.shape))}"


class Actions(_Frozen):
    """An action as the agent gives it. It is flat: first the discrete choices, and then the continuous values."""

    kind: Literal["Discrete", "MultiDiscrete", "Box", "Mixed"]
    sizes: tuple[int, ...]  # The options of each choice and then, if there are any, the number of continuous values.

    @property
    def continuous(self) -> int:
        """The number of continuous values."""
        return self.sizes[-1] if self.kind in ("Box", "Mixed") else 0

    @property
    def discrete(self) -> tuple[int, ...]:
        """The number of options of each discrete choice."""
        return self.sizes[:-1] if self.kind in ("Box", "Mixed") else self.sizes

    @property
    def shape(self) -> tuple[int, ...]:
        if self.kind == "Discrete":
            return ()
        return (len(self.discrete) + self.continuous,)

    @property
    def logits(self) -> int:
        """The size of the policy's output: a logit for each option, and a mean and a deviation for each value."""
        return sum(self.discrete) + 2 * self.continuous

    def __str__(self) -> str:
        parts = []
        if self.discrete:
            parts.append("×".join(map(str, self.discrete)))
        if self.continuous:
            parts.append(f"{self.continuous} continuous")
        return f"{' and '.join(parts)} actions"


class ActionPart(_Frozen):
    """One part of the action space. The env receives `offset + scale × action`, clipped to the part's bounds."""

    name: str
    offset: tuple[int | float, ...]  # One for each entry of the flattened part.
    scale: tuple[int | float, ...]


class EnvSpec(_Frozen):
    """All that a network, an unroll, a checkpoint and a policy need to know about an env."""

    # What the agent takes and gives. The network has an encoder for each input, in this order.
    inputs: dict[str, Input]
    actions: Actions

    # What the env gives and takes, and how that is converted.
    observation_space: SpaceSpec = SpaceSpec(kind="Ignored")
    action_space: SpaceSpec = SpaceSpec(kind="Ignored")
    # For each image with channels: its height's axis, its width's, and then the others, all counted from the end.
    image_axes: dict[str, tuple[int, ...]] = {}
    ignored: tuple[str, ...] = ()  # The parts of an observation that the user chose to leave out.
    action_parts: tuple[ActionPart, ...] = ()  # In the order of the agent's flat action.

    frame_skip: int = 1
    masked: bool = False
    # False for a run that was stored before these were refused, and so goes on ignoring them: a part that is no array,
    # a mask that the first reset did not give, and signs that a vector env resets within a step.
    strict: bool = True
    tasks: int = 1
    group: int = 1  # An actor's envs come in multiples of this, as the agents of one game do.
    agents: tuple[str, ...] = ()  # The agents of a PettingZoo env.
    # If true, a column has a game of its own, in which it takes one seat. If not, column c is agents[c % len(agents)].
    one_seat: bool = False
    takes_turns: bool = False  # Whether the agents move one after another.
    is_vector: bool = False  # Whether the env is a Gymnasium vector env.
    is_atari: bool = False  # Whether the env is an Atari game, behind any wrappers.
    time_limit: int | None = None  # In steps, if the env states one.

    @property
    def has_images(self) -> bool:
        return any(item.kind == "image" for item in self.inputs.values())

    @property
    def has_grids(self) -> bool:
        return any(item.grid for item in self.inputs.values())

    def __str__(self) -> str:
        parts = [f"{name}: {item}" for name, item in self.inputs.items()]
        parts.append(f"{self.actions} with a mask" if self.masked else str(self.actions))
        return ", ".join(parts)

    def differences(self, other: "EnvSpec") -> list[str]:
        """Describe whatever gives observations or actions another meaning in `other`, as "name: ours versus theirs".

        How many envs or agents come together, and how long their episodes may last, is no such difference.
        """
        found = self.observation_space.differences(other.observation_space, "observation")
        found += self.action_space.differences(other.action_space, "action")
        if not found:
            found += _input_differences(self.inputs, other.inputs)
            found += self._action_differences(other)
        for name in ("frame_skip", "masked", "tasks"):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                found.append(_difference(name.replace("_", " "), ours, theirs))
        return found

    def input_differences(self, other: "EnvSpec") -> list[str]:
        """Describe whatever keeps an encoder that was trained on `other` from taking these inputs."""
        found = _input_differences(self._encoder_inputs(), other._encoder_inputs())
        if not found and list(self.inputs) != list(other.inputs):
            found.append(_difference("the order of the inputs", list(self.inputs), list(other.inputs)))
        return found

    def read_like(self, source: "EnvSpec") -> "EnvSpec":
        """Order and read the parts as `source` does, where the env has the same ones, so that its network fits."""
        update: dict[str, object] = {}
        if self.inputs.keys() == source.inputs.keys():
            update["inputs"] = {name: _embedded_like(self.inputs[name], item) for name, item in source.inputs.items()}
            is_stacked = any(item.stacked for item in [*self.inputs.values(), *source.inputs.values()])
            if not is_stacked and not self.observation_space.differences(source.observation_space, "observation"):
                update |= {"inputs": source.inputs, "image_axes": source.image_axes}
        if source.action_parts and not self.action_space.differences(source.action_space, "action"):
            update |= {"actions": source.actions, "action_parts": source.action_parts}
        return self.model_copy(update=update)

    def _encoder_inputs(self) -> dict[str, Input]:
        """To an encoder, it matters neither who stacks an Atari game's frames nor how far an input is padded."""
        inputs = dict(self.inputs)
        for name, item in self.inputs.items():
            if item.flipped:
                inputs[name] = item.model_copy(update={"stacked": True, "flipped": False})
            elif item.is_padded:
                inputs[name] = item.with_length(1)
        return inputs

    def _action_differences(self, other: "EnvSpec") -> list[str]:
        ours = {part.name: part for part in self.action_parts}
        theirs = {part.name: part for part in other.action_parts}
        if ours != theirs:
            return [_difference("the scaling of the actions", list(ours.values()), list(theirs.values()))]
        if not ours and self.actions != other.actions:
            return [_difference("action", self.actions, other.actions)]
        return []


def _embedded_like(item: Input, source: Input) -> Input:
    """A vector with other bounds keeps the source's codes, and a grid stays flat if the source read it so."""
    if (item.kind, item.shape) != (source.kind, source.shape) or item.is_padded:
        return item
    return item.model_copy(update={"codes": source.codes, "grid": source.grid and item.grid})


def _input_differences(ours: Mapping[str, Input], theirs: Mapping[str, Input]) -> list[str]:
    found = []
    for name in {**ours, **theirs}:
        mine = ours.get(name)
        other = theirs.get(name)
        if mine is None or other is None or str(mine) != str(other):
            found.append(_difference(name, mine or "absent", other or "absent"))
            continue
        for field, value in mine:
            if value != getattr(other, field):
                found.append(_difference(name, f"{field} {value}", f"{field} {getattr(other, field)}"))
    return found


def _difference(name: str, ours: object, theirs: object) -> str:
    return f"{name}: {ours} versus {theirs}"


def _bounds(values: tuple[int | float, ...]) -> str:
    shown = [str(round(value, 6)) for value in values[:8]]
    if len(values) == 1:
        return shown[0]
    if len(values) > len(shown):
        shown.append("…")
    return f"[{', '.join(shown)}]"
