"""Runs the learner's step on fake tensors, which have a device and a shape but no contents.

Fake `cuda` tensors refuse to meet tensors of another device, but autograd cannot run on them without a GPU. Fake
`meta` tensors take the same branches as a GPU's, and do run the backward pass.
"""

import contextlib
import gc
from collections import Counter
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from impala.build.factories import make_learner, make_loader
from impala.build.resolve import resolve
from impala.learner.data.buffer import Batch
from tests.end_to_end.harness import need

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.item, aten.nonzero, aten.masked_select, aten.is_nonzero, aten.equal}


class Watch(TorchDispatchMode):
    """Counts every operation, views included, and fails on any that would make the host wait for the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "prim":  # How a fake tensor is asked for its device.
            return operation(*args, **kwargs)
        given = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        on_device = any(not item.is_cpu for item in given)
        assert not (on_device and operation.overloadpacket in READS), f"a host read: {operation}"
        if on_device and operation.overloadpacket is not aten.copy_:
            assert all(not item.is_cpu or item.ndim == 0 for item in given), f"a device mismatch: {operation}"
        self.calls.append((str(operation), [tuple(item.shape) for item in given]))
        if operation.overloadpacket is aten._fused_adam_:  # It has no kernel for fake tensors.
            assert all(not item.is_cpu for item in given), f"a device mismatch: {operation}"
            return None
        result = operation(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            assert not (on_device and result.is_cpu), f"a host read: {operation}"
            uploaded = any(item.is_cpu and item.ndim for item in given) and not result.is_cpu
            assert not uploaded or kwargs.get("non_blocking"), f"an upload that waits: {operation}"
        return result

    def names(self):
        return Counter(name for name, _ in self.calls)


@contextlib.contextmanager
def fake_learner(settings, device):
    """Yield a trainer and a batch for it, both on the fake device."""
    config, spec, _ = resolve(settings, "cpu")
    mode, device = FakeTensorMode(allow_non_fake_inputs=True), torch.device(device)

    def move(module, *_, memory_format=torch.contiguous_format):
        """`Module.to` cannot turn a real parameter into a fake one in place."""
        for part in module.modules():
            for tensors in (part._parameters, part._buffers):
                for name, old in tensors.items():
                    if old is not None and old.is_cpu:
                        with mode:
                            form = memory_format if old.ndim == 4 else torch.contiguous_format
                            new = torch.empty(old.shape, dtype=old.dtype, device=device, memory_format=form)
                            is_parameter = isinstance(old, nn.Parameter)
                            tensors[name] = nn.Parameter(new, old.requires_grad) if is_parameter else new
        return module

    with contextlib.ExitStack() as stack:
        gc.disable()  # Or what other tests left behind would be torn down in the middle of a fake operation.
        stack.callback(gc.enable)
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
        trainer = make_learner(config, spec, device)
        buffer = make_loader(config, trainer, device).buffer
        yield trainer, Batch(buffer, np.arange(config.fleet.batch))


def watched_update(trainer, batch, frames=0):
    with Watch() as watch:
        list(trainer.update(batch, frames))
    return watch
