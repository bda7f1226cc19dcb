"""The recurrent core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    """An LSTM whose state is zeroed wherever an episode starts, which torch's own cannot do within a sequence.

    The rows of both linear layers are the input gate, the forget gate, the output gate and the candidate cell, in that
    order. The state is the hidden state followed by the cell.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size  # Of the output.
        self.state_size = 2 * size
        self.from_input = nn.Linear(inputs, 4 * size)
        self.from_state = nn.Linear(size, 4 * size, bias=False)
        with torch.no_grad():
            self.from_input.bias[size : 2 * size] += 1  # The forget gate starts open, so that the cell remembers.

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take inputs [T+1, B, F], first [T+1, B] and state [B, S]. Return the outputs and the state after them."""
        projected = self.from_input(inputs)
        keep = (~first).float().unsqueeze(-1)
        if projected.requires_grad:
            hidden, cell = _Recurrence.apply(projected, keep, state, self.from_state.weight)
        else:
            hidden, cell, _, _ = _run_steps(projected, keep, state, self.from_state.weight)
        return hidden, torch.cat([hidden[-1], cell[-1]], -1)


class _Activations(NamedTuple):
    hidden: Tensor
    cell: Tensor
    gates: Tensor  # The input, forget and output gates, side by side.
    candidate: Tensor


def _run_steps(projected: Tensor, keep: Tensor, state: Tensor, weight: Tensor) -> _Activations:
    """Return the activations of every step, stacked over time."""
    hidden, cell = state.chunk(2, -1)
    transposed = weight.T
    size = weight.shape[1]
    steps = []
    for step_input, step_keep in zip(projected.unbind(), keep.unbind(), strict=True):
        summed = torch.addmm(step_input, hidden * step_keep, transposed)
        # Both sizes are given, because older ONNX exporters would otherwise split evenly.
        gates, candidate = summed.split([3 * size, size], -1)
        gates = gates.sigmoid()
        candidate = candidate.tanh()
        input_gate, forget_gate, output_gate = gates.chunk(3, -1)
        cell = torch.addcmul(forget_gate * cell * step_keep, input_gate, candidate)
        hidden = output_gate * cell.tanh()
        steps.append(_Activations(hidden, cell, gates, candidate))
    return _Activations(*(torch.stack(values) for values in zip(*steps, strict=True)))


class _Recurrence(torch.autograd.Function):
    """The recurrence, with a backward pass that takes a quarter of the operations that autograd's would.

    Whatever does not depend on the next step's gradient is computed for all steps at once.
    """

    @staticmethod
    def forward(context: Any, projected: Tensor, keep: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        activations = _run_steps(projected, keep, state, weight)
        context.save_for_backward(*activations, keep, state, weight)
        return activations.hidden, activations.cell

    @staticmethod
    def backward(context: Any, hidden_grads: Tensor, cell_grads: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        hidden, cell, gates, candidate, keep, state, weight = context.saved_tensors
        previous = torch.cat([state[None], torch.cat([hidden, cell], -1)[:-1]]) * keep
        previous_hidden, previous_cell = previous.chunk(2, -1)
        input_gate, forget_gate, output_gate = gates.chunk(3, -1)
        cell_tanh = cell.tanh()

        # The derivatives by each pre-activation: of the hidden state for the output gate, and of the cell for the rest.
        gate_slopes = torch.cat([candidate, previous_cell, cell_tanh], -1) * gates * (1 - gates)
        slopes = torch.cat([gate_slopes, input_gate * (1 - candidate.square())], -1)
        hidden_by_cell = output_gate * (1 - cell_tanh.square())
        cell_by_previous_cell = forget_gate * keep

        hidden_grad = torch.zeros_like(hidden[0])
        cell_grad = hidden_grad
        step_grads = []
        steps = list(zip(hidden_grads, cell_grads, slopes, hidden_by_cell, cell_by_previous_cell, keep, strict=True))
        for own_hidden_grad, own_cell_grad, slope, by_cell, by_previous_cell, step_keep in reversed(steps):
            hidden_grad = hidden_grad + own_hidden_grad
            cell_grad = torch.addcmul(cell_grad + own_cell_grad, hidden_grad, by_cell)
            step_grad = slope * torch.cat([cell_grad, cell_grad, hidden_grad, cell_grad], -1)
            step_grads.append(step_grad)
            hidden_grad = step_grad @ weight * step_keep
            cell_grad = cell_grad * by_previous_cell

        projected_grad = torch.stack(step_grads[::-1])
        weight_grad = projected_grad.flatten(0, 1).T @ previous_hidden.flatten(0, 1)
        state_grad = torch.cat([hidden_grad, cell_grad], -1)
        return projected_grad, None, state_grad, weight_grad
