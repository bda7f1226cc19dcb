"""A user's own encoder and core. Each is tried once as it is built, so that a mistake in it shows at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from impala.errors import UsageError
from impala.nets.encoders import Encoder, InEvaluationMode
from impala.nets.env_form import EnvForm
from impala.spec import EnvSpec
from impala.system.plugins import choose
from impala.unroll import Unroll

# The sizes of the trial's batch. They differ, so that swapped axes show.
_TRIAL_STEPS = 2
_TRIAL_ROWS = 3


class UserEncoder(Encoder):
    """The module that `name` makes of the observation space. It gets whole observations, which are not normalised."""

    def __init__(self, name: str, spec: EnvSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self._names = list(spec.inputs)
        self._dtype = dtype
        self.methods = dict.fromkeys(spec.inputs, f"given to {name} as it is")
        self.env_form = EnvForm(spec)
        factory = choose("model.encoder", name, {})
        with _trying(f"model.encoder {name!r} fails on observations of {spec.observation_space}"):
            self.module = _checked_module(factory(self.env_form.space))
            self.eval()
            with torch.no_grad():
                features = self.module(self.env_form.example(_TRIAL_ROWS))
            self.size = _last_size(features, (_TRIAL_ROWS,), "features", "[N, features]")
        self._run = _run_module

    def forward(self, unroll: Unroll) -> Tensor:
        inputs = {name: unroll.observation[name].flatten(0, 1) for name in self._names}
        observation = self.env_form(inputs, unroll.real.flatten())
        with torch.autocast(unroll.first.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._run(self.module, observation).float()

    def compile_torsos(self) -> None:
        self._run = torch.compile(_run_module)


class UserCore(InEvaluationMode):
    """The module that `name` makes of the number of features. It has the interface of `LSTM`."""

    def __init__(self, name: str, features: int) -> None:
        super().__init__()
        factory = choose("model.core", name, {})
        with _trying(f"model.core {name!r} fails on {features} features"):
            self.module = _checked_module(factory(features))
            self.eval()
            state_size = getattr(self.module, "state_size", None)
            if not isinstance(state_size, int) or state_size < 1:
                raise ValueError(f"its state_size should be a positive int, not {state_size!r}")
            self.state_size = state_size
            self.size = self._try(features)

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The state is copied, because it is part of an unroll and the module may change it in place.
        output, state = self.module(inputs, first, state.clone())
        return output.float(), state.float()

    @torch.no_grad()
    def _try(self, features: int) -> int:
        """Return the size of the output."""
        axes = (_TRIAL_STEPS, _TRIAL_ROWS)
        state = torch.zeros(_TRIAL_ROWS, self.state_size)
        result = self.module(torch.zeros(*axes, features), torch.zeros(axes, dtype=torch.bool), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("it should return its output and its next state")
        output, next_state = result
        if _last_size(next_state, (_TRIAL_ROWS,), "state", "[B, state_size]") != self.state_size:
            raise ValueError(f"its state_size is {self.state_size}, and its state is {list(next_state.shape)}")
        return _last_size(output, axes, "output", "[T, B, H]")


def _run_module(module: nn.Module, observation: Any) -> Tensor:
    features: Tensor = module(observation)
    return features


@contextlib.contextmanager
def _trying(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(f"{failure}: {type(error).__name__}: {error}") from error


def _checked_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"it should return a torch.nn.Module, not a {type(module).__name__}")
    return module


def _last_size(value: object, leading: tuple[int, ...], what: str, wanted: str) -> int:
    """Return the size of a tensor's last axis, if its other axes are `leading`."""
    if isinstance(value, Tensor) and value.shape[:-1] == leading:
        return value.shape[-1]
    found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"its {what} should be {wanted}, here starting with {list(leading)}, and not {found}")
