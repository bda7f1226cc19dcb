import pytest
import torch

from impala.nets.all_reduce import AllReduce
from impala.nets.normalizers import Normalizer, OneHot
from impala.spec import Input

SCREEN = Input(kind="image", shape=(84, 84, 4), dtype="uint8", span=255)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def vector_normalizer(size):
    return Normalizer(Input(kind="vector", shape=(size,), dtype="float32"), True, AllReduce())


def show(normalizer, rows):
    normalizer.update(rows, torch.ones(len(rows), dtype=torch.bool))


def test_running_statistics_equal_those_of_all_the_data():
    data = torch.randn(300, 3) * torch.tensor([0.01, 1, 50]) + torch.arange(300)[:, None] / 100
    normalizer = vector_normalizer(3)
    for part in data.split(70):
        show(normalizer, part)
    expected = (data - data.mean(0)) / data.std(0, correction=0)
    torch.testing.assert_close(normalizer(data, torch.float32), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_idle_rows_do_not_count_even_if_they_are_the_majority(dtype):
    normalizer = Normalizer(Input(kind="vector", shape=(2,), dtype=dtype), True, AllReduce())
    data = torch.randint(200, 220, (3, 100, 2)).to(getattr(torch, dtype))
    real = torch.rand(3, 100) < 0.3
    real[1] = False
    data[~real] = 0
    for rows, is_real in zip(data, real, strict=True):
        normalizer.update(rows, is_real)
    assert normalizer.count == real.sum()
    torch.testing.assert_close(normalizer.mean, data[real].float().mean(0))
    torch.testing.assert_close(normalizer.variance, data[real].float().var(0, correction=0), rtol=1e-4, atol=0)


def test_a_pixel_that_never_changed_has_a_deviation_of_one_and_is_clamped():
    normalizer = Normalizer(SCREEN, True, AllReduce())
    show(normalizer, torch.full((4, 84, 84, 4), 100, dtype=torch.uint8))
    screens = torch.tensor([100, 102, 255, 0] * 8, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 84, 84, 4)
    assert normalizer(screens, torch.bfloat16)[:, 0, 0, 0].tolist() == [0, 2, 5, -5] * 8


def test_without_normalising_an_image_is_divided_by_255():
    normalizer = Normalizer(SCREEN, False, AllReduce())
    screens = torch.full((1, 84, 84, 4), 51, dtype=torch.uint8)
    show(normalizer, screens)
    assert normalizer(screens, torch.float32).unique().tolist() == pytest.approx([0.2])


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gpus_way_to_standardise_gives_the_cpus_numbers(adaptive):
    normalizer = Normalizer(SCREEN, adaptive, AllReduce())
    screens = torch.randint(256, (5, 84, 84, 4), dtype=torch.uint8)
    show(normalizer, screens[:2])
    at_once = normalizer._standardize_at_once(screens, torch.float32).permute(0, 3, 1, 2)
    torch.testing.assert_close(at_once, normalizer(screens, torch.float32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch", [0, 5])
@pytest.mark.parametrize("size", [1e4, -1e9])
def test_an_outlier_hardly_moves_the_statistics_and_a_lasting_change_gets_through(batch, size):
    normalizer = vector_normalizer(2)
    batches = 7 + 0.1 * torch.randn(40, 500, 2)
    batches[batch, 3] = size
    for rows in batches[:20]:
        show(normalizer, rows)
    assert normalizer.variance.sqrt().tolist() == pytest.approx([0.1, 0.1], rel=0.1)

    for rows in batches[20:]:
        show(normalizer, rows + torch.tensor([0, 1000]))
    assert normalizer.mean[1] > 400


@pytest.mark.parametrize(("constant_batches", "batch"), [(0, 0), (3, 2)])
def test_an_outlier_does_not_flatten_a_feature_that_is_mostly_or_so_far_constant(constant_batches, batch):
    normalizer = vector_normalizer(1)
    batches = (torch.rand(40, 500, 1) < 0.3).float()
    batches[:constant_batches] = 0
    batches[batch, 3] = 1e6
    for rows in batches:
        show(normalizer, rows)
    assert normalizer.variance.sqrt().item() == pytest.approx(0.46, rel=0.15)


def test_each_discrete_entry_gets_its_own_code():
    one_hot = OneHot(Input(kind="discrete", shape=(2,), dtype="int64", classes=(2, 3)))
    assert one_hot(torch.tensor([[1, 0]]), torch.float32).tolist() == [[0, 1, 1, 0, 0]]
