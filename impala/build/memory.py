"""Refuses what would not fit, before it is allocated."""

import contextlib
import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from impala.config.layers import to_toml
from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.data.replay import deliveries_held
from impala.spec import EnvSpec
from impala.system import machine
from impala.system.text import MAX_FILE_BYTES
from impala.unroll import Unroll
from impala.wire.messages import MAX_PAYLOAD_BYTES

_COPIES = 12  # Of each weight: itself, its gradient, the optimiser's state, the last checkpoint, and recent versions.
_MODEL_FLAGS = (
    "choose a smaller --model.torso, --model.width or --model.core-size, or give the env smaller observations"
)


def store_size(config: Config, spec: EnvSpec, delivery: Unroll) -> tuple[int, int]:
    """In deliveries: for a batch to train on, the next and one that straddles them; and those for replay."""
    fresh = math.ceil(2 * config.fleet.batch / config.fleet.envs) + 1
    return fresh, deliveries_held(config, spec.frame_skip, delivery.nbytes)


def check_sizes(config: Config, spec: EnvSpec, device: torch.device) -> None:
    fleet = config.fleet
    delivery = Unroll.zeros(spec, fleet.unroll, fleet.envs, 0, device="meta")
    if (size := delivery.nbytes) > MAX_PAYLOAD_BYTES // 2:
        sizes = f"{size >> 20} MiB, and the limit is {MAX_PAYLOAD_BYTES >> 21}"
        raise UsageError(f"an actor's unrolls would take {sizes}; lower --fleet.envs or --fleet.unroll")
    if len(to_toml(config).encode()) > MAX_FILE_BYTES:
        raise UsageError(f"the config is over the limit of {MAX_FILE_BYTES >> 10} KiB; pass data to the env by path")

    fresh, held = store_size(config, spec, delivery)
    steps = min(config.optim.minibatch, fleet.unroll * fleet.batch * (1 + config.replay.ratio))
    inputs = sum(sum(item.classes) or math.prod(item.shape) for item in spec.inputs.values())
    units = 4 * config.model.width + 12 * config.model.core_size * (config.model.core == "lstm")
    needs = {  # Each is the least that it could take.
        ("batches", "lower --fleet.batch or --fleet.unroll"): fresh * size,
        ("replay", "lower --replay.megabytes"): held * size,
        ("a minibatch", "lower --optim.minibatch"): 2 * steps * (inputs + units + 2 * spec.actions.logits),
    }
    if sum(needs.values()) > _memory(device):
        what, remedy = max(needs, key=needs.__getitem__)
        raise _too_large(what, needs[what, remedy], device, remedy)


@contextlib.contextmanager
def model_must_fit(device: torch.device) -> Iterator[None]:
    """Count each parameter as a module registers it, which is before its memory is first touched."""
    seen: dict[int, int] = {}
    refusal: list[UsageError] = []

    def count(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        seen[id(parameter)] = 0 if parameter is None else parameter.numel() * parameter.element_size()
        if (size := _COPIES * sum(seen.values())) > _memory(device):
            refusal.append(_too_large("training this model", size, device, _MODEL_FLAGS))
            raise refusal[0]

    with nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except (RuntimeError, UsageError) as error:  # Whatever builds a user's torso has put it in its own words.
            if asked := re.search(r"tried to allocate (\d+) bytes", str(error)):
                refusal.append(_too_large("one layer of this model", int(asked[1]), device, _MODEL_FLAGS))
            if refusal:
                raise refusal[0] from None
            raise


def _memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else machine.memory()


def _too_large(what: str, size: float, device: torch.device, remedy: str) -> UsageError:
    has = f"{'the GPU' if device.type == 'cuda' else 'this machine'} has {_memory(device) / 1e9:,.1f} GB"
    return UsageError(f"{what} would take {size / 1e9:,.1f} GB or more, and {has}; {remedy}")
