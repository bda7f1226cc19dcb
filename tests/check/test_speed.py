"""The second half of `impala check`, which starts real actors."""

import re

from impala.system import timeouts


def test_it_gives_the_speed_of_an_actor_of_the_learner_and_of_the_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "WARM_UP", 0)
    monkeypatch.setattr(timeouts, "SPEED_CHECK", 0.2)
    monkeypatch.setattr("impala.cli.check.auto_actors", lambda _: 1)
    code, out, err = cli("check", "--env", "CartPole-v1")
    assert code == 0, err
    found = re.findall(r"^(\w+) +([\d,]+) frames/s", out, re.MULTILINE)
    speeds = {topic: int(speed.replace(",", "")) for topic, speed in found}
    assert list(speeds) == ["actor", "learner", "run"]
    assert 0 < speeds["run"] <= min(speeds["actor"], speeds["learner"]), "a run is no faster than either of its sides"
    assert not list(tmp_path.iterdir())
