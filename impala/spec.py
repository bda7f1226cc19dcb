"""An env's spaces as the agent sees them: all that a net, an unroll and a checkpoint need to know of an env."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

STACK = 4
"""Frames in a stacked image. Four bytes make a pixel's whole stack one int32, which keeps restacking cheap."""
MASK, TASK = "<mask>", "<task>"
"""Keys of what travels with an observation and no torso sees: which logits are legal, and the task's index."""
ILLEGAL = -1e9
"""The logit of an action that is ruled out. With −∞, an entropy would be NaN."""


class Input(BaseModel):
    """One array of an observation."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["image", "vector", "discrete"]
    shape: tuple[int, ...]  # (height, width, channels) for an image, else (length,)
    dtype: Literal["uint8", "float32", "int64"]
    stacked: bool = False  # The channels are the last frames, newest first, and an env gives only the newest.
    flipped: bool = False  # The channels are such frames too, but an env gives them all, oldest first.
    span: float = 1.0  # An image's brightest value less its darkest.
    classes: tuple[int, ...] = ()  # How many values each discrete entry can take.

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of what an env gives for one step."""
        return self.shape[:-1] if self.stacked else self.shape

    def __str__(self) -> str:
        if self.kind == "discrete":
            return f"one-hot {'+'.join(map(str, self.classes))}"
        return f"{self.dtype} {self.kind} {'×'.join(map(str, self.shape))}"


class Actions(BaseModel):
    """An action is flat, however the env nests it: its choices, and then its amounts."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["Discrete", "MultiDiscrete", "Box", "Mixed"]
    sizes: tuple[int, ...]  # The options of each choice and then, if there are any, the number of amounts.

    @property
    def continuous(self) -> int:
        return self.sizes[-1] if self.kind in ("Box", "Mixed") else 0

    @property
    def discrete(self) -> tuple[int, ...]:
        return self.sizes[:-1] if self.kind in ("Box", "Mixed") else self.sizes

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.kind == "Discrete" else (len(self.discrete) + self.continuous,)

    @property
    def logits(self) -> int:
        return sum(self.discrete) + 2 * self.continuous

    def __str__(self) -> str:
        parts = "×".join(map(str, self.discrete)), f"{self.continuous} continuous" * bool(self.continuous)
        return f"{' and '.join(filter(None, parts))} actions"


class Reading(NamedTuple):
    """What it takes to build an env as a run has it. The fields are those of its layout."""

    masked: bool = False
    tasks: int = 1
    group: int = 1
    edition: int = 2


class EnvSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    inputs: dict[str, Input]
    actions: Actions
    frame_skip: int = 1
    masked: bool = False
    tasks: int = 1
    group: int = 1  # An actor's envs come in multiples of this, as the agents of one game do.
    edition: int = 1  # 1 reads the env as the first release did. It is 2 only for an env where that would differ.
    spaces: str | None = Field(None, exclude=True)  # The env's own, as JSON, so that a policy can act without the env.
    is_atari: bool = Field(False, exclude=True)  # Behind any wrappers.
    joystick: tuple[str, ...] = Field(
        (), exclude=True
    )  # The names of an Atari game's actions, if no wrapper hides them.
    time_limit: int | None = Field(None, exclude=True)  # In steps, if the env states one.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpec) and self._essentials() == other._essentials()

    @property
    def reading(self) -> Reading:
        return Reading(self.masked, self.tasks, self.group, self.edition)

    @property
    def has_images(self) -> bool:
        return any(item.kind == "image" for item in self.inputs.values())

    def __str__(self) -> str:
        actions = f"{self.actions}{' with a mask' * self.masked}"
        return ", ".join([*(f"{key}: {item}" for key, item in self.inputs.items()), actions])

    def beside(self, other: "EnvSpec") -> str:
        """Describe it, with whatever else it takes to tell it from the other."""
        ours, theirs = self._essentials(), other._essentials()
        hidden = [f"{key} {value}" for key, value in ours.items() if value != theirs.get(key)]
        return f"{self} ({', '.join(hidden)})" if str(self) == str(other) else str(self)

    def _essentials(self) -> dict[str, object]:
        inputs = {f"{key}'s {name}": value for key, item in self.inputs.items() for name, value in item}
        rest = {"actions": self.actions.kind, "sizes": self.actions.sizes, "masked": self.masked, "tasks": self.tasks}
        return inputs | rest | {"frame skip": self.frame_skip}
