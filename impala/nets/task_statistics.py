"""What a normaliser and a centre need in order to keep their statistics for each task."""

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce


class TaskRows:
    """The real rows of each task, over all learners. `task` and `real` are [N]."""

    def __init__(self, task: Tensor, real: Tensor, tasks: int, all_reduce: AllReduce) -> None:
        belongs = (task == torch.arange(tasks, device=task.device)[:, None]) & real
        self._belongs = belongs
        self._all_reduce = all_reduce
        self.count = all_reduce.sum(belongs.sum(1))  # [tasks]
        self._shares = belongs / self.count.clamp(min=1)[:, None]

    def mean(self, x: Tensor) -> Tensor:  # [N, ...] to [tasks, ...]
        """Return each task's mean, or zeros for one that has no row."""
        return self._all_reduce.sum(torch.tensordot(self._shares, x, dims=1))

    def centred(self, x: Tensor) -> Tensor:  # [N, features]
        """Subtract from each real row the mean of its task."""
        return x - self._belongs.T.to(x.dtype) @ self.mean(x)


@torch.no_grad()
def copy_statistics(part: nn.Module, source: nn.Module, *, pool: bool) -> None:
    """Copy a module's running statistics. Those that all tasks shared go to each task.

    With `pool`, the source has them for each of some other tasks. Their mean then stands in, and counts as no rows.
    """
    state = part.state_dict()
    for name, tensor in source.state_dict().items():
        if not pool:
            state[name].copy_(tensor)
        elif name != "count":
            state[name].copy_(tensor.mean(0))
    part.load_state_dict(state)  # Loading derives what is not saved.
