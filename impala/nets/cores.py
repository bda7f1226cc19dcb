"""The recurrent core."""

from typing import Any

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    """An LSTM whose state is zeroed wherever an episode starts, which torch's own cannot do within a sequence."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.state_size = 2 * size
        self.from_input = nn.Linear(inputs, 4 * size)
        self.from_state = nn.Linear(size, 4 * size, bias=False)
        with torch.no_grad():
            self.from_input.bias[size : 2 * size] += 1  # It starts out remembering.

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take inputs [T+1, B, F], first [T+1, B] and state [B, S]; return outputs and the state after them."""
        gates, keep = self.from_input(inputs), (~first).float().unsqueeze(-1)
        if gates.requires_grad:
            hidden, cell = _Recur.apply(gates, keep, state, self.from_state.weight)
        else:
            hidden, cell, *_ = _recur(gates, keep, state, self.from_state.weight)
        return hidden, torch.cat([hidden[-1], cell[-1]], -1)


def _recur(gates: Tensor, keep: Tensor, state: Tensor, weight: Tensor) -> list[Tensor]:
    """Return each step's hidden state, cell, three gates and candidate."""
    (hidden, cell), transposed, steps = state.chunk(2, -1), weight.T, []
    sizes = [3 * weight.shape[1], weight.shape[1]]  # Both, for older ONNX exporters would split evenly.
    for from_input, kept in zip(gates.unbind(), keep.unbind(), strict=True):
        opening, candidate = torch.addmm(from_input, hidden * kept, transposed).split(sizes, -1)
        opening, candidate = opening.sigmoid(), candidate.tanh()
        admit, retain, emit = opening.chunk(3, -1)
        cell = torch.addcmul(retain * cell * kept, admit, candidate)
        hidden = emit * cell.tanh()
        steps.append((hidden, cell, opening, candidate))
    return [torch.stack(values) for values in zip(*steps, strict=True)]


class _Recur(torch.autograd.Function):
    """Works out for all steps at once whatever does not wait on the next, in a quarter of autograd's operations."""

    @staticmethod
    def forward(context: Any, gates: Tensor, keep: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell, opening, candidate = _recur(gates, keep, state, weight)
        context.save_for_backward(hidden, cell, opening, candidate, keep, state, weight)
        return hidden, cell

    @staticmethod
    def backward(context: Any, of_hiddens: Tensor, of_cells: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        hidden, cell, opening, candidate, keep, state, weight = context.saved_tensors
        before = torch.cat([state[None], torch.cat([hidden, cell], -1)[:-1]]) * keep
        hidden_before, cell_before = before.chunk(2, -1)
        (admit, retain, emit), squashed = opening.chunk(3, -1), cell.tanh()
        # The slopes of the cell, or for `emit` of the hidden state, along each gate's input.
        slopes = torch.cat([candidate, cell_before, squashed], -1) * opening * (1 - opening)
        slopes = torch.cat([slopes, admit * (1 - candidate.square())], -1)
        rows = of_hiddens, of_cells, slopes, emit * (1 - squashed.square()), retain * keep, keep

        of_hidden = of_cell = torch.zeros_like(hidden[0])
        of_gates = []
        for own_hidden, own_cell, slope, emitted, retained, kept in reversed(list(zip(*rows, strict=True))):
            of_hidden = of_hidden + own_hidden
            of_cell = torch.addcmul(of_cell + own_cell, of_hidden, emitted)
            of_gates.append(slope * torch.cat([of_cell, of_cell, of_hidden, of_cell], -1))
            of_hidden, of_cell = of_gates[-1] @ weight * kept, of_cell * retained
        of_inputs = torch.stack(of_gates[::-1])
        of_weight = of_inputs.flatten(0, 1).T @ hidden_before.flatten(0, 1)
        return of_inputs, None, torch.cat([of_hidden, of_cell], -1), of_weight
