"""A core of your own: impala train --env impala/Recall-v0 --model.core examples.my_core:GRU"""

import torch
from torch import Tensor, nn


class GRU(nn.Module):
    state_size = 64

    def __init__(self, features: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(features, self.state_size)

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take x [T, B, F], first [T, B] and state [B, S]. Return the outputs [T, B, S] and the state after them."""
        outputs = []
        for features, starts in zip(x, first, strict=True):
            state = state * ~starts.unsqueeze(-1)  # A new episode remembers nothing.
            state = self.cell(features, state)
            outputs.append(state)
        return torch.stack(outputs), state
