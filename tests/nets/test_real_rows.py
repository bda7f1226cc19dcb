import pytest
import torch

from impala.nets.all_reduce import AllReduce
from impala.nets.real_rows import RealRows


@pytest.mark.parametrize("rows", [41, 47, 55, 272, 2064])  # For the first three, n × (1 ÷ n) is not 1 in float32.
def test_with_no_idle_row_the_mean_is_the_plain_one_to_the_last_bit(rows):
    x = torch.randn(rows, 5, generator=torch.Generator().manual_seed(0))
    assert RealRows(torch.ones(rows, dtype=torch.bool), AllReduce()).mean(x).equal(x.mean(0))
