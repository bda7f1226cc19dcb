"""A user's own encoder and core. Each is tried once as it is built, so that a mistake in it shows at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from impala.errors import UsageError
from impala.nets.encoders import Encoder, InEvaluationMode
from impala.nets.env_form import EnvForm
from impala.spec import EnvSpec, Input, SpaceSpec, part_name
from impala.system.plugins import choose
from impala.unroll import Unroll

# The sizes of the trial's batch. They differ, so that swapped axes show.
_TRIAL_STEPS = 2
_TRIAL_ROWS = 3

_MEMORY_STEPS = 4  # Of the trial of a core's memory.
_ROUNDING = 1e-3  # Two results count as equal if they differ by less than this share of their size.


class UserEncoder(Encoder):
    """The module that `name` makes of the observation space. It gets whole observations, which are not normalised."""

    def __init__(self, name: str, spec: EnvSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self._names = list(spec.inputs)
        self._dtype = dtype
        leaves = {part_name(path, "observation"): leaf for path, leaf in spec.observation_space.leaves()}
        self.methods = {}
        for key, item in spec.inputs.items():
            self.methods[key] = f"given to {name} as {_describe_given(item, leaves[key])}"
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
            self._try_memory(features)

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

    @torch.no_grad()
    def _try_memory(self, features: int) -> None:
        """Compare a batch with its envs one by one. A run's first batch may hold no episode's end to show a fault."""
        inputs = torch.randn(_MEMORY_STEPS, _TRIAL_ROWS, features, generator=torch.Generator().manual_seed(0))
        state = torch.zeros(_TRIAL_ROWS, self.state_size)
        first = torch.zeros(_MEMORY_STEPS, _TRIAL_ROWS, dtype=torch.bool)
        first[0] = True
        output, later_state = self(inputs.clone(), first, state)  # A copy, because the module may change it in place.
        if _differ(output, self._one_by_one(inputs, first, state)):
            raise ValueError(
                "its output for a batch differs from its output for one env, one step at a time. It may depend on the "
                "state and on the inputs so far, but not on later steps, on other envs or on random numbers"
            )

        first = torch.eye(_MEMORY_STEPS, _TRIAL_ROWS, dtype=torch.bool)  # Each env starts an episode at another step.
        output, _ = self(inputs.clone(), first, later_state)
        if _differ(output, self._one_by_one(inputs, first, later_state)):
            raise ValueError(
                "it should start from a state of zeros exactly where `first` is true, which may be at any step. "
                "Before each step t, write: state = state * ~first[t].unsqueeze(-1)"
            )

    def _one_by_one(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """Return the outputs as `load_policy` gets them: for one env and one step, and from zeros in a new episode."""
        columns = []
        for env_inputs, env_first, env_state in zip(inputs.split(1, 1), first.split(1, 1), state.split(1), strict=True):
            outputs = []
            for step_input, step_first in zip(env_inputs.split(1), env_first.split(1), strict=True):
                if step_first.item():
                    env_state = torch.zeros_like(env_state)
                output, env_state = self(step_input.clone(), step_first, env_state)
                outputs.append(output)
            columns.append(torch.cat(outputs))
        return torch.cat(columns, 1)


def _differ(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() > _ROUNDING * expected.norm())


def _describe_given(item: Input, space: SpaceSpec) -> str:
    """Say in which form an encoder gets one part of an observation."""
    if item.kind == "sequence":
        return "padded items and a mask"
    if item.kind == "text":
        return f"uint8 [N, {item.shape[0]}]"
    axes = ", ".join(["N", *map(str, space.shape)])
    return f"{space.dtype} [{axes}]"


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
