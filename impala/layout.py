"""An env's spaces as the agent sees them: all that a net, an unroll and a checkpoint need to know of an env."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

STACK = 4
"""Frames in a stacked image. Four bytes make a pixel's whole stack one int32, which keeps restacking cheap."""


class Input(BaseModel):
    """One array of an observation."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["image", "vector", "discrete"]
    shape: tuple[int, ...]  # (height, width, channels) for an image, else (length,)
    dtype: Literal["uint8", "float32", "int64"]
    stacked: bool = False  # The channels are the last frames, newest first, and an env gives only the newest.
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
    model_config = ConfigDict(frozen=True)

    kind: Literal["Discrete", "MultiDiscrete", "Box"]
    sizes: tuple[int, ...]  # The options of each choice; for a Box, its length.

    @property
    def shape(self) -> tuple[int, ...]:
        return {"Discrete": (), "MultiDiscrete": (len(self.sizes),), "Box": self.sizes}[self.kind]

    @property
    def logits(self) -> int:
        return sum(self.sizes) * (2 if self.kind == "Box" else 1)

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.sizes))} {'continuous ' if self.kind == 'Box' else ''}actions"


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True)

    inputs: dict[str, Input]
    actions: Actions
    frame_skip: int = 1
    spaces: str | None = Field(None, exclude=True)  # The env's own, as JSON, so that a policy can act without the env.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.model_dump() == other.model_dump()

    @property
    def has_images(self) -> bool:
        return any(item.kind == "image" for item in self.inputs.values())

    def __str__(self) -> str:
        return ", ".join([*(f"{key}: {item}" for key, item in self.inputs.items()), str(self.actions)])
