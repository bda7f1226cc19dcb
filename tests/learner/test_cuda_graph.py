"""CUDA graphs, with a stand-in for CUDA's: capturing changes no tensor, and a replay repeats what was captured."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from impala.algorithms.impala import Impala
from impala.errors import RunError
from impala.learner.cuda_graph import GraphedStep
from impala.learner.timing import StageTimer
from impala.stats import Progress
from tests.builders import Rig


class CountsSteps(Impala):
    """Replaces a buffer at each step, as a user's loss may."""

    def __init__(self, agent, settings):
        super().__init__(agent, settings)
        self.register_buffer("steps", torch.zeros(()))

    def loss(self, unroll, transitions):
        self.steps = self.steps + 1
        return super().loss(unroll, transitions)


class FakeGraph:
    def __init__(self, graphs):
        self.replay = None  # Until it has captured a step.
        graphs.append(self)


class ReadsBack(CountsSteps):
    """Moves a parameter as well, and then reads a value, which no capture allows."""

    def loss(self, unroll, transitions):
        bias = self.agent.value.linear.bias
        bias.data = bias.data * 0.5
        loss, metrics = super().loss(unroll, transitions)
        loss.sum().item()
        return loss, metrics


class Capturing(TorchDispatchMode):
    """Runs no kernel: what exists stays as it is, a new tensor holds garbage, and reading one is an error."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            return args[0]
        result = operation(*args, **kwargs or {})
        if not operation.is_view and isinstance(result, torch.Tensor) and result.is_floating_point():
            return torch.full_like(result, torch.nan)
        return result


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch):
    for name in ("Stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())


def warmed_up(algo):
    """Return a learner, and a function whose next call captures its step."""
    rig = Rig("CartPole-v1", algo=algo, fleet={"unroll": 8})
    batch = rig.batch(rig.unroll())
    rig.learner.update(batch, Progress())
    graphed = GraphedStep(rig.learner._gather_and_step, rig.learner.step.nets, StageTimer())
    index = rig.learner.minibatches(batch)[0]
    for _ in range(3):
        graphed(batch.buffer, index)
    return rig.learner, lambda: graphed(batch.buffer, index)


def test_a_failed_capture_leaves_the_state_as_it_was(monkeypatch):
    learner, capture = warmed_up(f"{__name__}:ReadsBack")
    before = {name: tensor.clone() for name, tensor in learner.state().tensors.items()}
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: Capturing())
    with pytest.raises(RunError, match=r"use --optim\.cuda-graph false"):
        capture()
    torch.testing.assert_close(learner.state().tensors, before, atol=0, rtol=0)
    assert gc.isenabled()


def test_an_earlier_graph_is_freed_before_a_capture_and_none_can_be_during_it(monkeypatch):
    _, capture = warmed_up("impala")
    seen = []

    @contextlib.contextmanager
    def graph(*_, **__):
        seen.append((earlier(), gc.isenabled()))
        yield
        seen.append((earlier(), gc.isenabled()))

    monkeypatch.setattr(torch.cuda, "graph", graph)
    cycle = FakeGraph([])
    cycle.replay = cycle
    earlier = weakref.ref(cycle)
    del cycle
    capture()
    assert seen == [(None, False)] * 2
    assert gc.isenabled()


def test_a_graph_is_captured_once_for_each_shape_and_replayed_on_new_minibatches(monkeypatch):
    settings = {"algo": f"{__name__}:CountsSteps", "optim": {"minibatch": 20, "segment": 8}}
    plain = Rig("CartPole-v1", **settings)
    rig = Rig("CartPole-v1", **settings)
    graphs = []
    results = []

    def train(buffer, index):
        if graphs and graphs[-1].replay is None:
            output = results[0]._replace(values=torch.zeros_like(results[0].values))
            graphs[-1].replay = lambda: output.values.copy_(graphed._train_in_place(buffer, index).values)
            return output
        results.append(rig.learner.step(buffer.gather(index)))
        return results[-1]

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: FakeGraph(graphs))
    nets = rig.learner.step.nets
    graphed = GraphedStep(train, nets, StageTimer())
    monkeypatch.setattr(rig.learner, "_train", graphed)

    batch = plain.batch(plain.unroll())
    addresses = [buffer.data_ptr() for buffer in nets.buffers()]
    for frames in (0, 100_000):
        progress = Progress(frames=frames)
        assert rig.learner.update(batch, progress).means() == plain.learner.update(batch, progress).means()
    torch.testing.assert_close(rig.learner.state().tensors, plain.learner.state().tensors, atol=0, rtol=0)
    assert len(graphs) == 2
    assert [buffer.data_ptr() for buffer in nets.buffers()] == addresses
