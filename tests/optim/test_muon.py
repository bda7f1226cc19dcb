import math

import pytest
import torch

from impala.config.schema import OptimConfig
from impala.optim.muon import orthogonalize
from impala.optim.registry import make_optimizer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def muon(kind, layers, **others):
    return make_optimizer(OptimConfig(name=kind, eps=1e-8), layers | others, list(layers), torch.float32)


def last_step(kind, gradients):
    """Step one layer along each gradient in turn, and return the last step."""
    layer = torch.zeros_like(gradients[0])
    optimizer = muon(kind, {"layer": layer})
    for gradient in gradients:
        layer.zero_()
        layer.grad = gradient
        optimizer.step(torch.tensor(1.0))
    return layer


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (8, 2, 4, 5)])
def test_muon_moves_a_hidden_layer_about_equally_in_every_direction(shape):
    hidden = torch.zeros(shape)
    left, _, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    hidden.grad = (left @ torch.logspace(0, -1.5, 8).diag() @ right).view(shape)
    head = torch.zeros(3, 3)
    head.grad = torch.full((3, 3), 7.0)

    muon("muon", {"layer": hidden}, head=head).step(torch.tensor(1.0))

    along_each = (left.T @ -hidden.flatten(1) @ right.T).diag() / (0.2 * math.sqrt(40))
    assert 0.6 < along_each.min() <= along_each.max() < 1.25
    torch.testing.assert_close(head, -torch.ones(3, 3))


def test_muon_rms_moves_the_weights_of_faint_inputs_further_than_muon_does():
    gradients = torch.randn(50, 4, 64) * torch.tensor([1.0, 0.2]).repeat_interleave(32)
    plain = last_step("muon", gradients)
    rms = last_step("muon-rms", gradients)
    assert plain[:, 32:].norm() < 0.3 * plain[:, :32].norm()
    assert rms[:, 32:].norm() > 0.6 * rms[:, :32].norm()


@pytest.mark.parametrize(("surprise", "length"), [(1, 1), (1000, 2.5)])
def test_muon_rms_takes_a_longer_step_on_a_surprise_up_to_a_limit(surprise, length):
    gradients = [torch.eye(4)] * 400 + [surprise * torch.eye(4)]
    ratio = last_step("muon-rms", gradients).norm() / last_step("muon", gradients).norm()
    assert ratio.item() == pytest.approx(length, rel=0.03)


@pytest.mark.parametrize("kind", ["muon", "muon-rms"])
def test_layers_that_are_stepped_together_move_as_each_would_alone(kind):
    gradients = {
        "wide": torch.randn(4, 3, 20),
        "tall": torch.randn(4, 12, 5) * 10,
        "convolution": torch.randn(4, 6, 2, 2, 2) * 100,
    }
    layers = {name: torch.zeros_like(values[0]) for name, values in gradients.items()}
    optimizer = muon(kind, layers)
    storages = {momentum.untyped_storage().data_ptr() for momentum in optimizer.state["momentum"].values()}
    assert len(storages) == 1, "the layers should be in one group"
    for step in range(4):
        for name, layer in layers.items():
            layer.zero_()
            layer.grad = gradients[name][step]
        optimizer.step(torch.tensor(1.0))
    for name, layer in layers.items():
        torch.testing.assert_close(layer, last_step(kind, gradients[name]), atol=1e-3, rtol=0)


def test_muon_rms_stays_still_without_a_gradient():
    assert not last_step("muon-rms", torch.zeros(3, 4, 8)).any()


@pytest.mark.parametrize("shape", [(8, 100), (100, 8), (20, 30)])
def test_orthogonalizing_keeps_the_directions_and_evens_out_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left @ torch.logspace(0, -2, min(shape)).diag() @ right
    sizes = left.T @ orthogonalize(matrix[None], torch.float32)[0] @ right.T
    assert 0.65 < sizes.diag().min() < sizes.diag().max() < 1.25
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=0.01, rtol=0)


@pytest.mark.parametrize("rows", [2, 16, 64])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("noise", [0, 0.001, 0.1])
def test_a_wide_layer_in_bfloat16_never_gets_a_much_longer_step(rows, rank, noise):
    """Rounding x xᵀ matters most where a few rows and directions hold nearly all of the gradient."""
    count = 40
    left = torch.randn(count, rows, rank) * torch.rand(count, rows, 1) ** 4
    gradients = left @ torch.randn(count, rank, 8 * rows) + noise * torch.randn(count, rows, 8 * rows)
    longest = torch.linalg.matrix_norm(orthogonalize(gradients, torch.bfloat16).float(), 2)
    assert 0.6 < longest.min() <= longest.max() < 2


@pytest.mark.parametrize(("size", "length"), [(1e-10, 0.01), (1e-8, 1), (1e-6, 1)])
def test_a_step_shrinks_with_a_gradient_that_is_below_epsilon(size, length):
    gradient = torch.randn(8, 16).sign()
    ratio = last_step("muon", [size * gradient]).norm() / last_step("muon", [gradient]).norm()
    assert ratio.item() == pytest.approx(length, rel=0.02)
