"""The default network for vectors. It is so small that a CPU runs it faster as a few calls of the C extension."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from impala import native

_BLOCK = 64  # The kernels need a multiple of this many units.
_LARGEST_LAYER = 2**15  # In weights. Beyond this, torch's own products are as fast.


class MLP(nn.Sequential):
    """Two linear layers of one width, each with a tanh."""

    def __init__(self, first: nn.Linear, second: nn.Linear, instruction_set: str | None = None) -> None:
        super().__init__(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh())
        self._layers = (first, second)
        self._instruction_set = instruction_set
        is_small = max(first.weight.numel(), second.weight.numel()) <= _LARGEST_LAYER
        if not (native.IS_BUILT and is_small and second.in_features % _BLOCK == 0):
            self._instruction_set = None
        elif instruction_set is None:
            self._instruction_set = native.kernels.instruction_sets()[0]

    def forward(self, input: Tensor) -> Tensor:
        if self._instruction_set is None or not _is_plain(input):
            return cast(Tensor, super().forward(input))  # type: ignore[no-untyped-call]
        first, second = self._layers
        tensors = (input.flatten(1).contiguous(), first.weight, first.bias, second.weight, second.bias)
        if torch.is_grad_enabled():
            return cast(Tensor, _Layers.apply(self._instruction_set, *tensors))
        return _run_layers(self._instruction_set, *tensors)[1]


def _is_plain(x: Tensor) -> bool:
    """Say whether these are real numbers in a CPU's memory, to be computed with in float32, and not a trace of them."""
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor
    return not is_traced and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _run_layers(instruction_set: str, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of both layers. Autograd must be off."""
    first_weights, first_bias, second_weights, second_bias = (tensor.numpy() for tensor in parameters)
    hidden = x.new_empty(len(x), len(first_bias))
    y = torch.empty_like(hidden)
    hidden_array = hidden.numpy()
    native.kernels.tanh_layer(instruction_set, x.numpy(), first_weights, first_bias, hidden_array)
    native.kernels.tanh_layer(instruction_set, hidden_array, second_weights, second_bias, y.numpy())
    return hidden, y


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, instruction_set: str, x: Tensor, *parameters: Tensor) -> Tensor:
        hidden, y = _run_layers(instruction_set, x, *parameters)
        context.instruction_set = instruction_set
        context.save_for_backward(hidden, y, x, *parameters)
        return y

    @staticmethod
    def backward(context: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        hidden, y, x, *parameters = context.saved_tensors
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(of_y, x, *parameters)
        first_weights, _, second_weights, _ = parameters
        of_sums = torch.empty_like(y)

        def through_layer(
            inputs: Tensor, weights: Tensor, outputs: Tensor, of_outputs: Tensor, of_inputs: Tensor
        ) -> Tensor:
            """Return the gradient of the transposed weights, with that of the bias as one more row."""
            of_parameters = weights.new_empty(inputs.shape[1] + 1, len(weights))
            tensors = (inputs, weights, outputs, of_outputs, of_sums, of_parameters, of_inputs)
            native.kernels.tanh_layer_backward(context.instruction_set, *(tensor.numpy() for tensor in tensors))
            return of_parameters

        of_hidden = torch.empty_like(hidden)
        of_second = through_layer(hidden, second_weights, y, of_y.contiguous(), of_hidden)
        of_first = through_layer(x, first_weights, hidden, of_hidden, x.new_empty(0))
        of_x = of_sums @ first_weights if context.needs_input_grad[1] else None
        return None, of_x, of_first[:-1].T, of_first[-1], of_second[:-1].T, of_second[-1]


def _differentiable_gradients(of_y: Tensor, *tensors: Tensor) -> list[Tensor | None]:
    """Use torch's operations, for a loss that differentiates a gradient, as a gradient penalty does."""
    x, first_weights, first_bias, second_weights, second_bias = tensors
    hidden = functional.linear(x, first_weights, first_bias).tanh()
    y = functional.linear(hidden, second_weights, second_bias).tanh()
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = dict(zip(wanted, torch.autograd.grad(y, wanted, of_y, create_graph=True), strict=True))
    return [gradients.get(tensor) for tensor in tensors]
