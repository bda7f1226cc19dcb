"""A kind of env that cannot be read correctly is refused in every way of training, before any update."""

import pytest

from tests.matrix import runs, spy
from tests.matrix.kinds import REFUSED_KINDS

pytestmark = pytest.mark.xdist_group("matrix")  # One worker runs them all, so that they share their runs.


@pytest.mark.parametrize("path", ["serial", "fleet", "two-learners"])
@pytest.mark.parametrize("name", REFUSED_KINDS)
def test_it_is_refused_with_the_cause_and_nothing_is_trained(tmp_path, name, path):
    kind, cause = REFUSED_KINDS[name]
    code, log = runs.train(kind, path, tmp_path)
    assert code == 2, log
    assert cause in log.rpartition("error: ")[2]
    assert not spy.read_updates(tmp_path / "journal")
