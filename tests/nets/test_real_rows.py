import torch

from impala.nets.all_reduce import AllReduce
from impala.nets.real_rows import RealRows

X = torch.tensor([[[1, 2]], [[200, 200]], [[4, 8]]], dtype=torch.uint8)


def test_idle_rows_count_for_nothing_in_the_mean():
    assert RealRows(torch.tensor([True, False, True]), AllReduce()).mean(X).tolist() == [[2.5, 5]]


def test_with_no_real_row_the_mean_is_zero():
    assert RealRows(torch.zeros(3, dtype=torch.bool), AllReduce()).mean(X).tolist() == [[0, 0]]
