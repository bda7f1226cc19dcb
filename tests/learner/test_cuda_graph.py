"""CUDA graphs, with a stand-in for CUDA's: capturing changes no tensor, and a replay repeats what was captured."""

import contextlib
from unittest import mock

import torch

from impala.algorithms.impala import Impala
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
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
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
