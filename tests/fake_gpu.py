"""Runs the learner's update on fake tensors, which have a device and a shape but no contents.

Fake `cuda` tensors refuse to meet tensors of another device, but autograd cannot run on them without a GPU. Fake
`meta` tensors take the same branches as a GPU's, and do run the backward pass.
"""

import contextlib
import gc
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from impala.build.factories import make_loader
from impala.build.resolve import resolve
from impala.learner.data.buffer import Batch
from impala.learner.learner import make_learner
from impala.learner.timing import StageTimer
from impala.stats import Progress
from tests.end_to_end.harness import need

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.item, aten.nonzero, aten.masked_select, aten.is_nonzero, aten.equal}


class Watch(TorchDispatchMode):
    """Records every operation, views included, and fails on any that would make the host wait for the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "prim":  # This is how a fake tensor is asked for its device.
            return operation(*args, **kwargs)
        inputs = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        self.calls.append((str(operation), [tuple(item.shape) for item in inputs]))
        reads_device = any(not item.is_cpu for item in inputs)
        reads_host_array = any(item.is_cpu and item.ndim > 0 for item in inputs)

        if reads_device:
            assert operation.overloadpacket not in READS, f"a host read: {operation}"
            assert operation.overloadpacket is aten.copy_ or not reads_host_array, f"a device mismatch: {operation}"
        if operation.overloadpacket is aten._fused_adam_:  # It has no kernel for fake tensors.
            assert not any(item.is_cpu for item in inputs), f"a device mismatch: {operation}"
            return None

        result = operation(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            assert not (reads_device and result.is_cpu), f"a host read: {operation}"
            is_upload = reads_host_array and not result.is_cpu
            assert not is_upload or kwargs.get("non_blocking"), f"an upload that waits: {operation}"
        return result


@contextlib.contextmanager
def fake_learner(settings, device):
    """Yield a learner and a batch for it, both on the fake device."""
    config, spec, _ = resolve(settings, "cpu")
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    device = torch.device(device)

    def faked(old, memory_format):
        with mode:
            memory_format = memory_format if old.ndim == 4 else torch.contiguous_format
            new = torch.empty(old.shape, dtype=old.dtype, device=device, memory_format=memory_format)
            return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new

    def move(module, *_, memory_format=torch.contiguous_format):
        """Stand in for `Module.to`, which cannot turn a real parameter into a fake one in place."""
        for part in module.modules():
            for tensors in (part._parameters, part._buffers):
                for name, old in tensors.items():
                    if old is not None and old.is_cpu:
                        tensors[name] = faked(old, memory_format)
        return module

    with contextlib.ExitStack() as stack:
        # Collecting garbage among fake tensors can crash the process, so they are never collected, even at its exit.
        gc.disable()
        stack.callback(gc.freeze)
        stack.enter_context(mock.patch.object(nn.Module, "to", move))
        stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
        stack.enter_context(mock.patch.object(torch.cuda, "is_bf16_supported", lambda **_: device.type == "cuda"))
        if device.type == "cuda":
            stack.enter_context(mock.patch.object(torch.Tensor, "backward", lambda *_: None))
        else:
            stack.enter_context(mock.patch("impala.nets.agent._has_bf16", lambda _: False))
            stack.enter_context(mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()))
        stack.enter_context(mode)
        try:
            torch.empty(1, device=device)[0]
        except torch.AcceleratorError:
            need(False, "a torch that can index fake CUDA tensors with no driver")
        learner = make_learner(config, spec, device)
        buffer = make_loader(config, learner.agent, device, StageTimer()).buffer
        yield learner, Batch(buffer, np.arange(config.fleet.batch))


def watched_update(learner, batch, frames=0):
    """Take an update, and return the name and the inputs' shapes of each of its operations."""
    with Watch() as watch:
        learner.update(batch, Progress(frames=frames))
    return watch.calls
