from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]  # Always C-contiguous. Images are uint8, and everything else is float32.

class Network: ...
class Recording: ...

def instruction_sets() -> tuple[str, ...]:
    """Return those that this CPU can run, fastest first."""

def plan(
    side: int, convolutions: list[tuple[int, int, int]], outputs: int, instructions: str, /
) -> tuple[Network, int]:
    """Take each convolution's kernel, stride and channels. Return the network, and the size of an env's memory."""

def forward(
    network: Network,
    parameters: Array,
    mean: Array,
    scale: Array,
    limit: float,
    images: Array,
    outputs: Array,
    width: int,
    first_column: int,
    end_column: int,
    /,
) -> Recording:
    """Fill some columns of `outputs` [T, width, F] from `images` [T, width, side, side, 4]. It releases the GIL."""

def backward(recording: Recording, parameters: Array, of_outputs: Array, of_parameters: Array, /) -> None:
    """Fill `of_parameters` with the gradient of a recording's columns. It releases the GIL."""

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
    """Bring each env's image, memory and `outputs` [B, F] up to date. Those are the dense layer's pre-activations."""

def transpose(source: Array, rows: int, target: Array, /) -> None:
    """Copy a matrix whose sides are multiples of 16, several times as fast as torch does."""

def tanh_layer(instruction_set: str, x: Array, weights: Array, bias: Array, y: Array, /) -> None:
    """Fill `y` with tanh(x weightsᵀ + bias). The units must be a multiple of 64."""

def tanh_layer_backward(
    instruction_set: str,
    x: Array,
    weights: Array,
    y: Array,
    of_y: Array,
    of_sums: Array,
    of_parameters: Array,
    of_x: Array,
    /,
) -> None:
    """Fill the last three. `of_parameters` is for the transposed weights and then the bias. `of_x` may be empty."""

def to_grey(screen: Array, palette: Array, previous: Array, grey: Array, stale: Array, /) -> bool:
    """Bring `previous` and `grey` up to date with a screen. Return False if the int16 palette lacks a colour.

    `stale` has a uint16 for each line, in which this marks the spans that changed.
    """

def shrink(first: Array, second: Array, stale: Array, frame: Array, side: int, /) -> None:
    """Bring `frame` up to date with the stale spans of two grey screens, and clear `stale`."""

def push_frame(stack: Array, frame: Array, first: Array, out: Array, /) -> None:
    """See `impala.unroll.push_frame`."""

def discount(terms: Array, decay: Array, width: int, /) -> None:
    """Turn `terms` [T, width] into the solution of x[t] = terms[t] + decay[t] × x[t+1], with x[T] = 0."""
