"""The recurrent core."""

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
        hidden, cell = state.chunk(2, -1)
        outputs = []
        for gates, keep in zip(self.from_input(inputs).unbind(), (~first).float().unsqueeze(-1).unbind(), strict=True):
            admit, retain, emit, candidate = torch.addmm(gates, hidden * keep, self.from_state.weight.T).chunk(4, -1)
            cell = torch.addcmul(retain.sigmoid() * cell * keep, admit.sigmoid(), candidate.tanh())
            hidden = emit.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs), torch.cat([hidden, cell], -1)
