"""Refuses a run that would not fit in memory, before the memory is allocated."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from impala.config.layers import to_toml
from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.data.replay import deliveries_held
from impala.spec import EnvSpec
from impala.system import machine
from impala.system.text import MAX_FILE_BYTES
from impala.unroll import Unroll
from impala.wire.messages import MAX_PAYLOAD_BYTES

# Training holds about this many tensors of each weight's size: the weight, its gradient, the optimiser's state, the
# versions that actors use, and copies of the whole state for rollback and as candidates for the best checkpoint.
_COPIES_OF_A_WEIGHT = 28
_MODEL_REMEDY = (
    "choose a smaller --model.torso, --model.width or --model.core-size, or give the env smaller observations"
)
_MAX_DELIVERY_BYTES = MAX_PAYLOAD_BYTES // 2


class _Need(NamedTuple):
    size: float  # The fewest bytes that it could take.
    what: str
    remedy: str


def store_size(config: Config, spec: EnvSpec, delivery: Unroll) -> tuple[int, int]:
    """Return how many deliveries the unroll buffer holds for fresh batches, and how many for replay.

    The fresh ones are the batch in training, the next batch, and one delivery that straddles the two.
    """
    fresh = math.ceil(2 * config.fleet.batch / config.fleet.envs) + 1
    return fresh, deliveries_held(config, spec.frame_skip, delivery.nbytes)


def check_sizes(config: Config, spec: EnvSpec, device: torch.device) -> None:
    """Raise UsageError if a message, the config, or the data that the learner holds would be too large."""
    delivery = Unroll.zeros(spec, config.fleet.unroll, config.fleet.envs, 0, device="meta")
    if delivery.nbytes > _MAX_DELIVERY_BYTES:
        raise UsageError(
            f"an actor's unrolls would take {delivery.nbytes // 2**20} MiB, and the limit is "
            f"{_MAX_DELIVERY_BYTES // 2**20}; lower --fleet.envs or --fleet.unroll"
        )
    if len(to_toml(config).encode()) > MAX_FILE_BYTES:
        raise UsageError(f"the config is over the limit of {MAX_FILE_BYTES // 1024} KiB; pass data to the env by path")

    fresh, replayed = store_size(config, spec, delivery)
    needs = [
        _Need(fresh * delivery.nbytes, "batches", "lower --fleet.batch or --fleet.unroll"),
        _Need(replayed * delivery.nbytes, "replay", "lower --replay.megabytes"),
        _Need(_minibatch_bytes(config, spec), "a minibatch", "lower --optim.minibatch"),
    ]
    if sum(need.size for need in needs) > _memory(device):
        raise _too_large(max(needs), device)


def _minibatch_bytes(config: Config, spec: EnvSpec) -> float:
    """Return a lower bound on a minibatch's activations, at two bytes for each."""
    steps_in_batch = config.fleet.unroll * config.fleet.batch * (1 + config.replay.ratio)
    steps = min(config.optim.minibatch, steps_in_batch)
    inputs = sum(sum(item.classes) or math.prod(item.shape) for item in spec.inputs.values())
    units = 4 * config.model.width
    if config.model.core == "lstm":
        units += 12 * config.model.core_size
    return 2 * steps * (inputs + units + 2 * spec.actions.logits)


@contextlib.contextmanager
def model_must_fit(device: torch.device) -> Iterator[None]:
    """Raise UsageError as soon as the modules that are built inside have more parameters than could be trained."""
    budget = _ParameterBudget(device)
    with budget, nn.modules.module.register_module_parameter_registration_hook(budget.count):
        try:
            yield
        except UsageError:
            if budget.refusal is not None:  # The code that builds a user's torso may have wrapped it in its own error.
                raise budget.refusal from None
            raise


class _ParameterBudget(TorchFunctionMode):
    """Adds up parameters as modules register them, which is before their memory is first touched.

    It also sizes each `torch.empty`, with which layers allocate their weights, because one huge layer would fail in
    the allocator before it could be registered.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.refusal: UsageError | None = None
        self._device = device
        self._available = _memory(device)
        self._sizes: dict[int, int] = {}  # By the parameter's id, so that a shared one counts once.

    def count(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and not nn.parameter.is_lazy(parameter):  # A lazy layer has no size yet.
            self._sizes[id(parameter)] = parameter.numel() * parameter.element_size()
            self._check(_COPIES_OF_A_WEIGHT * sum(self._sizes.values()), "training this model")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            on_meta: dict[str, Any] = kwargs | {"device": "meta", "pin_memory": False}
            unallocated = func(*args, **on_meta)
            self._check(unallocated.numel() * unallocated.element_size(), "one layer of this model")
        return func(*args, **kwargs)

    def _check(self, size: int, what: str) -> None:
        if size > self._available:
            self.refusal = _too_large(_Need(size, what, _MODEL_REMEDY), self._device)
            raise self.refusal


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return machine.memory()


def _too_large(need: _Need, device: torch.device) -> UsageError:
    owner = "the GPU" if device.type == "cuda" else "this machine"
    return UsageError(
        f"{need.what} would take {need.size / 1e9:,.1f} GB or more, and {owner} has "
        f"{_memory(device) / 1e9:,.1f} GB; {need.remedy}"
    )
