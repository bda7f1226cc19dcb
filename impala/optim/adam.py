"""Adam (Kingma and Ba 2015), by torch's fused kernel."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from impala.optim.base import Parameters, gradients_of, zeros_like


class Adam:
    def __init__(self, parameters: Parameters, eps: float) -> None:
        self._parameters = list(parameters.values())
        self._eps = eps
        self.state = {
            "mean": zeros_like(parameters),
            "square": zeros_like(parameters),
            "steps": {name: torch.zeros((), device=parameter.device) for name, parameter in parameters.items()},
        }

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        adam(
            params=self._parameters,
            grads=gradients_of(self._parameters),
            exp_avgs=list(self.state["mean"].values()),
            exp_avg_sqs=list(self.state["square"].values()),
            max_exp_avg_sqs=[],
            state_steps=list(self.state["steps"].values()),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0.0,
            eps=self._eps,
            maximize=False,
        )
