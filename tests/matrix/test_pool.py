"""The pool of opponents, over real connections."""

import pytest

from tests.matrix import runs
from tests.matrix.kinds import Kind

pytestmark = pytest.mark.xdist_group("matrix")


def test_the_pool_reaches_the_actors_of_every_learner(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "DELIVERIES", 24)
    kind = Kind(["Turns"], seats=4)
    code, log = runs.train(kind, "two-learners", tmp_path)
    assert code == 0, log
    episodes = runs.read_start(kind, tmp_path, None).episodes
    assert len({episode["actor"] for episode in episodes if episode["opponent"] == "pool"}) == 2
