from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]  # Always C-contiguous. Images are uint8, and everything else is float32.

class Network: ...
class Recording: ...

def instruction_sets() -> tuple[str, ...]:
    """Return those that this CPU can run, fastest first."""

def plan(side: int, layers: list[tuple[int, int, int]], instruction_set: str, /) -> tuple[Network, int, int]:
    """Take each layer's kernel, stride and channels. Return the network, its outputs, and the size of its memory."""

def forward(
    network: Network,
    parameters: Array,
    mean: Array,
    scale: Array,
    limit: float,
    images: Array,
    features: Array,
    width: int,
    first_column: int,
    end_column: int,
    /,
) -> Recording:
    """Fill some columns of `features` [T, width, F] from `images` [T, width, side, side, 4]. It releases the GIL."""

def backward(
    recording: Recording, parameters: Array, features: Array, of_features: Array, of_parameters: Array, /
) -> None:
    """Add the gradient of a recording's columns to `of_parameters`. It releases the GIL."""

def step(
    network: Network,
    parameters: Array,
    mean: Array,
    scale: Array,
    limit: float,
    images: Array,
    outputs: Array,
    previous_images: Array,
    memories: Array,
    is_fresh: bool,
    /,
) -> None:
    """Fill `outputs` [B, F] with the last layer's pre-activations, and bring each env's image and memory up to date."""

def to_grey(screen: Array, palette: Array, previous: Array, grey: Array, /) -> bool:
    """Bring `previous` and `grey` up to date with a screen. Return False if the int16 palette lacks a colour."""

def shrink(first: Array, second: Array, pooled: Array, frame: Array, side: int, /) -> None:
    """Bring `pooled` and `frame` up to date with two grey screens. Both must start as zeros."""
